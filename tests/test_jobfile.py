import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import raydet
from raydet import InputError, load_job
from raydet.job import keys
from raydet.job.jobfile import dump_job
from raydet.job.roles import Effect, OnResume
from raydet.job.schema import Schedule
from raydet.utils import yamlio
from tests.support.jobs import ROOT, edit_json

CLEAN = """\
name: cells
model:
  config: raydet/retinanet_r18
training:
  lr: 0.001
data:
  train:
    - path: a/b.json
"""


def load(text, *overrides):
    Path("in").mkdir(exist_ok=True)
    Path("in/job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_job("in/job.yaml", overrides)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("a/b", "a\\b"),
        CLEAN + "wandb:\n",
    ],
    ids=["crlf", "byte-order mark", "1e-3", "backslash", "empty section"],
)
def test_a_file_as_people_save_it_gives_the_clean_files_job(text):
    assert load(text) == load(CLEAN)


def test_paths_are_relative_to_the_file_and_on_the_command_line_to_the_working_directory(tmp_path):
    job = load(CLEAN, "data.val.0.path=v.json")
    assert (job.data.train[0].path, job.data.val[0].path) == (f"{tmp_path}/in/a/b.json", f"{tmp_path}/v.json")


def test_overrides_hold_yaml_values_and_reach_detectron2_keys():
    job = load(
        CLEAN, "scaling.workers=[1, 4]", "model.overrides.SOLVER.GAMMA=0.5", "training.steps=5", "training.epochs=2"
    )
    assert job.scaling.workers == (1, 4)
    assert job.model.overrides == {"SOLVER.GAMMA": 0.5}
    assert (job.training.steps, job.training.epochs) == (None, 2)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (CLEAN, ["training.step=100"], "For the length of the run, write `steps: 100`"),
        (CLEAN.replace("lr:", "stesp:"), [], "job.yaml, line 5: unknown key 'training.stesp'. Did you mean 'steps'?"),
        (CLEAN + "steps: 4\n", [], "Did you mean 'training.steps'?"),
        (CLEAN + "name: again\n", [], 'line 9: found duplicate key "name"'),
        (CLEAN, ["training.steps=many"], "override: training.steps"),
        (CLEAN, ["training.steps"], "Write KEY=VALUE"),
        (CLEAN, ["training.batch_size=5", "scaling.workers=6"], "too small for 6 workers. Use 6"),
        (CLEAN, ["evaluation.schedule={every: 1, then: [{at: 9, every: 1}, {at: 3, every: 2}]}"], "rising order"),
        (CLEAN, ["name=../elsewhere"], "cannot be a folder's name"),
        ("", [], "is not a job file"),
        (CLEAN.encode("utf-16"), [], "Save it as UTF-8"),
        ("a: " + "[" * 200 + "]" * 200, [], "nested more than"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)),
            [],
            "fewer aliases",
        ),
    ],
)
def test_a_mistake_is_named_with_its_place_and_its_fix(text, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text, *overrides)


@pytest.mark.parametrize(
    "file",
    sorted([*ROOT.glob("jobs/[!r]*.yaml"), *ROOT.glob("benchmarks/jobs/*.yaml"), ROOT / "raydet/demo.yaml"]),
    ids=lambda file: file.name,
)
def test_our_own_jobs_load_and_survive_being_written_out(file):
    job = load_job(file)
    assert load(dump_job(job)) == job


@pytest.mark.parametrize(
    ("schedule", "last", "epoch", "steps"),
    [
        ({"every": 10, "then": [{"at": 25, "every": 2}]}, 30, 1, [10, 20, 26, 28, 30]),
        ({"every": 4}, 10, 1, [4, 8, 10]),
        ({"every": 2, "start": 5}, 9, 1, [6, 8, 9]),
        ({"unit": "epoch", "every": 2, "then": [{"at": 4, "every": 1}]}, 17, 3, [6, 12, 15, 17]),
        ({"every": 50}, 7, 1, [7]),
    ],
)
def test_a_schedule_evaluates_at_these_steps(schedule, last, epoch, steps):
    assert [step for step in range(1, last + 1) if Schedule(**schedule).is_due(step, last, epoch)] == steps


def test_a_yaml_file_of_a_million_values_is_refused_before_it_is_parsed(monkeypatch):
    monkeypatch.setattr(yamlio, "_yaml", lambda: pytest.fail("the slow parser was started"))
    with pytest.raises(InputError, match="more than 200,000 values"):
        yamlio.parse(f"hooks: [{'1, ' * 10**6}]", "job.yaml")


@pytest.mark.parametrize("key", ["training.steps", "training.epochs", "training.batch_size"])
def test_a_number_that_no_run_could_reach_is_refused(tiny, key):
    with pytest.raises(InputError, match=f"{key}: it should be less than"):
        tiny({key: 10**10})


@given(
    st.integers(1, 60),
    st.integers(1, 9),
    st.integers(0, 30),
    st.sets(st.integers(1, 70), max_size=3),
    st.integers(1, 4),
)
def test_a_schedules_steps_are_listed_without_asking_for_each(last, every, start, milestones, epoch):
    then = [{"at": at, "every": at % 5 + 1} for at in sorted(milestones)]
    schedule = Schedule(unit="epoch", every=every, start=start, then=then)
    listed = [step for stretch in schedule.due_steps(last, epoch) for step in stretch]
    assert listed == [step for step in range(1, last) if schedule.is_due(step, last, epoch)]


def test_every_key_says_what_it_means_for_paths_resumes_sweeps_and_weights():
    stated, every_key = keys.stated_roles(), keys.known_keys()
    leaves = [key for key in every_key if not any(other.startswith(f"{key}.") for other in every_key)]
    assert [key for key in leaves if not any(f"{key}.".startswith(f"{name}.") for name in stated)] == []
    # These sections mix kinds of keys, so a new key in one of them must not inherit a role.
    assert {"model", "training", "data", "sampling", "evaluation"}.isdisjoint(stated)
    for role in stated.values():
        changes_weights = role.effect in (Effect.WEIGHTS, Effect.ROUNDING)
        assert not (changes_weights and role.only_watches)
        assert changes_weights or role.on_resume == OnResume.FREE


def test_a_run_from_before_a_key_existed_is_taken_to_have_had_its_default(tiny):
    folder = raydet.train(tiny({"training.steps": 1, "data.val": []})).folder
    edit_json(Path(folder, "run.json"), lambda content: content["identity"].pop("sampling.repeat_by"))
    with pytest.raises(InputError, match="repeat_by was 'images' and is now 'instances'"):
        raydet.train(tiny({"training.steps": 2, "data.val": [], "sampling.repeat_by": "instances"}))
    assert raydet.train(tiny({"training.steps": 2, "data.val": []})).step == 2


@pytest.mark.parametrize("start", ["", "a: {? : 1}\n", "%YAML 1.2\n---\na: &x.y 1\n"])
def test_aliases_count_as_their_values_whichever_parser_can_read_the_file(start):
    lists = [f"l{level}: &l{level} [{', '.join([f'*l{level - 1}'] * 10)}]" for level in range(1, 8)]
    with pytest.raises(InputError, match="fewer aliases"):
        yamlio.parse(start + "\n".join(["l0: &l0 1", *lists]), "job.yaml")


@pytest.mark.parametrize("text", ["&a [*a]", f"a: &a {'[' * 20}{']' * 20}\nb: {'[' * 20}*a{']' * 20}"])
def test_aliases_count_towards_the_depth(text):
    with pytest.raises(InputError, match="nested more than"):
        yamlio.parse(text, "job.yaml")
