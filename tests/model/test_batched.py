"""The batched losses against detectron2's own, on the same weights and the same draws."""

import copy
import math
import warnings
from pathlib import Path

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, pairwise_iou
from detectron2.utils.events import EventStorage
from hypothesis import given
from hypothesis import strategies as st

import raydet
from benchmarks.waits import count_step
from raydet import InputError
from raydet.data.loader import Request, load_batches
from raydet.model.losses import matching, rpn
from raydet.model.losses.batch import Batch
from raydet.model.losses.convert import batched_class, use_batched_losses
from raydet.model.losses.scalars import put_pending
from raydet.model.speed import gpu, tuning
from raydet.run.dry_run import dry_run
from raydet.run.resolve import Resolver
from raydet.utils import private
from tests.model.test_families import LAZY_RESIZE, SMALL
from tests.support.jobs import TINY_MODEL, column, differing, hook
from tests.support.ranks import train_on_ranks

CPU = torch.device("cpu")
SIZES = {"INPUT.MIN_SIZE_TRAIN": [64, 80, 96]}
FCOS = {**LAZY_RESIZE, "model.pixel_std": [57.0] * 3, "model.backbone.bottom_up.stages.norm": "GN"}
MODELS = {
    "retinanet": ("raydet/retinanet_r18", TINY_MODEL | SIZES),
    "zoo retinanet": ("COCO-Detection/retinanet_R_50_FPN_1x.yaml", SMALL | SIZES),
    "fcos": ("COCO-Detection/fcos_R_50_FPN_1x.py", FCOS),
    "faster": ("raydet/faster_rcnn_r18", TINY_MODEL | SIZES | {"MODEL.RPN.BOUNDARY_THRESH": 8}),
    "mask": ("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml", SMALL | SIZES),
    "bit masks": ("raydet/mask_rcnn_r18", TINY_MODEL | {"INPUT.MASK_FORMAT": "bitmask"}),
    "cascade": ("Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml", SMALL),
}


def both_models(tiny, name, images=4, gpus=0, **overrides):
    config, settings = MODELS[name]
    resolved = Resolver()(tiny({"model": {"config": config, "weights": "none", "overrides": settings}, **overrides}))
    stock, ours = (resolved.builder.build_model(torch.device("cuda") if gpus else CPU).train() for _ in range(2))
    ours.__class__ = batched_class(ours)
    numbers = list(range(16 - images, 16))
    (batch,) = load_batches(resolved.datasets.train, resolved.builder.mapper(True), [Request(numbers, numbers)])
    return stock, ours, batch


def step(model, batch):
    with EventStorage() as storage:
        losses = model(copy.deepcopy(batch))
        sum(losses.values()).backward()
        put_pending(storage)
    scalars = {name: value for name, (value, _) in storage.latest().items()}
    return {name: loss.item() for name, loss in losses.items()} | scalars


