"""`ray job submit` to a head and two nodes, with data and storage on a real S3 server; parts of it are taken away.

`make test-cluster` runs this in namespaces of its own, so it can reach nothing else and leaves nothing behind.
It needs root, iproute2, and seaweedfs's `weed` on the PATH. Each node has its own network, processes and /tmp, and
cannot see the checkout, so raydet reaches it only through the job's working directory.
"""

import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from raydet.data.demo import draw_dataset
from raydet.store.weights import deserialise
from raydet.utils import paths

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
HOST, HEAD = "10.77.0.1", "10.77.0.10"
OPTIONS = f"?endpoint_override={HOST}:8333&scheme=http&region=us-east-1"
ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_failure_threshold": "8",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "30",
    "AWS_ACCESS_KEY_ID": "raydet",
    "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAYDET_CACHE": "/tmp/cache",
    "WANDB_ERROR_REPORTING": "false",
    "PATH": f"{BIN}:{os.environ['PATH']}",
}


def shell(command):
    subprocess.run(command, shell=True, check=True)


def wait_for(what, condition, seconds=300):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if condition():
                return
        time.sleep(0.5)
    sys.exit(f"FAILED: gave up waiting for {what}")


def expect(what, passed):
    print(f"{'ok' if passed else 'FAILED'}: {what}", flush=True)
    if not passed:
        sys.exit(1)


def start_node(number, arguments, log):
    name, address = f"node{number}", f"10.77.0.{10 + number}"
    shell(
        f"ip netns add {name} && ip link add v{number} type veth peer name eth0 netns {name} && "
        f"ip link set v{number} master bridge0 up && ip -n {name} addr add {address}/24 dev eth0 && "
        f"ip -n {name} link set eth0 up && ip -n {name} link set lo up"
    )
    start = f"ray start --block --node-ip-address {address} --object-store-memory 200000000 {arguments}"
    hide = f"mount -t tmpfs none {shlex.quote(str(ROOT / 'raydet'))} && mount -t tmpfs none /tmp && cd /tmp"
    isolated = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", f"{hide} && exec {start}"]
    return subprocess.Popen(["ip", "netns", "exec", name, *isolated], stdout=log, stderr=log)


def start_s3(scratch, log):
    keys = {"accessKey": ENVIRONMENT["AWS_ACCESS_KEY_ID"], "secretKey": ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]}
    (scratch / "s3.json").write_text(
        json.dumps(
            {"identities": [{"name": "raydet", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}]}
        )
    )
    options = [
        f"-dir={scratch}",
        f"-ip={HOST}",
        "-s3",
        f"-s3.config={scratch}/s3.json",
        "-master.volumeSizeLimitMB=64",
        "-volume.max=40",
    ]
    server = subprocess.Popen(["weed", "server", *options], stdout=log, stderr=log)
    store, _ = paths.locate(f"s3://bucket{OPTIONS}&allow_bucket_creation=true")
    wait_for("the S3 server", lambda: store.create_dir("bucket") or True)
    return server


def submit(name, script, job, *overrides):
    command = [
        "ray",
        "job",
        "submit",
        "--submission-id",
        name,
        "--runtime-env",
        "jobs/runtime-env.yaml",
        "--working-dir",
        ".",
    ]
    return subprocess.Popen([*command, "--", "python", script, job, *overrides], cwd=ROOT)


def status(name):
    from ray.job_submission import JobSubmissionClient

    info = JobSubmissionClient().get_job_info(name)
    return str(info.status), info.driver_exit_code


def node_id(address):
    from ray.util.state import list_nodes

    return next(node.node_id for node in list_nodes(f"http://{HEAD}:8265") if node.node_ip == address)


