"""The files in which `raydet predict` leaves an image's label maps."""

from collections.abc import Sequence

from raydet.evaluation.label_maps import LabelMaps, SegmentNames, semantic_png
from raydet.inference.inputs import Input
from raydet.store import documents
from raydet.utils import paths

FORMAT_VERSION = 1
CLASSES = "label_maps.json"


def _names_for(item: Input) -> dict[str, list[str]]:
    """By task. They follow the name of the drawn copy, which is unique."""
    stem = item.drawing.removeprefix("images/").removesuffix(".jpg")
    return {
        "sem_seg": [f"sem_seg/{stem}.png"],
        "panoptic_seg": [f"panoptic_seg/{stem}.{end}" for end in ("png", "json")],
    }


def names(files: Sequence[Input], tasks: Sequence[str]) -> list[str]:
    """All that is written for these inputs. A video's frames are only drawn."""
    per_image = [name for item in files if not item.is_video for task in tasks for name in _names_for(item)[task]]
    return [CLASSES, *per_image] if tasks else []


def write_classes(out: str, class_names: SegmentNames) -> None:
    """What each value in a semantic map means."""
    documents.write(paths.join(out, CLASSES), FORMAT_VERSION, {"classes": class_names.semantic})


def write_maps(out: str, item: Input, maps: LabelMaps, tasks: Sequence[str], class_names: SegmentNames) -> None:
    """A panoptic map is in COCO's format, with its `segments_info` beside it."""
    files = {task: [paths.join(out, name) for name in listed] for task, listed in _names_for(item).items()}
    if "sem_seg" in tasks and maps.semantic is not None:
        paths.write_bytes(files["sem_seg"][0], semantic_png(maps.semantic))
    if "panoptic_seg" in tasks and maps.panoptic:
        segments = [
            {
                "id": segment.id,
                "category_name": class_names(segment.label, segment.is_thing),
                "isthing": segment.is_thing,
                "area": int((maps.panoptic.ids == segment.id).sum()),
            }
            for segment in maps.panoptic.segments
        ]
        picture, listing = files["panoptic_seg"]
        paths.write_bytes(picture, maps.panoptic.png())
        documents.write(listing, FORMAT_VERSION, {"file_name": paths.address(item.file), "segments_info": segments})
