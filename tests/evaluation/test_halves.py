"""A score on halves of the images, against the score of each half alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import raydet
from raydet.evaluation.evaluator import Evaluation
from raydet.evaluation.segmentation import MapScorer
from raydet.evaluation.selection import SPLITS, scores_on_halves, split_in_halves
from raydet.run.resolve import Resolver
from tests.evaluation.test_intervals import cocos_ap
from tests.support.scored import random_scene, scored


@pytest.mark.parametrize(("metric", "classes"), [("bbox/AP", [0, 1]), ("val/bbox/APr", [1]), ("bbox/AP-class 0", [0])])
def test_ap_on_a_half_is_cocos(metric, classes):
    val, rows = random_scene(np.random.default_rng(0), 20, [0.5, 0.5], [0.9, 0.6])
    halves = scores_on_halves(Evaluation({}, (scored(val, rows, ["f", "r"]),)), metric)
    expected = [cocos_ap(val, rows, half.astype(int))[classes].mean() for half in split_in_halves(np.arange(20))[:2]]
    assert halves.scores[:2] == pytest.approx(expected, abs=1e-4)
    assert len(halves.scores) == 2 * SPLITS


def test_the_gaps_between_halves_tell_how_ap_moves_on_other_images():
    random = np.random.default_rng(0)
    sets = [scored(*random_scene(random, 40, [0.5, 0.5], [0.9, 0.6])) for _ in range(60)]
    gaps = [np.diff(scores_on_halves(Evaluation({}, (item,)), "bbox/AP").scores)[::2] for item in sets]
    spread = np.std([item.box_ap.mean() for item in sets], ddof=1)
    assert np.sqrt(np.square(gaps).mean()) / 2 == pytest.approx(spread, rel=0.2)


def test_one_image_has_no_halves():
    evaluation = Evaluation({}, (scored(*random_scene(np.random.default_rng(0), 1, [1], [1])),))
    assert scores_on_halves(evaluation, "bbox/AP") is None


@pytest.mark.parametrize("metric", ["panoptic_seg/PQ", "sem_seg/mIoU"])
def test_a_label_maps_score_on_a_half_is_that_of_the_half_alone(scene_job, metric):
    resolved = Resolver()(scene_job("PanopticNet", "panoptic"))
    val = resolved.datasets.val[0]
    val = replace(val, leakage=replace(val.leakage, group=np.arange(len(val.records))))

    def scored_on(images):
        scorer = MapScorer(val, resolved.builder.data_metadata)
        for index in images:
            ids = np.roll(np.array(Image.open(scene_job.folder / f"val/pan/{index}.png"))[..., 0], index, 0)
            segments = [{"id": 1, "category_id": 2, "isthing": False}, {"id": 2, "category_id": 0, "isthing": True}]
            semantic = torch.eye(3)[np.where(ids == 1, 2, 0)].permute(2, 0, 1)
            scorer.add(index, {"panoptic_seg": (torch.tensor(ids), segments), "sem_seg": semantic})
        return scorer.finish()

    halves = scores_on_halves(Evaluation({}, (), (scored_on(range(8)),)), metric)
    expected = [scored_on(np.flatnonzero(half).tolist()).scores[metric] for half in split_in_halves(np.arange(8))[:4]]
    assert halves.scores[:4] == pytest.approx(expected)
    assert len(set(expected)) == 4


def test_a_losss_fair_score_keeps_a_low_point_that_all_images_agree_on(toy):
    """The first step takes the weights to 0, where the loss is least, and momentum then carries them on."""
    watching = {"validation_loss": {"every": 1, "batch_size": 1}, "evaluation.best.metric": "total_val_loss"}
    result = raydet.train(
        toy(watching | {"training.lr": 1, "training.steps": 3, "model.overrides.SOLVER.WARMUP_ITERS": 0})
    )
    assert result.metrics["total_val_loss"] > 1.5 * result.best.value
    assert result.fair_score == pytest.approx(result.best.value, abs=0.1 * result.metrics["total_val_loss"])
    assert (len(result.half_gaps), result.image_groups) == (SPLITS, 3)


def test_a_loss_on_images_of_one_group_has_no_halves(toy):
    watching = {"validation_loss.batch_size": 1, "evaluation.best.metric": "total_val_loss"}
    result = raydet.train(toy(watching | {"data.val.0.group_by": "(val)"}))
    assert (result.half_gaps, result.fair_score) == ([], None)
