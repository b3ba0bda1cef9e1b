"""Exported models, run as the manual says."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.modeling import META_ARCH_REGISTRY, RetinaNet
from detectron2.structures import Boxes, Instances
from PIL import Image, ImageOps
from torchvision.ops import box_iou

import raydet
from raydet import cli
from raydet.data.images.deep_images import PixelScaling
from raydet.data.images.reading import read_image
from raydet.inference.export import export_check
from raydet.inference.export.exporting import export
from raydet.inference.export.graph import Graph
from raydet.inference.export.portable import made_portable
from raydet.inference.export.resizing import resize_as_pillow, resized_size, size_of
from raydet.inference.export.runners import onnx_runner, torchscript_runner
from raydet.inference.export.tiled_graph import Merge, Views, merge_example
from raydet.inference.export.tracing import TracedOnnx, as_onnx, trace_onnx, trace_torchscript
from raydet.job.schema import Tiling
from raydet.model.architectures.timm_backbone import TimmBackbone
from raydet.model.tiling import tiles
from raydet.utils import private
from tests.model.test_batched import FCOS
from tests.model.test_families import SMALL, zoo_job
from tests.support.drawn import photo, scene, write_set
from tests.support.jobs import shared
from tests.support.runtimes import assert_same_outputs, openvino_runner, snippet

SNIPPET = snippet("InferenceSession")


def test_the_manuals_snippet_needs_no_torch_and_detects_as_the_run_does(trained, shapes, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["export", trained.folder, "--out", "runs/demo/export"])
    assert re.match(r"studio \(3 images\): bbox/AP [\d.]+ exported, [\d.]+ in raydet", capsys.readouterr().out)
    Image.open(shapes / "images/studio_train_000.png").resize((333, 217)).save("other.png")
    code = f"{SNIPPET}\nimport sys\nassert 'torch' not in sys.modules\nnp.savez('found', **detect('other.png'))"
    subprocess.run([sys.executable, "-c", code], check=True)
    model, found = raydet.load_model(trained.folder), np.load("found.npz")
    expected = model("other.png")["instances"][:5]
    assert found["boxes"][:5] == pytest.approx(expected.pred_boxes.tensor.numpy(), abs=0.05)
    assert found["scores"][:5] == pytest.approx(expected.scores.numpy(), abs=1e-3)
    about = json.loads(Path("runs/demo/export/model.json").read_text())
    assert (about["version"], about["classes"], about["class_ids"]) == (4, model.classes, model.class_ids)
    assert about["thresholds"][0] == model.best_thresholds()[model.classes[0]]


def test_the_manuals_openvino_snippet_detects_as_onnxruntime_does(trained, shapes):
    pytest.importorskip("openvino")
    export(trained.folder, "runs/demo/export", "onnx", None, print)
    in_onnxruntime, in_openvino = {}, {}
    exec(SNIPPET, in_onnxruntime)
    exec(SNIPPET + snippet("openvino"), in_openvino)
    for size in ((128, 128), (333, 217), (97, 401), (61, 45)):
        photo(0).resize(size).convert("RGB").save("other.png")
        drawn = Image.open(shapes / "images/studio_train_000.png").resize(size)
        Image.blend(drawn, Image.open("other.png"), 0.1).save("other.png")  # flat colour would tie the scores
        expected = in_onnxruntime["detect"]("other.png")
        assert len(expected["boxes"])
        assert_same_outputs(in_openvino["detect"]("other.png"), expected)


class Resize(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.names = ["boxes"]

    def forward(self, image):
        return resize_as_pillow(image, torch.tensor([50, 70]))


@pytest.mark.parametrize("runtime", [onnx_runner, openvino_runner])
def test_the_graphs_resize_is_pillows(runtime):
    rng = np.random.default_rng(0)
    runner = runtime(trace_onnx(Resize(), np.zeros((9, 9, 3), np.uint8)).whole())
    for size in ((100, 140), (333, 217), (20, 31), (50, 70), (50, 200), (1, 1), (2001, 30)):
        image = rng.integers(0, 256, (*size, 3), np.uint8)
        difference = np.abs(runner(image)["boxes"] - Image.fromarray(image).resize((70, 50), Image.BILINEAR))
        # Pillow's weights are fixed-point numbers, so it rounds some exact halves down.
        assert (difference.max() <= 1, difference.mean() < 0.05) == (True, True)


@pytest.mark.parametrize("sides", [(160, 224), (320, 544), (800, 1333)])
def test_the_graph_resizes_to_detectron2s_size_also_where_a_side_ends_in_a_half(sides):
    class Size(torch.nn.Module):
        def forward(self, image):
            return resized_size(ResizeShortestEdge(*sides), size_of(image))

    runner = onnx_runner(as_onnx(Size(), {"image": torch.zeros(9, 9, 1, dtype=torch.uint8)}, ["size"]))
    for long_side in (640, 768, 1280, 3840):
        for short_side in range(20, long_side + 1, 10):
            for size in ((short_side, long_side), (long_side, short_side)):
                found = runner(np.zeros((*size, 1), np.uint8))["size"]
                assert tuple(found) == ResizeShortestEdge.get_output_shape(*size, *sides)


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
    from raydet.engine.smoke_test import let_everything_through
    from raydet.inference.predictor import Predictor
    from raydet.inference.sources import open_model

    job = zoo_job(tiny, config, settings) if settings else tiny({"model.config": config})
    if "keypoint" in config:
        job = zoo_job(tiny, config, settings, data={"val": [{"path": str(shared("keypoints_animals/zebra"))}]})
    opened = open_model(job, None, print, for_scoring=True)
    model, predictor = opened.builder.build_model(torch.device("cpu")), Predictor(opened, torch.device("cpu"))
    for name, weight in model.named_parameters():
        if re.search(r"(cls_score|objectness_logits|predictor)\.weight", name):  # or all scores would be tied
            weight.data *= 10
    predictor.model.load_state_dict(model.state_dict())
    images = export_check.examples(opened.datasets.val)

    def exported():
        """Its runner, after a comparison with OpenVINO."""
        graph = Graph(model, opened.traits.tasks, opened.builder.image_format, opened.builder.scoring_augmentations())
        with private.traceable_layers():
            if kind == "torchscript":
                return torchscript_runner(trace_torchscript(graph, images[0]), graph.names)
            content = trace_onnx(graph, images[0]).whole()
        runner = onnx_runner(content)
        if not re.search("fcos|cascade", config):  # which add time, and no operator
            in_openvino = openvino_runner(content)
            for size in ((131, 97), (150, 333)):
                image = np.array(photo(0).resize(size))
                assert_same_outputs(in_openvino(image), runner(image))
        return runner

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
    stored = json.loads(Path("moved/analysis.json").read_text())["thresholds"]
    assert json.loads(Path("export/model.json").read_text())["thresholds"][0] == stored["circle"]["threshold"] != 0.5
    assert [(own.name, own.type, own.shape) for own in session.get_inputs()] == [
        ("image", "tensor(uint8)", ["height", "width", 3])
    ]


@pytest.mark.parametrize("pixel_range", [None, [1000, 40000]])
def test_the_manuals_snippet_reads_any_file_as_raydet_does(pixel_range):
    names = {"np": np, "cv2": cv2, "Image": Image, "ImageOps": ImageOps, "about": {"pixel_range": pixel_range}}
    exec(SNIPPET[SNIPPET.index("def read") : SNIPPET.index("def detect")], names)
    deep, turned = np.asarray(photo(0).resize((60, 40)), np.uint16) * 250, Image.Exif()
    turned[0x0112] = 6
    photo(0).resize((60, 40)).save("turned.jpg", exif=turned)
    photo(0).convert("P").save("palette.png")
    Image.fromarray(deep[..., 0]).save("grey16.png")
    Path("rgb16.png").write_bytes(imagecodecs.png_encode(deep))
    tifffile.imwrite("rgb16.tif", deep)
    tifffile.imwrite("float.tif", deep[..., 0].astype(np.float32))
    for file in [
        "turned.jpg",
        "palette.png",
        "grey16.png",
        "rgb16.png",
        "rgb16.tif",
        *["float.tif"] * bool(pixel_range),
    ]:
        assert (names["read"](file) == np.asarray(read_image(file, scaling=PixelScaling(pixel_range)))).all(), file


def test_a_folder_never_holds_one_models_file_beside_anothers_description(trained):
    export(trained.folder, "out", "onnx", "best", print)
    file = Path(export(trained.folder, "out", "torchscript", "final", print))
    about = json.loads(Path("out/model.json").read_text())
    assert sorted(path.name for path in Path("out").glob("model*")) == ["model.json", "model.ts"]
    assert (about["run"], about["step"], about["sha256"]) == ("run", 60, hashlib.sha256(file.read_bytes()).hexdigest())


def test_a_two_stage_export_takes_an_image_with_fewer_anchors_than_proposals(tiny):
    job = tiny({"model.config": "raydet/faster_rcnn_r18", "evaluation.max_detections": 600, "training.steps": 2})
    runner = onnx_runner(Path(export(raydet.train(job).folder, "out", "onnx", None, print)).read_bytes())
    for size in ((2000, 100), (100, 2000), (3000, 1)):
        assert len(runner(np.array(photo(0).resize(size)))["boxes"]) <= 600


@pytest.mark.parametrize(
    ("size", "views"),
    [
        ((64, 64), [[0, 0, 64, 64]]),
        ((65, 40), [[0, 0, 40, 64], [0, 1, 40, 65], [0, 0, 40, 65]]),
        ((20, 150), [[0, 0, 64, 20], [43, 0, 107, 20], [86, 0, 150, 20], [0, 0, 150, 20]]),
    ],
)
def test_the_graph_cuts_an_image_of_any_size(size, views):
    traced = torch.jit.trace(Views(Tiling(size=64, overlap=0.2)), torch.zeros(100, 200, 3))
    assert traced(torch.zeros(*size, 3)).tolist() == views


@pytest.mark.parametrize(("size", "overlap"), [(64, 0.2), (100, 0.3), (50, 0.1)])
def test_openvino_cuts_each_width_as_the_run_does(size, overlap):
    tiling = Tiling(size=size, overlap=overlap)
    runner = openvino_runner(made_portable(as_onnx(Views(tiling), {"image": torch.zeros(99, 200, 3)}, ["views"])))
    for width in range(1, 900):
        expected = tiles.views_of(tiling, torch.tensor(1), torch.tensor(width))
        assert runner(np.zeros((1, width, 3), np.float32))["views"].tolist() == expected.tolist()


@pytest.mark.parametrize("count", [0, 1, 40])
def test_the_exported_merge_gives_the_very_boxes_of_the_runs(count):
    """The objects crowd, some span many tiles, and their scores tie."""
    names = ["boxes", "scores", "labels"]
    inputs = ["views", "view_of", "each_box", "each_score", "each_label"]
    example = merge_example([torch.zeros(1, 4), torch.zeros(1), torch.zeros(1).long()])
    session = onnxruntime.InferenceSession(as_onnx(Merge(names, 100), dict(zip(inputs, example, strict=True)), names))
    torch.manual_seed(count)
    corners = 300 * torch.rand(count, 2)
    truth = torch.cat([corners, corners + 5 + 300 * torch.rand(count, 2) ** 3], 1)
    views = tiles.views_of(Tiling(size=100), torch.tensor(400), torch.tensor(400))
    found = []
    for left, top, right, bottom in views.tolist():
        boxes = Boxes(truth + torch.randn(count, 4) - torch.tensor([left, top] * 2))
        boxes.clip((bottom - top, right - left))
        scores = torch.randint(1, 6, [count]) / 5
        found.append(Instances((0, 0), pred_boxes=boxes, scores=scores, pred_classes=torch.zeros(count).long()))
        found[-1] = found[-1][boxes.nonempty()]
    view_of = torch.repeat_interleave(torch.tensor([len(own) for own in found]))
    joined = Instances.cat(found)
    given = views, view_of, joined.pred_boxes.tensor, joined.scores, joined.pred_classes
    exported, _, _ = session.run(None, {name: values.numpy() for name, values in zip(inputs, given, strict=True)})
    assert exported.tolist() == tiles.merge(found, views, 100).pred_boxes.tensor.tolist()


@pytest.mark.parametrize(
    ("preset", "steps", "kinds"), [("aligned_r18", 80, ["onnx", "torchscript"]), ("mask_rcnn_r18", 100, ["onnx"])]
)
def test_a_tiled_runs_export_finds_the_objects_of_a_whole_image(tiny, preset, steps, kinds):
    def outlines(x, y, w, h):
        return {"segmentation": [[x, y + h / 2, x + w / 2, y, x + w, y + h / 2, x + w / 2, y + h]]}

    def birds(folder, count, rng):
        pictures, boxes = zip(*(scene(rng, 160, 32, 12) for _ in range(count)), strict=True)
        objects = [[("bolt", box, outlines(*box)) for box in listed] for listed in boxes]
        return [write_set(folder, {f"{n}.png": picture for n, picture in enumerate(pictures)}, objects=objects)]

    rng = np.random.default_rng(0)
    settings = {"model.config": f"raydet/{preset}", "tiling.size": 64, "training.steps": steps, "training.lr": 0.004}
    settings |= {"model.overrides.INPUT.MIN_SIZE_TRAIN": [64], "model.overrides.INPUT.MIN_SIZE_TEST": 64}
    result = raydet.train(tiny(settings | {"data": {"train": birds("train", 6, rng), "val": birds("val", 3, rng)}}))
    picture, boxes = scene(rng, 224, 32, 20)
    truth = torch.tensor([[x, y, x + w, y + h] for x, y, w, h in boxes]).float()
    for kind in kinds:
        content = Path(export(result.folder, "out", kind, None, print)).read_bytes()
        about = json.loads(Path("out/model.json").read_text())
        for name, score in about["scores"].items():
            assert 15 < score == pytest.approx(result.metrics[name.partition("/")[2]], abs=1)
        runner = onnx_runner(content) if kind == "onnx" else torchscript_runner(content, about["outputs"])
        found = runner(np.array(picture))
        if kind == "onnx":
            in_openvino = openvino_runner(content)
            empty = scene(rng, 130, 32, 0)[0]
            for image in map(np.array, (picture, picture.crop((0, 0, 161, 77)), picture.crop((0, 0, 64, 51)), empty)):
                assert_same_outputs(in_openvino(image), runner(image))
        kept = torch.from_numpy(found["boxes"][found["scores"] >= about["thresholds"][0]])
        assert (box_iou(truth, kept) > 0.5).any(1).sum() >= 18

    content = Path(export(result.folder, "out", "onnx", None, print, int8=True)).read_bytes()
    least = json.loads(Path("out/model.int8.json").read_text())["thresholds"][0]
    for runtime in (onnx_runner, openvino_runner):
        found = runtime(content)(np.array(picture))
        assert (box_iou(truth, torch.from_numpy(found["boxes"][found["scores"] >= least])) > 0.5).any(1).sum() >= 18


@pytest.mark.parametrize("runtime", [onnx_runner, openvino_runner])
def test_a_plain_transformer_exports_for_sizes_above_and_below_that_of_its_position_embeddings(runtime):
    class Finest(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = TimmBackbone("test_vit", ["res2"], "BN", freeze_at=0, blocks=[3, 6])  # built for 160 pixels

        def forward(self, image):
            return self.backbone(image.permute(2, 0, 1)[None] / 2550)["res2"]

    model, noise = Finest().eval(), np.random.default_rng(0)
    torch.nn.init.normal_(model.backbone.body.model.pos_embed)
    example = torch.zeros(160, 160, 3, dtype=torch.uint8)
    with private.traceable_layers():
        run = runtime(TracedOnnx(as_onnx(model, {"image": example}, ["map"])).whole())
    for size in [(64, 96), (224, 128)]:
        image = noise.integers(0, 256, (*size, 3), dtype=np.uint8)
        np.testing.assert_allclose(run(image)["map"], model(torch.from_numpy(image)).detach(), atol=1e-4)
