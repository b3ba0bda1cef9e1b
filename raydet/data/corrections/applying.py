"""Applies the files of `data.corrections` to a job's sets, and says what became of each decision."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from raydet.data.checks.problems import Problem, Problems
from raydet.data.corrections.class_names import ClassNames
from raydet.data.corrections.decisions import Decision, DecisionsFile, Listed, in_force, read_decisions
from raydet.data.corrections.edits import Outcome, apply_decisions
from raydet.data.corrections.images import Place, find_images
from raydet.data.corrections.records import labels_of, with_labels
from raydet.data.requirements import DataRequirements
from raydet.data.sets import LabelledSet
from raydet.job.schema import Data
from raydet.utils.errors import InputError, counted

SUMMARY = "corrections"  # the kinds of `Problem`
UNMATCHED = "unmatched_decisions"
_ByImage = dict[int, dict[int, Decision]]  # a set's accepted decisions, by image and by their number among all
_MOST_REFUSALS = 10
_REFUSALS = {
    Outcome.STALE: "the labels there have changed since the audit",
    Outcome.CONTRADICTED: "another accepted decision does something else to that label",
}


@dataclass(frozen=True)
class Corrections:
    """The decisions that a job's sets were read with."""

    files: tuple[DecisionsFile, ...] = ()
    rejected: dict[str, list[Decision]] = field(default_factory=dict)  # by the image's address, in today's class names


def correct(
    sets: Sequence[LabelledSet], data: Data, needs: DataRequirements, problems: Problems, has_every_set: bool = False
) -> tuple[list[LabelledSet], Corrections]:
    """Returns the sets with the accepted decisions applied. Their `annotations` stay as the files state them.

    Unless it `has_every_set` of the job, a decision on another image is taken to be about a set that is not read.
    """
    if not data.corrections:
        return list(sets), Corrections()
    files = tuple(map(read_decisions, dict.fromkeys(data.corrections)))
    listed = in_force(files)
    places = find_images(listed, sets, has_every_set)
    names = ClassNames(sets, data.classes or (), dict(needs.renamed))
    has_every_class = has_every_set or bool(data.classes)
    rejected = defaultdict(list)
    accepted: list[_ByImage] = [defaultdict(dict) for _ in sets]
    for number, (item, found) in enumerate(zip(listed, places, strict=True)):
        decisions = {place: names.of_today(item.decision, sets[place.set]) for place in found}
        if not item.decision.is_accepted:
            for place, decision in decisions.items():
                rejected[place.file].append(decision)
            continue
        for place in _concerned(decisions, sets):
            _require_applicable(item, decisions[place], sets[place.set], needs)
            names.require_there(item, decisions[place], sets[place.set], has_every_class)
            accepted[place.set][place.image][number] = decisions[place]

    corrected, outcomes = _apply(sets, accepted)
    for number, item in enumerate(listed):
        is_audited = has_every_set or any(place.looks_audited(item.decision) for place in places[number])
        # This is a copy of the image, and the label is in a set that is not read.
        if outcomes.get(number) is Outcome.STALE and not is_audited:
            del outcomes[number]
    _require_fitting([(listed[number], outcome) for number, outcome in sorted(outcomes.items())])
    if has_every_set:
        _report_unmatched(listed, places, problems)
    problems.append(_summary(listed, list(outcomes.values())))
    return corrected, Corrections(files, dict(rejected))


def _apply(sets: Sequence[LabelledSet], accepted: Sequence[_ByImage]) -> tuple[list[LabelledSet], dict[int, Outcome]]:
    """Returns the corrected sets, and the outcome of each decision by its number."""
    corrected = []
    outcomes: dict[int, Outcome] = {}
    for item, by_image in zip(sets, accepted, strict=True):
        labels = labels_of(item.records, sorted(by_image)) if by_image else {}
        for image, decisions in by_image.items():
            played = apply_decisions(labels[image], list(decisions.values()))
            for number, outcome in zip(decisions, played, strict=True):
                outcomes[number] = min(outcome, outcomes.get(number, outcome))
        corrected.append(with_labels(item, labels) if labels else item)
    return corrected, outcomes


def _concerned(decisions: dict[Place, Decision], sets: Sequence[LabelledSet]) -> list[Place]:
    """Two sets may label different classes in one image. A missing object goes to those that label its class."""
    labelling = [
        place
        for place, decision in decisions.items()
        if decision.kind != "missing" or sets[place.set].labels_class(decision.new_class)
    ]
    return labelling or list(decisions)[:1]


def _require_applicable(item: Listed, decision: Decision, of_set: LabelledSet, needs: DataRequirements) -> None:
    fix = f"Correct {of_set.origin} itself, and remove the decision."
    if needs.label_maps and of_set.records.label_map_keys:
        raise InputError(f"{item}: this model also learns from label maps, which a decision cannot change. {fix}")
    if decision.kind == "missing" and of_set.records.keeps_ignored:
        raise InputError(f"{item}: this model needs a 3D box, which a decision does not have. {fix}")


def _require_fitting(outcomes: Sequence[tuple[Listed, Outcome]]) -> None:
    refused = [f"{item}: {_REFUSALS[outcome]}." for item, outcome in outcomes if outcome in _REFUSALS]
    if refused:
        lines = refused[:_MOST_REFUSALS]
        if len(refused) > len(lines):
            lines.append(f"So it is with {len(refused) - len(lines):,} more.")
        which = "that decision from its file" if len(refused) == 1 else "those decisions from their files"
        raise InputError("\n".join([*lines, f"Remove {which}, and audit again to judge the labels as they are now."]))


def _report_unmatched(listed: Sequence[Listed], places: Sequence[Sequence[Place]], problems: Problems) -> None:
    """Some images may have been removed since the audit. A file that fits none is another dataset's."""
    in_file = Counter(item.file for item in listed)
    unmatched = defaultdict(list)
    for item, found in zip(listed, places, strict=True):
        if not found:
            unmatched[item.file].append(item.decision.file_name)
    for file, images in unmatched.items():
        if len(images) == in_file[file]:
            message = (
                "no set of the job has any of the images that it decides on, with that name and content. "
                "Name the audited sets in the job, or take this file out of data.corrections"
            )
        else:
            message = "{n} [decision does|decisions do] nothing, as no set of the job has [its image|their images]"
        problems.add(UNMATCHED, file, message, images, fatal=len(images) == in_file[file])


def _summary(listed: Sequence[Listed], outcomes: Sequence[Outcome]) -> Problem:
    accepted = sum(item.decision.is_accepted for item in listed)
    applied = outcomes.count(Outcome.APPLIED)
    text = f"applied {applied:,} of {counted(accepted, 'accepted decision')}"
    if carried_out := len(outcomes) - applied:
        text += f"; already in the labels: {carried_out:,}"
    if elsewhere := accepted - len(outcomes):
        text += f"; on images that are not read here: {elsewhere:,}"
    if rejected := len(listed) - accepted:
        text += f"; rejected: {rejected:,}"
    return Problem(SUMMARY, "warning", "data.corrections", applied, f"{text}. Your label files are not changed.")
