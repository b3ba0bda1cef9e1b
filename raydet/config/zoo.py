"""detectron2's model zoo: its configs, its trained checkpoints, and the classes that those were trained on."""

import re
from pathlib import Path

import detectron2
from detectron2.data import MetadataCatalog

from raydet.utils import paths, private
from raydet.utils.errors import InputError

_MODEL_ZOO = private.import_model_zoo()  # now, so that a project's own import of it works too
ZOO = Path(detectron2.__file__).parent / "model_zoo" / "configs"
# The training set of the checkpoints in each of the zoo's folders.
_TRAINED_ON = {
    "COCO-Keypoints": "keypoints_coco_2017_train",
    "COCO-Detection": "coco_2017_train",
    "COCO-InstanceSegmentation": "coco_2017_train",
    "COCO-PanopticSegmentation": "coco_2017_train",
    "Misc": "coco_2017_train",
    "new_baselines": "coco_2017_train",
    "LVISv0.5-InstanceSegmentation": "lvis_v0.5_train",
    "Cityscapes": "cityscapes_fine_instance_seg_train",
    "PascalVOC-Detection": "voc_2007_trainval",
}


def configs() -> dict[str, Path]:
    """Each config's file, by its name in the zoo."""
    return {file.relative_to(ZOO).as_posix(): file for file in sorted([*ZOO.glob("*/*.yaml"), *ZOO.glob("*/*.py")])}


def _url(name: str) -> str | None:
    try:
        return str(_MODEL_ZOO.get_checkpoint_url(name))
    except RuntimeError:
        return None


def checkpoint_url(config_file: str) -> str:
    """Where the trained weights of a zoo config are. A copy of it in a checkout of detectron2 serves too."""
    if url := _url("/".join(Path(config_file).parts[-2:])):
        return url
    raise InputError(
        f"model.weights is zoo, and the zoo has no trained checkpoint for {config_file}. "
        "Name a zoo config in model.config, or give the checkpoint's own path or URL."
    )


def classes_of_set(name: str) -> list[str] | None:
    """The classes of a dataset in detectron2's metadata, in the order of a head that was trained on it."""
    classes = MetadataCatalog.get(name).get("thing_classes") if name in MetadataCatalog else None
    return list(classes) if classes else None


def trained_on(source: str) -> str | None:
    """The dataset of a zoo checkpoint, known by its URL or, once downloaded, by the checksum in its name."""
    if not paths.is_remote(source) and re.fullmatch(r"model_final_[0-9a-f]{6}\.pkl", paths.name(source)):
        source = next((url for url in map(_url, configs()) if url and paths.name(url) == paths.name(source)), source)
    folder = re.match(r"(?:detectron2://|https://dl\.fbaipublicfiles\.com/detectron2/)([^/]+)/", source)
    return _TRAINED_ON.get(folder[1]) if folder else None
