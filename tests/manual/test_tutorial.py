"""The commands of the tutorial and of the README, as they are printed, in a folder outside the checkout."""

import json
import shutil
from pathlib import Path

from raydet.job import jobfile
from raydet.store.sweep import SweepResult
from raydet.utils import yamlio
from tests.support.command_line import run
from tests.support.jobs import ROOT, TINY_MODEL, require_weights
from tests.support.manual import blocks, commands, follow


def make_export(shapes, folder):
    """Drawn shapes stand in for the real data."""
    shutil.copytree(shapes / "images", folder / "images")
    for name, split in (("studio_train", "train"), ("studio_val", "val"), ("field_val", "test")):
        shutil.copy(shapes / f"{name}.json", folder / f"{split}.json")


def shorten(weights):
    """In place of the reader's own edit of the file that `init` wrote."""
    job = yamlio.parse(Path("job.yaml").read_text(), "job.yaml")
    job["model"] = {"config": "raydet/retinanet_r18", "weights": weights, "overrides": TINY_MODEL}
    job |= {"training": {"steps": 2, "batch_size": 2, "lr": 0.0005}, "evaluation": {}, "validation_loss": None}
    job |= {"scaling": {"workers": 0, "cpus_per_worker": 1}, "wandb": {"mode": "disabled"}, "loggers": []}
    Path("job.yaml").write_text(yamlio.dump(job))
    return jobfile.load_job("job.yaml")


def test_the_tutorial_leads_from_an_export_to_a_deployed_model(cluster, shapes, trained):
    make_export(shapes, Path("datasets/bccd"))
    shutil.copytree(shapes / "images", "photos", ignore=shutil.ignore_patterns("*_train_*"))
    for arguments in commands("docs/getting-started/tutorial.md"):
        # A smaller sweep, of the job's own values and one other.
        sweep = ["sweep.space={training.lr: [0.0005, 0.001]}", "sweep.concurrency=1", "scaling.workers=1"]
        run([*arguments, *sweep] if arguments[0] == "sweep" else arguments)
        if arguments[0] == "init":
            shorten(trained.folder)
    assert SweepResult.read("runs/bccd-sweep").verdict.outcome != "unconfirmed"
    assert isinstance(json.loads(Path("runs/bccd/audit/findings.json").read_text()), list)
    (code,) = blocks("docs/getting-started/tutorial.md", "python")
    exec(code, names := {})
    assert len(names["boxes"]) > 0


def test_the_readmes_job_is_checked_trained_and_exported(shapes):
    """Other tests run `demo` and a sweep, and `make test-install` submits a job."""
    require_weights("resnet18.tv_in1k")
    make_export(shapes, Path())
    short = ["training.steps=2", "training.batch_size=2", "scaling.workers=0", "wandb.mode=disabled"]

    def on_one_machine(arguments):
        if arguments[0] in ("check", "train"):
            run([*arguments, *short])
        elif arguments[0] == "export":
            run(arguments)

    follow((ROOT / "README.md").read_text(), on_one_machine)
    assert Path("runs/job/export/model.onnx").exists()
