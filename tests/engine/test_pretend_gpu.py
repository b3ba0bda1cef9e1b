"""The CUDA path, on a pretend device that has CUDA's rules and a size."""

import json
import math
from pathlib import Path

import pytest
import torch
from detectron2.engine import HookBase

import raydet
from raydet.engine.micro_batches import NeedsSmallerMicroBatches
from raydet.inference.export.exporting import export
from raydet.job.jobfile import override
from raydet.utils.errors import TrainingError, would_repeat
from tests.model.test_batched import MODELS
from tests.model.test_families import SMALL
from tests.model.test_hub_models import small_job
from tests.support.drawn import photos, write_set
from tests.support.jobs import ALL_FIVE, TINY_MODEL, column, differing, hook
from tests.support.pretend_gpu import pretend_gpu
from tests.support.ranks import on_ranks, training_of

HERE = "tests.engine.test_pretend_gpu"
ON_GPU = {"scaling.gpus_per_worker": 1, "training.precision": "fp32"}
FAMILIES = MODELS | {
    "aligned": ("raydet/aligned_r18", TINY_MODEL),
    "rotated": ("raydet/rotated_r18", TINY_MODEL),
    "semantic": ("Misc/semantic_R_50_FPN_1x.yaml", SMALL),
    "panoptic": ("COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml", SMALL),
}
CURRENT = []  # this process's pretend device, for the hooks


@pytest.fixture(autouse=True)
def _no_real_gpu():
    if torch.cuda.is_available():
        pytest.skip("this machine has a real GPU, on which `make test-gpu` runs")


def model_of(family):
    config, overrides = FAMILIES[family]
    return {"model": {"config": config, "weights": "none", "overrides": overrides}}


class Counts(HookBase):
    """Keeps the waits and copies from the start of step 3 to the start of step 4, and may plant a mistake there."""

    def __init__(self, plant=""):
        self._plant = plant

    def before_step(self):
        gpu, weight = CURRENT[0], next(self.trainer.model.parameters())
        if self.trainer.iter == 2:
            gpu.waits.clear()
            gpu.copies.clear()
            if self._plant:
                PLANTED[self._plant](weight.detach())
        if self.trainer.iter == 3:
            CURRENT.append((list(gpu.waits), list(gpu.copies)))


class Squeeze(HookBase):
    """From step 3 on, the device has only so many bytes."""

    def __init__(self, memory):
        self._memory = memory

    def before_step(self):
        if self.trainer.iter >= 2:
            CURRENT[0].memory = self._memory


PLANTED = {
    "a wait": lambda weight: weight.sum().item(),
    "a tensor on the host": lambda weight: weight + torch.ones(weight.shape),
    "another GPU": lambda weight: weight + weight.to("cuda:0"),
    "numpy": lambda weight: weight.numpy(),
}


def pretending(call, **options):
    """Returns the device and what `Counts` kept, once `call` has run."""
    with pretend_gpu(**options) as gpu:
        CURRENT[:] = [gpu]
        call()
    return gpu, CURRENT[1:]


def on_two_ranks(job, stop_at=None, **options):
    train = training_of(job, 2, stop_at)
    return on_ranks(2, lambda: pretending(train, **options)[1])


def counting(tiny, family, plant=""):
    training = {"steps": 4, "batch_size": 4, "log_every": 10, "ema": 0.9, "lr": 0.0001}
    hooks = [{"target": f"{HERE}:Counts", "plant": plant}]
    return tiny(model_of(family) | {"training": training, "data.val": [], "hooks": hooks} | ON_GPU)


@pytest.mark.parametrize(
    ("family", "most"), [("retinanet", 0), ("aligned", 0), ("rotated", 0), ("fcos", 0), ("faster", 1)]
)
def test_a_whole_step_on_two_ranks_hardly_waits_and_copies_each_image_once(tiny, family, most):
    for ((waits, copies),) in on_two_ranks(counting(tiny, family)):
        assert len([wait for wait in waits if not wait.startswith("nms at")]) == most, "\n".join(waits)
        pixels = [(copy.to_gpu, copy.shape[0]) for copy in copies if copy.dtype == torch.uint8]
        assert pixels == [(True, 2)], copies


