import pytest

from raydet import InputError
from raydet.cluster import connect
from raydet.cluster.capacity import Capacity, Node, place

LAPTOP = Capacity([Node(8)])
GPUS = Capacity([Node(4), Node(32, 4), Node(16, 2)])


@pytest.mark.parametrize(
    ("capacity", "scaling", "shared", "expected"),
    [
        (LAPTOP, {}, False, (1, 8, 0)),
        (LAPTOP, {"workers": 2}, False, (2, 4, 0)),
        (LAPTOP, {"workers": 2}, True, (2, 1, 0)),
        (LAPTOP, {"workers": [2, 16]}, False, ((2, 16), 1, 0)),
        (Capacity([Node(0)], True, [Node(8, 1)] * 4), {}, False, (1, 8, 1)),  # no GPU node is up yet
        (Capacity([Node(0)], True, [Node(8, 1)] * 4), {"workers": 4}, True, (4, 8, 1)),
        (
            Capacity([Node.of({"CPU": 4, "GPU": 1}), Node.of({"CPU": 16, "GPU": 1, "accelerator_type:A10G": 1})]),
            {"accelerator_type": "A10G"},
            False,
            (1, 16, 1),
        ),
        (GPUS, {}, False, (4, 8, 1)),  # six GPUs do not divide a batch of 16
        (GPUS, {"workers": 2, "gpus_per_worker": 0}, False, (2, 16, 0)),
        (
            Capacity([Node(4)], can_grow=True),
            {"workers": 8, "gpus_per_worker": 1, "cpus_per_worker": 4},
            False,
            (8, 4, 1),
        ),
    ],
)
def test_workers_are_sized_to_the_cluster(tiny, capacity, scaling, shared, expected):
    placed = place(tiny({"scaling": scaling, "training.batch_size": 16}), capacity, shared).scaling
    assert (placed.workers, placed.cpus_per_worker, placed.gpus_per_worker) == expected


@pytest.mark.parametrize(
    ("capacity", "scaling"),
    [
        (LAPTOP, {"workers": 16}),
        (LAPTOP, {"gpus_per_worker": 1}),
        (GPUS, {"workers": [8, 16]}),
        (Capacity([Node.of({"CPU": 0})], True, [Node.of({"CPU": 8, "GPU": 1})]), {"accelerator_type": "A10G"}),
    ],
)
def test_more_workers_than_a_cluster_can_have_are_refused(tiny, capacity, scaling):
    with pytest.raises(InputError, match="there is room for"):
        place(tiny({"scaling": scaling, "training.batch_size": 16}), capacity)


def test_storage_that_would_vanish_with_a_ray_job_is_refused(tiny, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    with pytest.raises(InputError, match="Ray deletes"):
        connect.require_lasting_storage(
            tiny({"storage": "/tmp/ray/runtime_resources/working_dir_files/_ray_pkg_1/runs"})
        )
