"""An ONNX export in OpenVINO, as the manual runs it."""

import numpy as np
import onnx
import pytest

from tests.support.manual import blocks


def openvino_runner(content):
    openvino = pytest.importorskip("openvino")
    core = openvino.Core()
    model = core.compile_model(core.read_model(content), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    names = [output.name for output in onnx.load_from_string(content).graph.output]

    def run(image):
        found = model(image)
        return {name: found[name] for name in names}

    return run


def snippet(word):
    """The example of docs/guides/export.md that has the word in it."""
    return next(block for block in blocks("docs/guides/export.md", "python") if word in block)


def assert_same_outputs(found, expected):
    """The order is left open, since rounding may swap two scores that nearly tie."""
    assert {name: values.shape for name, values in found.items()} == {
        name: values.shape for name, values in expected.items()
    }
    for row, (box, label) in enumerate(zip(expected["boxes"], expected["labels"], strict=True)):
        nearest = (np.abs(found["boxes"] - box).sum(1) + 1000 * (found["labels"] != label)).argmin()
        assert found["labels"][nearest] == label
        assert found["boxes"][nearest] == pytest.approx(box, abs=0.1)
        assert found["scores"][nearest] == pytest.approx(expected["scores"][row], abs=2e-3)
        for name in expected.keys() - {"boxes", "scores", "labels"}:
            assert np.median(np.abs(found[name][nearest] - expected[name][row])) < 0.02
