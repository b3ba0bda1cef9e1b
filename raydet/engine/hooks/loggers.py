"""Feeds a run's scalars and images to wandb and to the job's other loggers."""

from collections.abc import Callable

from raydet.engine.hooks.wandb import WandbHook
from raydet.engine.spec import RunSpec
from raydet.loggers import build_logger
from raydet.loggers.background import BackgroundLogger
from raydet.loggers.base import RunInfo
from raydet.loggers.wandb_run import WandbRun
from raydet.store.metrics import read_metrics


class LoggersHook(WandbHook):
    """For rank 0. MetricsHook flushes it, and the run finishes it once the last checkpoint is written."""

    run: WandbRun

    def __init__(self, spec: RunSpec, step: int, warn: Callable[[str], None]) -> None:
        job = spec.job
        config = job.without_secrets() | spec.wandb_config
        super().__init__(job.folder, name=job.name, run_id=spec.run_id, config=config, **config["wandb"])
        self._others = [BackgroundLogger(build_logger(target), warn) for target in job.loggers]
        self._loggers += self._others
        self.run.say = warn
        self.run.key = spec.logins.wandb_key
        history = {
            row["step"]: {name: value for name, value in row.items() if name != "step" and type(value) in (int, float)}
            for row in read_metrics(job.folder)
            if row["step"] <= step
        }
        self._info = RunInfo(spec.run_id, job.name, job.folder, config, step, history)

    def before_train(self) -> None:
        super().before_train()
        for logger in self._others:
            logger.start(self._info)

    def after_step(self) -> None:
        self._log_images()

    def after_train(self) -> None:
        pass
