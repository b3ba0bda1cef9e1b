"""Checks the job of a project whose own trainer is run, in a process of its own.

python check_own_code.py JOB.yaml SCRIPT.py
"""

import runpy
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import ray
import torch
from detectron2.engine import TrainerBase
from detectron2.utils.events import get_event_storage

import raydet
from raydet.engine import assembly
from raydet.engine.project.loader import choosing_images
from raydet.job import targets
from raydet.job.schema import flatten
from raydet.run.dry_run import dry_run
from raydet.run.resolve import Resolver
from raydet.store.weights import deserialise
from raydet.utils.seeds import Stream, derive, seed_all
from tests.support.jobs import column, differing, hook, weights

SET_BY_THE_JOB = ("SOLVER.", ".NUM_CLASSES", "DATASETS.T")


def as_the_script_trains(script, resolved):
    """Runs the script's own `main`. It gets the job's settings, weights and seeds, and raydet's order of images."""
    job, builder = resolved.job, resolved.builder
    fitted = {key: value for key, value in flatten(builder.cfg).items() if any(part in key for part in SET_BY_THE_JOB)}
    settings = flatten(job.model.overrides) | fitted | {"MODEL.DEVICE": "cpu", "DATALOADER.NUM_WORKERS": 0}
    settings |= {"OUTPUT_DIR": f"script-output/{job.name}", "DATASETS.TEST": (), "TEST.PRECISE_BN.ENABLED": False}
    settings["MODEL.WEIGHTS"] = "start.pth"
    starting = deserialise(dry_run(resolved).weights)
    prefix = "modelStudent." if "teacher" in script else ""
    torch.save({"model": {prefix + name: value for name, value in starting.items()}}, "start.pth")

    module = runpy.run_path(script)
    kind = module.get("Trainer") or targets.find(job.model.trainer)
    their_loader, their_before_step, seen = kind.build_train_loader, TrainerBase.before_step, {}

    def loader(cfg):
        if not builder.own.loader:
            return assembly.train_loader(job, builder, resolved.datasets.train, None)
        with choosing_images(job.seed, 0):
            return their_loader(cfg)

    def before_step(trainer):
        seen.update(trainer=trainer, storage=get_event_storage())
        seed_all(*derive(job.seed, Stream.STEP, trainer.iter + 1, 0))
        their_before_step(trainer)

    options = [str(item) for pair in settings.items() for item in pair]
    arguments = module["default_argument_parser"]().parse_args(["--config-file", job.model.config])
    arguments.opts = options
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(kind, "build_train_loader", staticmethod(loader)))
        stack.enter_context(mock.patch.object(TrainerBase, "before_step", before_step))
        module["main"](arguments)
    return seen["trainer"], seen["storage"]


def compare_with_the_script(file, script):
    job = raydet.load_job(file, {"scaling": {"workers": 0, "cpus_per_worker": 1}, "name": f"{Path(file).stem}-alone"})
    folder = raydet.train(job, fresh=True).folder
    torch.set_num_threads(1)
    trainer, storage = as_the_script_trains(script, Resolver()(job))
    names = [name for name in storage.histories() if "loss" in name or name == "lr"]
    for name in names:
        theirs = {step + 1: value for value, step in storage.history(name).values()}
        torch.testing.assert_close(column(folder, name), theirs, rtol=1e-4, atol=1e-7)
    reported = getattr(trainer, "model_teacher", trainer.model)
    parameters = dict(reported.named_parameters())
    torch.testing.assert_close({name: weights(folder)[name] for name in parameters}, parameters, rtol=1e-4, atol=1e-5)
    assert len(column(folder, "total_loss")) == 4 and "lr" in names
    print(f"{', '.join(names)} and the final weights equal the script's")


def resume_after_a_kill(file):
    """A worker is killed after step 3, before that step is saved."""
    settings = {"checkpoint": {"every": 1, "keep": 4}}
    marker = Path(f"{file}.killed").absolute()
    marker.unlink(missing_ok=True)
    killing = {"name": f"{Path(file).stem}-killed", "hooks": [hook("Signal", step=3, marker=str(marker))]}
    killed = raydet.train(raydet.load_job(file, settings | killing), fresh=True)
    assert marker.exists() and (killed.step, killed.hardware["workers"]) == (4, 2) and killed.best
    if "teacher" in file:
        require_an_unbroken_teacher(killed.folder)
    else:
        assert differing(raydet.train(raydet.load_job(file, settings), fresh=True).folder, killed.folder) == []


def require_an_unbroken_teacher(folder):
    """Its own loader goes on in another order. But each teacher must be the mean of the last one and its student."""
    name = "roi_heads.box_predictor.cls_score.weight"
    saved = [torch.load(file) for file in sorted(Path(folder).glob("checkpoints/*/state.pt"))]
    students = [state["model"][name] for state in saved]
    attributes = [state["hooks"]["ProjectState#1"]["attributes"]["trainer"] for state in saved]
    teachers = [own["modules"]["model_teacher"]["weights"][name] for own in attributes]
    for earlier in (1, 2):
        assert not torch.equal(teachers[earlier], students[earlier])
        torch.testing.assert_close(teachers[earlier + 1], (teachers[earlier] + students[earlier]) / 2)
    assert torch.equal(weights(folder)[name], teachers[3])


if __name__ == "__main__":
    compare_with_the_script(*sys.argv[1:3])
    if "--no-training" not in sys.argv:
        ray.init("local", num_cpus=2, include_dashboard=False)
        resume_after_a_kill(sys.argv[1])
