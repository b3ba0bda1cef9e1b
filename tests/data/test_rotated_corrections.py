"""An audit's decisions on rotated boxes."""

import json
import math
from pathlib import Path

import pytest

from raydet import InputError
from raydet.data.corrections.decisions import Decision
from raydet.data.datasets import load
from raydet.data.requirements import DataRequirements
from raydet.data.writers.from_records import labelled_image
from raydet.job.schema import Data
from tests.support.bars import polygon, write_bars

ROTATED = DataRequirements(("bbox", "obb"))
LABEL = [20, 20, 30, 8, 0.5]
# Side by side, without touching. The upright boxes around them have an IoU of 0.6.
SHIPS = [[60, 60, 50, 6, math.pi / 4], [65, 55, 50, 6, math.pi / 4]]


def upright(box):
    left, top, right, bottom = polygon(box).bounds
    return [left, top, right - left, bottom - top]


def missing(box):
    return {"kind": "missing", "bbox": upright(box), "suggested_bbox": upright(box), "suggested_obb": box}


def corrected(labels, *decisions, needs=ROTATED, beside=()):
    entry = write_bars("set", [[("bar", box) for box in labels]])
    common = {"decision": "accept", "file_name": str(Path("set/0.png").absolute()), "suggested": "bar"}
    Path("decisions.json").write_text(json.dumps([common | decision for decision in decisions]))
    return load(Data.model_validate({"train": [*beside, entry], "corrections": ["decisions.json"]}), needs).train


@pytest.mark.parametrize("drawn_since", [[], SHIPS[:1], SHIPS[1:]])
def test_two_slanting_neighbours_that_are_missing_are_both_added_once(drawn_since):
    (record,) = corrected([LABEL, *drawn_since], *map(missing, SHIPS))
    assert sorted(item["obb"][0] for item in record["annotations"]) == pytest.approx([20, 60, 65])


def test_rejecting_one_of_them_says_nothing_of_the_other():
    one, other = (Decision("reject", file_name="0.png", suggested="bar", **missing(box)) for box in SHIPS)
    assert (one.is_about(one), one.is_about(other)) == (True, False)


def bad_box(**suggestion):
    return {"kind": "bad_box", "labelled_as": "bar", "bbox": upright(LABEL), **suggestion}


@pytest.mark.parametrize("needs", [ROTATED, DataRequirements()])
def test_a_turned_label_is_written_for_a_labelling_tool(needs):
    mirrored = [20, 20, 30, 8, -0.5]
    records = corrected([LABEL], bad_box(suggested_bbox=upright(mirrored), suggested_obb=mirrored), needs=needs)
    (item,) = labelled_image(records, 0, [1]).objects
    assert [*item["bbox"], item["attributes"]["rotation"]] == pytest.approx([5, 16, 30, 8, 360 - math.degrees(0.5)])


def test_an_upright_models_correction_leaves_an_object_only_its_box():
    records = corrected([LABEL, SHIPS[0]], bad_box(suggested_bbox=[4, 9, 32, 22]))
    assert "obb" not in records[0]["annotations"][0]
    item, _ = labelled_image(records, 0, [1]).objects
    assert (item["bbox"], item["attributes"]) == ([4, 9, 32, 22], {})


def test_a_set_of_upright_boxes_gets_the_upright_box():
    rotated_set = write_bars("rotated", [[("bar", LABEL)]])
    (_, record) = corrected([[*LABEL[:4], 0]], missing(SHIPS[0]), beside=[rotated_set])
    assert [item.get("obb") for item in record["annotations"]] == [None, None]
    assert record["annotations"][1]["bbox"] == pytest.approx(upright(SHIPS[0]))


def test_a_rotated_box_without_area_is_refused():
    with pytest.raises(InputError, match="decision 1 has a `suggested_obb` with no area"):
        corrected([LABEL], missing(SHIPS[0]) | {"suggested_obb": [60, 60, 50, 0, 0]})
