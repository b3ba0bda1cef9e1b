"""A head with no CPUs and no workers, whose autoscaler starts nodes through Ray's fake provider."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest
import ray
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

import raydet
from raydet import InputError
from tests.support.jobs import ROOT


@pytest.fixture
def head(monkeypatch):
    """Started here and not by `AutoscalingCluster`, which would stop every Ray on the machine."""
    big = {
        "resources": {"CPU": 3, "big": 1, "object_store_memory": 2**27},
        "node_config": {},
        "min_workers": 0,
        "max_workers": 1,
    }
    commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    config = {f"{kind}_commands": [] for kind in commands} | {
        "cluster_name": "fake",
        "max_workers": 1,
        "provider": {
            # As `fake_multinode`, it would need a file of defaults that Ray's wheel lacks.
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": {
            "big": big,
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        },
        "head_node_type": "ray.head.default",
        "idle_timeout_minutes": 30,
        "upscaling_speed": 1.0,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    config["provider"] |= {"launch_multiple": True, "head_node_id": FAKE_HEAD_NODE_ID, "gcs_address": address}
    Path("autoscaler.json").write_text(json.dumps(config))
    for name, value in {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_FAKE_CLUSTER": "1",
    }.items():
        monkeypatch.setenv(name, value)
    ray_command = Path(sys.executable).with_name("ray")
    subprocess.run([ray_command, "get-auth-token", "--generate"], check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as folder:
        command = [ray_command, "start", "--head", "--block", "--num-cpus=0", f"--port={address.split(':')[1]}"]
        command += ["--include-dashboard=false", "--disable-usage-stats", f"--object-store-memory={2**27}"]
        command += [f"--autoscaling-config={Path('autoscaler.json').absolute()}", f"--temp-dir={folder}"]
        settings = {"AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_ADDRESS": address, "RAY_enable_autoscaler_v2": "1"}
        settings |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_NODE_ID)
        process = psutil.Popen(
            command, env=os.environ | settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        try:
            assert any("--block" in line for line in process.stdout)
            ray.init(address)
            yield address
        finally:
            ray.shutdown()
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


class SpotNotice(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"token")

    def do_GET(self):
        self.send_response(200 if self.headers["X-aws-ec2-metadata-token"] == "token" else 401)
        self.end_headers()


def workers_up():
    return [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


@pytest.mark.slow
def test_a_run_and_a_sweep_start_from_zero_workers(head, tiny):
    assert workers_up() == []
    with pytest.raises(InputError, match="and absent each, and there is room for 0"):
        raydet.train(tiny({"scaling": {"resources": {"absent": 1}}}))
    result = raydet.train(tiny({"scaling": {"resources": {"big": 1}}}))
    assert (result.hardware["workers"], result.hardware["threads"]) == (1, 3)

    # A spot notice, from a stand-in for AWS's service, takes the cluster back to zero.
    (node,) = workers_up()
    with HTTPServer(("127.0.0.1", 0), SpotNotice) as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        options = ["--service", f"http://127.0.0.1:{service.server_port}", "--node-id", node]
        subprocess.run([sys.executable, ROOT / "tools/drain_on_spot_notice.py", head, *options], check=True)
        service.shutdown()
    while node in workers_up():
        time.sleep(0.5)

    sweep = raydet.sweep(tiny({"scaling": {}, "sweep": {"space": {"seed": [1, 2]}, "scheduler": "none"}}))
    assert [trial.status for trial in sweep.trials] == ["finished"] * 2
