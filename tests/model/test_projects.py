"""What a project's own train_net.py would do is done, or is named before the first step."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from detectron2.engine import SimpleTrainer
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import update_bn_stats

import raydet
from raydet import InputError
from raydet.data.loader import TrainLoader
from raydet.engine.hooks import ValidationLossHook
from raydet.run.dry_run import dry_run
from raydet.run.resolve import Resolver
from tests.support.jobs import column, differing, hook, weights
from tests.support.ranks import train_on_ranks

CPU = torch.device("cpu")
MINE = "tests.support.project"
PROJECT = {"imports": [MINE], "model.setup": [f"{MINE}:add_model_config", f"{MINE}:add_ema_config"]}
WITH_TRAINER = PROJECT | {"model.trainer": f"{MINE}:Trainer", "training.log_every": 1}
AS_STOCK = {"training.channels_last": False, "training.batched_losses": False}
MASKS_ONLY = PROJECT | {"model.overrides.MODEL.META_ARCHITECTURE": "MasksOnly"}


@pytest.fixture(scope="module")
def by_class(workspace):
    """A run with the project's trainer class, and with a setting that its hooks read and one that nothing does."""
    unused = {"model.overrides.MODEL_EMA.ENABLED": True, "model.overrides.INPUT.CUSTOM_AUG": "crop"}
    with workspace() as tiny, redirect_stdout(io.StringIO()) as printed:
        result = raydet.train(tiny(WITH_TRAINER | unused))
    said_first = printed.getvalue().partition("Training on")[0]
    return SimpleNamespace(folder=result.folder, metrics=result.metrics, said_first=said_first)


def test_a_trainer_class_builds_the_model(by_class):
    assert "built_by_the_project" in weights(by_class.folder)


def test_a_trainer_class_builds_the_optimizer(by_class):
    (state,) = Path(by_class.folder).glob("checkpoints/*/state.pt")
    assert "square_avg" in torch.load(state)["optimizer"]["state"][0]  # which is RMSprop's


def test_a_trainer_class_builds_the_schedule(by_class):
    assert list(column(by_class.folder, "lr").values()) == [0.003] * 3 + [0.0015] * 3 + [0.00075] * 2


def test_the_train_loader_of_a_trainer_class_gives_the_mapper(by_class):
    assert by_class.metrics["size"] == [64, 64]


def test_the_test_loader_and_evaluator_of_a_trainer_class_score_in_training_and_later(by_class):
    assert by_class.metrics["mine/width"] == 32
    assert raydet.evaluate(by_class.folder)["mine/width"] == 32


def test_the_test_loader_of_a_trainer_class_sizes_the_images_of_a_loaded_model(by_class, shapes):
    predictor = raydet.load_model(by_class.folder)
    widths = []
    predictor.model.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0][0]["image"].shape[-1]))
    predictor(shapes / "images/field_val_000.png")
    assert widths == [32]


def test_only_the_settings_that_nothing_reads_are_named_as_such(by_class):
    (unread,) = (line for line in by_class.said_first.splitlines() if "nothing reads" in line)
    assert "INPUT.CUSTOM_AUG" in unread
    assert "OUT_CHANNELS" not in unread and "MODEL_EMA" not in unread


def test_a_key_of_the_job_wins_over_the_class_and_a_train_mapper_never_scores(tiny):
    mapper = {"target": f"{MINE}:resizing_to", "side": 160}
    own = {"training.optimizer": "sgd", "training.scheduler": f"{MINE}:falling", "data.train_mapper": mapper}
    result = raydet.train(tiny(WITH_TRAINER | own | {"training.steps": 4}))
    assert list(column(result.folder, "lr").values()) == pytest.approx([0.003, 0.00225, 0.0015, 0.00075])
    assert (result.metrics["size"], result.metrics["mine/width"]) == ([160, 160], 32)
    scored = {"data.test_mapper": mapper, "evaluation.evaluator": f"{MINE}:widths", "training.steps": 2, "name": "b"}
    metrics = raydet.train(tiny(scored)).metrics
    assert (metrics["size"], metrics["mine/width"]) == ([96, 96], 160)


@pytest.mark.parametrize("overrides", [WITH_TRAINER, {"training.scheduler": f"{MINE}:one_cycle"}])
def test_a_torch_schedule_is_exact_on_resume(tiny, overrides):
    whole = raydet.train(tiny(overrides | {"name": "whole"}))
    job = tiny(overrides | {"hooks": [hook("Signal", step=3, name="SIGINT")]})
    with pytest.raises(KeyboardInterrupt):
        raydet.train(job)
    assert differing(whole.folder, raydet.train(job).folder) == []


