"""Prediction in one process, and the page that compares runs."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import raydet
from raydet import InputError
from raydet.api import predicting
from raydet.api.comparing import compare
from raydet.reporting import drawing
from raydet.reporting.fonts import label_font


def predict(run, *inputs, threshold=0.2):
    predicting.predict(run.folder, inputs, "out", threshold, True, None, 0)
    return json.loads(Path("out/detections.json").read_text())


def test_a_list_of_images_gives_what_each_does_alone(trained, shapes):
    model = raydet.load_model(trained.folder)
    images = [Image.open(file) for file in sorted(shapes.glob("images/studio_train*"))[:6]]
    images[1] = images[1].resize((150, 90))
    for together, image in zip(model(images, 0.1), images, strict=True):
        assert together["instances"].scores.tolist() == pytest.approx(
            model(image, 0.1)["instances"].scores.tolist(), abs=1e-5
        )


def test_the_best_thresholds_are_the_reports_and_apply_by_class(trained, shapes):
    best = raydet.load_model(trained.folder).best_thresholds()
    everything = predict(trained, str(shapes / "images"), threshold=0)
    kept = predict(trained, str(shapes / "images"), threshold="best")
    assert kept == [row for row in everything if row["score"] >= np.float32(best.get(row["category_name"], 0.5))] != []
    assert all(f"{value:.2f}" in Path(trained.folder, "report.html").read_text() for value in best.values())


def test_a_video_gives_detections_by_frame_and_a_drawn_copy(trained, shapes):
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"FFV1"), 10, (128, 128))
    files = sorted(shapes.glob("images/studio_train*"))[:9]
    for file in files:
        writer.write(cv2.imread(str(file)))
    writer.release()
    stills, frames = predict(trained, *map(str, files)), predict(trained, "clip.avi")
    assert (
        [(row["frame"], row["bbox"]) for row in frames]
        == [(row["image_id"], pytest.approx(row["bbox"], abs=0.02)) for row in stills]
        != []
    )
    drawn = cv2.VideoCapture("out/videos/clip.avi.mp4")
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (9, 10)
    Path("cut.avi").write_bytes(Path("clip.avi").read_bytes()[: Path("clip.avi").stat().st_size // 2])
    Path("text.mp4").write_text("no video")
    with pytest.raises(InputError, match=r"(?s)cut.avi ends after \d of 9 frames.*text.mp4 cannot be read"):
        predict(trained, "cut.avi", "text.mp4", "clip.avi")
    assert len(Path("out/unreadable.txt").read_text().splitlines()) == 2


@pytest.mark.parametrize("names", [("кот", "пёс"), ("猫", "犬"), ("بط", "قط")])
def test_labels_in_other_scripts_can_be_told_apart(names):
    blank, shapes = Image.new("RGB", (200, 100)), [drawing.Shape((5, 5, 150, 80), 0)]
    assert drawing.draw(blank, shapes, names[:1]) != drawing.draw(blank, shapes, names[1:])
    assert label_font("a\U000f0041", 10)[0] == "a\\U000f0041"


def test_a_comparison_shows_what_differs_and_keeps_names_as_text(trained, tiny, shapes):
    shutil.copytree(trained.folder, "<i>first")
    renamed = {f"data.{place}.rename": {"circle": "<b>o</b>"} for place in ("train.0", "train.1", "val.0")}
    other = raydet.train(tiny({"training.lr": 0.00123, **renamed}))
    compare([str(Path("<i>first").absolute()), other.folder], "page.html")
    page = Path("page.html").read_text()
    assert all(text in page for text in ("training.lr", "0.00123", "&lt;i&gt;first", "&lt;b&gt;o&lt;/b&gt;", "square"))
    assert not any(text in page for text in ("<i>", "<b>o", "training.batch_size"))
