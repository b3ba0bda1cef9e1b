"""The bit-identical promises, on real process groups with loader processes."""

import pytest
import torch

import raydet
from raydet.data.sampling.plan import draw_sizes
from tests.support.hooks import images_by_step, watched
from tests.support.jobs import ALL_FIVE, column, differing, hook, rows, weights
from tests.support.ranks import train_on_ranks


@pytest.mark.parametrize("preset", ["retinanet_r18", "faster_rcnn_r18"])
def test_validation_loss_and_the_eval_schedule_leave_the_weights_unchanged(tiny, preset):
    def run(name, overrides):
        return train_on_ranks(tiny({"model.config": f"raydet/{preset}", "name": name, **overrides}), 2)

    plain = run("plain", {})
    with_loss = run("loss", {"validation_loss": {"every": 2, "batch_size": 1}, "evaluation.schedule": {"every": 4}})
    often = run("often", {"evaluation.schedule": {"every": 3, "then": [{"at": 5, "every": 1}]}})
    assert any(name.endswith("running_mean") and value.any() for name, value in weights(plain).items())
    assert (list(column(with_loss, "total_val_loss")), list(column(often, "bbox/AP"))) == (
        [2, 4, 6, 8],
        [3, 5, 6, 7, 8],
    )
    assert differing(plain, with_loss) == differing(plain, often) == []
    assert differing(plain, run("seed", {"seed": 1}))


def test_every_rank_gets_the_broadcast_size_at_the_exact_step(tiny, tmp_path):
    sizes = {"ratio_range": [2, 5], "base": [64, 96], "interval": 2}
    job = tiny(
        {
            "random_size": sizes,
            "hooks": [hook("Watch", folder=str(tmp_path / "seen"))],
            "model.overrides.DATALOADER.NUM_WORKERS": 2,
        }
    )
    folder = train_on_ranks(job, 2)
    drawn = draw_sizes(job.random_size, job.seed, 8).tolist()
    lines = watched("seen")
    assert len(lines) == 16
    assert drawn[0] == [64, 96]
    assert len(set(map(tuple, drawn))) > 2
    assert all(line["sizes"] == [drawn[(line["step"] - 1) // 2]] * 2 for line in lines)
    assert list(column(folder, "size").values()) == drawn


def test_the_global_batches_are_the_same_on_any_number_of_workers(tiny, tmp_path):
    for size in (1, 2, 4):
        watch = [hook("Watch", folder=str(tmp_path / f"seen{size}"))]
        train_on_ranks(
            tiny(
                {**ALL_FIVE, "name": f"run{size}", "hooks": watch, "model.overrides.DATALOADER.NUM_WORKERS": 2 // size}
            ),
            size,
        )
    assert len(images_by_step("seen1")) == 8
    assert images_by_step("seen1") == images_by_step("seen2") == images_by_step("seen4")


@pytest.mark.parametrize(
    ("size", "overrides"),
    [
        (2, {"training.ema": 0.9, "training.accumulate": 2}),
        (3, {"training.batch_size": 6}),
        (2, {"model.config": "raydet/mask_rcnn_r18", "training.optimizer": "sgd"}),
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(tiny, trained, size, overrides):
    can_score = "model.config" not in overrides
    if can_score:
        overrides = overrides | {"model.weights": trained.folder}
    counters = [hook("Counter", name="ones", by=1), hook("Counter", name="tens", by=10)]
    overrides = {**ALL_FIVE, **overrides, "hooks": counters}
    whole = train_on_ranks(tiny({**overrides, "name": "whole"}), size)
    for stop_at in (1, 5, None):
        broken = train_on_ranks(tiny(overrides), size, stop_at)
    assert differing(whole, broken) == []
    assert [row["step"] for row in rows(broken)] == [1, 2, 3, 4, 5, 6, 8]
    assert (column(broken, "ones")[8], column(broken, "tens")[8]) == (8, 80)
    for name in ("total_loss", "total_val_loss", "lr", "size", *(["bbox/AP"] if can_score else [])):
        assert column(whole, name).items() <= column(broken, name).items()
    assert min(column(whole, "bbox/AP").values()) > 1 or not can_score


def test_a_run_goes_on_with_one_worker_and_with_three_on_the_same_images(tiny, tmp_path):
    def job(name):
        return tiny(
            {**ALL_FIVE, "name": name, "scaling.workers": [1, 3], "training.accumulate": 1}
            | {"hooks": [hook("Watch", folder=str(tmp_path / name))]}
        )

    train_on_ranks(job("whole"), 2)
    for size, stop_at in ((2, 3), (1, 5), (3, None)):
        train_on_ranks(job("moved"), size, stop_at)
    assert images_by_step("moved") == images_by_step("whole")
    assert {line["step"] for line in watched("moved") if line["local_rank"] == 2} == {6, 7, 8}
    assert (
        max(len(line["images"]) for line in watched("moved")) == 2
    )  # one worker accumulates, and needs no more memory


def test_uneven_shares_and_accumulation_give_the_whole_batchs_gradient(tiny):
    # With a loss that is a plain mean over images, how a batch is cut cannot matter.
    overrides = {
        "imports": ["tests.support.toy"],
        "model.overrides.MODEL.META_ARCHITECTURE": "Toy",
        "data.val": [],
        "training": {"steps": 3, "batch_size": 5, "optimizer": "sgd", "lr": 0.1, "clip_norm": 0},
    }
    whole = weights(train_on_ranks(tiny({**overrides, "name": "whole"}), 1))["scale"]
    for size, most in ((3, 3), (2, 5)):
        cut = weights(train_on_ranks(tiny({**overrides, "name": f"cut{size}", "scaling.workers": [1, most]}), size))[
            "scale"
        ]
        torch.testing.assert_close(cut, whole)
    assert not torch.allclose(whole, torch.ones(3), atol=0.01)


def test_one_checkpoint_gets_one_validation_loss_and_one_score_on_any_number_of_workers(tiny, trained):
    overrides = {
        "model.weights": trained.folder,
        "model.overrides.MODEL.RESNETS.NORM": "FrozenBN",
        "model.overrides.MODEL.FPN.NORM": "FrozenBN",
        "hooks": [hook("StandStill")],
        "training.steps": 1,
        "validation_loss": {"batch_size": 1},
        "evaluation.batch_size": 1,
    }
    one, two, four = (rows(train_on_ranks(tiny({**overrides, "name": f"run{size}"}), size))[-1] for size in (1, 2, 4))
    scored = [name for name in one if name.startswith(("bbox/", "val_", "total_val"))]
    assert one["bbox/AP"] > 5
    assert [one[name] for name in scored] == [two[name] for name in scored] == [four[name] for name in scored]


def test_precise_batch_norm_leaves_the_moving_average_alone(tiny):
    def validation_loss_at_step_4(every):
        precise = {"model.overrides.TEST.PRECISE_BN": {"ENABLED": True, "NUM_ITER": 2}}
        watched = {"name": f"every-{every}", "evaluation.schedule.every": every, "validation_loss.every": 4}
        folder = raydet.train(tiny(precise | watched | {"training.ema": 0.9, "training.steps": 5})).folder
        return next(row["total_val_loss"] for row in rows(folder) if row["step"] == 4)

    assert validation_loss_at_step_4(every=3) == validation_loss_at_step_4(every=5)
