"""Indexing a set's images: `python benchmarks/first_look.py cpu | memory [FORMAT...] | folder IMAGES STORAGE`.

cpu     the CPU time for each of BCCD's JPEGs, which have 640 by 480 pixels
memory  the peak memory of a process that looks at images of the most pixels that raydet takes, in each format
folder  the time for a folder of images, on the Ray that it finds. `make test-cluster` runs this on one node and on two.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import common  # noqa: F401 (it puts the tests' helpers on the path)
import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from raydet.data.checks.problems import Problems
from raydet.data.images.hashes import index_images
from raydet.data.images.headers import read_headers
from raydet.data.images.pixel_range import find_scaling
from raydet.data.images.reading import MAX_PIXELS
from raydet.data.images.thumbnails import read_thumbnail
from raydet.data.requirements import DataRequirements
from tests.support.drawn import photo_numbers

WIDTH = 15_000
HEIGHT = MAX_PIXELS // WIDTH


def pixels(bands, dtype=np.uint8):
    """Noise that repeats, so that the files are quick to write."""
    tile = np.random.default_rng(0).integers(0, 256, (100, 100, bands)).astype(dtype)
    return np.tile(tile, (HEIGHT // 100, WIDTH // 100, 1)).squeeze()


def with_pillow(bands, **options):
    return lambda file: Image.fromarray(pixels(bands)).save(file, **options)


def with_tifffile(bands, dtype, **options):
    photometric = "rgb" if bands >= 3 else "minisblack"
    return lambda file: tifffile.imwrite(file, pixels(bands, dtype), photometric=photometric, **options)


WRITERS = {
    "baseline.jpg": with_pillow(3),
    "progressive.jpg": with_pillow(3, progressive=True, subsampling=0, quality=30),
    "rgba.png": with_pillow(4, compress_level=1),
    "rgb-16-bit.png": lambda file: Path(file).write_bytes(imagecodecs.png_encode(pixels(3, np.uint16), level=1)),
    "lossless.webp": with_pillow(3, lossless=True, method=0, quality=0),
    "rgb.bmp": with_pillow(3),
    "rgb.tif": with_tifffile(3, np.uint8),
    "rgb-one-strip-deflate.tif": with_tifffile(3, np.uint8, compression="zlib", rowsperstrip=HEIGHT),
    "rgb-float.tif": with_tifffile(3, np.float32),
    "rgba-16-bit-tiled.tif": with_tifffile(4, np.uint16, compression="zlib", tile=(512, 512)),
    "rgb-16-bit-one-strip-deflate.tif": with_tifffile(3, np.uint16, compression="zlib", rowsperstrip=HEIGHT),
    "rgb-16-bit-one-strip-packbits.tif": with_tifffile(3, np.uint16, compression="packbits", rowsperstrip=HEIGHT),
}


def look_at_copies(file):
    """All that a first start does with four such images, and then this process's peak memory in GB."""
    files = [f"{file}.{number}{Path(file).suffix}" for number in range(4)]
    for copy in files:
        os.link(file, copy)
    photo_numbers(files)
    assert index_images(files)["is_readable"].all()
    read_thumbnail(file)
    deep = [copy for copy, header in zip(files, read_headers(files), strict=True) if header.is_deep]
    find_scaling("auto", deep, [], DataRequirements(), Problems())
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 / 1e9


def write(name, file):
    WRITERS[name](file)


def in_a_new_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def memory(names):
    for name in names or WRITERS:
        with tempfile.TemporaryDirectory() as folder:
            in_a_new_process(write, name, f"{folder}/{name}")
            print(f"{name}: {in_a_new_process(look_at_copies, f'{folder}/{name}'):.2f} GB", flush=True)


def cpu(scratch):
    from common import DATA, hardware

    print(hardware())
    files = sorted(map(str, DATA.glob("bccd/JPEGImages/*.jpg")))
    for attempt in range(3):
        os.environ["RAYDET_CACHE"] = f"{scratch}/{attempt}"
        for look in ("first", "second"):
            start = time.process_time()
            photo_numbers(files)
            print(f"The {look} look: {1000 * (time.process_time() - start) / len(files):.2f} ms of CPU an image")


def on_a_cluster(folder, storage):
    """Connecting to Ray is part of the time."""
    from raydet.cluster import first_look
    from raydet.job.schema import Job
    from raydet.reporting.console import Screen

    files, looked_at, run = sorted(map(str, Path(folder).iterdir())), [], first_look._Runner.__call__
    first_look._Runner.__call__ = lambda runner, look, work: looked_at.extend(work) or run(runner, look, work)
    start = time.perf_counter()
    with first_look.looking_at_images(Job(model={"config": ""}, storage=storage), Screen(stderr=True)):
        assert index_images(files)["is_readable"].all()
    print(f"{len(files):,} images in {time.perf_counter() - start:.1f} s, with {len(looked_at)} looked at")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["cpu", "memory", "folder"])
    parser.add_argument("arguments", nargs="*", help=f"the formats are {' '.join(WRITERS)}")
    options = parser.parse_args()
    if options.what == "folder":
        on_a_cluster(*options.arguments)
    else:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["RAYDET_CACHE"] = cache
            cpu(cache) if options.what == "cpu" else memory(options.arguments)