@pytest.mark.parametrize("name", [*MODELS, "retinanet unlabelled", "faster unlabelled"])
def test_losses_statistics_and_gradients_equal_detectron2s(tiny, gpus, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # Both sides sample the last candidates first.
    monkeypatch.setattr(torch, "randperm", lambda count, device: torch.arange(count, device=device).flip(0))
    monkeypatch.setattr(matching, "draw_priorities", lambda like: torch.ones_like(like).cumsum(1).float())
    stock, ours, batch = both_models(tiny, name.removesuffix(" unlabelled"), gpus=gpus)
    batch[0]["instances"] = batch[0]["instances"][[0, 0, *range(len(batch[0]["instances"]))]]
    batch[0]["instances"].gt_classes[:2] = torch.tensor([2, 3])  # one box under several classes is a tie
    if name != "fcos":  # detectron2 0.6's own cannot take an empty image
        batch[1]["instances"] = batch[1]["instances"][:0]
    if name.endswith("unlabelled"):
        for model in (stock, ours):
            raydet.model.losses.unlabelled.mask_losses(model)
        for number, sample in enumerate(batch):
            sample["unlabelled_classes"] = torch.tensor([False, number < 3, number == 0, False])
    assert step(ours, batch) == pytest.approx(step(stock, batch), rel=1e-5, abs=1e-7)
    assert ours.state_dict().keys() == stock.state_dict().keys()
    expected, found = (
        torch.cat([p.grad.flatten() for p in m.parameters() if p.grad is not None]) for m in (stock, ours)
    )
    assert (found - expected).norm() < 1e-5 * expected.norm()


corner = st.integers(0, 6)
boxes = st.tuples(corner, corner, st.integers(1, 4), st.integers(1, 4)).map(
    lambda b: [*b[:2], b[0] + b[2], b[1] + b[3]]
)


@given(st.lists(st.lists(boxes, max_size=5), min_size=1, max_size=3), st.lists(boxes, min_size=1), st.integers(1, 60))
def test_matching_equals_the_matchers_however_the_objects_are_taken_in_turns(monkeypatch, images, anchors, pairs):
    monkeypatch.setattr(matching, "MOST_PAIRS", pairs)
    monkeypatch.setattr(matching, "FEWEST_PAIRS", 0)
    padded = torch.tensor([own + [[0] * 4] * (5 - len(own)) for own in images]).float()
    classes = torch.tensor([[0] * len(own) + [-1] * (5 - len(own)) for own in images])
    matcher, anchors = Matcher([0.25, 0.5], [0, -1, 1], True), torch.tensor(anchors).float()
    matched, verdicts = matching.match_by_iou(matcher, anchors, Batch(None, None, padded, classes, None))
    for image, own in enumerate(images):
        expected = matcher(pairwise_iou(Boxes(padded[image, : len(own)]), Boxes(anchors)))
        assert [matched[image].tolist(), verdicts[image].tolist()] == [part.tolist() for part in expected]


def test_sampling_is_uniform_and_fills_up_with_negatives():
    torch.manual_seed(0)
    chosen, verdicts = matching.sample(torch.tensor([[1, 1, 1, 1, 0, 0, 0, 0, 0, 0, -1]] * 3000), 4, 0.25)
    assert (torch.bincount(chosen[verdicts >= 0], minlength=11) / 3000).tolist() == pytest.approx(
        [0.25] * 4 + [0.5] * 6 + [0], abs=0.03
    )


def test_a_gpus_way_of_nms_keeps_what_a_cpus_does():
    torch.manual_seed(0)
    corners, scores = torch.rand(3, 60, 2) * 20, torch.rand(3, 60)
    kept = [rpn.surviving(torch.cat([corners, corners + 30], 2), scores, [40, 20], 0.7, way) for way in (True, False)]
    assert torch.equal(*kept)
    assert 0 < kept[0].sum() < 150


@pytest.mark.parametrize(("name", "waits"), [("retinanet", 0), ("fcos", 0), ("faster", 1), ("mask", 1)])
def test_waits_are_few_and_operators_do_not_grow_with_a_batch_of_small_images(tiny, name, waits):
    stock, ours, batch = both_models(tiny, name, 16)
    count_step(ours, batch[:2])  # the first step also makes the normaliser
    small, large = count_step(ours, batch[:2]), count_step(ours, batch)
    assert (small.waits, large.waits, large.operators) == (waits, waits, small.operators)
    assert count_step(stock, batch[:2]).waits > 5


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "most"), [("retinanet", 0), ("fcos", 0), ("faster", 5), ("mask", 5)])
def test_cuda_itself_reports_no_more_waits_than_one_and_those_of_nms(tiny, name, most):
    def waits(model):
        with warnings.catch_warnings(record=True) as seen, EventStorage():
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                sum(model(batch).values()).backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return [f"{own.filename}:{own.lineno}" for own in seen if "called a synchronizing" in str(own.message)]

    stock, ours, batch = both_models(tiny, name, gpus=1)
    waits(ours)  # the first step also makes the normaliser
    assert len(found := waits(ours)) <= most < len(waits(stock)), found


def test_one_of_detectron2s_bundled_projects_keeps_its_own_draws(tiny):
    from detectron2.projects.point_rend.mask_head import ConvFCHead

    builder = Resolver()(tiny({"model.config": "raydet/faster_rcnn_r18"})).builder
    plain, project = (builder.build_model(torch.device("cpu")) for _ in range(2))
    project.roi_heads.extra = ConvFCHead(ShapeSpec(4, 2, 2), conv_dim=4, fc_dims=[4], output_shape=(1,))
    for model in (plain, project):
        use_batched_losses(model, "auto")
    assert (type(plain).__name__, type(project).__name__) == ("BatchedRCNN", "GeneralizedRCNN")


