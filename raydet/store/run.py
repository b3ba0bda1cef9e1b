"""run.json: a run as it was resolved, and the one comparison that says whether two runs are the same."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Self

from raydet.job import keys, roles
from raydet.job.roles import Role
from raydet.store import documents
from raydet.store.migrations import migrate_run
from raydet.utils import paths

FORMAT_VERSION = 5
CLASSES = "the classes"
OWN_CODE = "the project's own code that is run"
TRAINING_DATA = "the training data"
TRAINING_FIELDS = "the checksum of the training masks, keypoints, label maps or other fields"

Concern = Callable[[Role], bool]  # which values a comparison is about; job/roles.py has them


@dataclass(frozen=True)
class ResolvedRun:
    """All that can change a run's result, as plain data. A part that is empty is not known, and is not compared."""

    identity: dict[str, Any]  # what a resume may not change: job keys, config keys and the classes
    settings: dict[str, Any]  # the job's other keys
    facts: dict[str, Any]  # a `DataMetadata`: classes, keypoint names and the like
    config: str  # the file of the run folder that opens the model
    tasks: list[str] | None = None  # what the model's outputs are scored as
    training: dict[str, Any] = field(default_factory=dict)  # the number of images, and checksums of their labels
    validation_parts: dict[str, Any] = field(default_factory=dict)  # checksums of all that scoring reads
    effects: dict[str, str] = field(default_factory=dict)  # checksums of the `image weights` and `evaluation steps`
    job_values: dict[str, Any] = field(default_factory=dict)  # they take the place of today's defaults
    config_values: dict[str, Any] = field(default_factory=dict)  # they keep their value, whatever the data gives
    # The rest is filled in when the folder is written, and is never compared.
    id: str = ""  # also the wandb run's
    validation: str = ""  # names the validation data. Two scores compare only where this is the same.
    sampling: dict[str, Any] = field(default_factory=dict)  # for the report
    checksums: dict[str, str] = field(default_factory=dict)  # of files that a resume warns about if they change

    @classmethod
    def read(cls, folder: str) -> Self | None:
        """None for a folder that has no run.json."""
        content = documents.read(paths.join(folder, "run.json"), FORMAT_VERSION, partial(migrate_run, folder))
        return None if content is None else cls(**content)

    @classmethod
    def in_weights(cls, content: dict[str, Any], file: str) -> Self:
        """From the copy of run.json that the weights `file` holds."""
        return cls(**documents.opened(content, file, FORMAT_VERSION, partial(migrate_run, None)))

    def write(self, folder: str) -> None:
        """Writes over the folder's run.json."""
        documents.write(paths.join(folder, "run.json"), FORMAT_VERSION, asdict(self))

    def values(self, concern: Concern) -> dict[str, Any]:
        """Those that matter to `concern`, by the names that the user knows, and as JSON would give them back."""
        stated = keys.stated_roles()
        entries = [(key, value, stated[key]) for key, value in self.settings.items() if key in stated]
        for key, value in (keys.fixed_defaults() | self.identity).items():
            is_a_job_key = key in stated and roles.blocks_resume(stated[key])
            entries.append((key, value, stated[key] if is_a_job_key else roles.TRAINING))
        if self.training:
            entries.append((TRAINING_DATA, "{images} images, checksum {boxes}".format(**self.training), roles.TRAINING))
        if "fields" in self.training:
            entries.append((TRAINING_FIELDS, self.training["fields"], roles.TRAINING))
        for part, checksum in self.validation_parts.items():
            entries.append((f"the validation data's {part}", checksum, roles.VALIDATION_CHECKSUM))
        for name, checksum in self.effects.items():
            entries.append((f"the {name}", checksum, roles.EFFECTS[name]))
        chosen = {key: value for key, value, role in entries if concern(role)}
        return dict(json.loads(documents.encode(chosen)))

    def key(self, concern: Concern) -> str:
        """A checksum of `values`, which stands for them where many runs are compared."""
        return hashlib.sha256(json.dumps(self.values(concern), sort_keys=True).encode()).hexdigest()[:16]


def differences(
    before: ResolvedRun, now: ResolvedRun, concern: Concern, is_library_key: Callable[[str], bool] = lambda key: False
) -> dict[str, str]:
    """What differs between two runs, by name, each as a clause for a message. It is empty for the same run.

    Args:
        before: The run as it was stored.
        now: The run as today's job resolves.
        concern: Chooses the values by their role, such as `roles.blocks_resume`.
        is_library_key: Whether a config key may be on one side only, because a version of detectron2 added it.
    """
    old = before.values(concern)
    new = now.values(concern)
    config_keys = {key for key in before.identity | now.identity if not is_library_key(key)}
    compared = [key for key in old | new if (key in old and key in new) or key in config_keys]
    return {
        key: f"{key} was {_shown(old, key)} and is now {_shown(new, key)}"
        for key in compared
        if old.get(key) != new.get(key)
    }


def _shown(values: dict[str, Any], key: str) -> str:
    return repr(values[key]) if key in values else "unset"
