from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from detectron2.data import DatasetMapper

from raydet.model.architectures.timm_backbone import TimmBackbone
from raydet.run.dry_run import dry_run
from raydet.run.resolve import Resolver
from raydet.store.weights import deserialise
from raydet.utils.seeds import seeded
from tests.support.jobs import shared, weights

CPU = torch.device("cpu")


def starting_weights(job):
    tried = dry_run(Resolver()(job))
    return deserialise(tried.weights), [note for note in tried.notes if "nothing reads" not in note]


def test_steps_scale_warm_up_and_decay(tiny):
    model = {"config": "COCO-Detection/retinanet_R_50_FPN_1x.yaml"}
    solver = Resolver()(tiny({"model": model, "training.steps": 900})).builder.cfg.SOLVER
    assert (solver.WARMUP_ITERS, solver.STEPS, solver.MAX_ITER) == (90, (600, 800), 900)
    chosen = tiny({"model": model | {"overrides": {"SOLVER.STEPS": [700]}}, "training.steps": 900})
    assert Resolver()(chosen).builder.cfg.SOLVER.STEPS == (700,)


def test_what_a_job_leaves_unset_comes_from_the_config(tiny):
    settings = {"DATALOADER.BALANCE_DATASETS": True}
    job = Resolver()(
        tiny(
            {
                "model": {"config": "LVISv1-InstanceSegmentation/mask_rcnn_R_50_FPN_1x", "overrides": settings},
                "training": {},
            }
        )
    ).job
    assert (job.training.steps, job.training.batch_size, job.training.lr) == (180000, 16, 0.02)
    assert (job.sampling.repeat_threshold, job.sampling.balance) == (0.001, True)


def test_a_lazy_configs_sampler_is_the_default_for_sampling(tiny):
    Path("mine.py").write_text(
        "from detectron2 import model_zoo\n"
        "from detectron2.config import LazyCall as L\n"
        "from detectron2.data.samplers import RepeatFactorTrainingSampler as S\n"
        "globals().update(model_zoo.get_config('COCO-Detection/retinanet_R_50_FPN_1x.py'))\n"
        "factors = L(S.repeat_factors_from_category_frequency)(dataset_dicts=[], repeat_thresh=0.25)\n"
        "dataloader.train.sampler = L(S)(repeat_factors=factors)\n"
    )
    assert Resolver()(tiny({"model": {"config": "mine.py"}})).job.sampling.repeat_threshold == 0.25


def test_a_preset_starts_from_timms_weights(tiny):
    try:
        theirs = timm.create_model("resnet18.tv_in1k", pretrained=True).state_dict()
    except Exception as error:
        pytest.skip(f"timm's weights cannot be downloaded; `make weights` caches them ({type(error).__name__})")
    ours, _ = starting_weights(tiny({"model": {"config": "raydet/retinanet_r18"}}))
    for name in ("conv1.weight", "layer4.1.bn2.running_var"):
        assert torch.equal(ours[f"backbone.bottom_up.body.{name}"], theirs[name])


@pytest.mark.parametrize(
    "name", ["mobilenetv3_small_050", "convnext_atto", "swin_tiny_patch4_window7_224", "vit_tiny_patch16_224"]
)
def test_any_timm_model_gives_a_feature_pyramid(name):
    backbone = TimmBackbone(name, ["res3", "res4", "res5"], "BN", freeze_at=2)
    features = backbone(torch.zeros(1, 3, 64, 96))
    assert [feature.shape[1:] for feature in features.values()] == [
        (shape.channels, 64 // shape.stride, 96 // shape.stride) for shape in backbone.output_shape().values()
    ]


def test_a_runs_head_is_carried_over_by_class_name(tiny, trained):
    theirs = weights(trained.folder, "best")
    same, notes = starting_weights(tiny({"model.weights": trained.folder}))
    assert notes == []
    assert all(torch.equal(same[name], theirs[name]) for name in theirs)
    for classes in (trained.classes[::-1], [trained.classes[2], "owl"]):
        other, notes = starting_weights(tiny({"model.weights": trained.folder, "data.classes": classes}))
        by_class = other["head.cls_score.weight"].unflatten(0, (-1, len(classes)))
        before = theirs["head.cls_score.weight"].unflatten(0, (-1, 4))
        for label, name in enumerate(classes):
            kept = [old for row, old in enumerate(trained.classes) if torch.equal(by_class[:, label], before[:, row])]
            assert kept == ([] if name == "owl" else [name])
        assert ("start untrained: owl" in "".join(notes)) == ("owl" in classes)
        assert torch.equal(other["head.bbox_pred.weight"], theirs["head.bbox_pred.weight"])


def test_our_mapper_gives_what_detectron2s_does(tiny):
    resolved = Resolver()(
        tiny({"model.config": "raydet/mask_rcnn_r18", "model.overrides.INPUT.MIN_SIZE_TRAIN": [64, 80, 200]})
    )
    for seed in range(6):
        with seeded(seed):
            ours = resolved.builder.mapper(True)(resolved.datasets.train[seed])
        with seeded(seed):
            theirs = DatasetMapper(resolved.builder.cfg, True)(resolved.datasets.train[seed])
        assert ours.keys() == theirs.keys()
        assert torch.equal(ours["image"], theirs["image"])
        assert torch.equal(ours["instances"].gt_boxes.tensor, theirs["instances"].gt_boxes.tensor)
        assert np.array_equal(ours["instances"].gt_masks.polygons[0], theirs["instances"].gt_masks.polygons[0])


def test_a_jpeg_decoded_at_reduced_size_is_nearly_the_resized_image(tiny):
    resolved = Resolver()(
        tiny(
            {
                "data": {"train": [{"path": str(shared("chess/test"))}], "limit": 1},
                "model.overrides.INPUT.RANDOM_FLIP": "none",
            }
        )
    )
    ours = resolved.builder.mapper(True)(resolved.datasets.train[0])["image"]
    theirs = DatasetMapper(resolved.builder.cfg, True)(resolved.datasets.train[0])["image"]
    assert 0 < (ours.float() - theirs.float()).abs().mean() < 1


@pytest.mark.parametrize("name", ["PassesItOn", "with_another_flag", "without_a_flag", "the_mapper_itself"])
def test_evaluation_never_gets_the_training_form_of_a_users_mapper(tiny, name):
    resolved = Resolver()(tiny({"data.mapper": f"tests.support.mappers:{name}"}))
    has_labels = [
        "instances" in resolved.builder.mapper(is_train)(resolved.datasets.train[0]) for is_train in (True, False)
    ]
    assert has_labels == [True, False]
