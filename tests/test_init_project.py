"""`raydet init --project`, on toy projects of the kinds that are published."""

import shutil
import sys
from pathlib import Path

import pytest
import yaml
from detectron2.config import defaults

import raydet
from tests.support.command_line import exit_code

PACKAGE = """
from detectron2.config import get_cfg as stock_cfg
from detectron2.engine import DefaultTrainer, TrainerBase

def add_lab_config(cfg):
    cfg.KIND = "student"
    cfg.BURN_IN_STEPS = 0

def add_width(cfg, width=1):
    cfg.WIDTH = width

def set_global_cfg(cfg):
    pass

def get_cfg():
    from .defaults import _C
    return _C.clone()

def full_cfg():
    made = stock_cfg()
    add_lab_config(made)
    return made

class Student(DefaultTrainer):
    pass

class Teacher(TrainerBase):
    @classmethod
    def build_model(cls, cfg):
        pass

def make_trainer(cfg):
    if cfg.KIND == "teacher":
        return Teacher(cfg)
    return Student(cfg)
"""
SCRIPT = """
{top}
import lab
from detectron2.config import get_cfg
from detectron2.engine import default_argument_parser, default_setup, launch
from lab import add_lab_config, add_width, set_global_cfg

def setup(args):
    {before}
    cfg.merge_from_file(args.config_file)
    {after}
    cfg.freeze()
    set_global_cfg(cfg)
    default_setup(cfg, args)
    return cfg

def main(args):
    cfg = setup(args)
    if args.eval_only:
        return lab.Teacher(cfg).test()
    {train}

if __name__ == "__main__":
    launch(main, 1, args=(default_argument_parser().parse_args(),))
"""
USUAL = {
    "top": "from lab import Student, Teacher",
    "before": "cfg = get_cfg()\nadd_lab_config(cfg)",
    "after": "cfg.merge_from_list(args.opts)",
    "train": "Student(cfg).train()",
}
TRAIN_NET = "repo/tools/train_net.py"
OPTIONS = ("--project", TRAIN_NET, "--config", "repo/lab.yaml")


