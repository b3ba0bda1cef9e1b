"""Ranks label errors with cleanlab's ObjectLab, for audit.py. It runs in an environment that has cleanlab."""

import argparse
import json
import sys

import numpy as np


def corners(boxes):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def findings(classes, objects, rows, sure):
    """As (kind, image, box, class), likeliest first. `sure` is the score from which it trusts a detection."""
    from cleanlab.object_detection import rank

    labels, predictions, listed = [], [], []
    for image, present in enumerate(objects):
        labels.append(
            {"bboxes": corners([box for _, box in present]), "labels": np.array([x for x, _ in present], int)}
        )
        found = rows[rows[:, 0] == image]
        listed.append(found[np.argsort(found[:, 6], kind="stable")])
        by_class = np.empty(classes, object)
        for label in range(classes):
            its = found[found[:, 6] == label]
            by_class[label] = np.hstack([corners(its[:, 1:5]), its[:, 5:6]])
        predictions.append(by_class)
    both, ranked = {"labels": labels, "predictions": predictions}, []
    for image, scores in enumerate(rank.compute_overlooked_box_scores(**both, high_probability_threshold=sure)):
        for score, row in zip(scores, listed[image], strict=True):
            ranked.append((score, "missing", image, row[1:5].tolist(), int(row[6])))
    for kind, by_image in (
        ("wrong_class", rank.compute_swap_box_scores(**both, high_probability_threshold=sure)),
        ("bad_box", rank.compute_badloc_box_scores(**both, low_probability_threshold=min(sure, 0.5))),
    ):
        for image, scores in enumerate(by_image):
            ranked += [(score, kind, image, box, x) for score, (x, box) in zip(scores, objects[image], strict=True)]
    return [item[1:] for item in sorted((item for item in ranked if item[0] < 1), key=lambda item: item[0])]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    given = json.load(sys.stdin)
    detections = np.array(given["rows"])
    json.dump(
        {sure: findings(given["classes"], given["objects"], detections, sure) for sure in given["sure"]}, sys.stdout
    )
