"""A first day and a bad day on a head and two nodes, with storage on a real S3 server.

`make test-cluster` runs this in namespaces of its own, so it can reach nothing else and leaves nothing behind.
It needs root, iproute2, BCCD, and seaweedfs's `weed` on the PATH. The arguments choose among `SCENARIOS`.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import yaml
from common import DATA
from namespaces import DASHBOARD, HEAD, ROOT, Cluster, in_bucket, shell, wait_for

from raydet.data.demo import draw_dataset
from raydet.store.weights import deserialise
from raydet.utils import paths

STORAGE = f"storage={in_bucket('runs')}"
ELASTIC = ["scaling.workers=[1,2]", "checkpoint.every=20", "training.steps=120"]
PROJECT = Path("/run/project")
BCCD = {
    "model": {"config": "raydet/aligned_r18", "overrides": {"INPUT.MIN_SIZE_TRAIN": [160], "INPUT.MIN_SIZE_TEST": 160}},
    "training": {"steps": 80, "batch_size": 5},  # which two workers cannot split evenly
    "data": {role: [{"path": str(DATA / "bccd"), "split": role}] for role in ("train", "val")},
}


def expect(what, passed):
    print(f"{'ok' if passed else 'FAILED'}: {what}", flush=True)
    if not passed:
        sys.exit(1)


def read(path):
    return paths.read_bytes(in_bucket(f"runs/{path}"))


def result_of(name):
    return json.loads(read(f"{name}/result.json"))


def status(name):
    from ray.job_submission import JobSubmissionClient

    info = JobSubmissionClient().get_job_info(name)
    return str(info.status), info.driver_exit_code


def upload_shapes(folder):
    draw_dataset(folder, {("studio", "train"): 40, ("field", "train"): 8, ("studio", "val"): 6})
    for name in paths.listing(str(folder), recursive=True):
        paths.write_bytes(in_bucket(f"demo/{name}"), (folder / name).read_bytes())


def submit(name, *overrides, script="jobs/train.py", job="raydet/demo.yaml"):
    """A job on the shapes in the bucket, from the checkout."""
    train = [{"path": in_bucket(f"demo/{source}_train.json"), "source": source} for source in ("studio", "field")]
    data = {"train": train, "val": [{"path": in_bucket("demo/studio_val.json")}]}
    options = ["--submission-id", name, "--runtime-env", "jobs/runtime-env.yaml", "--working-dir", "."]
    arguments = [job, f"data={json.dumps(data)}", STORAGE, "imports=[]", f"name={name}", *overrides]
    return subprocess.Popen(["ray", "job", "submit", *options, "--", "python", script, *arguments], cwd=ROOT)


def make_project():
    """A user's folder, after `raydet runtime-env`. The nodes have the dependencies, and no index to ask."""
    if not PROJECT.exists():
        PROJECT.mkdir()
        (PROJECT / "job.yaml").write_text(yaml.safe_dump(BCCD))
        subprocess.run(["raydet", "runtime-env", "--find-links", "/run"], cwd=PROJECT, check=True)


def expect_bccd(name):
    result = result_of(name)
    score, workers = result["metrics"]["bbox/AP"], result["hardware"]["workers"]
    expect(f"BCCD trained from {name} on both nodes, to AP {score:.1f}", workers == 2 and score > 20)


def first_look(cluster):
    originals, folder = sorted(DATA.glob("bccd/JPEGImages/*.jpg")), Path("/run/images")
    folder.mkdir()
    for number in range(40_000):
        (folder / f"{number}.jpg").symlink_to(originals[number % len(originals)])

    def look(storage, cache):
        arguments = [ROOT / "benchmarks/first_look.py", "folder", folder, in_bucket(storage)]
        printed = cluster.log_in(0, "python", *arguments, RAYDET_CACHE=f"/tmp/{cache}")
        return float(re.search(r"([\d.]+) s", printed)[1]), int(re.search(r"(\d+) looked at", printed)[1])

    on_one, _ = look("one", "first")
    cluster.add_node(2)
    on_two, looked_at = look("two", "second")
    expect(f"a second node makes the first look {on_one / on_two:.2f} times as fast", on_one / on_two > 1.5)
    expect("a driver with an empty disk reads no image", (looked_at, look("two", "third")[1]) == (40_000, 0))


def node_shell(cluster):
    make_project()
    cluster.log_in(1, "raydet", "train", PROJECT / "job.yaml", STORAGE, "name=a-shell")
    expect_bccd("a-shell")


def job_submit(cluster):
    make_project()
    command = ["raydet", "train", "job.yaml", STORAGE, "name=a-job"]
    subprocess.run(["ray", "job", "submit", "--runtime-env", "runtime-env.yaml", "--", *command], cwd=PROJECT)
    expect_bccd("a-job")


