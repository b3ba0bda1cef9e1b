"""Why raydet restarts and resizes workers itself.

If one of these fails, Ray has changed, and can take that job over.
"""

import time
from pathlib import Path

import pytest
import ray.train

from raydet.cluster.private import DataParallelTrainer
from raydet.utils.background import Background

pytestmark = pytest.mark.slow


def test_rays_retries_repeat_any_error_and_count_failures_over_the_whole_run(cluster, tmp_path):
    def attempt():
        with (tmp_path / "attempts").open("a") as file:
            file.write("x")
        (tmp_path / "progress").mkdir(exist_ok=True)
        ray.train.report({}, ray.train.Checkpoint.from_directory(tmp_path / "progress"))
        time.sleep(1)
        raise FloatingPointError

    settings = ray.train.RunConfig(
        storage_path=str(tmp_path / "ray"), failure_config=ray.train.FailureConfig(max_failures=1)
    )
    with pytest.raises(ray.train.TrainingFailedError):
        Background(DataParallelTrainer(attempt, run_config=settings).fit).result()
    assert Path("attempts").read_text() == "xx"  # the NaN was tried again, and the checkpoint earned no further try


def test_rays_elastic_scaling_waits_for_resources_that_others_hold(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "3")
    taken = cluster.util.placement_group([{"CPU": 2}])  # of 3, so one worker would fit
    cluster.get(taken.ready())
    settings = ray.train.RunConfig(
        storage_path=str(tmp_path), failure_config=ray.train.FailureConfig(controller_failure_limit=1)
    )
    trainer = DataParallelTrainer(
        lambda: None, scaling_config=ray.train.ScalingConfig(num_workers=(1, 2)), run_config=settings
    )
    with pytest.raises(ray.train.TrainingFailedError, match="waiting for 2 workers"):
        Background(trainer.fit).result()
    cluster.util.remove_placement_group(taken)
