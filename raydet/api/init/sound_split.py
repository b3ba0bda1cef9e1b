"""For `raydet init`: changes an export's split where a job with it would be refused."""

from collections.abc import Callable, Iterable

from raydet.data import datasets as loading
from raydet.data.checks.problems import Problems
from raydet.data.datasets import Datasets
from raydet.data.readers.discover import HOLDOUT
from raydet.data.requirements import DataRequirements
from raydet.data.sets import set_names, with_default_split
from raydet.data.splits.leakage import SEEN
from raydet.data.splits.left_out import OVERLAP
from raydet.data.splits.sides import CannotSplit
from raydet.job.schema import Data, Dataset
from raydet.utils.errors import InputError, some

_NEEDS = DataRequirements(keeps_background=True)


def with_a_sound_split(data: Data, say: Callable[[str], None]) -> tuple[Data, Datasets]:
    """The sets for the job, and their content. `say` hears of each change."""
    try:
        datasets = loading.load(data, _NEEDS)
    except CannotSplit as error:
        say(f"{error.entry.path} is not split in two, as {error.cause}. All of it is trained on.")
        train = [entry.model_copy(update={"holdout": None}) if entry == error.entry else entry for entry in data.train]
        return with_a_sound_split(data.model_copy(update={"train": tuple(train)}), say)
    errors = [problem for problem in datasets.problems if problem.severity == "error"]
    if overlap := next((problem for problem in errors if problem.kind == OVERLAP), None):
        cause = f"{overlap.count:,} training images are duplicates of validation images"
        pooled = _held_out(data, [*data.train, *(with_default_split(entry, "val") for entry in data.val)])
        if _can_be_read(pooled):
            say(f"{cause}. So both sets are used for training, less a fifth that is held out for validation.")
            return with_a_sound_split(pooled, say)
        say(f"{cause}. So the validation set is left out, and a fifth of the training set is held out in its place.")
        return with_a_sound_split(_held_out(data, data.train), say)
    test_sets = dict(zip(set_names(data.test, "test"), data.test, strict=True))
    if leaking := [problem.dataset for problem in errors if problem.kind == SEEN and problem.dataset in test_sets]:
        say(f"The test set {some(leaking)} is left out, as nearly all of it is in training or validation too.")
        test = tuple(entry for name, entry in test_sets.items() if name not in leaking)
        return with_a_sound_split(data.model_copy(update={"test": test}), say)
    return data, datasets


def _can_be_read(data: Data) -> bool:
    """Two sets cannot be trained on together where they label one image differently."""
    try:
        loading.read_sets(data, "train", _NEEDS, Problems())
    except InputError:
        return False
    return True


def _held_out(data: Data, train: Iterable[Dataset]) -> Data:
    return data.model_copy(
        update={"train": tuple(entry.model_copy(update={"holdout": HOLDOUT}) for entry in train), "val": ()}
    )
