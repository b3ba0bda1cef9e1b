"""The versions of one photo are found, and different photos are not joined."""

from pathlib import Path

import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from raydet.data.images import thumbnails
from raydet.data.splits import likeness
from tests.support import fixed_cameras
from tests.support.drawn import photo, photo_numbers, photos
from tests.support.jobs import shared

COPIES = {
    "saved again": lambda picture: picture,
    "resized": lambda picture: picture.resize((picture.width * 2 // 3, picture.height // 2)),
    "brighter": lambda picture: ImageEnhance.Brightness(picture).enhance(1.2),
    "mirrored": ImageOps.mirror,
    "upside down": ImageOps.flip,
}


def saved(pictures):
    for name, picture in pictures.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(name)
    return [str(Path(name).absolute()) for name in pictures]


def groups(files, boxes=None):
    by_photo = {}
    for file, number in photo_numbers(files, boxes).items():
        by_photo.setdefault(number, []).append(Path(file).name)
    return sorted(group for group in by_photo.values() if len(group) > 1)


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_is_found_among_other_photos(kind):
    assert groups(saved(photos(range(20)) | {"copy.jpg": COPIES[kind](photo(7))})) == [["photo7.png", "copy.jpg"]]


def test_a_fixed_cameras_photos_stay_apart_and_their_copies_are_found():
    frames = {}
    for number in range(40):  # more than a bucket in which all pairs are compared
        frames[f"{number}.png"] = frame = photo(0, 192)
        left, top = 10 + number % 8 * 22, 10 + number // 8 * 34
        ImageDraw.Draw(frame).rectangle([left, top, left + 6, top + 6], "white")
    assert groups(saved(frames | {"copy.jpg": frames["17.png"]})) == [["17.png", "copy.jpg"]]


@pytest.mark.parametrize("kind", fixed_cameras.KINDS)
@pytest.mark.parametrize("name", ["{}.png", "1_jpg.rf.{}.png"], ids=["apart", "namesakes"])
def test_photos_that_differ_only_in_a_label_stay_apart_and_a_copy_without_labels_is_found(kind, name):
    pictures, boxes = zip(*fixed_cameras.KINDS[kind](3), strict=True)
    files = saved({name.format(number): picture for number, picture in enumerate(pictures)} | {"c.jpg": pictures[1]})
    labels = {file: [box] for file, box in zip(files, boxes, strict=False)}
    assert groups(files, labels) == [[name.format(1), "c.jpg"]]


def test_a_grey_copy_is_found():
    assert groups(saved(photos(range(3)) | {"grey.png": photo(1).convert("L")})) == [["photo1.png", "grey.png"]]


def test_blank_images_are_no_twins_but_a_file_with_one_dot_is_its_copys():
    blank, dotted = Image.new("RGB", (64, 64), "grey"), Image.new("RGB", (64, 64), "grey")
    dotted.putpixel((9, 9), (255, 255, 255))
    assert groups(saved({"a.png": blank, "b.png": blank, "c.png": dotted, "d.png": dotted})) == [["c.png", "d.png"]]


CUTOUT = ImageOps.expand(Image.new("L", (20, 20)), (30, 50, 78, 58), 255)
VERSIONS = {
    "rotated": lambda picture: picture.rotate(25, Image.BILINEAR),
    "rotated on white": lambda picture: picture.rotate(-40, Image.BILINEAR, expand=True, fillcolor="white"),
    "with a cutout": lambda picture: Image.composite(picture, Image.new("RGB", picture.size), CUTOUT),
    "turned": lambda picture: picture.rotate(90),
    "cropped": lambda picture: picture.resize(picture.size, box=(12, 20, 120, 116)),
    "mirrored and rotated": lambda picture: ImageOps.mirror(picture).rotate(10, Image.BILINEAR),
}


@pytest.mark.parametrize("kind", VERSIONS)
def test_among_namesakes_the_pixels_tell_the_versions(kind):
    pictures = {f"1_jpg.rf.{seed}.jpg": photo(seed, 128, blobs=10) for seed in range(4)}
    pictures["1_jpg.rf.x.jpg"] = VERSIONS[kind](photo(2, 128, blobs=10))
    assert groups(saved(pictures)) == [["1_jpg.rf.2.jpg", "1_jpg.rf.x.jpg"]]


def test_no_two_photos_of_the_chess_board_are_joined():
    assert groups(sorted(map(str, shared("chess").glob("*/*.jpg")))) == []


def test_a_second_search_decodes_only_what_has_changed(monkeypatch):
    files = saved(photos(range(4)) | {"copy.jpg": photo(1)})
    first, decoded, decode = groups(files), [], thumbnails.thumbnail
    monkeypatch.setattr(
        thumbnails, "thumbnail", lambda *given, **more: decoded.append(given[1]) or decode(*given, **more)
    )
    monkeypatch.setattr(likeness, "is_copy", lambda *given: pytest.fail("a verdict was not cached"))
    photo(50).save("photo3.png")
    assert (groups(files), decoded) == (first, [files[3]])
