import ipaddress
import json
from pathlib import Path

import jsonschema
import ray
import yaml

from tests.support.jobs import ROOT


def test_cluster_yaml_passes_rays_schema_and_opens_no_port_to_the_world():
    cluster = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    jsonschema.validate(cluster, json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text()))
    rules = cluster["provider"]["security_group"]["IpPermissions"]
    assert [(rule["FromPort"], rule["ToPort"]) for rule in rules] == [(22, 22)]
    assert all(ipaddress.ip_network(allowed["CidrIp"]).num_addresses == 1 for allowed in rules[0]["IpRanges"])


def test_a_submitted_working_directory_holds_the_code_and_no_data(tmp_path):
    from zipfile import ZipFile

    from ray._private.runtime_env.packaging import create_package

    kept = ["raydet/data/plan.py", "jobs/train.py"]
    for name in [*kept, ".git/HEAD", ".env/bin/python", "runs/a/result.json", "datasets/a.jpg", "data/a.jpg", "w.pth"]:
        Path("project", name).parent.mkdir(parents=True, exist_ok=True)
        Path("project", name).write_text("x")
    Path("project/.rayignore").write_text((ROOT / ".rayignore").read_text())
    create_package("project", tmp_path / "upload.zip", include_gitignore=False)
    assert {name for name in ZipFile("upload.zip").namelist() if not name.endswith("/")} == {*kept, ".rayignore"}
