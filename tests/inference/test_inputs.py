"""One image gives one result, however it arrives, and no input ends the job."""

import io
import json
import os
import shutil
import sys
from fractions import Fraction
from pathlib import Path

import av
import imagecodecs
import numpy as np
import pytest
import torch
from detectron2.engine import DefaultPredictor
from PIL import Image

import raydet
from raydet import InputError
from raydet.api import predicting
from raydet.data.images.deep_images import PixelScaling
from raydet.inference.videos import Video
from tests.inference.test_predict import predict
from tests.support.drawn import photo
from tests.support.jobs import ROOT


@pytest.fixture(scope="module")
def model(trained):
    return raydet.load_model(trained.folder)


def write_video(file, frames, codec="mpeg4", pixels="yuv420p", times=None, audio_seconds=0, container=None):
    with open(file, "wb") as stream, av.open(stream, "w", format=container) as output:
        video = output.add_stream(codec, 25)
        codec = video.codec_context
        codec.width, codec.height, codec.pix_fmt = frames[0].width, frames[0].height, pixels
        if audio_seconds:
            audio = output.add_stream("pcm_s16le", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.int16), layout="mono")
            silence.sample_rate, silence.pts = 8000, 0
            output.mux(audio.encode(silence))
        for number, frame in enumerate(frames):
            frame.pts, frame.time_base = times[number] if times else number, Fraction(1, 25)
            output.mux(video.encode(frame))
        output.mux(video.encode())


def frames(count, size=(64, 64)):
    return [av.VideoFrame.from_image(photo(seed).resize(size)) for seed in range(count)]


def test_a_pil_image_is_read_as_its_file_is(model):
    turned, deep = Image.Exif(), np.asarray(photo(0).resize((90, 60)), np.uint16) * 257 + 200
    turned[0x0112] = 6
    photo(0).resize((90, 60)).save("turned.jpg", exif=turned)
    Path("rgb16.png").write_bytes(imagecodecs.png_encode(deep))
    Image.fromarray(deep[..., 0]).save("grey16.png")
    for file in ("turned.jpg", "rgb16.png", "grey16.png"):
        loaded = Image.open(file)
        loaded.load()
        for image in (Image.open(file), loaded, Image.open(io.BytesIO(Path(file).read_bytes()))):
            assert model.picture(image).tobytes() == model.picture(file).tobytes()
    assert model.picture(deep[..., ::-1]).tobytes() == model.picture("rgb16.png").tobytes()
    assert model(Image.open("turned.jpg"))["instances"].image_size == (90, 60)


@pytest.mark.parametrize(("pixels", "bits"), [("gray16le", 16), ("gray12le", 12)])
def test_a_deep_videos_frames_are_scaled_as_images_are(pixels, bits):
    values = np.random.default_rng(0).integers(1000, 3000, (32, 48), np.uint16)
    write_video("deep.mkv", [av.VideoFrame.from_ndarray(values, pixels)], "ffv1", pixels)
    (picture,) = Video("deep.mkv", PixelScaling((1000, 3000)))
    assert (np.asarray(picture)[..., 0] == np.round((values - 1000) / 2000 * 255)).all()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("screen.mkv", {"times": [*range(20), *range(100, 200, 10)]}),
        ("dropped.avi", {"times": [*range(20), *range(100, 200, 10)]}),
        ("long sound.mkv", {"audio_seconds": 5}),
        ("camera.MTS", {"codec": "mpeg2video", "container": "mpegts"}),
        ("clip.wmv", {"codec": "wmv2"}),
        ("clip.mp4", {}),
        (os.fsdecode(b"caf\xe9.avi"), {"container": "avi"}),
    ],
    ids=ascii,
)
def test_a_whole_video_is_read_whole_and_half_of_one_is_reported(name, settings):
    write_video(name, frames(30), **settings)
    assert len(list(Video(name, PixelScaling()))) == 30
    if not name.endswith("MTS") and "sound" not in name:  # such a stream does not say how long it is
        os.truncate(name, os.path.getsize(name) * 2 // 3)
        with pytest.raises(InputError, match="Replace it"):
            list(Video(name, PixelScaling()))


def test_every_file_that_can_be_decoded_is_read_and_the_others_are_counted(trained, capsys):
    Path("in").mkdir()
    for name in ("a.gif", "b.jp2", f"{'n' * 251}.png", "c.png", "c.png.jpg", os.fsdecode(b"caf\xe9.png")):
        photo(0).save(Path("in", name))
    photo(0).save("in/no suffix", "JPEG")
    photo(0).resize((3000, 1)).save("in/line.png")
    write_video("in/wide.avi", frames(2, (9000, 16)), "ffv1")
    write_video("in/clip.dat", frames(2), container="avi")
    for name in ("notes.txt", "more.txt", "sheet.xlsx"):
        Path("in", name).write_text("no image " * 100)
    rows = predict(trained, "in", threshold=0)
    assert len(list(Path("out").glob("*/*"))) == 10
    assert len({row["image_id"] for row in rows}) >= 8  # in the two thin strips, all detections may lie in the padding
    assert "3 files (2 .txt, 1 .xlsx)" in capsys.readouterr().out


def test_without_the_video_extra_images_are_read_and_a_video_names_it(trained, monkeypatch):
    Path("in").mkdir()
    photo(0).save("in/a.png")
    Path("in/sheet.xlsx").write_text("no image " * 100)
    write_video("clip.avi", frames(2), "ffv1")
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "raydet.inference.videos")
    assert predict(trained, "in", threshold=0)
    with pytest.raises(InputError, match=r"clip\.avi is a video.*raydet\[video\]"):
        predict(trained, "clip.avi")