@pytest.mark.parametrize(
    ("family", "most"), [("retinanet", 0), ("aligned", 0), ("rotated", 0), ("mask", 1), ("cascade", None)]
)
def test_crowds_and_objects_with_only_a_box_stay_on_the_device(tiny, family, most):
    marks = [("bolt", (8, 8, 24, 16), {"segmentation": [[8, 8, 32, 8, 8, 24]]}), ("bolt", (40, 8, 16, 16))]
    entry = write_set("set", photos([0]), objects=[[*marks, ("bolt", (8, 36, 48, 24), {"iscrowd": 1})]])
    job = override(counting(tiny, family), {"data.train": [entry]})
    _, ((waits, _),) = pretending(lambda: raydet.train(job))
    if most is not None:  # Cascade's heads are detectron2's own, which wait often
        assert len([wait for wait in waits if not wait.startswith("nms at")]) == most, "\n".join(waits)


def test_a_planted_wait_is_counted(tiny):
    _, ((waits, _),) = pretending(lambda: raydet.train(counting(tiny, "retinanet", "a wait")))
    assert [site.partition(":")[0] for site in waits] == ["_local_scalar_dense at test_pretend_gpu.py"]


@pytest.mark.parametrize("plant", ["a tensor on the host", "another GPU", "numpy"])
def test_a_planted_mix_up_fails(plant):
    with pretend_gpu(), pytest.raises((RuntimeError, TypeError), match=r"same device|on the host"):
        PLANTED[plant](torch.ones(3).cuda())


@pytest.mark.parametrize(
    "family", ["aligned", "fcos", "mask", "bit masks", "cascade", "semantic", "panoptic", "d_fine"]
)
def test_each_family_trains_validates_scores_and_predicts(tiny, shapes, tmp_path, request, family):
    settings = {"training": {"steps": 2, "batch_size": 2, "lr": 0.0001}, "validation_loss": {"max_images": 2}}
    settings |= {"scaling.gpus_per_worker": 1, "data.limit": 2}
    if family in ("semantic", "panoptic"):
        request.getfixturevalue("scene_job")
        settings["data"] = {"train": ["train_both_separated"], "val": ["val_both_separated"], "limit": 2}
    job = (
        small_job(tiny, shapes, tmp_path, family, **settings)
        if family == "d_fine"
        else tiny(model_of(family) | settings)
    )
    with pretend_gpu():
        result = raydet.train(job)
        output = raydet.load_model(result.folder)(shapes / "images/studio_val_000.png", threshold=0)
        assert (output["sem_seg"] if family == "semantic" else output["instances"].scores).is_cuda
    assert (result.hardware["device"], result.hardware["precision"]) == ("pretend", "bf16")
    assert math.isfinite(result.metrics["total_val_loss"]) and math.isfinite(result.best.value)


def test_a_trained_model_scores_and_exports_as_on_the_cpu(trained):
    with pretend_gpu():
        scores = raydet.evaluate(trained.folder, {"scaling.gpus_per_worker": 1, "evaluation.precision": "fp32"})
        assert Path(export(trained.folder, "export", "onnx", None, print)).stat().st_size
    assert scores["bbox/AP"] == pytest.approx(trained.best.value, abs=0.01) and scores["bbox/AP"] > 5


def test_two_ranks_share_sizes_validate_and_resume_exactly(tiny):
    settings = ALL_FIVE | ON_GPU | {"training.steps": 5}
    on_two_ranks(whole := tiny(settings | {"name": "whole"}))
    on_two_ranks(job := tiny(settings), stop_at=3)
    on_two_ranks(job)
    assert differing(whole.folder, job.folder) == []
    assert column(job.folder, "total_val_loss") == column(whole.folder, "total_val_loss") != {}


@pytest.mark.parametrize(
    ("family", "key", "is_tuned"), [("retinanet", None, True), ("retinanet", False, False), ("bit masks", None, False)]
)
def test_cudnn_tunes_only_where_shapes_are_few_and_the_config_allows(tiny, family, key, is_tuned):
    settings = {"random_size": ALL_FIVE["random_size"], "training.steps": 2, "data.val": []}
    settings |= {} if key is None else {"model.overrides.CUDNN_BENCHMARK": key}
    gpu, _ = pretending(lambda: raydet.train(tiny(model_of(family) | ON_GPU | settings)))
    assert bool(gpu.tuned_shapes) == is_tuned


