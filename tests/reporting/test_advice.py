"""Advice suits the job that gets it, and all commands agree on which classes are rare."""

import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raydet
from raydet.api.checking import check
from raydet.api.init.choices import choose
from raydet.api.init.job_file import write_starter
from raydet.cluster.tune.default_space import default_space
from raydet.data.long_tail import rare_by_counts, rare_classes
from raydet.data.transforms.paste_rare import object_weights
from raydet.job import jobfile
from raydet.model.losses.convert import use_batched_losses
from raydet.reporting.advice import advise, before_training, for_a_slow_loader
from raydet.reporting.console import Screen
from raydet.reporting.run_settings import RunSettings
from raydet.run.resolve import Resolver
from raydet.utils import yamlio
from tests.support.jobs import TINY_MODEL, write_coco
from tests.support.scored import val_of

CAUSES = ["wrong_class", "loose_box", "duplicate", "false_alarm", "miss", "small_objects", "rare_classes", "source"]
YACS = {"MODEL.META_ARCHITECTURE": "RetinaNet", "INPUT.MIN_SIZE_TRAIN": [96], "INPUT.MIN_SIZE_TEST": 96}


def all_advice(settings):
    remedies = [remedy for cause in CAUSES for remedy in advise(cause, settings).remedies]
    return " ".join([*remedies, *before_training(settings, 0.2)])


def settings_with(overrides=(), **facts):
    job = jobfile.override(raydet.Job(model={"config": "raydet/retinanet_r18"}), overrides)
    return RunSettings(job, YACS, **{"rare_classes": ["ray"], "image_side": 2000} | facts)


def followed(advice):
    """Overrides that do all that the advice says. Any code in it that is not understood fails the test."""
    overrides = {}
    for code in re.findall("`(.*?)`", advice):
        key, _, value = code.partition(": ")
        if value:
            overrides[key] = yamlio.parse(value, code)
        elif key == "paste_rare":
            overrides["augment"] = [key]
        elif key == "training.steps":
            overrides[key] = 20
        elif "nms" in key.lower():
            overrides[f"model.overrides.{key}"] = 0.123
        elif re.search("MIN_SIZE|short_edge_length", key):
            overrides[f"model.overrides.{key}"] = [160] if "train" in key.lower() else 160
        elif "max_size" in key.lower():
            overrides[f"model.overrides.{key}"] = 999
        else:
            assert key in ("model.overrides", "augment") or key.startswith("raydet ")
    return overrides


def from_the_zoo(config):
    return {"model": {"config": config, "weights": "none"}}


@pytest.mark.parametrize(
    ("job", "can_balance"),
    [
        ({}, True),
        ({"model.config": "raydet/aligned_r18"}, True),
        ({"model.config": "raydet/mask_rcnn_r18"}, True),
        ({"model.config": "raydet/faster_rcnn_r18", "training.batched_losses": False}, False),
        (from_the_zoo("Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml"), False),
        (from_the_zoo("COCO-Detection/fcos_R_50_FPN_1x.py"), True),
        (from_the_zoo("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py"), True),
    ],
)
def test_the_job_takes_every_key_that_it_is_advised_and_is_not_advised_it_again(tiny, job, can_balance):
    resolver = Resolver()

    def advice_for(resolved):
        config = resolved.builder.config
        keys = config.settings | config.scoring_settings
        return all_advice(RunSettings(resolved.job, keys, config.traits.tasks, ["cross"], image_side=4000))

    overrides = followed(advice_for(resolver(tiny(job))))
    assert ("training.class_loss" in overrides) == can_balance
    assert {"tiling", "augment", "sampling.repeat_threshold"} <= overrides.keys()
    resolved = resolver(jobfile.override(tiny(job), overrides))
    builder = resolved.builder
    model = builder.build_model(torch.device("cpu"))
    use_batched_losses(model, resolved.job.training.batched_losses)
    builder.for_whole_images(model)
    assert builder.needs.keeps_background
    *_, last_stage = (module for module in model.modules() if hasattr(module, "test_nms_thresh"))
    assert last_stage.test_nms_thresh == 0.123
    for resize in (builder.mapper(is_train=True).augmentations.augs[0], builder.scoring_augmentations()[0]):
        assert (set(resize.short_edge_length), resize.max_size) == ({160}, 999)
    assert not re.search("class_loss|paste_rare|tiling:|background_images|repeat_threshold", advice_for(resolved))


