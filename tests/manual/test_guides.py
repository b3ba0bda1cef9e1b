"""Each guide's first example, as it is printed but for its length, in a folder where `raydet demo` has run."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import raydet
from tests.support.command_line import run
from tests.support.jobs import ROOT, require_weights
from tests.support.manual import blocks_in, first_example, follow

GUIDES = sorted(page.stem for page in ROOT.glob("docs/guides/*.md"))
ELSEWHERE = {"multi-gpu", "multi-node", "sweeps"}  # test_guides_on_ray.py
ELSEWHERE |= {"plain-detectron2"}  # tests/engine/test_plain_detectron2.py
SHORT = ["training.steps=2", "training.batch_size=4", "scaling.workers=0", "wandb.mode=disabled"]
SHORT += ["model.overrides.INPUT.MIN_SIZE_TRAIN=128", "model.overrides.INPUT.MIN_SIZE_TEST=128"]


def read(file):
    return json.loads(Path(file).read_text())


def metrics(name):
    return raydet.RunResult.read(f"runs/{name}").metrics


def class_loss_ratio(name, without_the_feature):
    """The run's class loss, over that of the same job with this override."""
    run(["train", f"{name}.yaml", *SHORT, "name=plain", without_the_feature])
    return metrics(name)["loss_cls"] / metrics("plain")["loss_cls"]


def has_fog(sheet):
    run(["check", "augment.yaml", "augment.2.density=0", "--sheet", "clear.jpg"])
    return np.mean(Image.open(sheet)) > np.mean(Image.open("clear.jpg")) + 1


def draws_simpler_images(name):
    """Whether the sampled images have fewer classes than the average one."""
    classes = read(f"runs/{name}/run.json")["sampling"]["class_images"].values()
    return sum(shares["sampled_share"] for shares in classes) < 0.95 * sum(shares["share"] for shares in classes)


# What the guide promises. Each gets the variables of the example's Python, and what was printed.
OUTCOMES = {
    "audit": lambda names, printed: Path("runs/demo/audit/audit.html").exists(),
    "augment": lambda names, printed: has_fog("samples.jpg"),
    "data": lambda names, printed: "bbox/AP" in metrics("shapes"),
    "evaluation": lambda names, printed: len(list(Path("runs/demo/evaluations").iterdir())) == 2,
    "export": lambda names, printed: "circle [" in printed,
    "hooks": lambda names, printed: metrics("hooked")["weight_norm"] > 0,
    "labelling": lambda names, printed: len({file.name for file in Path().glob("batch?/**/*.png")}) == 20,
    "logging": lambda names, printed: Path("runs/logged/losses.csv").read_text().startswith("2,"),
    "long-tail": lambda names, printed: metrics("long-tail")["loss_cls_balanced"] > 0,
    "models": lambda names, printed: metrics("fine-tune")["bbox/AP"] > 20,
    "predict": lambda names, printed: read("predictions/detections.json") and "circle [" in printed,
    "projects": lambda names, printed: "your project's own step" in printed and "bbox/AP" in metrics("project"),
    "python": lambda names, printed: names["result"].best.step == 20,
    "readers": lambda names, printed: "Ready to train" in printed and "square" in printed,
    "rotated-boxes": lambda names, printed: "obb/AP" in metrics("rotated") and names["instances"].has("pred_obb"),
    "samplers": lambda names, printed: draws_simpler_images("curriculum"),
    "segmentation": lambda names, printed: "segm/AP" in metrics("masks") and names["instances"].has("pred_masks"),
    "splits": lambda names, printed: "(52 images)" in printed and read("runs/holdout/images.json")["held_out"],
    "steps": lambda names, printed: class_loss_ratio("weighted", "training.step=") == pytest.approx(2, abs=0.1),
    "training": lambda names, printed: metrics("schedule")["total_val_loss"] > 0,
    "unlabelled": lambda names, printed: class_loss_ratio("partial", "data.train.1.unlabelled=[]") != 1,
}


@pytest.fixture(scope="module")
def demo(workspace):
    with workspace():
        run(["demo", "training.steps=80", "scaling.workers=0", "wandb.mode=disabled"])
        return Path.cwd()


@pytest.fixture
def own_modules(forgetting_own_modules, monkeypatch):
    """Earlier tests may have imported other modules of the examples' names, such as `train_net`."""
    for guide in GUIDES:
        for name in re.findall(r"^# (\w+)\.py$", first_example(guide), re.MULTILINE):
            monkeypatch.delitem(sys.modules, name, raising=False)


@pytest.mark.parametrize("guide", GUIDES)
def test_every_guide_begins_with_an_example_that_is_tested(guide):
    assert blocks_in(first_example(guide))
    assert guide in OUTCOMES.keys() | ELSEWHERE


@pytest.mark.parametrize("guide", OUTCOMES)
def test_a_guides_first_example_does_what_it_says(guide, demo, own_modules, capsys):
    require_weights("resnet18.tv_in1k")
    require_weights("mobilenetv4_conv_small.e2400_r224_in1k")
    for folder in ("datasets", "runs"):
        shutil.copytree(demo / folder, folder)
    names = follow(first_example(guide), lambda given: run([*given, *SHORT] if given[0] == "train" else given))
    assert OUTCOMES[guide](names, capsys.readouterr().out)