class TestMemory:
    SETTINGS = ON_GPU | {"training.steps": 4, "training.batch_size": 8, "validation_loss": {"batch_size": 16}}

    @pytest.fixture(scope="class")
    def by_hand(self, shapes, tmp_path_factory):
        """A run that takes 4 images at a time, and room for that with a tenth to spare."""
        from tests.support.jobs import tiny_job

        job = tiny_job(shapes, tmp_path_factory.mktemp("by-hand"), self.SETTINGS | {"training.accumulate": 2})
        gpu, _ = pretending(lambda: raydet.train(job))
        return job.folder, int(1.2 * gpu.bytes.peak)

    def test_auto_finds_the_largest_piece_leaves_no_trace_and_is_kept_on_resume(self, tiny, by_hand):
        job = tiny(self.SETTINGS | {"hooks": [hook("Signal", step=2, name="SIGINT")]})
        with pytest.raises(KeyboardInterrupt):
            pretending(lambda: raydet.train(job), memory=by_hand[1])
        assert json.loads(Path(job.folder, "memory.json").read_text())["images"] == 4
        pretending(lambda: raydet.train(job))  # all 8 would fit now
        assert differing(job.folder, by_hand[0]) == []

    def test_running_out_later_saves_halves_and_goes_on_with_the_same_batches(self, tiny, by_hand):
        hooks = [{"target": f"{HERE}:Squeeze", "memory": by_hand[1]}]
        job = tiny(self.SETTINGS | {"hooks": hooks, "checkpoint.keep": 5})
        pretending(lambda: raydet.train(job))
        assert [path.name[:13] for path in sorted(Path(job.folder).glob("checkpoints/step*"))] == [
            "step-00000002",
            "step-00000004",
        ]
        same = tiny(self.SETTINGS | {"name": "same", "hooks": [hook("Signal", step=1, name="SIGINT")]})
        with pytest.raises(KeyboardInterrupt):
            pretending(lambda: raydet.train(same))
        pretending(lambda: raydet.train(tiny(self.SETTINGS | {"name": "same", "training.accumulate": 2})))
        assert differing(job.folder, same.folder) == []

    def test_several_ranks_start_again_with_half_the_piece(self, tiny, by_hand):
        hooks = [{"target": f"{HERE}:Squeeze", "memory": int(1.1 * by_hand[1])}]
        job = tiny(self.SETTINGS | {"training.batch_size": 16, "hooks": hooks, "checkpoint.every": 2})
        with pytest.raises(NeedsSmallerMicroBatches) as raised:
            on_two_ranks(job)
        assert would_repeat(raised.value, 0) is None  # so the workers are restarted
        on_two_ranks(job)
        assert raydet.RunResult.read(job.folder).step == 4

    def test_validation_and_scoring_split_a_batch_that_does_not_fit(self, tiny, shapes):
        many = {"data.val": [{"path": str(shapes / "studio_train.json")}], "evaluation.batch_size": 16}
        settings = self.SETTINGS | many | {"training.batch_size": 1, "training.steps": 1}
        alone, _ = pretending(
            lambda: raydet.train(tiny(ON_GPU | {"training.batch_size": 1, "data.val": [], "name": "a"}))
        )
        roomy, _ = pretending(lambda: raydet.train(tiny(settings | {"name": "roomy"})))
        assert roomy.bytes.peak > 1.2 * alone.bytes.peak
        pretending(lambda: raydet.train(tiny(settings)), memory=int(1.2 * alone.bytes.peak))
        losses = [column(f"runs/{name}", "total_val_loss")[1] for name in ("run", "roomy")]
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)

    def test_an_image_that_cannot_fit_is_said_before_the_first_step(self, tiny, by_hand):
        with pytest.raises(TrainingError, match="Even one image"):
            large = {"model.overrides.INPUT.MIN_SIZE_TRAIN": [96, 400]}
            pretending(lambda: raydet.train(tiny(self.SETTINGS | large)), memory=by_hand[1])
