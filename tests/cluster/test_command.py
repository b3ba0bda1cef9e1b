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
from types import SimpleNamespace

import psutil
import pytest

import raydet
from raydet.job import jobfile
from raydet.store.checkpoints import Checkpoints
from tests.support.jobs import TOY, hook, rows

TRAIN = [sys.executable, "-m", "raydet", "train", "run.yaml"]
ENDLESS = TOY | {
    "training": {"steps": 1000, "batch_size": 2, "log_every": 1},
    "scaling.workers": 1,
    "checkpoint.every": 5,
    "hooks": [hook("Dawdle")],
}


def name_if_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.name() if process.status() != psutil.STATUS_ZOMBIE else None


def start_training(job):
    """Returns the command's process, once it has saved a checkpoint."""
    Path("run.yaml").write_text(jobfile.dump_job(job))
    process = subprocess.Popen(
        TRAIN, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )
    while not Checkpoints(job.folder).newest_step():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)
    return process


def family_of(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def send_to_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def check_that_it_resumes(job, capsys):
    saved = Checkpoints(job.folder).newest_step()
    raydet.train(jobfile.override(job, {"scaling.workers": 0, "hooks": [], "training.steps": saved + 5}))
    assert f"Resuming from step {saved}" in capsys.readouterr().out
    assert [row["step"] for row in rows(job.folder)] == list(range(1, saved + 6))


def ctrl_c_as_a_terminal_sends_it(process):
    os.killpg(process.pid, signal.SIGINT)


def sigterm_as_systemd_and_slurm_send_it(process):
    send_to_all(family_of(process), signal.SIGTERM)


@pytest.mark.parametrize("interrupt", [ctrl_c_as_a_terminal_sends_it, sigterm_as_systemd_and_slurm_send_it])
def test_an_interrupted_command_saves_and_can_be_resumed(tiny, interrupt, capsys):
    job = tiny(ENDLESS)
    process = start_training(job)
    saved_before = Checkpoints(job.folder).newest_step()
    interrupt(process)
    printed, _ = process.communicate()
    assert process.returncode == 130
    assert "Saved. The same command resumes." in printed and "failed" not in printed
    assert Checkpoints(job.folder).newest_step() > saved_before
    check_that_it_resumes(job, capsys)


@pytest.fixture(scope="module")
def killed(workspace):
    """A command that trains, meets a second one for the same run, and then gets SIGKILL."""
    with workspace() as tiny:
        job = tiny(ENDLESS)
        process = start_training(job)
        family = family_of(process)
        links = [link for member in family for link in member.net_connections("tcp")]
        send_to_all(family, signal.SIGSTOP)  # or it could finish while the rival is still starting
        rival = subprocess.run(TRAIN, capture_output=True, text=True, check=False)
        process.kill()
        process.wait()
        send_to_all(family, signal.SIGCONT)

    def survivors():
        """But for Ray's agents, which linger for a while."""
        return [name for name in map(name_if_alive, family) if name and "Agent" not in name]

    deadline = time.monotonic() + 600
    while survivors() and time.monotonic() < deadline:
        time.sleep(0.2)
    listening = {link.laddr.ip for link in links if link.status == "LISTEN"}
    found = SimpleNamespace(job=job, listening=listening, rival=rival, survivors=survivors())
    send_to_all(family, signal.SIGKILL)
    return found


def test_a_local_ray_listens_on_loopback_only(killed):
    assert killed.listening
    assert killed.listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_a_second_command_for_the_same_run_is_refused(killed):
    assert killed.rival.returncode == 2
    assert "Another command is writing" in killed.rival.stderr


def test_rays_processes_end_with_a_killed_command(killed):
    assert killed.survivors == []


def test_a_killed_command_can_be_resumed(killed, capsys):
    check_that_it_resumes(killed.job, capsys)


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
    assert "The job is for 6 GPUs, as on the cluster now" in printed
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
