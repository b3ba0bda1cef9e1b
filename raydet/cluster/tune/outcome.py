"""What a sweep leaves once it has its verdict: best.yaml, a wandb run, and the reports."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING

from raydet.job import jobfile
from raydet.loggers.wandb_run import WandbRun
from raydet.reporting.text import printable
from raydet.run.end import conclude
from raydet.run.recipe import stored_job
from raydet.store.run import ResolvedRun
from raydet.store.sweep import SweepResult
from raydet.utils import paths

if TYPE_CHECKING:
    from raydet.cluster.tune.plan import SweepPlan


def write_best_job(plan: "SweepPlan", state: SweepResult) -> None:
    """The winner or the leader, or the job's own values where no difference was shown. It has the job's own seed."""
    assert state.verdict and state.verdict.weights
    base = plan.job
    seed = plan.own.job.seed if plan.own else base.seed
    changes = {"name": f"{base.name}-best", "storage": base.storage, "wandb.group": base.wandb.group, "seed": seed}
    folder = paths.parent(state.verdict.weights)
    if state.verdict.values == state.own_values:  # a trial may have come to the same job by other values
        folder = next(
            (state.folder_of(run) for run in state.confirmation if run.is_complete and not run.setting), folder
        )
    job = jobfile.override(stored_job(folder), changes)
    comment = "".join(f"# {line}\n" for line in printable(state.verdict.text).splitlines())
    paths.write_bytes(paths.join(state.folder, "best.yaml"), f"{comment}{jobfile.dump_job(job)}".encode())


def log_verdict(plan: "SweepPlan", state: SweepResult, warn: Callable[[str], None]) -> None:
    """As the summary of a wandb run of the sweep's own, in the group of its trials."""
    assert state.verdict and state.best
    record = ResolvedRun.read(state.folder_of(state.best))
    first = ResolvedRun.read(state.folder_of(state.trials[0])) or record
    assert first
    run_id = hashlib.sha256(first.id.encode()).hexdigest()[:12]  # the same when the sweep is resumed
    run = WandbRun(plan.first.job.wandb, state.folder, paths.name(state.folder), run_id, {"swept": state.swept_keys})
    run.say = warn
    run.start()
    details = {
        f"verdict_{name}": value for name, value in asdict(state.verdict).items() if name not in ("text", "weights")
    }
    run.log_summary({"verdict": state.verdict.text, **details})
    run.finish(failed=False)


def write_reports(state: SweepResult) -> None:
    """At the end, so that drawing them delays no trial."""
    from raydet.reporting.report import write_report

    for trial in state.runs:
        if trial.is_over:
            conclude(state.folder_of(trial))
    write_report(state.folder)
