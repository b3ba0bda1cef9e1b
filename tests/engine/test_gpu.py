import math

import pytest

import raydet
from tests.support.jobs import ALL_FIVE, column

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["auto", "fp32", "fp16"])
@pytest.mark.parametrize("preset", ["retinanet_r18", "mask_rcnn_r18"])
def test_a_gpu_learns_resumes_and_predicts(tiny, shapes, preset, precision):
    overrides = {
        **ALL_FIVE,
        "model.config": f"raydet/{preset}",
        "scaling.gpus_per_worker": 1,
        "training.precision": precision,
    }
    raydet.train(tiny({**overrides, "training.steps": 20, "training.ema": 0.9}))
    result = raydet.train(tiny({**overrides, "training.steps": 60, "training.ema": 0.9}))
    losses = list(column(result.folder, "total_val_loss").values())
    assert result.hardware["device"] != "CPU"
    assert math.isfinite(losses[-1])
    assert losses[-1] < losses[0]
    assert raydet.load_model(result.folder)(shapes / "images/studio_val_000.png")["instances"].scores.is_cuda
