"""jobs/rayjob.yaml, against a checkout of KubeRay. benchmarks/three_nodes.py sends its request to a real head."""

import os
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.support.jobs import ROOT

pytestmark = pytest.mark.slow
RAYJOB = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())


@pytest.fixture
def operator():
    folder = Path(os.environ.get("RAYDET_PROJECTS", "absent"), "kuberay/ray-operator")
    if not folder.is_dir():
        pytest.skip("there is no checkout of KubeRay in RAYDET_PROJECTS; `make test-cluster` makes one")
    return folder


def strict(schema):
    """Kubernetes drops a field that the schema lacks, so a mistyped one would do nothing."""
    if "properties" in schema:
        fields = {name: strict(field) for name, field in schema["properties"].items()}
        return schema | {"properties": fields, "additionalProperties": False}
    return schema | {"items": strict(schema["items"])} if "items" in schema else schema


def test_it_passes_kuberays_schema(operator):
    definition = yaml.load((operator / "config/crd/bases/ray.io_rayjobs.yaml").read_text(), yaml.CSafeLoader)
    versions = {f"ray.io/{version['name']}": version for version in definition["spec"]["versions"]}
    schema = strict(versions[RAYJOB["apiVersion"]]["schema"]["openAPIV3Schema"])
    jsonschema.validate(RAYJOB, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(RAYJOB | {"spec": RAYJOB["spec"] | {"submisionMode": "HTTPMode"}}, schema)


def test_kuberay_sends_its_runtime_env_as_json_and_not_through_a_shell(operator):
    source = operator / "controllers/ray"
    command = re.search(r"func BuildJobSubmitCommand.*?\n}", (source / "common/job.go").read_text(), re.DOTALL)[0]
    modes_with_a_command = re.findall(r"case rayv1\.(\w+):", command)
    assert modes_with_a_command == ["SidecarMode", "K8sJobMode"] and "strconv.Quote(runtimeEnvJson)" in command
    assert f"rayv1.{RAYJOB['spec']['submissionMode']} {{" in (source / "rayjob_controller.go").read_text()
    assert RAYJOB["spec"]["submissionMode"] not in modes_with_a_command
    types = (source / "utils/types/dashboard_httpclient.go").read_text()
    request = re.search(r"type RayJobRequest struct.*?\n}", types, re.DOTALL)[0]
    assert {"entrypoint", "submission_id", "runtime_env"} <= set(re.findall(r'json:"(\w+)', request))