def test_a_subclass_is_left_alone_and_the_switch_gives_detectron2s_own_step(tiny):
    stock, _, _ = both_models(tiny, "retinanet")
    stock.__class__ = type("Mine", (type(stock),), {})
    assert batched_class(stock) is None
    settings = {"name": "on", "training.batched_losses": True, "hooks": [hook("NameModel", file="on.txt")]}
    on = raydet.train(tiny(settings)).folder
    settings = {"name": "off", "training.batched_losses": False, "hooks": [hook("NameModel", file="off.txt")]}
    off = raydet.train(tiny(settings)).folder
    # The weights need not tell the two apart: in bf16 they can be equal to the last bit.
    assert (Path("on.txt").read_text(), Path("off.txt").read_text()) == ("BatchedRetinaNet", "RetinaNet")
    for name in ("total_loss", "num_pos_anchors"):
        assert column(on, name) == pytest.approx(column(off, name), rel=0.01)


@pytest.mark.parametrize("preset", ["aligned_r18", "faster_rcnn_r18"])
def test_a_compiled_multi_scale_run_has_one_graph_for_each_padded_size(tiny, preset):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    sizes = {"model.overrides.INPUT.MIN_SIZE_TRAIN": [40, 50, 60, 70, 80, 90, 100], "training.batch_size": 2}
    job = tiny({"model.config": f"raydet/{preset}", "training.compile": "eager", "training.steps": 24, **sizes})
    assert math.isfinite(raydet.train(job).metrics["total_loss"])
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (2, {})


def test_a_compiled_run_resumes_exactly_on_two_ranks(tiny):
    whole = train_on_ranks(tiny({"training.compile": "eager", "name": "whole"}), 2)
    train_on_ranks(tiny({"training.compile": "eager"}), 2, stop_at=3)
    assert differing(whole, train_on_ranks(tiny({"training.compile": "eager"}), 2)) == []
    with pytest.raises(InputError, match="needs the batched losses"):
        raydet.train(tiny({"name": "other", "training.compile": True, "training.batched_losses": False}))


def test_fused_sgd_has_clean_momentum_after_a_skipped_first_step():
    weight, scaler = torch.nn.Parameter(torch.ones(4096)), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9, fused=True)
    for slope in (math.inf, 2.0):
        optimizer.zero_grad()
        scaler.scale((weight * slope).sum()).backward()
        gpu.start_momentum(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert weight.tolist() == pytest.approx([0.8] * 4096)


def test_a_deformable_config_passes_the_driver_and_gets_contiguous_fp32(tiny, monkeypatch):
    model = {"config": "Misc/mask_rcnn_R_50_FPN_1x_dconv_c3-c5.yaml", "weights": "none"}
    resolved = Resolver()(
        tiny({"model": model | {"overrides": {"INPUT.MIN_SIZE_TRAIN": 64, "INPUT.MIN_SIZE_TEST": 64}}})
    )
    tried = dry_run(resolved)
    assert (tried.traits.needs_gpu, tried.traits.needs_workers) == (True, True)
    built = resolved.builder.build_model(CPU)
    tuning.tune(built, CPU, "bf16", channels_last=True)
    layer, seen = gpu.deformable_layers(built)[0], []
    monkeypatch.setattr(type(layer), "forward", lambda self, *inputs: seen.extend([*inputs, self.weight]))
    layer(*[torch.ones(1, 4, 3, 3, dtype=torch.bfloat16).to(memory_format=torch.channels_last)] * 2)
    assert [(tensor.dtype, tensor.is_contiguous()) for tensor in seen] == [(torch.float32, True)] * 3


def test_builds_that_do_not_suit_the_machine_are_named(tiny, monkeypatch):
    monkeypatch.setattr(gpu, "machine_has_gpu", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(InputError, match=r"the CPU build of torch\.\n.*pip install"):
        raydet.train(tiny({"scaling.gpus_per_worker": "auto"}))
    monkeypatch.setattr(torch.version, "cuda", "12.9")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpu.shutil, "which", lambda name: f"/usr/bin/{name}")
    assert "has no GPU" in gpu.check_builds("auto", has_gpu=False)[0]
    with pytest.raises(InputError, match=r"must support CUDA 12\.9"):
        gpu.check_builds(1, has_gpu=True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(private, "detectron2_has_cuda", lambda: False)
    assert "CPU build of detectron2" in gpu.check_builds(1, has_gpu=True)[0]
