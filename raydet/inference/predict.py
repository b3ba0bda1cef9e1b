"""`raydet predict`: detections in COCO's format, and drawn images and videos."""

import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

from more_itertools import batched
from PIL import Image

from raydet.data.loader import Sample
from raydet.evaluation.scoring import Detections
from raydet.inference import map_files
from raydet.inference.inputs import Input
from raydet.inference.predictor import Predictor, Threshold
from raydet.reporting import drawing
from raydet.store import documents
from raydet.tasks.colours import encoded
from raydet.tasks.label_maps import LabelMaps
from raydet.utils import paths
from raydet.utils.errors import InputError, one_line

Row = dict[str, Any]
GROUP = 16  # files that are decoded, and then batched by size, together
_DECODERS = 4
_LONGEST_JPEG = 65_000


@dataclass(frozen=True)
class Settings:
    """What to keep and where to draw it."""

    threshold: Threshold
    out: str
    draw: bool


@dataclass
class Outcome:
    detections: int = 0
    unreadable: list[str] = field(default_factory=list)  # a sentence for each file
    unread_images: list[int] = field(default_factory=list)  # the ids of those that are images
    at_the_limit: int = 0  # images and frames


def write_json(predictor: Predictor, files: list[Input], settings: Settings, advance: Callable[[int], None]) -> Outcome:
    """Writes detections.json. Until then the detections wait on disk, so that memory does not grow with them."""
    outcome = Outcome()
    with tempfile.TemporaryFile() as spool:
        spool.write(b"[")
        separator = b""
        for row in detect(predictor, enumerate(files), settings, outcome, advance):
            spool.write(separator + documents.encode(row))
            separator = b",\n"
        spool.write(b"]\n")
        spool.flush()
        with mmap.mmap(spool.fileno(), 0) as content, memoryview(content) as view:
            paths.write_bytes(paths.join(settings.out, "detections.json"), view)
    return outcome


def detect(
    predictor: Predictor,
    files: Iterable[tuple[int, Input]],
    settings: Settings,
    outcome: Outcome,
    advance: Callable[[int], None] = lambda files: None,
) -> Iterator[Row]:
    """A row for each detection in the files, which come with their ids. The next group is decoded meanwhile."""
    at_the_limit = predictor.images_at_the_limit
    with ThreadPoolExecutor(_DECODERS) as pool:
        groups = (
            [
                (number, item, None if item.is_video else pool.submit(predictor.sample, item.file))
                for number, item in group
            ]
            for group in batched(files, 1 if predictor.is_tiled else GROUP)  # a tiled image keeps its full size
        )
        for group, _ in pairwise(chain(groups, [[]])):
            samples: dict[tuple[int, Input], Sample] = {}
            for number, item, decoding in group:
                try:
                    if decoding:
                        samples[number, item] = decoding.result()
                    else:
                        yield from _in_video(predictor, number, item, settings, outcome)
                except (InputError, FileNotFoundError) as error:
                    outcome.unreadable.append(str(error))
                except ValueError as error:  # from a mapper of the user's own, as for an image of one row
                    outcome.unreadable.append(f"{item.file} cannot be made the model's input ({one_line(error)}).")
            outcome.unread_images += [n for n, item, decoding in group if decoding and (n, item) not in samples]
            results = predictor.detections([*samples.values()], settings.threshold)
            for (number, item), (found, maps) in zip(samples, results, strict=True):
                outcome.detections += len(found.rows)
                yield from _rows(found, number, item.file, predictor)
                if maps:
                    map_files.write_maps(settings.out, item, maps, predictor.map_tasks, predictor.segment_names)
                if settings.draw:
                    drawn = _drawn(predictor.picture(item.file), found, maps, predictor)
                    paths.write_bytes(paths.join(settings.out, item.drawing), encoded(drawn, "JPEG", quality=90))
            advance(len(group))
    outcome.at_the_limit += predictor.images_at_the_limit - at_the_limit


def _in_video(predictor: Predictor, number: int, item: Input, settings: Settings, outcome: Outcome) -> Iterator[Row]:
    from raydet.inference.videos import Video, video_writer  # PyAV is an extra

    video = Video(item.file, predictor.scaling)
    with video_writer(paths.join(settings.out, item.drawing), video) if settings.draw else nullcontext() as add:
        for frames in batched(enumerate(_until_cut_off(video, outcome)), predictor.batch_size):
            results = predictor.detections([predictor.sample(picture) for _, picture in frames], settings.threshold)
            for (frame, picture), (found, maps) in zip(frames, results, strict=True):
                outcome.detections += len(found.rows)
                yield from (row | {"frame": frame} for row in _rows(found, number, item.file, predictor))
                if add:
                    add(_drawn(picture, found, maps, predictor))


def _until_cut_off(video: Iterable[Image.Image], outcome: Outcome) -> Iterator[Image.Image]:
    """A fault only ends the frames, so that those of the last batch before it are not lost."""
    try:
        yield from video
    except InputError as error:
        outcome.unreadable.append(str(error))


def _drawn(picture: Image.Image, found: Detections, maps: LabelMaps | None, predictor: Predictor) -> Image.Image:
    if maps:
        picture = maps.drawn_on(picture)
    return drawing.draw(picture, drawing.predicted(found, 0), predictor.classes, min(max(picture.size), _LONGEST_JPEG))


def _rows(found: Detections, image_id: int, file: str, predictor: Predictor) -> Iterator[Row]:
    for row, (_, *box, score, label) in enumerate(found.rows.tolist()):
        yield {
            "image_id": image_id,
            "file_name": paths.address(file),
            "category_id": predictor.class_ids[int(label)],
            "category_name": predictor.classes[int(label)],
            "bbox": [round(value, 2) for value in box],
            "score": score,
            **found.shapes_at(row),
        }