def rayjob(cluster):
    """jobs/rayjob.yaml, filled in as its comments say, in the request that KubeRay makes of it in HTTPMode."""
    make_project()
    spec = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())["spec"]
    runtime_env = yaml.safe_load(spec["runtimeEnvYAML"])
    runtime_env["pip"] = yaml.safe_load((PROJECT / "runtime-env.yaml").read_text())["pip"]
    runtime_env["working_dir"] = f"file://{shutil.make_archive('/run/project', 'zip', '/run', 'project')}"
    on_cpus = "scaling.gpus_per_worker=0 scaling.cpus_per_worker=1 training.batch_size=8 training.steps=4"
    entrypoint = f"{spec['entrypoint']} '{STORAGE}' name=rayjob {on_cpus}"
    body = {"entrypoint": entrypoint, "submission_id": "rayjob", "runtime_env": runtime_env}
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    request = urllib.request.Request(f"{DASHBOARD}/api/jobs/", json.dumps(body).encode(), headers)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
    wait_for("the RayJob", lambda: status("rayjob")[0] in ("SUCCEEDED", "FAILED"))
    shell("ray job logs rayjob")
    expect("the RayJob ran", status("rayjob") == ("SUCCEEDED", 0) and result_of("rayjob")["step"] == 4)


def two_sweeps(cluster):
    sweep = "sweep={space: {training.lr: [0.003, 0.001]}, rungs: [30], concurrency: 1}"
    settings, names = ["scaling.workers=1", "training.steps=60", "checkpoint.every=5", sweep], ("first", "second")
    running = [submit(name, *settings, script="jobs/sweep.py", job="jobs/sweep.yaml") for name in names]

    def is_training(name):
        trials = [f"{name}-sweep/trial-00{number}" for number in (0, 1)]
        results = [result_of(trial) for trial in trials if paths.is_file(in_bucket(f"runs/{trial}/result.json"))]
        return any(result["status"] == "running" and result["step"] for result in results)

    wait_for("two sweeps to train at once", lambda: all(map(is_training, names)))
    for process in running:
        process.wait()
    for name in names:
        has_best = f"{name}-best".encode() in read(f"{name}-sweep/best.yaml")
        expect(f"the {name} sweep ran beside the other, and left best.yaml", status(name)[1] == 0 and has_best)


def lost_node(cluster):
    running = submit("lost", *ELASTIC)
    wait_for("a checkpoint", lambda: result_of("lost")["step"] >= 20)
    expect("the run started on two workers", result_of("lost")["hardware"]["workers"] == 2)
    cluster.nodes[1].send_signal(signal.SIGKILL)
    running.wait()
    result = result_of("lost")
    ending = (result["status"], result["step"], result["hardware"]["workers"])
    expect("it finished on the node that was left", ending == ("finished", 120, 1))
    steps = [json.loads(line)["step"] for line in read("lost/metrics.jsonl").splitlines()]
    expect("metrics.jsonl has no step twice", steps == sorted(set(steps)))
    offline = [name for name in paths.listing(in_bucket("runs/lost"), True) if name.endswith(".wandb")]
    ids = set(map(paths.name, offline))
    expect("both attempts' wandb files are in the bucket, with one id", (len(offline), len(ids)) == (2, 1))
    expect("its Ray job succeeded", status("lost") == ("SUCCEEDED", 0))


def spot_notice(cluster):
    if cluster.nodes[1].poll() is None:  # it is gone if `lost_node` has run
        cluster.nodes[1].kill()
    cluster.add_node(3)
    running = submit("notice", *ELASTIC, "scaling.max_failures=0")
    wait_for("a checkpoint", lambda: result_of("notice")["step"] >= 20)
    shell(
        f"ray drain-node --address {HEAD}:6379 --reason DRAIN_NODE_REASON_PREEMPTION "
        f"--reason-message spot --deadline-remaining-seconds 3600 --node-id {cluster.node_id(3)}"
    )
    running.wait()
    moved = result_of("notice")["hardware"]["workers"] == 1
    expect("after a preemption notice a run moves, with no failure", moved and status("notice") == ("SUCCEEDED", 0))


def outage(cluster):
    steady = ["scaling.workers=1", "checkpoint.every=10", "training.steps=80", "scaling.max_failures=0"]
    submit("unbroken", *steady).wait()
    running = submit("outage", *steady)
    wait_for("a checkpoint", lambda: result_of("outage")["step"] >= 10)
    cluster.s3.terminate()
    cluster.s3.wait()
    time.sleep(60)
    cluster.start_s3()
    running.wait()
    unbroken, broken = (deserialise(read(f"{name}/model_final.pth"))["model"] for name in ("unbroken", "outage"))
    expect(
        "with S3 stopped for 60 s, a run ends with the weights of an unbroken one",
        status("outage") == ("SUCCEEDED", 0) and all(unbroken[name].equal(broken[name]) for name in unbroken),
    )


def unshared_storage(cluster):
    submit("unshared", "storage=/tmp/runs", "scaling.workers=1").wait()
    expect("storage that the nodes do not share fails the job with status 2", status("unshared") == ("FAILED", 2))


# In this order, since the first needs one node, and the later ones take nodes away.
SCENARIOS = [first_look, node_shell, job_submit, rayjob, two_sweeps, lost_node, spot_notice, outage, unshared_storage]


def main(chosen):
    cluster = Cluster()
    cluster.add_node(1)
    upload_shapes(cluster.scratch / "demo")
    for scenario in SCENARIOS:
        if not chosen or scenario.__name__ in chosen:
            if scenario is not first_look:
                cluster.add_node(2)
            scenario(cluster)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help="by default all")
    main(parser.parse_args().scenarios)