@pytest.mark.parametrize(
    ("overrides", "facts", "words"),
    [
        ({}, {"rare_classes": []}, ["class_loss", "paste_rare", "repeat_threshold"]),
        ({}, {"has_own_loader": True}, ["paste_rare", "tiling", "INPUT.", "repeat_threshold"]),
        ({}, {"tasks": ["sem_seg"]}, ["raydet audit", "raydet label", "tiling"]),
        ({}, {"image_side": 100}, ["tiling"]),
        ({"data.mapper": "mine:mapper"}, {}, ["tiling", "INPUT."]),
        ({"imports": ["may_patch_the_losses"]}, {}, ["class_loss"]),
        ({"random_size": {}}, {}, ["MIN_SIZE_TRAIN"]),
        ({"sampling.sampler": "mine:Sampler"}, {}, ["repeat_threshold"]),
    ],
)
def test_advice_leaves_out_what_would_be_refused_or_would_do_nothing(overrides, facts, words):
    for word in words:
        assert word in all_advice(settings_with())
        assert word not in all_advice(settings_with(overrides, **facts))


def test_advice_leaves_out_what_was_measured_to_gain_nothing():
    assert not re.search("class_prior|balance: equal", all_advice(settings_with()))


def test_a_slow_loader_is_advised_the_key_that_limits_it():
    assert "scaling.workers" in for_a_slow_loader(settings_with({"scaling.workers": 0}))
    assert "cpus_per_worker" in for_a_slow_loader(settings_with())
    assert "cpus_per_worker" not in for_a_slow_loader(settings_with({"model.overrides.DATALOADER.NUM_WORKERS": 1}))


def test_a_rare_class_has_few_boxes_in_few_images():
    # The first set has the counts of the aquarium photos, and the second those of the blood smears.
    names = ["fish", "jellyfish", "penguin", "puffin", "shark", "starfish", "stingray"]
    boxes, images = [1961, 385, 330, 175, 259, 78, 136], [240, 32, 47, 45, 134, 37, 91]
    assert rare_by_counts(names, boxes, images, 447) == ["starfish", "stingray", "puffin"]
    assert rare_by_counts(["WBC", "RBC", "Platelets"], [214, 2382, 209], [204, 197, 117], 205) == []


@given(st.lists(st.tuples(st.integers(1, 12), st.sampled_from([1, 2, 15])), min_size=1, max_size=5), st.integers(0, 30))
def test_init_a_sweep_the_advice_and_paste_rare_agree_on_rare_classes(classes, empty_images):
    """Each class is in so many of the images, with so many boxes in each."""
    objects = [[] for _ in range(12)]
    for label, (images, boxes) in enumerate(classes):
        for image in objects[:images]:
            image += [(label, [0, 0, 30, 30])] * boxes
    names = [f"class {label}" for label in range(len(classes))]
    train = val_of(objects + [[]] * empty_images, names).records
    rare = rare_classes(train)
    assert rare == rare_classes(val_of(objects, names).records)
    settings = settings_with(rare_classes=rare)
    assert ("paste_rare" in choose(train, 0)[0]) == bool(rare)
    assert ("augment" in default_space(settings.job, train, True)) == bool(rare)
    assert ("paste_rare" in all_advice(settings)) == bool(rare)
    assert all(object_weights(train.boxes_per_class())[names.index(name)] > 0 for name in rare)


@pytest.mark.parametrize(("fish", "said"), [(10, "Rare classes: ray."), (1, "No class is rare.")])
def test_check_names_the_classes_for_which_init_turns_on_paste_rare(fish, said, capsys):
    # No class is in far fewer images than the median class, so no repeat threshold is suggested.
    school = [("fish", (4 * place, 2, 4, 9)) for place in range(fish)]
    objects = [[*school, (name, (5, 20, 15, 15))] for name in ("ray", "ray", "eel", "eel", "eel")] + [school]
    write_coco("data/train.json", objects)
    write_coco("data/val.json", objects[:3], size=(44, 60))
    write_starter("data", Path("job.yaml"), [], print)
    small = {"model.overrides": TINY_MODEL, "model.weights": "none", "data.near_duplicates": "ignore"}
    found = check("job.yaml", small, None)
    Screen().check(found)
    assert said in capsys.readouterr().out
    assert ("paste_rare" in Path("job.yaml").read_text()) == bool(found["rare_classes"])
    assert found["advice"] == []
