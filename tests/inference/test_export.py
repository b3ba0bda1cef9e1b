"""Exported models, run as the manual says."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from detectron2.modeling import META_ARCH_REGISTRY, RetinaNet
from PIL import Image

import raydet
from raydet.inference import export_check, graph
from raydet.inference.export import _onnx_runner, _trace, export
from raydet.inference.graph import Graph
from tests.model.test_batched import FCOS
from tests.model.test_families import SMALL, zoo_job
from tests.support.jobs import ROOT, shared

SNIPPET = re.search(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)[1]


def test_the_manuals_snippet_needs_no_torch_and_detects_as_the_run_does(trained, shapes):
    said = []
    export(trained.folder, "export", "onnx", None, said.append)
    assert re.match(r"studio \(3 images\): bbox/AP [\d.]+ exported, [\d.]+ in raydet", said[0])
    Image.open(shapes / "images/studio_train_000.png").resize((333, 217)).save("other.png")
    code = f"{SNIPPET}\nimport sys\nassert 'torch' not in sys.modules\nnp.savez('found', **detect('other.png'))"
    subprocess.run([sys.executable, "-c", code], check=True)
    model, found = raydet.load_model(trained.folder), np.load("found.npz")
    expected = model("other.png")["instances"][:5]
    assert found["boxes"][:5] == pytest.approx(expected.pred_boxes.tensor.numpy(), abs=0.05)
    assert found["scores"][:5] == pytest.approx(expected.scores.numpy(), abs=1e-3)
    about = json.loads(Path("export/model.json").read_text())
    assert (about["version"], about["classes"], about["class_ids"]) == (1, model.classes, model.class_ids)
    assert about["thresholds"][0] == model.best_thresholds()[model.classes[0]]


class Resize(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.names = ["boxes"]

    def forward(self, image):
        return graph._resize_as_pillow(image.permute(2, 0, 1)[None].float(), torch.tensor([50, 70]))[0].permute(1, 2, 0)


def test_the_graphs_resize_is_pillows():
    rng = np.random.default_rng(0)
    runner = _onnx_runner(_trace(Resize(), np.zeros((9, 9, 3), np.uint8), "onnx"))
    for size in ((100, 140), (333, 217), (20, 31), (50, 70), (50, 200)):
        image = rng.integers(0, 256, (*size, 3), np.uint8)
        difference = np.abs(runner(image)["boxes"] - Image.fromarray(image).resize((70, 50), Image.BILINEAR))
        # Pillow's weights are fixed-point numbers, so it rounds some exact halves down.
        assert (difference.max() <= 1, difference.mean() < 0.05) == (True, True)


@pytest.mark.parametrize(
    ("config", "settings", "kind"),
    [
        ("raydet/aligned_r18", None, "onnx"),
        ("raydet/mask_rcnn_r18", None, "onnx"),
        ("raydet/mask_rcnn_r18", None, "torchscript"),
        ("COCO-Detection/retinanet_R_50_FPN_1x.yaml", SMALL, "onnx"),
        ("COCO-Detection/fcos_R_50_FPN_1x.py", FCOS, "onnx"),
        ("Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml", SMALL, "onnx"),
        ("COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml", SMALL, "onnx"),
    ],
    ids=lambda value: Path(value).stem if isinstance(value, str) else "",
)
def test_each_family_exports_with_and_without_detections(tiny, config, settings, kind):
    from raydet.engine.dry_run import let_everything_through
    from raydet.inference.export import _torchscript_runner
    from raydet.inference.predictor import Predictor
    from raydet.inference.sources import open_model
    from raydet.model.build import build_model
    from raydet.utils import private

    job = zoo_job(tiny, config, settings) if settings else tiny({"model.config": config})
    if "keypoint" in config:
        job = zoo_job(tiny, config, settings, data={"val": [{"path": str(shared("keypoints_animals/zebra"))}]})
    opened = open_model(job, None, print, for_scoring=True)
    model, predictor = build_model(opened.recipe, torch.device("cpu")), Predictor(opened, torch.device("cpu"))
    for name, weight in model.named_parameters():
        if re.search(r"(cls_score|objectness_logits|predictor)\.weight", name):  # or all scores would be tied
            weight.data *= 10
    predictor.model.load_state_dict(model.state_dict())
    images = export_check.examples(opened.datasets.val, None)

    def exported():
        with private.cascade_without_gradient_scaling():
            content = _trace(traced := Graph(model, opened.recipe), images[0], kind)
        return _onnx_runner(content) if kind == "onnx" else _torchscript_runner(content, traced.names)

    for module in model.modules():
        vars(module).update({"test_score_thresh": 1.0} if hasattr(module, "test_score_thresh") else {})
    assert {len(values) for values in exported()(images[-1]).values()} == {0}

    for own in (model, predictor.model):
        let_everything_through(own)
    runner = exported()
    for image in images[-2:]:
        found = export_check.as_instances(runner(image), image.shape[:2])[0]
        expected = predictor(Image.fromarray(image))["instances"][0]
        assert (found.pred_boxes.tensor - expected.pred_boxes.tensor).abs().max() < 0.2
        assert (found.scores.item(), found.pred_classes) == (
            pytest.approx(expected.scores.item(), abs=2e-3),
            expected.pred_classes,
        )
        if expected.has("pred_masks"):
            assert (found.pred_masks != expected.pred_masks).sum() <= 0.03 * expected.pred_boxes.area() + 2
        if expected.has("pred_keypoints"):
            assert (found.pred_keypoints - expected.pred_keypoints).abs().amax(2).median() < 0.1


def test_the_manuals_paste_is_detectron2s():
    from detectron2.layers import paste_masks_in_image

    names = {"np": np, "Image": Image}
    exec(SNIPPET[SNIPPET.index("def paste") :], names)
    mask, box = np.random.default_rng(0).random((28, 28), np.float32), [10.3, 20.9, 141.2, 77.5]
    expected = paste_masks_in_image(torch.from_numpy(mask)[None], torch.tensor([box]), (100, 150))[0].numpy()
    assert (names["paste"](mask, box, 100, 150) != expected).sum() <= 1


class Frozen(RetinaNet):
    """Its trace keeps the number of detections and the first image's boxes."""

    def forward(self, samples):
        outputs = super().forward(samples)
        if not self.training:
            boxes = outputs[0]["instances"].pred_boxes
            boxes.tensor = boxes.tensor * 0 + float(samples[0]["image"].shape[2]) / 4 * torch.tensor([1, 1, 2, 2])
        return outputs


