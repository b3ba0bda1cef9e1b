"""Turns a detection's score into the chance that it is right, class by class."""

import numpy as np
from scipy.special import expit, logit

_NEWTON_STEPS = 25


def calibrated(scores: np.ndarray, labels: np.ndarray, is_right: np.ndarray, is_judged: np.ndarray) -> np.ndarray:
    """Platt's scaling, fitted on the detections where `is_judged`. A class with few of them stays near the others."""
    logits = logit(scores.clip(1e-4, 1 - 1e-4))
    everything = np.zeros(len(labels), int)
    shared = _fit(logits[is_judged], everything[is_judged], is_right[is_judged], np.array([[1.0, 0.0]]))
    classes = int(labels.max(initial=0)) + 1
    by_class = _fit(logits[is_judged], labels[is_judged], is_right[is_judged], shared.repeat(classes, 0))
    return expit(by_class[labels, 0] * logits + by_class[labels, 1])  # type: ignore[no-any-return]


def _fit(logits: np.ndarray, groups: np.ndarray, is_right: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """A slope and an offset for each group, with a normal prior of unit variance."""

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(groups, values, len(prior))

    fitted = prior.copy()
    for _ in range(_NEWTON_STEPS):
        chances = expit(fitted[groups, 0] * logits + fitted[groups, 1])
        misses, spread = chances - is_right, chances * (1 - chances)
        gradient = np.stack([total(misses * logits), total(misses)], 1) + fitted - prior
        across = total(spread * logits)
        hessian = np.stack([total(spread * logits**2) + 1, across, across, total(spread) + 1], 1).reshape(-1, 2, 2)
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        fitted -= step / np.maximum(np.abs(step).max(1, keepdims=True), 1)  # a full step can overshoot
    return fitted
