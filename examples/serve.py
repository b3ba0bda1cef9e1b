"""Serves a run with Ray Serve: `serve run examples.serve:build run=runs/demo`, and POST an image's bytes to it."""

import io

from PIL import Image
from ray import serve
from starlette.responses import JSONResponse

import raydet


@serve.deployment(max_ongoing_requests=16)
class Detector:
    def __init__(self, run):
        self.model = raydet.load_model(run)
        self.thresholds = self.model.best_thresholds()

    async def __call__(self, request):
        try:
            image = self.model.picture(Image.open(io.BytesIO(await request.body())))
        except (OSError, raydet.InputError) as error:  # here, so that one bad request does not fail its whole batch
            return JSONResponse({"error": str(error)}, status_code=400)
        return await self.detect(image)

    @serve.batch(max_batch_size=8, batch_wait_timeout_s=0.05)
    async def detect(self, images):
        """Serve gathers the requests that arrive together, and hands each its own answer."""
        outputs = self.model(images, self.thresholds)
        return [{"detections": self.describe(own["instances"]), "batch_size": len(images)} for own in outputs]

    def describe(self, found):
        rows = zip(found.pred_boxes.tensor.tolist(), found.scores.tolist(), found.pred_classes.tolist(), strict=True)
        return [{"box": box, "score": score, "class": self.model.classes[label]} for box, score, label in rows]


def build(arguments):
    return Detector.bind(arguments["run"])
