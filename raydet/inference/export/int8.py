"""An int8 export: the one with the most layers in int8 that keeps the float export's AP."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from raydet.data.validation import ValSet
from raydet.evaluation.scoring import Scored
from raydet.evaluation.thresholds import class_thresholds
from raydet.inference.export import export_check
from raydet.inference.export.calibration import calibration_inputs
from raydet.inference.export.onnx_quantiser import Quantiser
from raydet.inference.export.runners import Runner, milliseconds, onnx_runner
from raydet.inference.export.tracing import TracedOnnx
from raydet.inference.sources import OpenedModel
from raydet.utils.errors import RaydetError

_LEAST_GAIN = 1.1  # a smaller ratio of speeds is within the noise of timing


@dataclass(frozen=True)
class Int8Export:
    """The model, and what model.int8.json says about it."""

    content: bytes
    scores: dict[str, float]
    thresholds: dict[str, float]  # by class name
    about: dict[str, object]


def quantise(
    traced: TracedOnnx,
    opened: OpenedModel,
    files: Sequence[str],
    sets: Sequence[ValSet],
    float_scores: dict[str, float],
    max_ap_loss: float,
    say: Callable[[str], None],
) -> Int8Export:
    """Raises if even the most careful plan loses more than `max_ap_loss` of any of the `float_scores`.

    `files` are the images to calibrate on, and `sets` those on which the AP is checked and the thresholds are fitted.
    """
    quantiser = Quantiser(traced.detector)
    plans = quantiser.plans()
    if not plans:
        raise RaydetError("The model has no layer that can be in int8. Export without --int8.")
    for plan in plans:
        content = traced.whole(quantiser.quantised(plan, calibration_inputs(opened, files)))
        runner = onnx_runner(content)
        checked = [export_check.scored(runner, opened.scoring_rules, export_check.checked_part(val)) for val in sets]
        layers = f"{len(plan)} of {quantiser.layer_count} layers in int8"
        loss = _too_great_a_loss(checked, float_scores, max_ap_loss)
        if not loss:
            break
        say(f"With {layers}, {loss}.")
    else:
        raise RaydetError(
            f"Even with only {layers}, {loss}, so nothing is written. Export without --int8, or raise --max-ap-loss."
        )

    scores = {name: value for scored in checked for name, value in export_check.aps(scored).items()}
    say(f"Calibrated on {len(files)} training images. There are {layers}.")
    for name, value in scores.items():
        say(f"{name}: {value:.2f} in int8, {float_scores[name]:.2f} in float")
    example = export_check.examples(sets)[0]
    export_check.require_any_shape_runs(runner, example)
    say(_speed(runner, onnx_runner(traced.whole()), example))
    whole_sets = []
    for val, part in zip(sets, checked, strict=True):
        is_whole = len(part.scorer.val.records) == len(val.records)
        whole_sets.append(part if is_whole else export_check.scored(runner, opened.scoring_rules, val))
    thresholds = {name: best["threshold"] for name, best in class_thresholds(whole_sets).items()}
    about = {
        "calibration_images": len(files),
        "layers": quantiser.layer_count,
        "int8_layers": len(plan),
        "float_scores": float_scores,
    }
    return Int8Export(content, scores, thresholds, about)


def _too_great_a_loss(checked: Sequence[Scored], float_scores: dict[str, float], max_ap_loss: float) -> str:
    """The first AP that has fallen too far, in words, or nothing."""
    for scored in checked:
        for name, value in export_check.aps(scored).items():
            if float_scores[name] - value > max_ap_loss + export_check.ap_noise(scored.scorer.val):
                return f"{name} falls from {float_scores[name]:.2f} to {value:.2f}"
    return ""


def _speed(in_int8: Runner, in_float: Runner, image: np.ndarray) -> str:
    int8_time, float_time = milliseconds([in_int8, in_float], image)
    size = f"{image.shape[1]}x{image.shape[0]}"
    gain = gain_in_words(float_time / int8_time)
    return f"One image of {size} takes {int8_time:.1f} ms in int8 and {float_time:.1f} ms in float. {gain}"


def gain_in_words(ratio: float) -> str:
    """`ratio` is the float model's time over the int8 model's."""
    if ratio >= _LEAST_GAIN:
        return f"On this CPU int8 is {ratio:.2f} times as fast."
    return (
        f"This CPU gains nothing from int8 ({ratio:.2f} times the speed).\nTime both files on the machine that will "
        "run the model: int8 gains most with instructions such as VNNI or ARM's dot product."
    )
