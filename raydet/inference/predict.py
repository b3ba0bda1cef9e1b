"""`raydet predict`: detections in COCO's format, and drawn images and videos."""

import io
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import batched, chain, pairwise
from typing import Any

from PIL import Image

from raydet.data.images import IMAGE_SUFFIXES
from raydet.data.loader import Sample
from raydet.evaluation import drawing
from raydet.evaluation.scoring import Detections
from raydet.inference.predictor import Predictor, Threshold
from raydet.inference.videos import VIDEO_SUFFIXES, Video, is_video, video_writer
from raydet.store import documents
from raydet.utils import paths
from raydet.utils.errors import InputError

Row = dict[str, Any]
GROUP = 16  # files that are decoded, and then batched by size, together
_DECODERS = 4


@dataclass(frozen=True)
class Settings:
    """What to keep and where to draw it."""

    threshold: Threshold
    out: str
    draw: bool
    root: str  # the folder that holds all inputs; drawn files keep their place below it


@dataclass
class Outcome:
    detections: int = 0
    unreadable: list[str] = field(default_factory=list)  # a sentence for each file


def find_inputs(places: Sequence[str], out: str) -> list[str]:
    """The images and videos. Inside a folder, what an earlier call drew into `out` is passed over."""
    files, suffixes = [], (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
    drawn = tuple(f"{_address(paths.join(out, kind))}/" for kind in ("images", "videos"))
    for place in (paths.join(os.getcwd(), place) for place in places):
        if paths.is_file(place):
            files.append(place)
            continue
        if not paths.is_folder(place):
            raise InputError(f"{place} does not exist. Name images or videos, or folders of them.")
        found = [paths.join(place, name) for name in paths.visible_files(place) if paths.suffix(name) in suffixes]
        if not (found := [file for file in found if not file.startswith(drawn) or place.startswith(out)]):
            raise InputError(f"{place} holds no images or videos ({' '.join(suffixes)}).")
        files += found
    return list(dict.fromkeys(files))


def _address(path: str) -> str:
    """Without the options that a bucket's URI may end in."""
    return path.partition("?")[0] if paths.is_remote(path) else path


def common_root(files: Sequence[str]) -> str:
    return os.path.commonpath({os.path.dirname(os.path.join("/", _address(file))) for file in files})


def write_json(predictor: Predictor, files: list[str], settings: Settings, advance: Callable[[int], None]) -> Outcome:
    """Writes detections.json. Until then the detections wait on disk, so that memory does not grow with them."""
    outcome = Outcome()
    with tempfile.TemporaryFile() as spool:
        spool.write(b"[")
        for row in detect(predictor, enumerate(files), settings, outcome, advance):
            spool.write(b",\n" * (spool.tell() > 1) + documents.encode(row))
        spool.write(b"]\n")
        spool.flush()
        with mmap.mmap(spool.fileno(), 0) as content, memoryview(content) as view:
            paths.write_bytes(paths.join(settings.out, "detections.json"), view)
    return outcome


def detect(
    predictor: Predictor,
    files: Iterable[tuple[int, str]],
    settings: Settings,
    outcome: Outcome,
    advance: Callable[[int], None] = lambda files: None,
) -> Iterator[Row]:
    """A row for each detection in the files, which come with their ids. The next group is decoded meanwhile."""
    with ThreadPoolExecutor(_DECODERS) as pool:
        groups = (
            [(number, file, None if is_video(file) else pool.submit(predictor.sample, file)) for number, file in group]
            for group in batched(files, GROUP)
        )
        for group, _ in pairwise(chain(groups, [[]])):
            samples: dict[tuple[int, str], Sample] = {}
            for number, file, decoding in group:
                try:
                    if decoding:
                        samples[number, file] = decoding.result()
                        continue
                    for row in _in_video(predictor, number, file, settings):
                        outcome.detections += 1
                        yield row
                except (InputError, FileNotFoundError) as error:
                    outcome.unreadable.append(str(error))
            for (number, file), output in zip(
                samples, predictor.run([*samples.values()], settings.threshold), strict=True
            ):
                found = _detections(output, number)
                outcome.detections += len(found.rows)
                yield from _rows(found, file, predictor)
                if settings.draw:
                    content = io.BytesIO()
                    _drawn(predictor.picture(file), output, found, number, predictor).save(content, "JPEG", quality=90)
                    paths.write_bytes(_target(file, "images", ".jpg", settings), content.getvalue())
            advance(len(group))


def _in_video(predictor: Predictor, number: int, file: str, settings: Settings) -> Iterator[Row]:
    video = Video(file)
    with video_writer(_target(file, "videos", ".mp4", settings), video.rate) if settings.draw else nullcontext() as add:
        for frames in batched(enumerate(video), predictor.batch_size):
            outputs = predictor([picture for _, picture in frames], settings.threshold)
            for (frame, picture), output in zip(frames, outputs, strict=True):
                found = _detections(output, number)
                yield from (row | {"frame": frame} for row in _rows(found, file, predictor))
                if add:
                    add(_drawn(picture, output, found, number, predictor))
    video.require_whole()


def _detections(output: dict[str, Any], number: int) -> Detections:
    return Detections.of(output["instances"], number) if "instances" in output else Detections()


def _drawn(
    picture: Image.Image, output: dict[str, Any], found: Detections, number: int, predictor: Predictor
) -> Image.Image:
    if "sem_seg" in output:
        picture = drawing.tint(picture, output["sem_seg"].argmax(0).cpu().numpy())
    return drawing.draw(picture, drawing.predicted(found, number), predictor.classes)


def _target(file: str, kind: str, suffix: str, settings: Settings) -> str:
    name = os.path.relpath(os.path.join("/", _address(file)), settings.root)
    return paths.join(settings.out, kind, name if paths.suffix(name) == suffix else name + suffix)


def _rows(found: Detections, file: str, predictor: Predictor) -> Iterator[Row]:
    for row, (image_id, *box, score, label) in enumerate(found.rows.tolist()):
        yield {
            "image_id": int(image_id),
            "file_name": file,
            "category_id": predictor.class_ids[int(label)],
            "category_name": predictor.classes[int(label)],
            "bbox": [round(value, 2) for value in box],
            "score": score,
            **({"segmentation": found.masks[row]} if found.masks else {}),
            **({"keypoints": found.keypoints[row]} if found.keypoints else {}),
        }
