"""The class loss and the matching in little memory, and losses that do not depend on how a batch is cut up."""

from functools import partial

import pytest
import torch
from detectron2.engine import HookBase
from detectron2.utils import comm
from fvcore.nn import sigmoid_focal_loss
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import BatchNormAct2d
from torch import nn

import raydet
from benchmarks.live_bytes import NewTensors
from raydet import InputError
from raydet.model.architectures import shared_norm
from raydet.model.architectures.aligned import quality_focal_loss
from raydet.model.losses import class_loss as pieces
from raydet.model.losses.class_loss import FocalLoss, class_loss
from raydet.model.speed import gpu
from tests.model.test_hub_models import small_job
from tests.support.jobs import column, weights
from tests.support.ranks import on_ranks, train_on_ranks

LOSSES = [
    FocalLoss(partial(sigmoid_focal_loss, alpha=0.25, gamma=2), 0.75, 2),
    FocalLoss(partial(sigmoid_focal_loss, alpha=-1, gamma=1.5), 1, 1.5),
    FocalLoss(partial(sigmoid_focal_loss, alpha=0.5, gamma=0), 0.5, 0),
    FocalLoss(quality_focal_loss, 1, 2),
]


@given(st.integers(0, 10**6), st.sampled_from(LOSSES), st.integers(1, 5), st.sampled_from([7, 10**6]))
def test_the_class_loss_in_pieces_equals_the_dense_one(seed, loss, classes, smallest):
    torch.manual_seed(seed)
    logits, labels = (4 * torch.randn(2, 11, classes)).requires_grad_(), torch.randint(-1, classes + 1, (2, 11))
    quality, unlabelled = torch.rand(2, 11), torch.rand(2, classes) < 0.3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "SMALLEST_PIECE", smallest)
        ours = class_loss(loss, logits, labels, quality, unlabelled)
        (gradient,) = torch.autograd.grad(3 * ours, logits)
    exact = logits.detach().double().requires_grad_()
    targets = (labels[..., None] == torch.arange(classes)) * quality[..., None].double()
    counts = (labels[..., None] >= 0) & ~((labels[..., None] == classes) & unlabelled[:, None])
    dense = (loss.elementwise(exact, targets) * counts).sum()
    torch.testing.assert_close(ours, dense.float(), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(gradient, torch.autograd.grad(3 * dense, exact)[0].float(), atol=1e-5, rtol=1e-5)


def test_the_class_loss_holds_under_ten_bytes_for_each_logit(monkeypatch):
    monkeypatch.setattr(pieces, "SMALLEST_PIECE", 1)
    labels = torch.randint(-1, 301, (2, 320))
    with NewTensors() as new:
        logits = torch.zeros(2, 320, 300, requires_grad=True)
        class_loss(LOSSES[0], logits, labels).backward()
    assert 8 < new.bytes.peak / logits.numel() < 10


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, BatchNormAct2d])
def test_shared_batchnorm_on_uneven_ranks_equals_one_large_batch(kind):
    def step(rows, shared):
        torch.manual_seed(0)
        norm, images, weighting = kind(3), 2 * torch.randn(3, 3, 4, 5) + 5, torch.randn(3, 3, 4, 5)
        nn.init.normal_(norm.weight)
        shared_norm.share_statistics(norm, shared)
        images = images[rows].requires_grad_()
        (norm(images) * weighting[rows]).sum().backward()
        return [part.tolist() for part in (images.grad, norm.weight.grad, norm.running_mean, norm.running_var)]

    first, second = on_ranks(2, lambda: step([slice(1), slice(1, 3)][comm.get_rank()], True))
    joined = [first[0] + second[0], (torch.tensor(first[1]) + torch.tensor(second[1])).tolist(), *second[2:]]
    torch.testing.assert_close(joined, step(slice(3), False), atol=1e-5, rtol=1e-4)


def test_a_presets_statistics_are_those_of_the_whole_batch_on_more_workers_than_it_suits(tiny):
    settings = {"training": {"steps": 1, "batch_size": 2, "precision": "fp32"}, "data.val": []}
    name = "backbone.fpn_output3.norm.running_var"
    one, two = (weights(train_on_ranks(tiny(settings | {"name": f"on-{size}"}), size))[name] for size in (1, 2))
    torch.testing.assert_close(one, two, atol=1e-4, rtol=1e-4)


def test_an_elastic_job_on_few_workers_does_not_take_one_image_at_a_time(tiny):
    settings = {"training": {"steps": 1, "batch_size": 8}, "data.val": [], "scaling.workers": [2, 8]}
    assert weights(train_on_ranks(tiny(settings), 2))["backbone.fpn_output3.norm.num_batches_tracked"] == 1


class WithoutChance(HookBase):
    """So that an image's loss does not depend on what shares its pass."""

    def before_step(self):
        for module in self.trainer.model.modules():
            module.training = not isinstance(module, nn.Dropout | nn.BatchNorm2d) and module.training
            if hasattr(config := getattr(module, "config", None), "num_denoising"):
                config.num_denoising = 0


def test_a_detrs_loss_is_the_same_on_one_worker_and_on_two(tiny, shapes, tmp_path):
    settings = {"training.steps": 1, "training.precision": "fp32", "data.val": []}
    settings["hooks"] = ["tests.model.test_memory_and_workers:WithoutChance"]
    jobs = [small_job(tiny, shapes, tmp_path, "rt_detr", name=f"on-{size}", **settings) for size in (1, 2)]
    one, two = (column(train_on_ranks(job, size), "total_loss")[1] for size, job in enumerate(jobs, 1))
    assert one == pytest.approx(two, rel=1e-4)


class Thaw(HookBase):
    def before_step(self):
        self.trainer.model.backbone.requires_grad_(self.trainer.iter >= 2)


def test_fused_sgd_takes_a_parameter_whose_first_gradient_comes_late(tiny):
    settings = {"training.optimizer": "sgd", "hooks": ["tests.model.test_memory_and_workers:Thaw"], "data.val": []}
    early, late = (raydet.train(tiny(settings | {"training.steps": steps, "name": f"to-{steps}"})) for steps in (2, 3))
    name = "backbone.fpn_output3.weight"
    assert not torch.equal(weights(early.folder)[name], weights(late.folder)[name])


def test_compiling_with_no_compiler_is_refused_before_the_first_step(tiny, monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", ("no-such-compiler",))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "compiled")
    with pytest.raises(InputError, match=r"Install a C\+\+ compiler"):
        raydet.train(tiny({"training.compile": True}))


@pytest.mark.skipif(not hasattr(torch.backends.cuda.matmul, "fp32_precision"), reason="torch has it from 2.9 on")
@pytest.mark.parametrize(("chosen", "inside"), [("none", "tf32"), ("ieee", "ieee"), ("tf32", "tf32")])
def test_a_projects_own_fp32_precision_is_left_alone(request, chosen, inside):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = chosen
    with gpu.fast_kernels(tf32=True, autotune=False):
        assert matmul.fp32_precision == inside
    assert matmul.fp32_precision == chosen
