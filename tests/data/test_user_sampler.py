"""A sampler of the user's own is checked before training, and all that depends on the batches follows it."""

import json
import random
from pathlib import Path

import pytest
import torch

import raydet
from raydet import InputError
from raydet.api.checking import check
from raydet.cluster.tune.plan import SweepPlan
from raydet.data.loader import TrainLoader
from raydet.run.resolve import Resolver
from tests.support import jobs
from tests.support.hooks import images_by_step
from tests.support.jobs import differing, hook
from tests.support.ranks import train_on_ranks

FIELD = [12, 13, 14, 15]  # the images of the second source


def own(name, **arguments):
    return {"sampling.sampler": {"target": f"tests.support.samplers:{name}", **arguments}}


def loader_of(job):
    resolved = Resolver()(job)
    loader = TrainLoader(resolved.datasets.train, resolved.builder.mapper(True), resolved.job.training.batch_size)
    loader.use_sampler_of(resolved.job)
    loader.augmenter = resolved.builder.augmenter()
    return loader


def names(images):
    return [name for name, _ in images]


def test_each_step_trains_on_the_images_that_it_gives(toy, tmp_path):
    raydet.train(toy(own("Phases", first=[0, 1, 2, 3], then=FIELD, switch=5) | {"hooks": [watch(tmp_path)]}))
    seen = {step: names(images) for step, images in images_by_step(tmp_path / "seen").items()}
    studio, field = ([f"{source}_train_00{number}.png" for number in range(4)] for source in ("studio", "field"))
    assert seen == dict.fromkeys(range(1, 5), studio) | dict.fromkeys(range(5, 9), field)


def watch(folder):
    return hook("Watch", folder=str(folder / "seen"))


def test_our_own_sampler_trains_the_same_weights_when_it_is_named(toy):
    sampling = {"sampling": {"repeat_threshold": 0.5, "balance": True}}
    named = {"name": "named", "sampling.sampler": "raydet.data.sampling.sampler:WeightedSampler"}
    assert differing(raydet.train(toy(sampling)).folder, raydet.train(toy(sampling | named)).folder) == []


def test_the_batches_are_the_same_on_any_number_of_workers(toy, tmp_path):
    for workers in (1, 3):
        (folder := tmp_path / str(workers)).mkdir()
        train_on_ranks(toy(own("GlobalGenerators") | {"name": f"on-{workers}", "hooks": [watch(folder)]}), workers)
    assert images_by_step(tmp_path / "1/seen") == images_by_step(tmp_path / "3/seen")


def test_it_leaves_the_global_generators_as_they_were(toy):
    loader = loader_of(toy(own("GlobalGenerators") | {"training.steps": 1000}))
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    loader.request(77)
    assert random.getstate() == python_state
    assert torch.equal(torch.get_rng_state(), torch_state)


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (own("Phases", first=[0, 1, 2]), "at step 1, gave 3 images, and training.batch_size is 4"),
        (own("Phases", then=[0, 1, 2, 16], switch=7), "at step 7, gave the index 16. Keep to 0 to 15"),
        (own("Phases", first=[0, 1, 2, -1]), "gave the index -1"),
        (own("Phases", first=[0.0, 1.5, 2, 3]), "Return a list of integers"),
        (own("Phases", switch="soon"), r"failed at step 1: TypeError.*samplers.py, line \d+"),
        (own("Phases", swich=3), "cannot be built: .*'swich'"),
        (own("Stateful"), "gave two different batches for step"),
        (own("Unseeded"), "gave two different batches for step"),
        (own("Missing"), "cannot be found"),
        (own("Phases") | {"sampling.balance": "equal"}, "has no parameter `weights`"),
        (own("Phases") | {"sampling.repeat_threshold": 1}, "has no parameter `weights`"),
        ({"sampling.sampler": "argparse:Namespace"}, r"has no method `images\(step\)`"),
    ],
)
def test_a_mistake_is_refused_before_the_run_begins(toy, sampler, message):
    job = toy(sampler)
    with pytest.raises(InputError, match=f"sampling.sampler: .*{message}"):
        raydet.train(job)
    assert not Path(job.folder, "run.json").exists()


