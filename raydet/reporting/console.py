"""Text for the terminal. Nothing here is read as markup, so a user's names stay as they are."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from raydet.data.checks.problems import SHIFTS
from raydet.job.schema import Job
from raydet.reporting.breakdown import INTERVAL_NOTE, breakdown, cautions, task_of, with_interval
from raydet.reporting.tables import ends, setting_table, table, trial_table
from raydet.reporting.text import duration, printable, steps_text
from raydet.store import documents, warning_record
from raydet.store.result import ANALYSIS_VERSION, RunResult
from raydet.store.sweep import SweepResult
from raydet.tasks import TASKS, box_task, label_map_tasks
from raydet.utils import paths
from raydet.utils.errors import some

_LOADER_SHARE = 0.2  # of the training time, above which the loader is called the bottleneck


class _LastingStream:
    """Output whose reader may go away, as a closed terminal or the end of a pipe does. It then goes nowhere."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            # Later writes, the user's own too, and the flush at exit then succeed.
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def flush(self) -> None:
        self.write("")


class Screen:
    """Writes to the stdout of the moment it is made, so it goes on working while other output is diverted."""

    def __init__(self, stderr: bool = False) -> None:
        stream: Any = _LastingStream(sys.stderr if stderr else sys.stdout)
        self.console = Console(file=stream, markup=False, highlight=False, emoji=False)
        if not self.console.is_terminal:
            self.console.width = 200
        self.standing_warnings: list[str] = []  # all that `warn_once` was given
        self._shown_earlier: set[str] = set()
        self._has_named_the_record = False

    def say(self, text: str, style: str = "") -> None:
        self.console.print(Text(printable(text), style), soft_wrap=True)

    def warn(self, text: str) -> None:
        """For an event, or a caution that belongs beside a result. It is printed every time."""
        self.say(text, "yellow")

    def recall(self, folder: str, fresh: bool = False) -> None:
        """Takes what earlier commands printed for the run in `folder` as shown. With `fresh`, only what is pending."""
        self._shown_earlier.update(warning_record.read_pending(folder))
        if not fresh:
            self._shown_earlier.update(warning_record.read(folder))

    def warn_once(self, warnings: Iterable[object], folder: str | None) -> None:
        """For standing warnings, about a job or its data. Each is printed once in the life of the run in `folder`.

        All of them go into that run's record. A command that holds some back says where they are, once.
        """
        texts = warning_record.as_stored(warnings)
        if not texts:
            return
        file = None
        if folder:
            self.recall(folder)
            file = warning_record.add(folder, texts)
        unsaid = [text for text in texts if text not in self.standing_warnings]
        self.standing_warnings += unsaid
        new = [text for text in unsaid if text not in self._shown_earlier]
        for text in new:
            self.warn(text)
        if len(new) < len(unsaid) and not self._has_named_the_record:
            self._has_named_the_record = True
            where = f"see {file}" if file else "run `raydet check` on the job"
            self.say(f"Earlier warnings are not repeated: {where}")

    def show(self, grid: Table) -> None:
        self.console.print("", grid, "", sep="\n")

    def job(self, job: Job, val_images: dict[str, int], eval_steps: Sequence[int]) -> None:
        training = job.training
        optimizer = f"{training.optimizer.target}, " if training.optimizer else ""
        self.say(f"{job.name}: {job.model.config}, weights {job.model.weights}", "bold")
        self.say(
            f"{training.steps:,} steps of {training.batch_size} images, {optimizer}lr {training.lr:g}, seed {job.seed}"
        )
        sets = ", ".join(f"{name} ({count:,} images)" for name, count in val_images.items())
        if sets:
            self.say(f"Evaluated on {sets} at {steps_text(eval_steps)}")
        else:
            self.say("There is no validation set, so nothing is scored.")

    def sampling(self, summary: dict[str, Any]) -> None:
        """A table of the classes, and one of the sources if there are several."""
        self._shares("class", summary["class_images"], {"boxes": summary["classes"]})
        if len(summary["sources"]) > 1:
            self._shares("source", summary["sources"], {})

    def _shares(self, title: str, entries: dict[str, Any], more_columns: dict[str, dict[str, int]]) -> None:
        rows = []
        for name, entry in sorted(entries.items(), key=lambda pair: -pair[1]["images"]):
            more = [f"{counts[name]:,}" for counts in more_columns.values()]
            rows.append((name, f"{entry['images']:,}", *more, f"{entry['share']:.1%}", f"{entry['sampled_share']:.1%}"))
        if rows:
            self.show(table((title, "images", *more_columns, "share", "after sampling"), ends(rows)))

    def scores(self, metrics: dict[str, Any]) -> None:
        """A column for each task of each set, and a row for each class."""
        columns = [name.removesuffix("/AP") for name in metrics if name.endswith("/AP") and f"{name}50" in metrics]
        if columns:
            self.show(_ap_table(metrics, columns))
        task = task_of(metrics)
        if parts := breakdown(metrics):
            self.show(table((task, "AP", "recall"), ends(parts)))
        if (low := metrics.get(f"{task}/AP/low")) is not None:
            scored = with_interval(f"{task}/AP", metrics[f"{task}/AP"], low, metrics[f"{task}/AP/high"])
            self.say(f"{scored}. {INTERVAL_NOTE}")
        boxes = box_task(name for name in TASKS if name == task).name
        if f"{boxes}/F1" in metrics:
            figures = ", ".join(f"{name} {metrics[f'{boxes}/{name}']:.1f}" for name in ("precision", "recall", "F1"))
            self.say(f"At the thresholds from validation: {figures}.")
        for name in (task.metric for task in label_map_tasks()):
            if metrics.get(name) is not None:
                self.say(f"{name} {metrics[name]:.2f}")
        for caution in cautions(metrics):
            self.warn(caution)

    def result(self, result: RunResult) -> None:
        self.scores(result.metrics)
        ending = "Finished" if result.status == "finished" else f"Stopped by {result.reason}"
        best = (
            f" Best {result.best.metric}: {result.best.value:.2f} at step {result.best.step:,}." if result.best else ""
        )
        self.say(f"{ending} at step {result.step:,}.{best}", "bold")
        if result.best and result.best.step != result.step:
            analysis = documents.read(paths.join(result.folder, "analysis.json"), ANALYSIS_VERSION) or {}
            if analysis.get("interval") and analysis["step"] == result.best.step:
                self.say(f"At that step: {with_interval(**analysis['interval'])}.")
        if skipped := result.skipped_images:
            self.warn_once([f"Images that could not be read, and were skipped: {some(skipped, 10)}"], result.folder)
        seconds = result.seconds
        if total := sum(seconds.values()):
            shares = ", ".join(f"{name} {part / total:.0%}" for name, part in seconds.items() if part >= total / 200)
            self.say(f"{duration(total)} in the loop: {shares}")
            if seconds.get("data", 0) > max(_LOADER_SHARE * (seconds.get("data", 0) + seconds.get("compute", 0)), 5):
                self._slow_loader(result.folder)
        self._files(result.folder, ("model_best.pth", "model_final.pth", "report.html"))

    def _slow_loader(self, folder: str) -> None:
        from raydet.reporting.advice import for_a_slow_loader  # it imports torch, and a `Screen` is made before that
        from raydet.reporting.run_settings import RunSettings

        settings = RunSettings.read(folder)
        advice = for_a_slow_loader(settings) if settings else ""
        self.warn_once([f"The loader is the bottleneck. {advice}".strip()], folder)

    def sweep(self, result: SweepResult) -> None:
        self.show(trial_table(result, result.ranked))
        if any(len(setting.trials) > 1 for setting in result.settings):
            self.show(setting_table(result, result.settings))
        if result.confirmation:
            self.say("With fresh seeds:")
            self.show(setting_table(result, result.settings_of(result.confirmation)))
        for trial in result.runs:
            if trial.status == "failed":
                self.warn(f"{trial.name} failed: {trial.reason}")
        if best := result.best:
            best_run = RunResult.read(paths.join(result.folder, best.name))
            for caution in cautions(best_run.metrics if best_run else {}):
                self.warn(caution)
        self._files(result.folder, ("best.yaml", "trials.csv", "report.html"))
        if result.verdict:
            self.say(result.verdict.text, "bold")

    def _files(self, folder: str, names: Sequence[str]) -> None:
        for file in (paths.join(folder, name) for name in names):
            if paths.is_file(file):
                self.say(f"  {file}")

    def check(self, found: dict[str, Any]) -> None:
        if found["train"]:
            keys = ("name", "role", "images", "boxes")
            self.show(table(("set", *keys[1:]), map(itemgetter(*keys), found["datasets"]), text_columns=2))
            self.sampling(found["train"])
            rare = found["rare_classes"]
            self.say(f"Rare classes: {some(rare, 8)}." if rare else "No class is rare.")
            for sentence in found["advice"]:
                self.say(sentence)
            self.say(f"Evaluation: {steps_text(found['eval_steps']) if found['eval_steps'] else 'none'}")
            if found["sheet"]:
                self.say(f"Augmented samples: {found['sheet']}")
            self.say(f"Problems and classes, with pictures: {found['page']}")
        for problem in found["problems"]:
            if problem["severity"] != "error":  # the command ends with those
                self.warn(f"warning [{problem['kind']}] {problem['text']}")
        if not found["can_train"]:
            self.say("Training could not start.", "bold")
        elif any(problem["kind"] in SHIFTS for problem in found["problems"]):
            self.say("Training can start, but its scores may mislead: the sets differ, as the warnings say.", "bold")
        else:
            self.say("Ready to train.", "bold")


def _ap_table(metrics: dict[str, Any], columns: list[str]) -> Table:
    def row(title: str, score: str) -> list[object]:
        return [title, *(metrics.get(f"{column}/{score}") for column in columns)]

    prefix = f"{columns[0]}/AP-"
    classes = [key.removeprefix(prefix) for key in metrics if key.startswith(prefix)]
    rows = [row(name, f"AP-{name}") for name in classes]
    totals = [row(f"all: {score}", score) for score in ("AP", "AP50", "AP_fixed")]
    return table(("AP", *columns), [*ends(rows), *(total for total in totals if total[1] is not None)])
