"""result.json: how far a run got, and what it scored."""

import platform
import subprocess
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from importlib.metadata import version
from typing import Any, Literal, Self

import raydet
from raydet.store import documents
from raydet.utils import paths

FORMAT_VERSION = 1
# Of analysis.json. 2 has the kinds of mistake, where 1 has the worst images. 3 has more classes in its confusion.
ANALYSIS_VERSION = 3
Status = Literal["running", "finished", "stopped", "interrupted", "failed"]


@dataclass(frozen=True)
class BestScore:
    step: int
    metric: str
    value: float


@dataclass(frozen=True)
class RunResult:
    """What `train` returns, and what `result.json` holds.

    Attributes:
        folder: The run folder.
        status: `running`, `finished`, `stopped`, `interrupted` or `failed`. A killed run stays `running`.
        reason: Why it failed, or what stopped it: `patience`, `scheduler` or `hook`.
        step: The number of steps that it has taken.
        best: The `step`, `metric` and `value` of the best weights.
        metrics: The last value of each key of `metrics.jsonl`.
        classes: The class names, in the model's order.
        evaluations: How often it was evaluated.
        seconds: The time spent, by activity.
        hardware: What it ran on.
        versions: The versions of raydet and its libraries.
        git_commit: The commit of the working directory.
        skipped_images: Why each unreadable training image was skipped, by file.
        failed_on: The unreadable image that ended the run, if one did.
        fair_score: The best score, corrected for being the best of several evaluations.
        half_gaps: How much higher that score is on one half of the validation images than on the other, for each of
            several splits.
        image_groups: The number of groups of related images that those halves are made of.
        starting_scores: Each class's AP with the run that this one started from.
        ray_result: Ray Train's `Result`, or None if this call started no workers. It is not stored.
    """

    folder: str = field(repr=False)  # a URI may hold a password
    status: Status = "running"
    reason: str | None = None
    step: int = 0
    best: BestScore | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    evaluations: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    git_commit: str | None = None
    skipped_images: dict[str, str] = field(default_factory=dict)
    failed_on: str | None = None
    fair_score: float | None = None
    half_gaps: list[float] = field(default_factory=list)
    image_groups: int = 0
    starting_scores: dict[str, float] = field(default_factory=dict)
    ray_result: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def read(cls, folder: str) -> Self | None:
        content = documents.read(paths.join(folder, "result.json"), FORMAT_VERSION)
        if content is None:
            return None
        known = {item.name: content[item.name] for item in fields(cls) if item.name in content}
        return cls(**known | {"folder": folder, "best": content["best"] and BestScore(**content["best"])})

    @property
    def is_over(self) -> bool:
        """Whether it has trained to its end, or was stopped early. A run that failed or was interrupted is not over."""
        return self.status in ("finished", "stopped")

    @property
    def bad_images(self) -> set[str]:
        """The files that training has found to be damaged."""
        return {file for file in (*self.skipped_images, self.failed_on) if file}

    def write(self) -> None:
        content = asdict(replace(self, ray_result=None))
        del content["ray_result"]
        documents.write(paths.join(content.pop("folder"), "result.json"), FORMAT_VERSION, content)


def record_failure(folder: str, error: BaseException) -> None:
    """Marks a run that is still `running` as failed, or after Ctrl-C as interrupted."""
    status: Status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
    with suppress(OSError):  # the storage may be what failed, and the first error says so
        result = RunResult.read(folder)
        if result and result.status == "running":
            replace(result, status=status, reason=str(error) or None, failed_on=getattr(error, "image", None)).write()


def library_versions() -> dict[str, str]:
    import detectron2  # a checkout on PYTHONPATH has no metadata

    libraries = ("torch", "ray", "timm", "numpy", "hotcoco", "wandb")
    versions = {"raydet": raydet.__version__, "python": platform.python_version(), "detectron2": detectron2.__version__}
    return versions | {name: version(name) for name in libraries}


def git_commit() -> str | None:
    """Of the working directory, with `-dirty` after it if tracked files have changed."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
