"""No secret is written, sent to another service or printed, and no file that looks like data is run as code."""

import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.config import CfgNode, get_cfg

import raydet
from raydet import InputError
from raydet.config import safe_yaml, zoo
from raydet.job import jobfile
from raydet.run.dry_run import dry_run
from raydet.run.resolve import Resolver
from raydet.utils import paths, yamlio
from raydet.utils.secrets import redact
from raydet.weights.safe_pickle import require_only_arrays
from tests.support.jobs import edit_json
from tests.support.servers import S3, Trackers, serving

SECRET = "hush0hush"
COMMANDS = """
import sys
from raydet import cli
for command in sys.argv[1:]:
    try:
        cli.main(command.split())
    except SystemExit as end:
        print("exit", end.code)
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see s3://KEY:se/cr+et@bucket/a.png now", "see s3://bucket/a.png now"),
        ("https://me:p@ss@host:5000/x", "https://host:5000/x"),
        ("https://ghp_token@host/x", "https://host/x"),
        ("postgresql://host/db?user=me&password=pw", "postgresql://host/db?user=me&password=***"),
        ("http://host:9000/icon@2x.png", None),
        ("gs://anonymous@bucket/x?scheme=http", None),
        ("a class: me@home", None),
    ],
)
def test_only_the_secret_is_taken_out_of_a_uri(text, expected):
    assert redact(text) == (expected or text)


def test_a_secret_in_every_uri_and_variable_is_used_and_goes_nowhere_else(tiny, shapes, tmp_path_factory):
    private = tmp_path_factory.mktemp("private")
    with serving(S3) as s3, serving(Trackers) as trackers:
        for file in shapes.rglob("*.*"):
            s3.objects[f"bucket/data/{file.relative_to(shapes)}"] = file.read_bytes()

        def uri(key):
            return f"s3://ID:s3/{SECRET}@bucket/{key}?endpoint_override={s3.address}&scheme=http&region=here"

        job = tiny({"training.steps": 2, "storage": uri("runs")}).as_dict()
        job["data"] = {role: [{"path": uri(f"data/studio_{role}.json")}] for role in ("train", "val")}
        job["loggers"] = ["tensorboard", {"target": "mlflow", "tracking_uri": f"http://me:{SECRET}@{trackers.address}"}]
        job["hooks"] = [{"target": "tests.support.hooks:WithLogin", "api_key": SECRET}]
        del job["wandb"]
        (private / "job.yaml").write_text(yamlio.dump(job))
        variables = ("AWS_SECRET_ACCESS_KEY", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "HF_TOKEN")
        environment = dict.fromkeys(variables, SECRET) | {"HOME": os.getcwd(), "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
        environment |= {"WANDB_BASE_URL": f"http://{trackers.address}", "WANDB_API_KEY": SECRET.ljust(40, "0")}
        environment |= {"AWS_EC2_METADATA_DISABLED": "true"}
        commands = [
            f"check {private}/job.yaml --json",
            f"train {private}/job.yaml",
            f"train {private}/job.yaml training.steps=3",
            f"eval {uri('runs/run')}",
            f"predict {uri('runs/run/model_best.pth')} {uri('data/images/studio_val_000.png')} --threshold 0",
            f"export {uri('runs/run')} --format torchscript",
            f"report {uri('runs/run')} {uri('runs/run')}",
            f"init {uri('data/studio_train.json')} --out made.yaml",
            f"train {private}/job.yaml data.val.0.path={uri('data/absent.json')}",
        ]
        ran = subprocess.run(
            [sys.executable, "-c", COMMANDS, *commands], env=os.environ | environment, capture_output=True, text=True
        )
    said = ran.stdout + ran.stderr
    assert [line for line in said.splitlines() if line.startswith("exit")] == ["exit 0"] * 8 + ["exit 2"], said
    assert "Resuming from step 2" in said and f"at http://{trackers.address}: the job and its scores" in said
    places = {"the terminal": said.encode(), **s3.objects}
    places |= {str(file): file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    for number, (_, path, headers, body) in enumerate(s3.requests + trackers.requests):
        sent = [line for line in headers.splitlines() if not line.lower().startswith("authorization")]
        places[f"request {number}: {path}"] = f"{path} {sent}".encode() + body
    assert [place for place, content in places.items() if SECRET.encode() in content] == []
    assert all("Credential=ID/" in headers for _, _, headers, _ in s3.requests)
    asked = [path for _, path, _, _ in trackers.requests]
    assert any("mlflow" in path for path in asked) and any(path.endswith("config.yaml") for path in asked)
    assert not any("media/images" in path for path in asked)


def test_pictures_go_to_wandb_only_if_the_job_has_its_section():
    silent, asking = (raydet.Job(model={"config": "x"}, **more) for more in ({}, {"wandb": {"project": "p"}}))
    assert (jobfile.override(silent, {"wandb.group": "g"}).wandb.upload_images, asking.wandb.upload_images) == (
        False,
        True,
    )


def test_s3_is_tried_again_by_the_kind_of_its_fault_and_not_by_the_runs_name():
    with serving(S3) as s3:
        bucket = f"s3://ID:KEY@bucket/?endpoint_override={s3.address}&scheme=http&region=here"
        s3.objects["bucket/a"], s3.failures = b"whole", 5
        assert paths.read_bytes(paths.join(bucket, "a")) == b"whole"
        s3.requests.clear()
        with pytest.raises(InputError, match="cannot be read"):
            paths.read_input(paths.join(bucket, "timeout-test/forbidden"))
        assert len(s3.requests) == 1


def test_the_look_up_of_a_region_is_tried_again(monkeypatch):
    from pyarrow import fs

    answers = iter([OSError("no answer"), (fs.LocalFileSystem(), "bucket")])

    class Flaky:
        @staticmethod
        def from_uri(uri):
            if isinstance(answer := next(answers), OSError):
                raise answer
            return answer

    monkeypatch.setattr(fs, "FileSystem", Flaky)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    assert paths.locate("s3://flaky-look-up/a")[1] == "bucket/a"


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    "value", ["!!python/object/apply:os.mkdir [ran]", "!!python/object/apply:eval [\"__import__('os').mkdir('ran')\"]"]
)
def test_a_runs_config_is_not_run(trained, value):
    config = Path(shutil.copytree(trained.folder, "theirs"), "config.yaml")
    config.write_text(config.read_text().replace("VIS_PERIOD: 0", f"VIS_PERIOD: {value}"))
    with pytest.raises(InputError, match=r"config\.yaml, line \d+: .*runs no code"):
        raydet.load_model("theirs")
    assert not Path("ran").exists()


def test_the_arithmetic_that_projects_write_in_their_configs_is_worked_out():
    Path("mine.yaml").write_text('SIZES: !!python/object/apply:eval ["[int(x * 0.1 * 512) for x in range(5, 8)]"]')
    assert safe_yaml.load("mine.yaml") == {"SIZES": [256, 307, 358]}


@pytest.mark.parametrize("text", ["(1).real", "9 ** 9 ** 9", "[0] * 9", "list(range(10 ** 12))", "int", "open('a')"])
def test_a_config_may_work_out_nothing_but_a_few_numbers(text):
    Path("mine.yaml").write_text(f'SIZES: !!python/object/apply:eval ["{text}"]')
    with pytest.raises(InputError, match=r"mine\.yaml, line 1: .*only do arithmetic"):
        safe_yaml.load("mine.yaml")


def test_a_run_cannot_bring_a_python_config_that_its_job_does_not_name(trained):
    shutil.copytree(trained.folder, "theirs")
    Path("theirs/mine.py").write_text("import os; os.mkdir('ran')")
    edit_json("theirs/run.json", lambda record: record.update(config="mine.py"))
    with pytest.raises(InputError, match="is Python code"):
        raydet.load_model("theirs")
    assert not Path("ran").exists()


def test_every_zoo_config_reads_as_in_detectron2():
    for file in zoo.ZOO.rglob("*.yaml"):
        assert safe_yaml.load(str(file)) == CfgNode.load_yaml_with_base(str(file), allow_unsafe=True)


@pytest.mark.parametrize("name", ["weights.pkl", "weights.pth"])
def test_starting_weights_are_not_run(tiny, name):
    content = {"model": {}, "__author__": MakesAFolder()}
    Path(name).write_bytes(pickle.dumps(content)) if name.endswith("pkl") else torch.save(content, name)
    with pytest.raises(InputError, match=name):
        dry_run(Resolver()(tiny({"model.weights": name})))
    assert not Path("ran").exists()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_pickle_of_arrays_is_taken_and_one_that_hides_objects_in_an_array_is_not(protocol):
    arrays = {"model": {"a": np.ones((2, 3), "f4"), "b": np.float32(1), "c": torch.ones(2)}, "__author__": "us"}
    Path("good.pkl").write_bytes(pickle.dumps(arrays, protocol))
    require_only_arrays("good.pkl")
    Path("bad.pkl").write_bytes(pickle.dumps(arrays | {"more": np.array([{}])}, protocol))
    with pytest.raises(InputError, match="array of object"):
        require_only_arrays("bad.pkl")


@pytest.mark.parametrize("text", ["VERSION: 1\nMODEL: {WEIGHT: a.pth}", "MODEL: {WEIGHT: a.pth}", "SEED: 3"])
def test_a_config_of_any_version_is_merged_as_by_detectron2(text):
    Path("mine.yaml").write_text(text)
    expected = get_cfg()
    expected.merge_from_file("mine.yaml")
    merged = get_cfg()
    safe_yaml.merge(merged, safe_yaml.load("mine.yaml"), "mine.yaml")
    assert merged == expected