class Unexportable(RetinaNet):
    def preprocess_image(self, samples):
        return super().preprocess_image(
            [own | {"image": own["image"] + 0 * own["image"].float().erfinv().isnan()} for own in samples]
        )


@pytest.mark.parametrize(
    ("kind", "message"), [(Frozen, "differ between the export and the run"), (Unexportable, "erfinv")]
)
def test_a_wrong_export_is_refused_and_leaves_no_file(trained, monkeypatch, kind, message):
    monkeypatch.setitem(META_ARCH_REGISTRY._obj_map, "RetinaNet", kind)
    with pytest.raises(raydet.RaydetError, match=message):
        export(trained.folder, "export", "onnx", None, print)
    assert not Path("export").exists()


def test_a_run_whose_data_is_gone_is_still_exported_and_says_so(trained, shapes):
    shutil.copytree(trained.folder, "moved")
    Path("moved/job.yaml").write_text(Path("moved/job.yaml").read_text().replace(str(shapes), "/absent"))
    said = []
    session = onnxruntime.InferenceSession(export("moved", "export", "onnx", None, said.append))
    assert "checked on drawn images only" in said[0]
    assert [(own.name, own.type, own.shape) for own in session.get_inputs()] == [
        ("image", "tensor(uint8)", ["height", "width", 3])
    ]
