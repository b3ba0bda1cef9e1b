"""For `raydet init`: changes an export's split where a job with it would be refused."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from raydet.data import datasets as loading
from raydet.data.datasets import Datasets
from raydet.data.needs import Needs
from raydet.data.readers.discover import HOLDOUT
from raydet.data.sets import set_names, with_default_split
from raydet.data.splits.exposure import SEEN
from raydet.data.splits.partition import OVERLAP, CannotSplit
from raydet.job.schema import Data, Dataset
from raydet.utils.errors import InputError, some

_NEEDS = Needs(keeps_background=True)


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
        with suppress(InputError):  # as where the two label one image differently
            loading.load(pooled, _NEEDS)
            say(f"{cause}. So both sets are used for training, less a fifth that is held out for validation.")
            return with_a_sound_split(pooled, say)
        say(f"{cause}. So the validation set is left out, and a fifth of the training set is held out in its place.")
        return with_a_sound_split(_held_out(data, data.train), say)
    if leaking := {problem.dataset for problem in errors if problem.kind == SEEN}:
        say(f"The test set {some(sorted(leaking))} is left out, as nearly all of it is in training or validation too.")
        test = [
            entry for entry, name in zip(data.test, set_names(data.test, "test"), strict=True) if name not in leaking
        ]
        return with_a_sound_split(data.model_copy(update={"test": tuple(test)}), say)
    return data, datasets


def _held_out(data: Data, train: Iterable[Dataset]) -> Data:
    return data.model_copy(
        update={"train": tuple(entry.model_copy(update={"holdout": HOLDOUT}) for entry in train), "val": ()}
    )
