"""The classes that a job inherits from the run that it starts from, and whether it says what became of each."""

import math
from collections.abc import Sequence

import numpy as np
import yaml

from raydet.data.datasets import Datasets
from raydet.data.labels import has_class, positions_in
from raydet.data.requirements import DataRequirements
from raydet.job.schema import Job
from raydet.run.ancestry import seen_by
from raydet.store.weights import StoredClasses, stored_classes
from raydet.utils.errors import InputError, some, suggest
from raydet.weights.renaming import Rename, Renaming
from raydet.weights.starting import Loaded, fetched, is_stored


def classes_in(weights: str) -> StoredClasses:
    """Those of the run that a value of `model.weights` comes from. A name or a download has none."""
    return stored_classes(weights) if is_stored(weights) else StoredClasses()


def inherited_classes(stored: StoredClasses, job: Job) -> tuple[str, ...]:
    """By the names that they have in this job."""
    return _renaming(stored, job).classes if stored.names else ()


def _renaming(stored: StoredClasses, job: Job) -> Renaming:
    return Renaming.of(stored.names, job.model.rename, stored.rename, str(job.model.weights))


def check_classes(job: Job, loaded: Loaded, datasets: Datasets, needs: DataRequirements) -> None:
    """Refuses a job that would lose a renamed class of the weights that it has `loaded`."""
    if loaded.renaming:
        _require_new_names_in_the_data(loaded.renaming, job, datasets)
    _require_known_fates(job, datasets, needs)


def _require_new_names_in_the_data(renaming: Renaming, job: Job, datasets: Datasets) -> None:
    """Refuses a job whose model would get the new name while its labels keep the old one."""
    known = [*datasets.classes_by_id, *_classes_with_boxes(datasets), *(job.data.classes or ())]
    for old, new in renaming.applied.items():
        if new is None or has_class([old], new):
            continue
        is_reused = has_class(renaming.classes, old)  # as in a swap
        for counts in datasets.counts:
            if has_class(counts["classes"], old) and not has_class(counts["classes"], new) and not is_reused:
                raise InputError(
                    f"model.rename makes '{old}' into '{new}', and the set '{counts['name']}' in data.{counts['role']} "
                    f"still has boxes of '{old}'.\nGive that set `rename: {_as_yaml({old: new})}` too."
                )
        if datasets.train_fingerprint and not has_class(known, new):
            raise InputError(
                f"model.rename makes '{old}' into '{new}', which is no class of the data. "
                f"{suggest(new, known)} If it has no boxes yet, list all the classes in data.classes."
            )


def _require_known_fates(job: Job, datasets: Datasets, needs: DataRequirements) -> None:
    """Refuses a job in which a class of the starting weights may have been renamed, until it says whether it was."""
    source = fetched(str(job.model.weights))
    stored = classes_in(source)
    if not stored.ids:
        return
    renaming = _renaming(stored, job)
    if _is_another_dataset(source, stored, datasets, needs) and not renaming.applied:
        return
    with_boxes = _classes_with_boxes(datasets)
    accounted_for = [*with_boxes, *renaming.applied, *(job.data.classes or ())]
    gone = _not_among(accounted_for, renaming.before)
    new = [name for name in _not_among(renaming.classes, datasets.classes) if has_class(with_boxes, name)]
    # Without an id to go by, a class that the files still declare, or that was never learnt, is not suspected.
    suspects = [name for name in _not_among(datasets.classes_by_id, gone) if name in stored.trained]

    with_same_id, unplaced = _by_id(new, gone, stored, renaming, datasets)
    if with_same_id:
        old, name = next(iter(with_same_id.items()))
        cause = (
            f"has {some(map(repr, with_same_id), 8)}, which the data no longer has, and '{name}' has the id of '{old}'"
        )
        raise _question(job, cause, with_same_id, list(with_same_id))
    if suspects and unplaced:
        cause = (
            f"has {some(map(repr, suspects), 8)}, which the data no longer has. The data has "
            f"{some(map(repr, unplaced), 8)} instead, with no id that tells whether that is a new name"
        )
        raise _question(job, cause, dict(zip(suspects, unplaced, strict=False)), suspects)


def _by_id(
    new: list[str], gone: list[str], stored: StoredClasses, renaming: Renaming, datasets: Datasets
) -> tuple[dict[str, str], list[str]]:
    """The new class that has each gone one's id; and the new classes of which the ids say nothing.

    That is so in a format without ids, and where a tool has numbered the classes anew, such as by their names.
    """
    if not datasets.classes_by_id:
        return {}, new
    earlier_owners = dict(zip(stored.ids, stored.names, strict=True))
    ids = dict(zip(datasets.classes, datasets.class_ids, strict=True))
    with_same_id = {}
    unplaced = []
    for name in new:
        owner = earlier_owners.get(ids[name])
        if owner in gone:
            with_same_id[owner] = name
        elif owner and has_class(datasets.classes_by_id, renaming.applied.get(owner) or owner):
            unplaced.append(name)
    return with_same_id, unplaced


def _question(job: Job, cause: str, renamed: Rename, gone: list[str]) -> InputError:
    """Each answer is the whole key, with the entries that the job has already."""
    stated = job.model.rename
    kept = {name: name for name in gone}
    return InputError(
        f"model.weights: {job.model.weights} {cause}. Say which is meant:\n"
        f"  The same class under a new name:         model.rename: {_as_yaml({**stated, **kept, **renamed})}\n"
        f"  Another class, and the old one is gone:  model.rename: {_as_yaml(stated | dict.fromkeys(gone))}\n"
        f"  Another class, and the old one stays:    model.rename: {_as_yaml({**stated, **kept})}"
    )


def _is_another_dataset(source: str, stored: StoredClasses, datasets: Datasets, needs: DataRequirements) -> bool:
    """Files all count their ids from 0 or 1. They mean nothing if the images, names and number of classes differ."""
    with_boxes = _classes_with_boxes(datasets)
    if any(has_class(with_boxes, name) for name in stored.names):
        return False
    if not datasets.train_fingerprint:  # it is only scored, which is refused for weights that have none of its classes
        return True
    shares_images = np.isin(datasets.train_fingerprint.pixels, seen_by(source, needs).rows["checksum"]).any()
    return len(with_boxes) != len(stored.trained) and not shares_images


def _classes_with_boxes(datasets: Datasets) -> list[str]:
    sets = [counts for counts in datasets.counts if counts["role"] != "test"]
    return list(dict.fromkeys(name for counts in sets for name in counts["classes"]))


def _not_among(others: Sequence[str], names: Sequence[str]) -> list[str]:
    return [name for name, place in zip(names, positions_in(others, names), strict=True) if place is None]


def _as_yaml(rename: Rename) -> str:
    """On one line, with quotes around a name that needs them."""
    text = yaml.safe_dump(dict(rename), default_flow_style=True, allow_unicode=True, sort_keys=False, width=math.inf)
    return text.strip()
