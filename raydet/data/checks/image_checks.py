"""Checks a dataset's images against its annotations."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from raydet.data.checks.problems import Problems
from raydet.data.images import reading
from raydet.data.images.deep_images import Header
from raydet.data.images.hashes import index_images
from raydet.data.images.headers import read_headers
from raydet.data.images.thumbnails import read_thumbnail
from raydet.data.records import Records
from raydet.data.requirements import DataRequirements
from raydet.utils import paths

# Training looks at the headers of this many images of each set; `raydet check` decodes them all.
QUICK_HEADERS, QUICK_REMOTE_HEADERS = 2000, 32


def check_images(
    records: Records, name: str, needs: DataRequirements, problems: Problems, thorough: bool
) -> tuple[Records, list[str]]:
    """Reports missing, unreadable and wrongly sized images, and fills in the sizes that were not recorded.

    Also returns the files of more than 8 bits among a sample, which is the same with and without `thorough`.
    """
    files = records.files()
    present = _present(files)
    missing = [file for file, found in zip(files, present, strict=True) if not found]
    message = "{n} [image is|images are] missing. Set `images` to the folder that holds [it|them]"
    sizes, is_remote = records.images.size.copy(), paths.is_remote(files[0])
    can_skip = needs.skips_bad_images and not is_remote and len(missing) <= reading.most_skipped(len(files))
    problems.add("missing_image", name, message, missing, fatal=not (can_skip and sizes[~present].all()))
    sampled = np.zeros(len(files), bool)
    budget = min(QUICK_REMOTE_HEADERS if is_remote else QUICK_HEADERS, len(files))
    sampled[np.linspace(0, len(files) - 1, budget).round().astype(int)] = True
    indices = np.flatnonzero((thorough | sampled | ~sizes.all(1)) & present).tolist()

    headers, unreadable, mismatched = {}, [], []
    for index, found in zip(indices, _inspect([files[index] for index in indices], thorough), strict=True):
        if isinstance(found, reading.BadImage):
            if not (needs.own_mapper and isinstance(found, reading.UnknownFormat) and sizes[index].all()):
                unreadable.append(str(found))
            continue
        headers[index] = found
        if not sizes[index].all():
            sizes[index] = found.size
        elif found.size != (recorded := tuple(sizes[index].tolist())):
            mismatched.append(reading.size_mismatch(files[index], found.size, recorded))
    # Where a size is known, the image can be skipped when its turn comes.
    is_fatal = not (needs.skips_bad_images and sizes[present].all())
    message = "{n} [image|images] cannot be read" + (". Fix [it|them], or set data.on_bad_image: skip" * is_fatal)
    problems.add("unreadable_image", name, message, unreadable, fatal=is_fatal)
    fix = "{n} [image differs from its|images differ from their] recorded size. Correct the annotations or the images"
    problems.add("size_mismatch", name, fix, mismatched, fatal=True)
    if not needs.own_mapper:
        _report_dropped_parts({paths.name(files[index]): header for index, header in headers.items()}, name, problems)
    deep = [files[index] for index, header in headers.items() if header.is_deep and sampled[index]]
    return replace(records, images=replace(records.images, size=sizes)), deep


def _inspect(files: list[str], thorough: bool) -> Iterator[Header | reading.BadImage]:
    """The index tells which images are sound. Only the others are read here, to learn what is wrong with them."""
    is_decodable = index_images(files)["is_readable"] if thorough else np.ones(len(files), bool)
    for file, header, decodes in zip(files, read_headers(files), is_decodable, strict=True):
        try:
            header = header or reading.read_header(file)
            if not decodes:
                read_thumbnail(file)
            yield header
        except reading.BadImage as error:
            yield error


def _report_dropped_parts(headers: dict[str, Header], name: str, problems: Problems) -> None:
    bands = [f"{file}: {header.bands} bands" for file, header in headers.items() if header.bands not in (1, 3)]
    message = "{n} [image has|images have] bands that are dropped: the first three are used, or the first of two"
    problems.add("dropped_bands", name, f"{message}. For the others, set data.mapper", bands)
    pages = [f"{file}: {header.pages} pages" for file, header in headers.items() if header.pages > 1]
    problems.add("dropped_pages", name, "{n} [image has|images have] pages after the first, which are dropped", pages)


def _present(files: list[str]) -> np.ndarray:
    """Lists each folder once, which on network storage is far quicker than asking for each file."""
    by_folder = defaultdict(list)
    for index, file in enumerate(files):
        folder, name = (paths.parent(file), paths.name(file)) if paths.is_remote(file) else os.path.split(file)
        by_folder[folder].append((index, name))
    present = np.zeros(len(files), bool)
    for folder, entries in by_folder.items():
        names = set(paths.listing(folder))
        for index, name in entries:
            # A file system that ignores case has files that its listing spells differently.
            present[index] = name in names or (not paths.is_remote(folder) and os.path.isfile(files[index]))
    return present