def main():
    if os.getpid() != 1:
        sys.exit("Run this with `make test-cluster`, which gives it namespaces of its own.")
    os.environ |= ENVIRONMENT | {"RAY_API_SERVER_ADDRESS": f"http://{HEAD}:8265"}

    scratch = Path(tempfile.mkdtemp(prefix="raydet-cluster-"))
    print(f"The servers' logs are in {scratch}/log", flush=True)
    log = (scratch / "log").open("w")
    shell("mount -t tmpfs none /run && ip link set lo up && ip link add bridge0 type bridge")
    shell(f"ip addr add {HOST}/24 dev bridge0 && ip link set bridge0 up")
    start_node(0, "--head --num-cpus 0 --dashboard-host 0.0.0.0", log)
    server = start_s3(scratch, log)
    draw_dataset(scratch / "demo", {("studio", "train"): 40, ("field", "train"): 8, ("studio", "val"): 6})
    for name in paths.listing(str(scratch / "demo"), recursive=True):
        paths.write_bytes(f"s3://bucket/demo/{name}{OPTIONS}", (scratch / "demo" / name).read_bytes())
    wait_for(
        "the head", lambda: subprocess.run(["ray", "job", "list"], capture_output=True, check=False).returncode == 0
    )
    nodes = [start_node(number, f"--address {HEAD}:6379 --num-cpus 1", log) for number in (1, 2)]
    time.sleep(10)

    def read(path):
        return paths.read_bytes(f"s3://bucket/runs/{path}{OPTIONS}")

    def on_s3(path, **more):
        return {"path": f"s3://bucket/demo/{path}.json{OPTIONS}", **more}

    data = {
        "train": [on_s3(f"{name}_train", source=name) for name in ("studio", "field")],
        "val": [on_s3("studio_val")],
    }
    shared = [f"data={json.dumps(data)}", f"storage=s3://bucket/runs{OPTIONS}", "imports=[]"]

    elastic = ["scaling.workers=[1,2]", "checkpoint.every=20", "training.steps=160"]
    running = submit("train", "jobs/train.py", "raydet/demo.yaml", *shared, *elastic)
    wait_for("a checkpoint", lambda: json.loads(read("demo/result.json"))["step"] >= 20)
    expect("the run started on two workers", json.loads(read("demo/result.json"))["hardware"]["workers"] == 2)
    nodes[0].send_signal(signal.SIGKILL)
    running.wait()
    result = json.loads(read("demo/result.json"))
    expect(
        "it finished on the node that was left",
        (result["status"], result["step"], result["hardware"]["workers"]) == ("finished", 160, 1),
    )
    steps = [json.loads(line)["step"] for line in read("demo/metrics.jsonl").splitlines()]
    expect("metrics.jsonl has no step twice", steps == sorted(set(steps)))
    offline = [name for name in paths.listing(f"s3://bucket/runs/demo{OPTIONS}", True) if name.endswith(".wandb")]
    expect(
        "both attempts' wandb files are in the bucket, with one id",
        (len(offline), len(set(map(paths.name, offline)))) == (2, 1),
    )
    expect("its Ray job succeeded", status("train") == ("SUCCEEDED", 0))

    nodes.append(start_node(3, f"--address {HEAD}:6379 --num-cpus 1", log))
    time.sleep(10)
    running = submit(
        "notice", "jobs/train.py", "raydet/demo.yaml", *shared, *elastic, "name=notice", "scaling.max_failures=0"
    )
    wait_for("a checkpoint", lambda: json.loads(read("notice/result.json"))["step"] >= 20)
    shell(
        f"ray drain-node --address {HEAD}:6379 --reason DRAIN_NODE_REASON_PREEMPTION "
        f"--reason-message spot --deadline-remaining-seconds 3600 --node-id {node_id('10.77.0.13')}"
    )
    running.wait()
    moved = json.loads(read("notice/result.json"))["hardware"]["workers"] == 1
    expect("after a preemption notice a run moves, with no failure", moved and status("notice") == ("SUCCEEDED", 0))

    steady = ["scaling.workers=1", "checkpoint.every=10", "training.steps=80", "scaling.max_failures=0"]
    submit("unbroken", "jobs/train.py", "raydet/demo.yaml", *shared, *steady, "name=unbroken").wait()
    running = submit("outage", "jobs/train.py", "raydet/demo.yaml", *shared, *steady, "name=outage")
    wait_for("a checkpoint", lambda: json.loads(read("outage/result.json"))["step"] >= 10)
    server.terminate()
    server.wait()
    time.sleep(60)
    start_s3(scratch, log)
    running.wait()
    unbroken, outage = (deserialise(read(f"{name}/model_final.pth"))["model"] for name in ("unbroken", "outage"))
    expect(
        "with S3 stopped for 60 s, a run ends with the weights of an unbroken one",
        status("outage") == ("SUCCEEDED", 0) and all(unbroken[name].equal(outage[name]) for name in unbroken),
    )

    small = ["scaling.workers=1", "training.steps=20", "sweep={space: {training.lr: [0.003, 0.001]}, rungs: [10]}"]
    submit("sweep", "jobs/sweep.py", "jobs/sweep.yaml", *shared, *small).wait()
    expect(
        "the sweep succeeded and left best.yaml",
        status("sweep") == ("SUCCEEDED", 0) and b"shapes-best" in read("shapes-sweep/best.yaml"),
    )

    submit("unshared", "jobs/train.py", "raydet/demo.yaml", *shared, "storage=/tmp/runs", "scaling.workers=1").wait()
    expect("storage that the nodes do not share fails the job with status 2", status("unshared") == ("FAILED", 2))


if __name__ == "__main__":
    main()