def write_project(config="KIND: teacher", **parts):
    parts = USUAL | parts
    indented = {name: parts[name].replace("\n", "\n    ") for name in ("before", "after", "train")}
    files = {
        TRAIN_NET: SCRIPT.format(**parts | indented),
        "repo/lab/__init__.py": PACKAGE,
        "repo/lab/defaults.py": "from detectron2.config.defaults import _C\n_C.KIND = 'student'",
        "repo/lab.yaml": f"VERSION: 2\n{config}",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def written(file="job.yaml"):
    return yaml.safe_load(Path(file).read_text())


@pytest.fixture(autouse=True)
def _forget_the_project(forgetting_own_modules, monkeypatch):
    monkeypatch.setattr(defaults, "_C", defaults._C.clone())
    for name in ("lab", "train_net"):  # another test's project may have had these
        monkeypatch.delitem(sys.modules, name, raising=False)


@pytest.fixture
def init(shapes, capsys):
    def run(*options):
        code = exit_code(["init", shapes / "studio_train.json", "--gpus", "0", *(options or OPTIONS)])
        return code, " ".join("".join(capsys.readouterr()).split())

    return run


def test_the_job_names_the_projects_code_from_its_own_folder(init):
    write_project(before="cfg = get_cfg()\nadd_lab_config(cfg)\nadd_width(cfg, 3)")
    assert init(*OPTIONS, "-o", "jobs/lab.yaml")[0] == 0
    job = written("jobs/lab.yaml")
    assert job["python_path"] == ["../repo", "../repo/tools"]
    assert job["model"] == {
        "config": "../repo/lab.yaml",
        "setup": ["lab:add_lab_config", {"target": "lab:add_width", "width": 3}],
        "trainer": "train_net:Student",
    }


def test_the_job_changes_only_the_length_of_the_recipe(init):
    write_project()
    init()
    assert set(written()) == {"name", "python_path", "model", "training", "data", "evaluation", "scaling"}
    assert written()["training"] == {"steps": 400}
    assert set(written()["data"]) == {"train", "val"}


@pytest.mark.parametrize("config", ["SOLVER: {MAX_ITER: 4}", "BURN_IN_STEPS: 2000"])
def test_a_short_recipe_or_one_with_phases_keeps_its_length(init, config):
    write_project(config)
    init()
    assert raydet.load_job("job.yaml").training.steps is None


def test_the_job_trains(init):
    write_project(
        "KIND: student\n"
        "MODEL:\n"
        "  RESNETS: {WIDTH_PER_GROUP: 2, RES2_OUT_CHANNELS: 8, STEM_OUT_CHANNELS: 8, NORM: BN}\n"
        "  ROI_HEADS: {BATCH_SIZE_PER_IMAGE: 8}\n"
        "  RPN: {POST_NMS_TOPK_TEST: 4}\n"
        "INPUT: {MIN_SIZE_TRAIN: [64], MIN_SIZE_TEST: 64}\n"
        "DATALOADER: {NUM_WORKERS: 0}\n"
        "SOLVER: {MAX_ITER: 1, IMS_PER_BATCH: 2, STEPS: []}"
    )
    init()
    result = raydet.train(raydet.load_job("job.yaml", ["scaling.workers=0", "wandb.mode=disabled"]))
    assert written(f"{result.folder}/config.yaml")["KIND"] == "student"


@pytest.mark.parametrize(
    ("before", "setup", "imports"),
    [
        ("cfg = lab.get_cfg()", None, ["lab.defaults"]),
        ("cfg = lab.full_cfg()", "lab:add_lab_config", None),
        ("cfg = get_cfg()\nfrom lab import add_lab_config as add\ncfg = add(cfg)", "lab:add_lab_config", None),
        (
            "cfg = get_cfg()\ncfg.set_new_allowed(True)",
            {"target": "detectron2.config:CfgNode.set_new_allowed", "is_new_allowed": True},
            None,
        ),
    ],
)
def test_other_ways_to_add_keys_are_found(init, before, setup, imports):
    write_project(before=before)
    assert init()[0] == 0
    assert (written()["model"].get("setup"), written().get("imports")) == (setup, imports)


@pytest.mark.parametrize(
    "train",
    [
        "if cfg.KIND == 'student':\n    Made = Student\nelif cfg.KIND == 'teacher':\n    Made = Teacher\nMade(cfg)",
        "(Student if cfg.KIND.lower() == 'student' else Teacher)(cfg).train()",
        "{'student': Student, 'teacher': Teacher}[cfg.KIND](cfg).train()",
        "lab.make_trainer(cfg).train()",
    ],
)
@pytest.mark.parametrize("kind", ["Student", "Teacher"])
def test_the_config_chooses_the_trainer(init, train, kind):
    write_project(f"KIND: {kind.lower()}", train=train)
    init()
    assert written()["model"]["trainer"] == f"train_net:{kind}"


def test_a_choice_that_the_config_does_not_make_is_the_users(init):
    write_project(train="(Teacher if args.teach else Student)(cfg).train()")
    status, said = init()
    assert status == 2
    assert f"Teacher, Student. Name it, as in --project {TRAIN_NET}:Teacher" in said
    init("--project", f"{TRAIN_NET}:Student", "--config", "lab.yaml")
    assert written()["model"]["trainer"] == "train_net:Student"


def test_the_script_is_imported_beside_a_trainer_that_it_has_no_name_for(init):
    write_project(top="", train="lab.Student(cfg).train()")
    init()
    assert (written()["model"]["trainer"], written()["imports"]) == ("lab:Student", ["train_net"])


def test_a_loop_of_its_own_is_said_not_to_run(init):
    write_project(top="", train="for step in range(9):\n    pass")
    assert "its own training loop is not run" in init()[1]
    assert (written()["model"].get("trainer"), written()["imports"]) == (None, ["train_net"])


def test_a_lazy_config_takes_no_trainer(init):
    write_project()
    Path("repo/lazy.py").write_text(
        "from detectron2.model_zoo import get_config\n"
        "globals().update(get_config('COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py'))"
    )
    assert init("--project", TRAIN_NET, "--config", "repo/lazy.py")[0] == 0
    assert (written()["model"], written()["imports"]) == ({"config": "repo/lazy.py"}, ["train_net"])


def test_what_the_script_sets_by_hand_is_named(init):
    write_project(after="cfg.SOLVER.BASE_LR *= 2\ncfg.OUTPUT_DIR = 'out'")
    assert "also changes the config with SOLVER.BASE_LR, and the job does not" in init()[1]


def test_the_constants_that_the_script_assigns_reach_the_run(init):
    lines = ["cfg.SOLVER.WEIGHT_DECAY = 5e-4", "cfg.SOLVER.MAX_ITER = 9000", "cfg.SOLVER.STEPS = (6000,)"]
    lines += ["cfg.MODEL.ROI_HEADS.NUM_CLASSES = 7", "cfg.NEW_KEY = 1", "if args.resume: cfg.SEED = 3"]
    write_project(after="\n".join(lines))
    assert "also changes the config with SEED, NEW_KEY, and the job does not" in init()[1]
    job = raydet.load_job("job.yaml")
    assert job.model.overrides == {"SOLVER.WEIGHT_DECAY": 0.0005, "SOLVER.MAX_ITER": 9000, "SOLVER.STEPS": [6000]}
    assert job.training.steps is None


def test_a_folder_that_the_script_adds_to_its_path_is_kept(init):
    write_project(top="import sys\nsys.path.insert(0, 'third_party')\nfrom lab import Student")
    Path("repo/third_party").mkdir()
    shutil.move("repo/lab", "repo/third_party")
    init()
    assert written()["python_path"] == ["repo/third_party", "repo/tools"]


def test_a_stand_in_is_imported_first(init):
    write_project(top="from lab import Student, compiled")
    Path("stand_in.py").write_text("import lab\nlab.compiled = None")
    assert init(*OPTIONS, "--import", "stand_in.py")[0] == 0
    assert (written()["python_path"][0], written()["imports"]) == (".", ["stand_in"])


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ({}, OPTIONS[:2], "--project needs --config"),
        ({}, OPTIONS[2:], "Add --project"),
        ({}, ("--project", "repo/tools/train.py", *OPTIONS[2:]), "does not exist. Did you mean 'train_net.py'?"),
        ({}, ("--project", "repo", *OPTIONS[2:]), f"such as {TRAIN_NET}"),
        ({}, ("--project", f"{TRAIN_NET}:Pupil", *OPTIONS[2:]), "no class 'Pupil' with a build_model"),
        ({}, (*OPTIONS[:3], "absent.yaml"), "--config: absent.yaml does not exist"),
        ({"top": "import not_installed"}, OPTIONS, "train_net.py, line 2) Install what it needs"),
        ({"top": "print 'old'"}, OPTIONS, "train_net.py is not valid Python"),
        ({"top": "raise SystemExit"}, OPTIONS, "Move that code under"),
        ({"before": "cfg = get_cfg()\nadd_width(cfg, args.width)"}, OPTIONS, "line 10: a job cannot call add_width"),
        ({"config": "DEPTH: 3"}, OPTIONS, "lab.yaml: Non-existent config key: DEPTH. Before it merges"),
        ({"config": "KIND: [a"}, OPTIONS, "lab.yaml"),
    ],
)
def test_bad_input_is_explained_and_nothing_is_written(init, parts, options, message):
    write_project(**parts)
    status, said = init(*options)
    assert message in said
    assert (status, Path("job.yaml").exists()) == (2, False)
