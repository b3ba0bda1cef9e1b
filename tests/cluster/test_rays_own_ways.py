"""Why raydet restarts and resizes workers itself.

If one of these fails, Ray has changed, and can take that job over.
"""

import time
from pathlib import Path

import pytest
import ray.train

from raydet.cluster.private import DataParallelTrainer
from raydet.utils.background import Background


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


def test_rays_elastic_scaling_ends_workers_with_no_chance_to_save(cluster, tmp_path):
    def work():
        if ray.train.get_context().get_world_size() == 1:
            (tmp_path / "started").touch()
            try:
                while ray.train.get_preemption_info() is None:
                    time.sleep(0.1)
            finally:
                (tmp_path / "saved").touch()

    taken = cluster.util.placement_group([{"CPU": 2}])
    cluster.get(taken.ready())
    scaling = ray.train.ScalingConfig(num_workers=(1, 2), elastic_resize_monitor_interval_s=1)
    trainer = DataParallelTrainer(
        work, scaling_config=scaling, run_config=ray.train.RunConfig(storage_path=str(tmp_path / "ray"))
    )
    fitting = Background(trainer.fit)
    while not Path("started").exists() and not fitting.wait(0.2):
        pass
    cluster.util.remove_placement_group(taken)
    fitting.result()
    assert (Path("started").exists(), Path("saved").exists()) == (True, False)
