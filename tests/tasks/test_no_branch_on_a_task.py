"""Outside `raydet/tasks`, code loops over the tasks or asks one, so that a new task needs no edit there."""

import ast
import subprocess
import sys

import pytest

from raydet.tasks import TASKS, label_map_tasks, shape_tasks
from tests.support.jobs import ROOT

# Every object has a box, so code may name the box task.
NAMES = {task.name for task in (*shape_tasks(), *label_map_tasks())}
NAMES |= {name for task in shape_tasks() for name in (task.field, task.target, task.output)}
CLASSES = {type(task).__name__ for task in TASKS.values()} - {"BoxTask"}
ROTATED = {"is_rotated", "rotated", "rotated_box", "rotated_boxes", "XYWHA_ABS", "has_rotated_layers"}
ONE_TASK = {*map(repr, NAMES), *CLASSES, *ROTATED}
KINDS = {"object_tasks", "shape_tasks", "label_map_tasks", "label_maps", "map_tasks"}

# The functions that may ask for one task.
FOR_ONE_TASK = {
    *("builder.augmenter", "lazy_builder._fitted_cfg"),  # copy_paste and detectron2's mapper have options for masks
    *("choices.choose", "choices._class_loss", "choices._has_keypoints"),  # `init` chooses a model by the labels
    *("tiles.merge", "tiled_graph.forward"),  # joining an object's shapes across tiles
    "mirror._by_kind",  # `data.mirror` names keypoints or classes
}
# Those that ask whether boxes are rotated. Such a box takes the upright one's place, unlike a mask.
FOR_ROTATED_BOXES = {
    # detectron2's own rotated models, and its form of a box
    *("builder.adapted", "records._as_detectron2_has_it", "random_tile.random_tile"),
    *("rotated_evaluators.as_expected_by", "truth_file.publish_truth"),
    *("dry_run._dry_run", "graph.__init__", "unlabelled._losses_of"),
    # which boxes are compared
    *("overlaps.in_pieces", "mistakes.find_mistakes", "audit._overlaps_with", "audit.missing_objects"),
    *("label._detect", "tile_merge.merge_boxes", "auditing._kept_detections", "audit.findings_in"),
    # an audit's findings, and the decisions on them
    *("audit._as_decision", "audit.is_rejected", "audit.without_rejected", "audit_files._as_json"),
    *("review_files._with_suggestions", "decisions._checked", "decisions.iou"),
    *("records._edit", "records._rotated_field", "records._upright_box", "records.with_labels"),
    # pictures
    *("analysis._examples", "audit_page.label_box", "audit_page.suggested_box"),
    *("wandb_overlays._as_mask", "wandb_overlays._overlaid"),
    *("choices._has_rotated_boxes", "cleaning.clean_boxes"),
}
# The functions that may ask whether a model has objects, or label maps. A new task is of one of these kinds.
FOR_A_KIND = {
    *("applying._require_applicable", "auditing._audit_sets"),  # a decision cannot change a label map
    *("datasets._relabel", "datasets._check_labels", "datasets._training_set", "fingerprint._fields"),
    *("builder.for_whole_images", "yacs_builder._class_count", "metric.check_metric", "resolve.require_objects"),
    *("evaluator._evaluate", "predicting.predict", "predictor.detections", "predictor._above", "predictor._floor_at"),
    *("lazy_builder._counts_stuff", "migrations._sem_seg_counts"),  # as `yacs_builder._class_count`
    *("advice._audit", "advice._more_labels", "run_settings.can_tile"),  # advice names only what the model takes
    "comparing._scores",  # the paired interval is of AP
}


def conditions(function):
    for node in ast.walk(function):
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            yield node.test
        elif isinstance(node, ast.comprehension):
            yield from node.ifs
        elif isinstance(node, ast.Compare | ast.BoolOp | ast.MatchValue):
            yield node


def words_in(node):
    """Its texts and names, less those of what it only loops over."""
    if isinstance(node, ast.Constant):
        yield repr(node.value)
    elif isinstance(node, ast.Name | ast.Attribute):
        yield (node.id if isinstance(node, ast.Name) else node.attr).lstrip("_")
    for child in node.ifs if isinstance(node, ast.comprehension) else ast.iter_child_nodes(node):
        yield from words_in(child)


def functions_that_branch_on(words, source):
    functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    return {item.name for item in functions if any(words & {*words_in(test)} for test in conditions(item))}


def in_the_package(words):
    files = [file for file in (ROOT / "raydet").rglob("*.py") if file.parent.name != "tasks"]
    # A reader or a writer knows its format's own words, some of which are a task's too.
    files = [file for file in files if not {file.parent.name, file.stem} & {"readers", "writers", "outlines"}]
    return {f"{file.stem}.{name}" for file in files for name in functions_that_branch_on(words, file.read_text())}


def test_no_other_function_branches_on_one_task():
    assert in_the_package(ONE_TASK) - FOR_ONE_TASK - FOR_ROTATED_BOXES == set()


def test_no_other_function_branches_on_a_kind_of_task():
    assert in_the_package(KINDS) - FOR_A_KIND == set()


@pytest.mark.parametrize(
    "line",
    [
        "if 'segm' in tasks: pass",
        "x = 1 if found.has('pred_keypoints') else 2",
        "x = [task for task in tasks if task == MaskTask()]",
        "x = name == 'sem_seg'",
        "if needs.label_maps: pass",
        "x = self._object_tasks and y",
    ],
)
def test_the_check_finds_a_branch(line):
    assert functions_that_branch_on(ONE_TASK | KINDS, f"def faulty():\n    {line}") == {"faulty"}


def test_the_tasks_are_imported_without_torch():
    """`raydet report` and Ray Train's controller ask them for their names."""
    script = "import sys, raydet.tasks.choosing; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"
