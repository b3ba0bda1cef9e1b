"""Validation sets and detections that are made up, for tests of what is worked out from them."""

import numpy as np

from raydet.data.records import RecordsBuilder
from raydet.data.validation import ValSet
from raydet.evaluation.matches import Matches
from raydet.evaluation.scoring import Detections, Scored, Scorer


def val_of(images, classes=("cat", "dog"), sources=None):
    """Each image is a list of (label, box), or of (label, box, is_crowd)."""
    builder = RecordsBuilder(classes)
    for number, objects in enumerate(images):
        builder.add_image(f"{number}.png", 500, 500, sources[number] if sources else "all", {"image_id": number})
        for label, box, *crowd in objects:
            builder.add_object(box, label, *crowd)
    return ValSet("val", builder.build(), {}, False, {}, {})


def scored(val, rows, groups=None):
    """`rows` are (image, x, y, width, height, score, label)."""
    scorer = Scorer(val, ["bbox"], groups or ["f"] * len(val.records.classes))
    return Scored(scorer, Detections(np.array(rows, float).reshape(-1, 7)))


def random_scene(random, images, shares, skill):
    """Objects on a grid, of classes with these shares, and a model that finds each class with that chance.

    Some images are harder than others, so that the objects of one image go together, as real ones do.
    """
    truth, rows = [], []
    for image in range(images):
        ease, objects = random.uniform(0.5, 1), []
        for place in range(random.integers(1, 8)):
            label, box = random.choice(len(shares), p=shares), np.array([60 * place, 100, 40, 40], float)
            objects.append((label, box.tolist()))
            if random.random() < skill[label] * ease:
                rows.append([image, *(box + random.normal(0, 2.5 / ease, 4)), random.beta(4, 2) * ease, label])
            if random.random() < 0.7:
                rows.append([image, 60 * place, 300, 40, 40, random.beta(1.5, 4), random.choice(len(shares), p=shares)])
        truth.append(objects)
    return val_of(truth, [f"class {label}" for label in range(len(shares))]), np.array(rows)


def of_images(matches, images):
    """The matches of a set that has only these images, which rise."""
    position = np.full(matches.images, -1)
    position[images] = np.arange(len(images))
    kept, objects = position[matches.image] >= 0, position[matches.object_image] >= 0
    return Matches(
        len(images),
        matches.classes,
        *(matches.row[kept], position[matches.image[kept]], matches.label[kept]),
        *(matches.is_hit[:, kept], matches.is_ignored[:, kept], matches.found_object[kept]),
        *(matches.object_row[objects], position[matches.object_image[objects]], matches.object_label[objects]),
    )
