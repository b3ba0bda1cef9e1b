"""Checks one project's job, in a process of its own, as the projects' modules have the same names.

python check_project.py JOB.yaml SCRIPT.py
"""

import copy
import math
import runpy
import shutil
import sys
from argparse import Namespace

import ray
import torch
from detectron2.data import MetadataCatalog
from detectron2.utils.events import EventStorage

import raydet
from raydet.data import metadata
from raydet.engine import assembly
from raydet.engine.spec import RunSpec
from raydet.job.schema import flatten
from raydet.model import state
from raydet.run.dry_run import dry_run
from raydet.run.resolve import Resolver
from raydet.store.weights import deserialise
from raydet.utils.seeds import seeded
from tests.support.jobs import differing


def as_the_script_builds_it(script, job, fitted):
    """The model and the optimizer, from the script's own `setup` and builders."""
    module = Namespace(**runpy.run_path(script))
    counts = {key: value for key, value in flatten(fitted).items() if key.endswith(".NUM_CLASSES")}
    settings = flatten(job.model.overrides) | counts | {"MODEL.DEVICE": "cpu", "SOLVER.BASE_LR": job.training.lr}
    settings |= {"OUTPUT_DIR": "script-output", "MODEL.WEIGHTS": "none"}
    options = [item for pair in settings.items() for item in pair]
    cfg = module.setup(Namespace(config_file=job.model.config, opts=options, eval_only=False))
    builders = getattr(module, "Trainer", module)
    if "omni3d" in script:  # what its `main` and `do_train` do first
        names = list(MetadataCatalog.get(metadata.TRAIN_NAME).thing_classes)
        filters = module.data.get_filter_settings_from_cfg(cfg) | {"category_names": names}
        priors = module.util.compute_priors(cfg, module.data.Omni3D(["omni/train.json"], filter_settings=filters))
        model = module.build_model(cfg, priors=priors).train()
        if not cfg.MODEL.USE_BN:
            module.freeze_bn(model)
    else:
        model = builders.build_model(cfg).train()
    return model, builders.build_optimizer(cfg, model)


def settings_by_parameter(model, optimizer):
    names = {parameter: name for name, parameter in model.named_parameters()}
    keys = ("lr", "weight_decay", "momentum", "nesterov", "betas", "eps")
    return {
        names[parameter]: {key: group.get("initial_lr", group[key]) if key == "lr" else group.get(key) for key in keys}
        for group in optimizer.param_groups
        for parameter in group["params"]
    }


def compare_with_the_script(file, script):
    resolved = Resolver()(raydet.load_job(file, {"scaling": {"workers": 0}, "training.precision": "fp32"}))
    weights = dry_run(resolved).weights
    trainer, *_ = assembly.build_trainer(
        RunSpec(resolved.job, resolved.builder, resolved.traits, weights), resolved.datasets, torch.device("cpu")
    )
    model, optimizer = as_the_script_builds_it(script, resolved.job, resolved.builder.cfg)
    priors = {name: value.clone() for name, value in model.state_dict().items() if "priors" in name}
    torch.testing.assert_close({name: deserialise(weights)[name] for name in priors}, priors, equal_nan=True)
    state.load_weights(model, deserialise(weights))
    batch, losses = next(trainer.data_loader.batches([1])), []
    for side in (trainer.model, model):
        with seeded(1), EventStorage(1):
            losses.append({name: float(loss) for name, loss in side(copy.deepcopy(batch)).items()})
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-4)
    assert settings_by_parameter(trainer.model, trainer.optimizer) == settings_by_parameter(model, optimizer)
    print(f"{len(losses[0])} losses and {len(optimizer.param_groups)} optimizer groups equal the script's")


def train_score_and_resume(file):
    """The run is cut back to its checkpoint of step 2, and must come to the same weights again."""
    job = raydet.load_job(file, {"checkpoint": {"every": 2}})
    whole = raydet.train(job, fresh=True)
    assert whole.best and whole.hardware["workers"] == 2
    again = raydet.load_job(file, {"checkpoint": {"every": 2}, "name": f"{job.name}-resumed"})
    shutil.rmtree(again.folder, ignore_errors=True)
    shutil.copytree(job.folder, again.folder, ignore=shutil.ignore_patterns("step-00000004-*", "result.json", "*.pth"))
    assert differing(whole.folder, raydet.train(again).folder) == []
    scores = raydet.evaluate(whole.folder, {"scaling": {"workers": 0, "cpus_per_worker": 1}})
    # A project's own evaluator gives NaN for a size that the set lacks, which a run stores as null.
    scores = {name: None if math.isnan(value) else value for name, value in scores.items()}
    torch.testing.assert_close(scores, {name: whole.metrics[name] for name in scores}, rtol=0, atol=1e-6)


if __name__ == "__main__":
    compare_with_the_script(*sys.argv[1:3])
    if "--no-training" not in sys.argv:
        ray.init("local", num_cpus=2, include_dashboard=False)
        train_score_and_resume(sys.argv[1])
