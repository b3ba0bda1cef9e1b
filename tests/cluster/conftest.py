import pytest

from raydet.cluster import connect


@pytest.fixture(scope="module")
def cluster(request):
    """One local Ray for a module's tests. Its parameter, if any, turns the dashboard on."""
    connect.before_importing_ray()
    import ray

    ray.init("local", num_cpus=3, include_dashboard=getattr(request, "param", False), object_store_memory=300 * 2**20)
    yield ray
    ray.shutdown()
