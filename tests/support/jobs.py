"""Small jobs and datasets, and ways to read what a run left."""

import json
import os
from pathlib import Path

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image

import raydet
from raydet.utils import yamlio

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("RAYDET_DATA", ROOT.parent / "shared" / "data")).absolute()  # the default is CI's
TINY_MODEL = {
    "MODEL.BACKBONE.NAME": "timm/test_resnet",
    "MODEL.FPN.OUT_CHANNELS": 32,
    "INPUT.MIN_SIZE_TRAIN": [96],
    "INPUT.MIN_SIZE_TEST": 96,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 30,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
}
TOY = {"imports": ["tests.support.toy"], "model.overrides.MODEL.META_ARCHITECTURE": "Toy"}
ALL_FIVE = {
    "sampling": {"repeat_threshold": 0.5, "balance": True},
    "random_size": {"ratio_range": [2, 4], "base": [96, 96], "interval": 2},
    "validation_loss": {"every": 3, "batch_size": 2},
    "evaluation.schedule": {"every": 4},
}


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"the real dataset {name} is not in RAYDET_DATA; docs/benchmarks/index.md says where to get it")
    return SHARED / name


def require_weights(name):
    if not try_to_load_from_cache(f"timm/{name}", "model.safetensors"):
        pytest.skip(f"timm's {name} is not in the hub's cache; `make weights` fetches it")


def tiny_job_file(shapes, folder):
    job = {
        "name": "run",
        "storage": str(folder / "runs"),
        "python_path": [str(ROOT)],
        "model": {"config": "raydet/retinanet_r18", "weights": "none", "overrides": TINY_MODEL},
        "training": {"steps": 8, "batch_size": 4, "log_every": 2},
        "data": {
            "train": [
                {"path": str(shapes / f"{source}_train.json"), "source": source} for source in ("studio", "field")
            ],
            "val": [{"path": str(shapes / "studio_val.json"), "name": "studio"}],
        },
        "wandb": {"mode": "disabled"},
        "scaling": {"workers": 0, "cpus_per_worker": 1, "gpus_per_worker": 0},
    }
    (folder / "job.yaml").write_text(yamlio.dump(job))
    return folder / "job.yaml"


def tiny_job(shapes, folder, overrides):
    return raydet.load_job(tiny_job_file(shapes, folder), overrides)


def hook(name, /, **arguments):
    return {"target": f"tests.support.hooks:{name}", **arguments}


def weights(folder, which="final"):
    return torch.load(Path(folder, f"model_{which}.pth"))["model"]


def differing(first, second):
    """The names of the final weights that are not bit-identical in two runs."""
    ours, theirs = weights(first), weights(second)
    assert ours.keys() == theirs.keys()
    return [name for name in ours if not torch.equal(ours[name], theirs[name])]


def rows(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def column(folder, name):
    return {row["step"]: row[name] for row in rows(folder) if name in row}


def write_coco(file, objects, classes=None, size=(40, 60), **changes):
    """`objects` lists each image's (class name, box) pairs. Blank images are written beside the file."""
    file = Path(file).absolute()
    file.parent.mkdir(parents=True, exist_ok=True)
    classes = classes or dict(enumerate(sorted({name for image in objects for name, _ in image}), 1))
    ids = {name: number for number, name in classes.items()}
    images, annotations = [], []
    for number, image in enumerate(objects):
        images.append({"id": number, "file_name": f"{file.stem}{number}.png", "height": size[0], "width": size[1]})
        Image.new("RGB", size[::-1], (number, len(file.stem), 0)).save(file.with_name(images[-1]["file_name"]))
        for name, box in image:
            annotations.append(
                {"id": len(annotations) + 1, "image_id": number, "category_id": ids[name], "bbox": list(box)}
            )
    categories = [{"id": number, "name": name} for number, name in classes.items()]
    file.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories} | changes))
    return file


def edit_json(file, change):
    content = json.loads(Path(file).read_text())
    change(content)
    Path(file).write_text(json.dumps(content))
