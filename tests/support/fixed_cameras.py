"""Different photos that are alike in all but a small part. Each kind gives so many pictures, each with its box."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def _backdrop(size):
    blobs = np.random.default_rng(0).integers(60, 170, (18, 24, 3), np.uint8)
    return Image.fromarray(blobs).resize(size, Image.BICUBIC)


def _with_sensor_noise(picture, rng):
    noise = rng.integers(-4, 5, (picture.height, picture.width, 1), np.int16)
    return Image.fromarray((np.asarray(picture) + noise).clip(0, 255).astype(np.uint8))


def small_objects(count):
    """An object of six pixels, in another place of a large view each time."""
    rng, backdrop = np.random.default_rng(0), _backdrop((1280, 960))
    for left, top in rng.integers(20, 900, (count, 2)).tolist():
        picture = backdrop.copy()
        ImageDraw.Draw(picture).rectangle([left, top, left + 5, top + 5], (225, 225, 225))
        yield _with_sensor_noise(picture, rng), (left, top, 6, 6)


def lamps(count):
    """A lamp in three colours that are equally bright, in one place for each three."""
    rng, backdrop = np.random.default_rng(0), _backdrop((640, 480))
    for number in range(count):
        picture, left = backdrop.copy(), 20 + 50 * (number // 3)
        colour = [(255, 40, 40), (20, 165, 20), (70, 90, 255)][number % 3]
        ImageDraw.Draw(picture).ellipse([left, 200, left + 15, 215], colour)
        yield _with_sensor_noise(picture, rng), (left, 200, 16, 16)


def forms(count):
    """One printed page, with another number in its one field."""
    rng, font = np.random.default_rng(0), ImageFont.load_default(22)
    printed = Image.new("RGB", (1275, 1650), "white")
    pen = ImageDraw.Draw(printed)
    pen.rectangle([80, 60, 1200, 150], (30, 30, 30))
    for line in range(36):
        words = ["".join(rng.choice(list("abcdefghiklmnoprstu"), rng.integers(3, 9))) for _ in range(line % 12 + 2)]
        pen.text((90, 200 + 38 * line), " ".join(words), "black", font)
    for _ in range(count):
        page = printed.copy()
        ImageDraw.Draw(page).text((700, 200), "".join(map(str, rng.integers(0, 10, 10))), "black", font)
        yield page, (700, 200, 135, 28)


KINDS = {"small-objects": small_objects, "lamps": lamps, "forms": forms}