def test_workers_that_disagree_do_not_train(toy):
    with pytest.raises(InputError, match="gives each worker other batches"):
        train_on_ranks(toy(own("ByRank")), 2)


def test_the_report_has_the_shares_that_it_draws(toy):
    folder = raydet.train(toy(own("Phases", then=FIELD, switch=3))).folder
    sources = json.loads(Path(folder, "run.json").read_text())["sampling"]["sources"]
    assert sources["field"]["sampled_share"] == pytest.approx(6 / 8)


def checked(shapes, folder, overrides):
    return check(str(jobs.tiny_job_file(shapes, folder)), jobs.TOY | overrides, None)


def test_the_shares_of_a_long_run_are_not_misled_by_a_period(shapes, tmp_path):
    found = checked(shapes, tmp_path, own("InTurn") | {"training.steps": 100_000})
    assert found["train"]["sources"]["field"]["sampled_share"] == pytest.approx(0.5, abs=0.05)


def test_check_lists_a_mistake_as_a_problem(shapes, tmp_path):
    (problem,) = checked(shapes, tmp_path, own("Stateful"))["problems"]
    assert "two different batches" in problem["text"]


def test_the_sheet_shows_images_from_all_through_the_run(shapes, tmp_path, monkeypatch):
    from raydet.reporting import drawing

    shown, draw = [], drawing.draw_sample
    monkeypatch.setattr(drawing, "draw_sample", lambda sample, *rest: shown.append(sample) or draw(sample, *rest))
    checked(shapes, tmp_path, own("Phases", then=FIELD, switch=601) | {"training.steps": 1200})
    assert [sample["source"] for sample in shown] == ["studio"] * 6 + ["field"] * 6


def test_a_mosaic_mixes_in_what_the_sampler_gave_lately(toy):
    loader = loader_of(toy(own("Phases", then=FIELD, switch=151) | {"augment": "mosaic", "training.steps": 400}))

    def mixed_in(steps):
        return {image for step in steps for image in loader.request(step).all_images[4:]}

    assert mixed_in(range(1, 151)) == {0, 1, 2, 3}
    assert mixed_in(range(300, 401)) == set(FIELD)


def test_a_bad_image_is_replaced_by_one_that_the_sampler_gives(toy):
    file = jobs.write_coco("data/a.json", [[("cat", (1, 1, 9, 9))]] * 16)
    loader = loader_of(toy(own("Phases", first=[4, 5, 6, 7]) | {"data": {"train": [{"path": str(file)}]}}))
    loader.skipped = {}
    Path("data/a4.png").write_bytes(b"damaged")
    seen = {Path(sample["file_name"]).name for batch in loader.batches(range(1, 9)) for sample in batch}
    assert seen == {"a5.png", "a6.png", "a7.png"}


def test_a_resume_with_other_arguments_is_refused(toy):
    raydet.train(toy(own("Phases", switch=3)))
    with pytest.raises(InputError, match=r"sampling\.sampler"):
        raydet.train(toy(own("Phases", switch=4) | {"training.steps": 10}))


def test_a_run_can_be_made_longer(toy):
    raydet.train(toy(own("GlobalGenerators")))
    assert raydet.train(toy(own("GlobalGenerators") | {"training.steps": 10})).step == 10


def plan_of(job):
    return SweepPlan(job, {}, None, False)


@pytest.mark.parametrize(
    "space",
    [
        {"sampling.sampler.switch": [3, 4]},
        {"sampling.sampler": ["tests.support.samplers:InTurn", "tests.support.samplers:GlobalGenerators", None]},
    ],
)
def test_a_sweep_trains_each_sampler_on_its_own(toy, space):
    plan = plan_of(toy(own("Phases") | {"sweep.space": space, "scaling.workers": 1}))
    assert len(plan.training_steps) == len(*space.values())


def test_a_sweeps_default_space_has_nothing_that_the_sampler_would_ignore(toy):
    space = plan_of(toy(own("Phases") | {"scaling.workers": 1})).space
    assert [key for key in space if key.startswith("sampling.")] == []
