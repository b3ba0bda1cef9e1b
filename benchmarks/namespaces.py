"""A Ray cluster and an S3 server on one machine, for three_nodes.py.

Each node has its own network, processes and /tmp, and one core. It cannot see the checkout's raydet, which reaches it
only as it would reach a real node. All of them share /run, as they would a network disk.
"""

import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from raydet.utils import paths

ROOT = Path(__file__).resolve().parent.parent
HOST, HEAD = "10.77.0.1", "10.77.0.10"
DASHBOARD = f"http://{HEAD}:8265"
OPTIONS = f"?endpoint_override={HOST}:8333&scheme=http&region=us-east-1"
ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_failure_threshold": "8",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "30",
    "RAY_API_SERVER_ADDRESS": DASHBOARD,
    "AWS_ACCESS_KEY_ID": "raydet",
    "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAYDET_CACHE": "/tmp/cache",
    "HF_HUB_OFFLINE": "1",
    "WANDB_ERROR_REPORTING": "false",
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
}


def shell(command):
    subprocess.run(command, shell=True, check=True)


def wait_for(what, condition, seconds=600):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if condition():
                return
        time.sleep(0.5)
    sys.exit(f"FAILED: gave up waiting for {what}")


def in_bucket(key):
    return f"s3://bucket/{key}{OPTIONS}"


def address_of(number):
    return f"10.77.0.{10 + number}"


class Cluster:
    """It starts with a head that offers no CPUs. `nodes` has each one's process, by number, and the head is 0."""

    def __init__(self):
        if os.getpid() != 1:
            sys.exit("Run this with `make test-cluster`, which gives it namespaces of its own.")
        os.environ |= ENVIRONMENT
        self.scratch, self.nodes = Path(tempfile.mkdtemp(prefix="raydet-cluster-")), {}
        print(f"The servers' logs are in {self.scratch}/log", flush=True)
        self._log = (self.scratch / "log").open("w")
        shell("mount -t tmpfs none /run && ip link set lo up && ip link add bridge0 type bridge")
        shell(f"ip addr add {HOST}/24 dev bridge0 && ip link set bridge0 up")
        self._start(0, "ray start --head --num-cpus 0 --dashboard-host 0.0.0.0")
        self.start_s3()
        wait_for("the head", lambda: subprocess.run(["ray", "job", "list"], capture_output=True).returncode == 0)

    def add_node(self, number):
        """Unless it is there."""
        if number not in self.nodes:
            cores = sorted(os.sched_getaffinity(0))
            self._start(number, f"taskset -c {cores[number % len(cores)]} ray start --address {HEAD}:6379 --num-cpus 1")
            wait_for(f"node {number}", lambda: self.node_id(number))

    def node_id(self, number):
        from ray.util.state import list_nodes

        return next((node.node_id for node in list_nodes(DASHBOARD) if node.node_ip == address_of(number)), None)

    def _start(self, number, command):
        name, address = f"node{number}", address_of(number)
        shell(
            f"ip netns add {name} && ip link add v{number} type veth peer name eth0 netns {name} && "
            f"ip link set v{number} master bridge0 up && ip -n {name} addr add {address}/24 dev eth0 && "
            f"ip -n {name} link set eth0 up && ip -n {name} link set lo up"
        )
        start = f"{command} --block --node-ip-address {address} --object-store-memory 200000000"
        hide = f"mount -t tmpfs none {shlex.quote(str(ROOT / 'raydet'))} && mount -t tmpfs none /tmp && cd /tmp"
        isolated = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", f"{hide} && exec {start}"]
        self.nodes[number] = psutil.Popen(["ip", "netns", "exec", name, *isolated], stdout=self._log, stderr=self._log)

    def log_in(self, number, *command, **variables):
        """Runs a command in a node's shell, and returns what it printed. Only that shell has raydet."""
        if not Path("/run/installed").exists():
            shell(f"mkdir /run/installed && cp -r {shlex.quote(str(ROOT / 'raydet'))} /run/installed")
        (first_process,) = self.nodes[number].children()
        enter = ["nsenter", f"--target={first_process.pid}", "--mount", "--net", "--pid", "--wd"]
        environment = os.environ | {"PYTHONPATH": "/run/installed"} | variables
        printed = subprocess.run([*enter, *command], env=environment, stdout=subprocess.PIPE, text=True).stdout
        print(printed, flush=True)
        return printed

    def start_s3(self):
        keys = {"accessKey": ENVIRONMENT["AWS_ACCESS_KEY_ID"], "secretKey": ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "raydet", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self.scratch / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = [f"-dir={self.scratch}", f"-ip={HOST}", "-s3", f"-s3.config={self.scratch}/s3.json"]
        options += ["-master.volumeSizeLimitMB=64", "-volume.max=40"]
        self.s3 = subprocess.Popen(["weed", "server", *options], stdout=self._log, stderr=self._log)
        store, _ = paths.locate(f"s3://bucket{OPTIONS}&allow_bucket_creation=true")
        wait_for("the S3 server", lambda: store.create_dir("bucket") or True)
