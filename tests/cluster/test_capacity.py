import pytest

from raydet import InputError
from raydet.cluster.capacity import Capacity, Node, idle_gpu_notes, place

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
        (GPUS, {}, False, (6, 8, 1)),  # a batch of 16 is split unevenly
        (Capacity([Node(0, 1), Node(48, 4), Node(48, 4)]), {}, False, (8, 12, 1)),  # the head takes no worker
        (Capacity([Node(0, 1), Node(8)]), {}, False, (1, 8, 0)),
        (Capacity([Node(4, 8)]), {}, False, (8, 0.5, 1)),
        (Capacity([Node(4)] * 3), {}, False, (3, 4, 0)),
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


@pytest.mark.parametrize(("selector", "workers"), [("a", 1), ("!a", 6), ("in(a, b)", 3), ("!in(a,b)", 4)])
def test_auto_counts_only_the_nodes_that_the_labels_select(tiny, selector, workers):
    nodes = [Node(8, 1, labels={"zone": "a"}), Node(8, 2, labels={"zone": "b"}), Node(8, 4, labels={"rack": "1"})]
    job = tiny({"scaling": {"label_selector": {"zone": selector}}, "training.batch_size": 16})
    assert place(job, Capacity(nodes)).scaling.workers == workers


@pytest.mark.parametrize("gpus", [3, 6, 7, 8, 16])
def test_auto_uses_every_gpu_or_says_what_batch_would(tiny, gpus):
    job, capacity = tiny({"scaling": {}, "training.batch_size": 8}), Capacity([Node(8, 1)] * gpus)
    placed = place(job, capacity)
    assert placed.scaling.workers == min(gpus, 8)
    notes = idle_gpu_notes(job, placed, capacity)
    assert ["A batch of 16 or more" in note for note in notes] == ([True] if gpus == 16 else [])
