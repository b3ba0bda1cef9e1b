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
    folder: str = field(repr=False)  # a URI may hold a password
    status: Status = "running"
    reason: str | None = None  # why it stopped or failed
    step: int = 0
    best: BestScore | None = None
    metrics: dict[str, Any] = field(default_factory=dict)  # the last value of each
    classes: list[str] = field(default_factory=list)
    evaluations: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # by activity
    hardware: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    git_commit: str | None = None
    skipped_images: dict[str, str] = field(default_factory=dict)  # why, by file
    failed_on: str | None = None  # the image that could not be read, if that is why it failed
    fair_score: float | None = None  # the best score, less the luck of being the best of several
    half_gaps: list[float] = field(default_factory=list)  # how much better it is on one half of the images, by split
    image_groups: int = 0  # how many groups of related images those halves are made of
    starting_scores: dict[str, float] = field(default_factory=dict)  # by class: the AP of another run's weights
    ray_result: Any = field(default=None, compare=False, repr=False)  # Ray Train's, from the call that trained it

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
