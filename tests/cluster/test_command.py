"""The `raydet train` process, with a local Ray of its own."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from raydet.job import jobfile
from raydet.store.checkpoints import Checkpoints
from tests.support.jobs import ALL_FIVE, differing, rows
from tests.support.ranks import train_on_ranks


def test_a_command_survives_a_rival_ctrl_c_sigterm_and_sigkill(tiny):
    job = tiny(
        {
            **ALL_FIVE,
            "training": {"steps": 120, "batch_size": 2, "log_every": 1},
            "scaling.workers": 2,
            "checkpoint.every": 5,
            "evaluation.schedule.every": 20,
        }
    )
    job = jobfile.override(job, {"scaling.cpus_per_worker": min(os.cpu_count() / 2, 1)})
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

    last = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Resuming from step" in last.stdout
    orphans = [member for member in family if member.is_running() and member.status() != psutil.STATUS_ZOMBIE]
    assert [member for member in orphans if "Agent" not in member.name()] == []  # Ray's agents linger for a while
    for agent in orphans:
        with suppress(psutil.NoSuchProcess):
            agent.kill()
    whole = train_on_ranks(jobfile.override(job, {"name": "whole"}), 2)
    assert differing(whole, job.folder) == []
    assert [row["step"] for row in rows(job.folder)] == list(range(1, 121))
