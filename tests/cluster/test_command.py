"""The `raydet` command as a process, with a local Ray of its own, or on a node of a cluster."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import raydet
from raydet.job import jobfile
from raydet.store.checkpoints import Checkpoints
from tests.support.jobs import hook, rows


def name_if_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.name() if process.status() != psutil.STATUS_ZOMBIE else None


def test_a_command_survives_a_rival_ctrl_c_sigterm_and_sigkill(toy, capsys):
    training = {"steps": 1000, "batch_size": 2, "log_every": 1}
    job = toy({"training": training, "scaling.workers": 1, "checkpoint.every": 5, "hooks": [hook("Dawdle")]})
    Path("run.yaml").write_text(jobfile.dump_job(job))
    command = [sys.executable, "-m", "raydet", "train", "run.yaml"]
    checkpoints = Checkpoints(job.folder)

    def start_and_wait_for_a_checkpoint():
        saved = checkpoints.newest_step()
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
        )
        while checkpoints.newest_step() == saved:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.02)
        return process

    first = start_and_wait_for_a_checkpoint()
    family = [psutil.Process(first.pid), *psutil.Process(first.pid).children(recursive=True)]
    listening = {
        link.laddr.ip for member in family for link in member.net_connections("tcp") if link.status == "LISTEN"
    }
    os.killpg(first.pid, signal.SIGINT)  # as a terminal sends it
    assert "Saved. The same command resumes." in first.communicate()[0]
    assert first.returncode == 130
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

    ended, saved = start_and_wait_for_a_checkpoint(), checkpoints.newest_step()
    family = psutil.Process(ended.pid).children(recursive=True)
    for member in [ended, *family]:  # as systemd and SLURM send it
        with suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGTERM)
    assert "Saved. The same command resumes." in (said := ended.communicate()[0]) and "failed" not in said
    assert (ended.returncode, checkpoints.newest_step() > saved) == (130, True)

    second = start_and_wait_for_a_checkpoint()
    family = psutil.Process(second.pid).children(recursive=True)
    for member in [second, *family]:  # or it could finish while the rival is still starting
        member.send_signal(signal.SIGSTOP)
    rival = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (rival.returncode, "Another command is writing" in rival.stderr) == (2, True)
    second.kill()
    second.wait()
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.resume()

    while any(name and "Agent" not in name for name in map(name_if_alive, family)):
        time.sleep(0.2)  # until the test's own timeout, if Ray's processes outlive the command
    for agent in filter(name_if_alive, family):  # these linger for a while
        with suppress(psutil.NoSuchProcess):
            agent.kill()
    steps = checkpoints.newest_step() + 5
    in_this_process = {"scaling.workers": 0, "hooks": [], "training.steps": steps}
    raydet.train(jobfile.override(job, in_this_process))
    assert "Resuming from step" in capsys.readouterr().out
    assert [row["step"] for row in rows(job.folder)] == list(range(1, steps + 1))


def without_rays_settings():
    """Those that connecting has left in this process's environment."""
    return {name: value for name, value in os.environ.items() if not name.startswith("RAY_ENABLE_")}


def test_init_on_a_node_asks_the_cluster_that_ray_start_made(shapes):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        environment = without_rays_settings() | {"RAY_TMPDIR": folder, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        options = ["--head", "--block", "--port=0", "--num-cpus=1", "--num-gpus=6", "--include-dashboard=false"]
        start = [Path(sys.executable).with_name("ray"), "start", *options, "--disable-usage-stats"]
        with subprocess.Popen(start, env=environment, stdout=subprocess.DEVNULL) as head:
            try:
                while not Path(folder, "ray/ray_current_cluster").exists():
                    assert head.poll() is None
                    time.sleep(0.2)
                init = [sys.executable, "-m", "raydet", "init", shapes / "studio_train.json"]
                printed = subprocess.run(init, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
            finally:
                head.terminate()
    assert "It is for 6 GPUs, as on the cluster now" in printed
    assert raydet.load_job("job.yaml").training.batch_size == 12


def test_under_uv_run_the_workers_use_this_environment_although_ray_was_imported_first():
    program = """
import ray
from raydet.cluster import connect
with connect.connected():
    assert not {"working_dir", "py_executable"} & dict(ray.get_runtime_context().runtime_env).keys()
"""
    # Ray knows `uv run` by a parent's command line, so Python stands in for it, with a script named `run`.
    Path("run").write_text(f"import subprocess; subprocess.run({[sys.executable, '-c', program]!r}, check=True)")
    python = Path(sys.base_prefix, "bin/python3")
    subprocess.run(["uv", "run", "raydet"], executable=python, env=without_rays_settings(), check=True)
