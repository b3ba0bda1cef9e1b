"""The first examples of the guides that need Ray, on less data and for fewer steps."""

import os
import secrets
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

import raydet
from raydet.data.demo import draw_dataset
from tests.support.command_line import run
from tests.support.jobs import require_weights
from tests.support.manual import blocks_in, first_example, follow

SHORT = ["training.steps=2", "wandb.mode=disabled", "loggers=[]"]
SHORT += ["model.overrides.INPUT.MIN_SIZE_TRAIN=64", "model.overrides.INPUT.MIN_SIZE_TEST=64"]
BIN = Path(sys.executable).parent


@pytest.fixture(autouse=True)
def _demo_data(_own_folder):
    require_weights("mobilenetv4_conv_small.e2400_r224_in1k")
    draw_dataset(Path("datasets/demo"), {("studio", "train"): 30})


def test_two_workers_train_on_one_machine(cluster):
    follow(first_example("multi-gpu"), lambda given: run([*given, *SHORT]))
    result = raydet.RunResult.read("runs/two-workers")
    assert (result.status, result.hardware["workers"]) == ("finished", 2)


def test_a_sweep_ends_with_a_verdict_and_a_job_to_train(cluster):
    def shortened(given):
        if given[0] == "sweep":
            run([*given, *SHORT, "sweep.concurrency=1"])
        else:
            run([*given, "scaling.workers=0"])

    follow(first_example("sweeps"), shortened)
    sweep = raydet.SweepResult.read("runs/tune-sweep")
    assert sweep.verdict.outcome != "unconfirmed" and len(sweep.trials) == 2
    assert [result.parent.name for result in Path("runs").glob("*/result.json")] == ["tune-best"]


@contextmanager
def ray_node(arguments, environment):
    """`ray start` in the foreground, since `ray stop` would end every Ray on the machine."""
    small = ["--block", "--num-cpus=1", f"--object-store-memory={2**27}", "--disable-usage-stats"]
    process = psutil.Popen([BIN / "ray", *arguments, *small], env=environment, stdout=subprocess.PIPE, text=True)
    try:
        assert any("Ray runtime started" in line for line in process.stdout)
        yield
    finally:
        started = [process, *process.children(recursive=True)]
        process.terminate()
        for left in psutil.wait_procs(started, timeout=20)[1]:
            left.kill()


@pytest.mark.skipif(
    list(psutil.net_if_addrs()) != ["lo"],
    reason="`ray start` listens on every address: use a network namespace",
)
def test_a_job_finds_the_nodes_of_ray_start_and_puts_a_worker_on_each():
    example = first_example("multi-node")
    (shell,) = [block for language, block in blocks_in(example) if language == "sh"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    lines = shell.replace("HEAD:6379", f"127.0.0.1:{port}").splitlines()
    head, node, _ = (shlex.split(line, comments=True)[1:] for line in lines)
    with ExitStack() as stack:
        environment = os.environ | {
            "RAY_TMPDIR": stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # raydet's local Ray turns it off, and then no node may join
            "PYTHONUNBUFFERED": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        stack.enter_context(ray_node([*head, f"--port={port}", "--include-dashboard=false"], environment))
        stack.enter_context(ray_node(node, environment))

        def on_a_node(given):
            subprocess.run([BIN / "raydet", *given, *SHORT], env=environment, check=True, timeout=600)

        follow(example, on_a_node)
    result = raydet.RunResult.read("runs/nodes")
    assert (result.status, result.hardware["workers"]) == ("finished", 2)