@pytest.mark.parametrize("zero_boxes", [False, True])
def test_a_model_that_returns_only_masks_is_scored_reported_and_used(tiny, shapes, zero_boxes):
    result = raydet.train(tiny(MASKS_ONLY | {"model.overrides.MODEL.MINE.ZERO_BOXES": zero_boxes}))
    assert result.best.metric == "segm/AP"
    assert not [name for name in result.metrics if name.startswith("bbox/")]
    assert weights(result.folder)["head.bias"].shape == (4,)
    assert "Confusion" in Path(result.folder, "report.html").read_text()
    found = raydet.load_model(result.folder)(shapes / "images/field_val_000.png")["instances"]
    assert found.pred_boxes.tensor.tolist() == [[0, 0, 64, 128]] * 4


@pytest.mark.parametrize(("outputs", "message"), [(80, "its head is wrong"), (2, "a training step fails")])
def test_a_head_that_does_not_fit_the_data_is_refused(tiny, outputs, message):
    with pytest.raises(InputError, match=message):
        raydet.train(tiny(MASKS_ONLY | {"model.overrides.MODEL.MINE.OUTPUTS": outputs}))
    assert not Path("runs/run").exists()


def test_a_model_that_the_driver_cannot_run_is_tried_on_the_workers_and_leaves_no_trace(tiny):
    job = tiny(PROJECT | {"model.overrides.MODEL.META_ARCHITECTURE": "NeedsAGroup", "training.precision": "fp32"})
    assert dry_run(Resolver()(job)).traits.needs_workers
    plain = tiny({"name": "plain", "training.precision": "fp32"} | AS_STOCK)
    assert differing(train_on_ranks(job, 2), train_on_ranks(plain, 2)) == []


def test_reentrant_gradient_checkpoints_train_on_two_ranks_as_the_plain_model_does(tiny):
    settings = {"training": {"steps": 2, "batch_size": 4, "optimizer": "sgd", "precision": "fp32"}}
    job = tiny(PROJECT | settings | {"model.overrides.MODEL.META_ARCHITECTURE": "Checkpointed"})
    ours, plain = (weights(train_on_ranks(own, 2)) for own in (job, tiny(settings | {"name": "plain"})))
    torch.testing.assert_close(ours, plain, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "amp", "precision"),
    [(MASKS_ONLY, None, "fp32"), (MASKS_ONLY, True, "bf16"), ({}, None, "bf16"), ({}, False, "fp32")],
)
def test_auto_precision_follows_amp_for_a_model_that_we_do_not_know(tiny, monkeypatch, overrides, amp, precision):
    monkeypatch.setattr("raydet.utils.private.cpu_has_bf16", lambda: True)
    builder = Resolver()(tiny(overrides | ({} if amp is None else {"model.overrides.SOLVER.AMP.ENABLED": amp}))).builder
    assert builder.precision(builder.build_model(CPU), CPU) == precision


def test_the_configs_seed_optimizer_and_backbone_rate_are_honoured(tiny):
    settings = {"SEED": 7, "SOLVER": {"OPTIMIZER": "ADAMW", "BACKBONE_MULTIPLIER": 0.1}}
    model = {"config": "COCO-Detection/retinanet_R_50_FPN_1x.yaml", "weights": "none", "overrides": settings}
    resolved = Resolver()(tiny({"model": model}))
    assert (resolved.job.seed, Resolver()(tiny({"model": model, "seed": 0})).job.seed) == (7, 0)
    built = resolved.builder.build_model(CPU)
    optimizer = resolved.builder.build_optimizer(built)
    rates = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
    assert isinstance(optimizer, torch.optim.AdamW)
    assert (rates[built.backbone.fpn_output3.weight], rates[built.head.cls_score.weight]) == (0.001, 0.01)


def test_a_lazy_configs_seed_evaluator_and_warm_up_are_honoured_and_its_other_keys_named(tiny):
    Path("mine.py").write_text(
        "from detectron2 import model_zoo\n"
        "from detectron2.config import LazyCall as L\n"
        f"from {MINE} import Widths\n"
        "globals().update(model_zoo.get_config('COCO-Detection/retinanet_R_50_FPN_1x.py'))\n"
        "dataloader.evaluator = L(Widths)()\n"
        "for side in (dataloader.train, dataloader.test): side.mapper.augmentations = []\n"
        "train.seed, train.model_ema = 5, dict(enabled=True)\n"
    )
    own = {
        "model": {"config": "mine.py", "weights": "none"},
        "evaluation.best": {"metric": "mine/width", "mode": "max"},
    }
    resolved = Resolver()(tiny(own | {"training.steps": 400}))
    notes = dry_run(resolved).notes
    assert (resolved.job.seed, resolved.traits.has_evaluator) == (5, True)
    (note,) = notes
    assert note.endswith("no effect: train.model_ema.enabled. For train.model_ema, set the job's training.ema.")
    schedule = resolved.builder.build_schedule(torch.optim.SGD([torch.zeros(1)], 1.0))
    schedule.last_epoch = 20
    assert schedule.get_lr() == pytest.approx([0.5], abs=0.01)  # halfway through a tenth of the run


