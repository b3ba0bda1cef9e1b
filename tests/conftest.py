import gc
import os
import signal
import sys
import tempfile
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, settings

from tests.support import jobs

os.environ.pop("RAY_ADDRESS", None)
# Or the tests would join a cluster that `ray start` has left on this machine. The name is short, as it is in sockets'.
_RAYS_FOLDER = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)
os.environ["RAY_TMPDIR"] = _RAYS_FOLDER.name
os.environ.pop("WANDB_API_KEY", None)
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # or importing openvino would report to its makers
if "PYTEST_XDIST_WORKER" in os.environ:  # other tests have the other cores
    os.environ["OMP_NUM_THREADS"] = "1"  # or threads would spin while they wait for each other
    os.environ["RAY_worker_niceness"] = "0"  # or Ray's workers would starve  # noqa: SIM112
settings.register_profile(
    "seeded", derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    # Under nohup, raydet leaves SIGHUP ignored, and a test that sends it would wait in vain.
    # A handler that does nothing protects pytest just as well, and the programs that it starts do not inherit it.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda number, frame: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests that share the cluster go first, one after another, in one of xdist's processes.

    A module's tests that share a run also stay in one process, or each process would make the run again.
    """
    items.sort(key=lambda item: "cluster" not in item.fixturenames)
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("cluster"))
        elif "workspace" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    if "cluster" in item.fixturenames and "cluster" not in getattr(nextitem, "fixturenames", ()):
        import ray

        ray.shutdown()


def pytest_collection_finish(session):
    gc.freeze()  # or each full collection would walk through all that the libraries have made on import


def pytest_runtest_setup(item):
    # wandb names its service here. The programs that a test starts would share that of an earlier test, dead or alive.
    os.environ.pop("WANDB_SERVICE", None)
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no CUDA device")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """One local Ray with three CPUs, for all the tests that take this. It ends after the last of them."""
    from raydet.cluster import connect

    ray = connect.import_ray()
    if not ray.is_initialized():
        with pytest.MonkeyPatch.context() as patch:
            _work_in(tmp_path_factory.mktemp("ray"), patch)
            ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=300 * 2**20)
    return ray


@pytest.fixture(params=[0, pytest.param(1, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def gpus(request):
    """For each worker. A test that takes this runs on CPUs, and again on a GPU if there is one."""
    return request.param


def _work_in(folder, patch):
    patch.chdir(folder)
    patch.setenv("RAYDET_CACHE", str(folder / ".cache"))


def _leave_out_charts(patch):
    """Drawing them is about half of a tiny training's time. The rest of the report is still written."""
    for name in ("curves", "against_frequency", "effect"):
        patch.setattr(f"raydet.reporting.charts.{name}", lambda *given, **options: "")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    _work_in(tmp_path, monkeypatch)


@pytest.fixture(autouse=True)
def _no_charts_unless_marked(request, monkeypatch):
    if not request.node.get_closest_marker("charts"):
        _leave_out_charts(monkeypatch)


@pytest.fixture
def forgetting_own_modules(tmp_path, monkeypatch):
    """For a test that imports modules from its folder. Later tests may have others of the same names."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A small drawn dataset: 12 and 4 training images from two sources, and 3 and 2 to validate on."""
    from raydet.data.demo import draw_dataset

    folder = tmp_path_factory.mktemp("shapes")
    draw_dataset(folder, {("studio", "train"): 12, ("field", "train"): 4, ("studio", "val"): 3, ("field", "val"): 2})
    return folder


@pytest.fixture
def tiny(shapes, tmp_path):
    """Makes jobs for a tiny model on those shapes, from dotted overrides."""
    return lambda overrides=None: jobs.tiny_job(shapes, tmp_path, overrides or {})


@pytest.fixture
def toy(tiny):
    """As `tiny`, with a model of three weights. It is for tests of folders and resuming, which need no detector."""
    return lambda overrides=None: tiny(jobs.TOY | (overrides or {}))


@pytest.fixture(scope="session")
def workspace(shapes, tmp_path_factory):
    """For a module's fixture that makes one costly run, of which several tests each check one thing.

    Inside `with workspace() as tiny:` all is as in a test, with a working folder and a cache of its own.
    `folder` goes back into an earlier workspace, and `charts` has the report's charts drawn.
    """

    @contextmanager
    def enter(folder=None, charts=False):
        folder = folder or tmp_path_factory.mktemp("workspace")
        with pytest.MonkeyPatch.context() as patch:
            _work_in(folder, patch)
            if not charts:
                _leave_out_charts(patch)
            yield lambda overrides=None: jobs.tiny_job(shapes, folder, overrides or {})

    return enter


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """The result of a short run that has learnt enough to detect something. Tests must not change its folder."""
    import raydet

    overrides = {
        "training.steps": 60,
        "training.lr": 0.005,
        "validation_loss": {"every": 20},
        "evaluation.schedule.every": 30,
    }
    overrides["data.val.1"] = {"path": str(shapes / "field_val.json"), "name": "field"}
    return raydet.train(jobs.tiny_job(shapes, tmp_path_factory.mktemp("trained"), overrides))


@pytest.fixture
def losing_triangles(trained, shapes):
    """For `scoring`: the weights stay as they are, and a rare class is under the floor unless a prior lifts it."""
    import raydet

    model = raydet.load_model(trained.folder)
    found = [output["instances"] for output in model(sorted(shapes.glob("images/studio_val_*.png")), threshold=0)]
    best = max(score for own in found for score in own.scores[own.pred_classes == model.classes.index("triangle")])
    floor = (best.logit() + 0.3).sigmoid().item()
    return {"training.lr": 1e-9, "model.overrides.MODEL.RETINANET.SCORE_THRESH_TEST": floor}


@pytest.fixture
def scoring(tiny, trained):
    """As `tiny`, but it starts from `trained`, so that its AP is not 0."""
    return lambda overrides=None: tiny({"model.weights": trained.folder, "training.lr": 0.0005, **(overrides or {})})


@pytest.fixture(scope="module")
def scene_job(tmp_path_factory):
    """Makes jobs for a project's model on the drawn scenes, from its name, the kind of set and dotted overrides."""
    import raydet
    from raydet.job.jobfile import override
    from tests.support import scenes

    folder = tmp_path_factory.mktemp("scenes")
    scenes.register(folder)
    (config := folder / "scenes.yaml").write_text(
        "MODEL: {DEVICE: cpu}\n"
        "INPUT: {FORMAT: RGB, MIN_SIZE_TRAIN: [64], MIN_SIZE_TEST: 64}\n"
        "DATALOADER: {NUM_WORKERS: 0}\n"
        "SOLVER: {MAX_ITER: 4, IMS_PER_BATCH: 4, STEPS: [], WARMUP_ITERS: 0}\n"
        "VERSION: 2\n"
    )

    def make(architecture, kind, overrides=()):
        project = "tests.support.scene_project"
        model = {"config": str(config), "setup": f"{project}:setup", "weights": "none"}
        job = raydet.Job(
            name="scenes",
            imports=[project],
            model=model | {"overrides": {"MODEL.META_ARCHITECTURE": architecture}},
            data={split: [f"{split}_{kind}"] for split in scenes.SPLITS},
            training={"log_every": 1},
            wandb={"mode": "disabled"},
            scaling={"workers": 0, "cpus_per_worker": 1},
        )
        return override(job, overrides)

    make.folder = folder
    yield make
    scenes.unregister()
