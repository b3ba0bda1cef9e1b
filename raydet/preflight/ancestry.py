"""Finds out which images a run's weights, or a job's starting weights, have seen."""

import json
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from raydet.data.checks.problems import Problems
from raydet.data.datasets import read_sets
from raydet.data.needs import Needs
from raydet.data.sets import LabelledSet, set_names
from raydet.data.splits import names
from raydet.data.splits.relations import Relations
from raydet.data.splits.seen import ROW, TRAINED, VALIDATED, Seen
from raydet.data.splits.settled import Settled
from raydet.job import jobfile
from raydet.job.schema import Job
from raydet.store import documents, seen, weights
from raydet.store.image_record import ImageRecord
from raydet.store.run import RunRecord
from raydet.utils import paths
from raydet.utils.errors import InputError
from raydet.weights.starting import is_stored


def seen_by(source: str, needs: Needs, descendants: tuple[str, ...] = ()) -> Seen:
    """`source` is a run's folder or a weights file. Of other weights than raydet's, nothing is known."""
    if not is_stored(source) or source in descendants:
        return Seen()
    if paths.is_folder(source):
        if stored := seen.read_seen(source):
            return Seen.of_document(stored)
        if not RunRecord.read(source):
            return Seen()
        job, images = jobfile.load_job(paths.join(source, "job.yaml")), ImageRecord.read(source)
    else:
        about = weights.about_weights(source)
        if not about:
            return Seen()
        parts, beside = json.loads(about.get("run", "{}")), _run_in(paths.parent(source))
        if beside and (not parts or parts["run.json"]["id"] == beside.id):
            return seen_by(paths.parent(source), needs, descendants)
        if seen.NAME in parts:
            return Seen.of_document(documents.opened(parts[seen.NAME], source, seen.FORMAT_VERSION))
        if not parts:
            return Seen()
        job, images = Job(**parts["job.yaml"]), ImageRecord.in_weights(parts, source)
    inherited = seen_by(job.model.weights or "", needs, (*descendants, source))
    return inherited.handed_on() + _migrated(job, images, needs)


def _run_in(folder: str) -> RunRecord | None:
    with suppress(InputError, OSError, LookupError, TypeError):  # it may be another program's run.json
        return RunRecord.read(folder)
    return None


def stored_split(job: Job, images: ImageRecord | None) -> Settled:
    """The lists of a run that has begun. Formats 1 and 2 had none, and held images out by their names."""
    by_name_alone = dict.fromkeys(set_names(job.data.train, "train"))
    return Settled(
        has_begun=True,
        held_out=images.held_out if images else by_name_alone,
        left_out=images.left_out if images else {},
    )


def _migrated(job: Job, images: ImageRecord | None, needs: Needs) -> Seen:
    """For a run that has no seen.json: from its data as far as that is still there, and from its checksums."""
    parts = list(_parts_of_the_data(job, images, needs))
    trained = [item for item, is_trained in parts if is_trained]
    validated = [item for item, is_trained in parts if not is_trained]
    found = Seen()
    checksums = images.checksums if images else np.zeros(0, np.uint64)
    if trained or validated:
        relations = Relations.of([*trained, *validated], [], Seen(), False, Problems())
        is_training = relations.marked(item.records for item in trained)
        if len(checksums) and not (images and images.saw_left_out):  # the set may have grown since
            is_training &= np.isin(relations.photos.entries["checksum"], checksums)
        is_validated = relations.marked(item.records for item in validated)
        found = relations.as_seen(TRAINED * is_training + VALIDATED * is_validated)
    gone = np.setdiff1d(checksums, found.rows["checksum"][(found.rows["uses"] & TRAINED) > 0])
    gone = gone[gone != 0]
    rows = np.zeros(len(gone), ROW)
    rows["checksum"], rows["uses"] = gone, TRAINED
    return found + Seen.of(rows)


def _parts_of_the_data(job: Job, images: ImageRecord | None, needs: Needs) -> Iterator[tuple[LabelledSet, bool]]:
    """Each with whether it was trained on, or else validated on."""
    split, data = stored_split(job, images), job.data
    with suppress(InputError, OSError):
        for item in read_sets(data, "train", needs, Problems()):
            item = item if item.entry.holdout else item.first(data.limit)
            is_held = split.holds_out(item)
            yield item.take(is_held).first(data.limit), False
            item = item.take(~is_held).first(data.limit)
            if images and not images.saw_left_out:
                item = item.take(~names.are_listed(item.records.files(), split.left_out.get(item.name, ())))
            yield item, True
    with suppress(InputError, OSError):
        for item in read_sets(data, "val", needs, Problems()):
            yield item.first(data.limit), False
