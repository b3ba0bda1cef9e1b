"""Brings run.json and sweep.json of earlier formats to today's. What old weights mean becomes stored values."""

import re
from typing import Any

from raydet.job.schema import flatten
from raydet.utils import paths, yamlio
from raydet.utils.class_ids import unique_ids

# This range maps each 16-bit value to its high byte.
_HIGH_BYTE = [127.5, 127.5 + 255 * 256]
_SHAPES_THE_WEIGHTS = re.compile(r"(NUM|N)_(CLASS|CLASSES|THING_CLASSES|CATEGORIES)$|^SOLVER\.WARMUP_ITERS$")
# The kinds of fault in the data that were not mended yet, and the parts of formats that were not read well.
_MENDED_SINCE_2 = [
    *("train_val_overlap", "background_image", "undeclared_class", "repeated_image", "duplicate_box"),
    *("grouped_shapes", "painted_mask", "ignored_region", "background_shape", "several_images"),
]
_MENDED_SINCE_1 = [
    *("ignored_object", "ignored_3d_object", "rotated_box", "swapped_corners", "only_crowds", "merged_class"),
    *("renamed_image", "image_found_by_name"),
]


def migrate_run(folder: str, content: dict[str, Any]) -> dict[str, Any]:
    """From format 1 or 2. A run of format 1 that was resumed has format 2, and says in `revision` where it began."""
    identity, facts = content["identity"], content["facts"]
    images, _, _, checksum = identity.pop("the training data").split()
    content["training"] = {"images": int(images), "boxes": checksum}
    content["validation_parts"] = {"boxes": content["validation"]}
    content["unmended"] = list(_MENDED_SINCE_2)
    facts["class_ids"] = unique_ids(facts["class_ids"])
    if content.pop("revision", 1) == 1:
        _from_format_1(folder, content)
    return content


def _from_format_1(folder: str, content: dict[str, Any]) -> None:
    identity = content["identity"]
    content["unmended"] += _MENDED_SINCE_1
    content["facts"]["pixel_range"] = identity["data.pixel_range"] = _HIGH_BYTE
    content["merges_case"] = True
    identity.setdefault("augment", [])
    # It did not follow the config's SEED, SOLVER.OPTIMIZER and BACKBONE_MULTIPLIER.
    content["job_values"] = {key: identity[key] for key in ("seed", "training.optimizer") if identity[key] is not None}
    file = paths.join(folder, content["config"])
    if content["config"] == "config.yaml" and paths.is_file(file):
        config = flatten(yamlio.parse(paths.read_text(file), file))
        kept = {key: value for key, value in config.items() if _SHAPES_THE_WEIGHTS.search(key)}
        if "SOLVER.BACKBONE_MULTIPLIER" in config:
            kept["SOLVER.BACKBONE_MULTIPLIER"] = 1.0
        content["config_values"] = kept


def migrate_sweep(content: dict[str, Any]) -> dict[str, Any]:
    """From format 1 or 2. Each trial's own run.json says how it began and what data it had."""
    content.pop("revision", None)
    content["identity"].pop("the data's checksum", None)
    content["identity"].pop("training.accumulate", None)
    return content
