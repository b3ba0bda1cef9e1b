import json
import sys
from pathlib import Path
from unittest import mock

import jsonschema
import ray
import yaml

from tests.support.jobs import ROOT


def test_cluster_yaml_passes_rays_schema_and_opens_no_port_to_the_world():
    cluster = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    jsonschema.validate(cluster, json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text()))
    # Only then does the launcher make no group of its own, to which it always adds SSH from anywhere.
    absent = ["boto3", "boto3.exceptions", "boto3.resources.base", "botocore", "botocore.client", "botocore.config"]
    with mock.patch.dict(sys.modules, {name: mock.Mock(__version__="1.40") for name in absent}):
        from ray.autoscaler._private.aws import config as launcher

        with mock.patch.object(launcher, "_upsert_security_groups", side_effect=AssertionError):
            assert launcher._configure_security_group(cluster) == cluster


def test_a_submitted_working_directory_holds_the_code_and_no_data(tmp_path):
    from zipfile import ZipFile

    from ray._private.runtime_env.packaging import create_package

    kept = ["raydet/data/plan.py", "jobs/train.py", "mine/data/datasets/coco.py", "mine/wandb/hooks.py"]
    for name in [*kept, ".git/HEAD", ".env/bin/python", "runs/a/result.json", "datasets/a.jpg", "data/a.jpg", "w.pth"]:
        Path("project", name).parent.mkdir(parents=True, exist_ok=True)
        Path("project", name).write_text("x")
    Path("project/.rayignore").write_text((ROOT / ".rayignore").read_text())
    excludes = yaml.safe_load((ROOT / "jobs/runtime-env.yaml").read_text())["excludes"]
    create_package("project", tmp_path / "upload.zip", include_gitignore=False, excludes=excludes)
    assert {name for name in ZipFile("upload.zip").namelist() if not name.endswith("/")} == {*kept, ".rayignore"}
