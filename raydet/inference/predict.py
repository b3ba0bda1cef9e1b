"""`raydet predict`: detections in COCO's format, and drawn images."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from raydet.data.images import IMAGE_SUFFIXES, read_image
from raydet.evaluation import drawing
from raydet.evaluation.scoring import Detections
from raydet.inference.predictor import Predictor
from raydet.store import documents
from raydet.utils import downloads, paths
from raydet.utils.errors import InputError


def find_images(places: Sequence[str], out: Path) -> list[str]:
    """Inside a folder, what an earlier call drew into `out` is passed over."""
    files = []
    drawn = f"{out.absolute()}/images/"
    for place in (paths.join(os.getcwd(), place) for place in places):
        if paths.is_file(place):
            files.append(place)
            continue
        if not paths.is_folder(place):
            raise InputError(f"{place} does not exist. Name image files, or folders of them.")
        names = [name for name in paths.listing(place, recursive=True) if not paths.name(name).startswith(".")]
        if not (found := [paths.join(place, name) for name in names if paths.suffix(name) in IMAGE_SUFFIXES]):
            raise InputError(f"{place} holds no images ({' '.join(IMAGE_SUFFIXES)}).")
        files += [file for file in found if not file.startswith(drawn)]
    return list(dict.fromkeys(files))


def predict(predictor: Predictor, files: list[str], out: Path, threshold: float, draw: bool) -> tuple[int, list[str]]:
    """Writes detections.json and images/. Returns the number of detections, and why any image could not be read."""
    root = os.path.commonpath([os.path.dirname(downloads.path_of(file)) for file in files])
    results: list[dict[str, Any]] = []
    unreadable = []
    for image_id, file in enumerate(files):
        try:
            output = predictor(file, threshold)
        except InputError as error:
            unreadable.append(str(error))
            continue
        found = Detections.of(output["instances"], image_id) if "instances" in output else Detections()
        results += _results(found, file, predictor)
        if draw:
            picture = read_image(file)
            if "sem_seg" in output:
                picture = drawing.tint(picture, output["sem_seg"].argmax(0).cpu().numpy())
            name = os.path.relpath(downloads.path_of(file), root)
            target = out / "images" / (name if paths.suffix(name) == ".jpg" else f"{name}.jpg")
            target.parent.mkdir(parents=True, exist_ok=True)
            drawing.draw(picture, drawing.predicted(found, image_id), predictor.classes).save(target, quality=90)
    paths.write_bytes(str(out / "detections.json"), documents.encode(results))
    return len(results), unreadable


def _results(found: Detections, file: str, predictor: Predictor) -> Iterator[dict[str, Any]]:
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
