"""The colour of each class, in drawings and in the palettes of label maps."""

import colorsys
import io

import numpy as np
from PIL import Image


def colour(label: int) -> tuple[int, int, int]:
    """Golden-ratio steps around the hue circle keep neighbouring labels apart."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb((0.33 + label * 0.618) % 1, 0.85, 0.95))
    return red, green, blue


def tint(picture: Image.Image, labels: np.ndarray) -> Image.Image:
    """Colours each pixel by its label; those below 0 stay as they are."""
    pixels = np.array(picture)
    palette = np.array([colour(label) for label in range(labels.max(initial=0) + 1)])
    pixels[labels >= 0] = 0.6 * pixels[labels >= 0] + 0.4 * palette[labels[labels >= 0]]
    return Image.fromarray(pixels)


def encoded(image: Image.Image, kind: str = "PNG", **options: int) -> bytes:
    """The content of an image file of that `kind`, with Pillow's `options` for it."""
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()