def test_precise_batchnorm_gives_fvcores_statistics_and_leaves_training_alone(tiny):
    settings = {"training.precision": "fp32", "evaluation.schedule.every": 3}
    plain = raydet.train(tiny(settings | {"name": "plain"}))
    job = tiny(settings | {"model.overrides.TEST.PRECISE_BN": {"ENABLED": True, "NUM_ITER": 3}})
    result, resolved = raydet.train(job), Resolver()(job)
    assert {name.rpartition(".")[2] for name in differing(plain.folder, result.folder)} == {
        *("running_mean", "running_var", "num_batches_tracked")
    }
    model = resolved.builder.build_model(CPU)
    model.load_state_dict(weights(plain.folder))
    with EventStorage():
        update_bn_stats(model, iter(TrainLoader(resolved.datasets.train, resolved.builder.mapper(True), 4)), 3)
    name = "backbone.fpn_output3.norm.running_mean"
    torch.testing.assert_close(weights(result.folder)[name], model.state_dict()[name], atol=1e-4, rtol=1e-3)


def test_test_time_augmentation_is_scored_at_the_end_or_named(tiny, capsys):
    augmented = {"model.overrides.TEST.AUG": {"ENABLED": True, "MIN_SIZES": [64]}, "evaluation.schedule.every": 4}
    result = raydet.train(tiny(augmented | {"model.config": "raydet/faster_rcnn_r18"}))
    assert (list(column(result.folder, "bbox/AP")), list(column(result.folder, "bbox_TTA/AP"))) == ([4, 8], [8])
    raydet.train(tiny(augmented | {"name": "dense", "training.steps": 1}))
    assert "TEST.AUG is not used" in capsys.readouterr().out


@pytest.mark.parametrize("config", ["raydet/retinanet_r18", "COCO-Detection/fcos_R_50_FPN_1x.py"])
def test_the_validation_loss_is_on_the_training_losss_scale_at_any_batch_size(tiny, config):
    lazy = {"model": {"config": config, "weights": "none"}} if config.endswith(".py") else {}
    resolved = Resolver()(tiny(lazy | {"data.limit": 4}))
    builder, records = resolved.builder, resolved.datasets.train
    if lazy:
        builder.cfg.model.backbone.bottom_up.stages.norm = "GN"
        builder.cfg.dataloader.test.mapper.augmentations = []
    model, mapper = builder.ready_model(None, CPU, "fp32"), builder.validation_mapper()

    def measured(batch_size):
        measuring, trainer = ValidationLossHook(records, mapper, batch_size=batch_size), SimpleTrainer(model, [], None)
        trainer.register_hooks([measuring])
        with EventStorage() as trainer.storage:
            return measuring.measure()["total_val_loss"]

    values = [measured(size) for size in (1, 3, 8)]
    assert values == pytest.approx([values[0]] * 3, rel=0.02)
    with EventStorage() as storage, torch.no_grad():
        batch = [mapper(record) for record in records]
        model.train()
        for module in model.modules():
            module.training = not hasattr(module, "running_mean")
        model(batch)
        model.loss_normalizer = storage.latest()["num_pos_anchors"][0] * len(batch)  # where its average settles
        assert float(sum(model(batch).values())) == pytest.approx(values[0], rel=0.01)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.trainer": "json:loads"}, "not a class that has build_model"),
        ({"model.overrides.SOLVER.OPTIMIZER": "LION"}, "raydet builds SGD, ADAM, ADAMW and MUON"),
        ({"model.weights": "zoo"}, "the zoo has no trained checkpoint"),
        ({"evaluation.evaluator": "detectron2.evaluation:COCOEvaluator"}, r"called as f\(cfg, dataset_name\)"),
        ({"evaluation": {"evaluator": f"{MINE}:widths", "best": {"metric": "mine/wdth"}}}, "Did you mean 'mine/width'"),
        ({"hooks": [hook("Scores", by_step=[])], "evaluation.best.metric": "scoer"}, "Set evaluation.best.mode"),
        ({"loggers": ["tensorbord"]}, "Did you mean 'tensorboard'"),
    ],
)
def test_a_mistake_in_a_projects_job_is_refused_before_the_first_step(tiny, overrides, message):
    with pytest.raises(InputError, match=message):
        raydet.train(tiny(overrides))
    assert not Path("runs/run").exists()
