"""The model and the data of the runs in tests/store/released/retinanet-*. Changing either would orphan those runs."""

import json
from pathlib import Path

import numpy as np
from detectron2.modeling import BACKBONE_REGISTRY, FPN, ResNet
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem
from PIL import Image

from raydet.data.demo import draw_dataset
from tests.support.drawn import frame, photos, video, write_set


@BACKBONE_REGISTRY.register()
def released_backbone(cfg, input_shape):
    """Small enough to keep its checkpoints in git."""
    stages = [[BasicBlock(8 + 2 * number, 10 + 2 * number, stride=min(number + 1, 2))] for number in range(4)]
    features = ["res3", "res4", "res5"]
    return FPN(ResNet(BasicStem(3, 8), stages, out_features=features), features, 16, "BN")


def draw_data(folder):
    """Shapes, of which one in three has 16 bits, one training image without objects, and a box that is there twice."""
    folder = Path(folder)
    draw_dataset(folder, {("studio", "train"): 36, ("studio", "val"): 6})
    for file in sorted(folder.glob("images/*.png"))[::3]:
        Image.fromarray(np.asarray(Image.open(file).convert("L"), np.uint16) * 200).save(file)
    train = json.loads((folder / "studio_train.json").read_text())
    Image.new("RGB", (128, 128), (215, 215, 215)).save(folder / "images/background.png")
    train["images"].append({"id": 99, "file_name": "images/background.png", "width": 128, "height": 128})
    train["annotations"].append(train["annotations"][0] | {"id": 999})
    (folder / "studio_train.json").write_text(json.dumps(train))


def draw_video(folder):
    """For the `holdout-*` runs: a video that they split by frames, and a copy of one frame to validate on."""
    video(f"{folder}/video", "walk_mp4-{}.png", range(20), 2)
    write_set(f"{folder}/other", photos([1, 2]) | {"again.jpg": frame(0, 7)})