def test_a_threshold_below_the_configs_floor_is_honoured_and_the_limit_is_named(trained, shapes, capsys):
    file = str(shapes / "images/studio_val_000.png")
    roomy = raydet.load_model(trained.folder, max_detections=2000)
    assert roomy(file, 0.001)["instances"].scores.min() < 0.05 <= roomy(file)["instances"].scores.min()
    assert len(predict(trained, file, threshold=0)) == 100
    assert "--max-detections" in capsys.readouterr().out
    predicting.predict(trained.folder, [file], "more", 0, False, None, 0, max_detections=150)
    assert len(json.loads(Path("more/detections.json").read_text())) == 150
    capsys.readouterr()
    predict(trained, file, threshold=0.3)
    assert "limit" not in capsys.readouterr().out


def test_an_unknown_class_in_threshold_is_an_error(model):
    with pytest.raises(InputError, match="Did you mean 'circle'"):
        model(photo(0), {"cirle": 0.1})


def test_masks_are_stock_detectron2s_and_only_those_above_the_threshold_are_pasted(tiny, shapes, monkeypatch):
    from detectron2.config import get_cfg
    from detectron2.structures import ROIMasks

    folder = raydet.train(tiny({"model.config": "raydet/mask_rcnn_r18", "training.steps": 4})).folder
    cfg, image = get_cfg(), np.array(Image.open(shapes / "images/studio_val_000.png"))[..., ::-1]
    cfg.merge_from_file(f"{folder}/config.yaml")
    stock = DefaultPredictor(cfg)(image)["instances"]
    least, pasted, paste = float(stock.scores[2:4].mean()), [], ROIMasks.to_bitmasks
    monkeypatch.setattr(
        ROIMasks, "to_bitmasks", lambda self, *given, **named: pasted.append(len(self)) or paste(self, *given, **named)
    )
    ours = raydet.load_model(folder)(image, least)["instances"]
    assert pasted == [3] and len(stock) > 10
    assert (ours.pred_masks != stock.pred_masks[:3]).float().mean() < 1e-3


def test_a_weights_file_alone_is_a_model(trained, model, shapes):
    from detectron2.checkpoint import DetectionCheckpointer

    from raydet.inference.export.exporting import export

    file = shutil.copy(Path(trained.folder, "model_best.pth"), "alone.pth")
    alone, image = raydet.load_model(file), shapes / "images/studio_val_000.png"
    assert alone(image, "best")["instances"].scores.tolist() == model(image, "best")["instances"].scores.tolist() != []
    assert (alone.classes, alone.class_ids) == (model.classes, model.class_ids)
    assert raydet.evaluate(file)["bbox/AP"] == trained.best.value > 5
    export(file, "out", "torchscript", None, print)
    assert json.loads(Path("out/model.json").read_text())["step"] == trained.best.step
    DetectionCheckpointer(alone.model).load(file)
    assert "thresholds" in torch.load(file, weights_only=True)["raydet"]


def test_weights_of_an_earlier_release_open_from_their_folder_and_not_without():
    run = shutil.copytree(ROOT / "tests/store/released/retinanet-c51e132", "runs/run")
    assert raydet.load_model(f"{run}/model_best.pth").classes == ["circle", "cross", "square", "triangle"]
    with pytest.raises(InputError, match="needs the rest of its run folder"):
        raydet.load_model(shutil.copy(f"{run}/model_best.pth", "alone.pth"))
