"""An audit's files for a labelling tool: the audited sets, whole, with each suggestion in a class of its own.

CVAT's import replaces all of a task's labels. So the sets are read again from the user's files, since what was scored
is only a part of them, and a file that cannot hold everything says so in its name.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from raydet.data import marks
from raydet.data.checks.label_files import drop_images_without_label_file
from raydet.data.checks.problems import Problems
from raydet.data.requirements import DataRequirements
from raydet.data.sets import LabelledSet, read_set, set_names, with_default_split
from raydet.data.writers import coco, label_studio
from raydet.data.writers.labelled import Json, LabelledImage, LabelSet, model_labelled
from raydet.data.writers.whole_sets import WholeSets
from raydet.job.schema import Data, Dataset
from raydet.reporting.audit_files import Audited, Ranked, likeliest_first
from raydet.store.outputs import Outputs
from raydet.utils import paths

_MOST_SUGGESTIONS = 400
_STEM = "review"
_PARTIAL = "-partial"
_TASKS = "-label-studio.json"
_INTERFACE = "review-label-studio.xml"
_CVAT_LABELS = "review-cvat-labels.json"
_EACH_SET = "review-sets"  # a folder, where several sets were audited
# Those that are known before the sets are read. A review has either the whole files or the partial ones.
NAMES = (*(f"{_STEM}{part}{end}" for part in ("", _PARTIAL) for end in (".json", _TASKS)), _INTERFACE, _CVAT_LABELS)


def write_review(
    outputs: Outputs, stated: list[LabelledSet], sets: Sequence[Audited], warn: Callable[[str], None]
) -> list[str]:
    """Writes the review files, removes those of an earlier audit, and returns their names.

    `stated` is what `as_stated` gives for the audited `sets`.
    """
    ranked = likeliest_first(sets)[:_MOST_SUGGESTIONS]
    parts = {_STEM: stated}
    for number, item in enumerate(stated if len(stated) > 1 else (), 1):
        name = re.sub(r"[^\w.-]", "_", item.name)
        parts[f"{_EACH_SET}/{number}-{name}"] = [item]
    reviews = {}
    for stem, members in parts.items():
        whole = WholeSets(members)
        if whole.lacking:
            stem += _PARTIAL
            warn(f"{stem}.json {_what_it_lacks(whole)}")
        reviews[stem] = _with_suggestions(whole, members, ranked)

    names = [*(stem + end for stem in reviews for end in (".json", _TASKS)), _INTERFACE, _CVAT_LABELS]
    stale = [name for name in outputs.earlier() if name.startswith(_STEM) and name not in names]
    outputs.require_free(names)
    with outputs.writing([*names, *stale]):
        for name in stale:
            paths.remove(outputs.path(name))
        for stem, (in_order, by_score) in reviews.items():
            coco.write(in_order, outputs.path(f"{stem}.json"))
            label_studio.write(by_score, outputs.path(stem + _TASKS))
        everything, _ = next(iter(reviews.values()))
        paths.write_bytes(outputs.path(_INTERFACE), label_studio.config(everything))
        paths.write_bytes(outputs.path(_CVAT_LABELS), coco.cvat_labels(everything))
    return names


def as_stated(data: Data, audited: Sequence[Audited]) -> list[LabelledSet]:
    """The job's sets that the audited images are from. A holdout or a fold is a part of a training set."""
    images: dict[str, set[str]] = defaultdict(set)  # by the name that they were scored under
    for part in audited:
        images[part.name].update(part.records.files())
    found: list[LabelledSet] = []

    def look_in(entries: Sequence[Dataset], role: str) -> None:
        for entry, name in zip(entries, set_names(tuple(entries), role), strict=True):
            parts = [files for own, files in images.items() if _may_be_part(own, entry, name, role)]
            if not parts:
                continue
            item = read_set(entry, name, role, DataRequirements())
            is_audited = not set().union(*parts).isdisjoint(item.records.files())
            if is_audited and not any(other.entry == item.entry for other in found):
                # Listed without objects, an image that nobody has labelled would come back as background.
                found.append(drop_images_without_label_file(item, data.background_images, Problems()))

    look_in(data.train, "train")
    look_in(data.val, "val")
    # The test sets' files need not be there, unless they were audited.
    if set().union(*images.values()) - {file for item in found for file in item.records.files()}:
        look_in([with_default_split(entry, "test") for entry in data.test], "test")
    return found


def _may_be_part(scored_as: str, entry: Dataset, name: str, role: str) -> bool:
    if role == "train":
        return scored_as == "fold" or (bool(entry.holdout) and scored_as.endswith("-holdout"))
    return scored_as == name


def _with_suggestions(whole: WholeSets, sets: Sequence[LabelledSet], ranked: Ranked) -> tuple[LabelSet, LabelSet]:
    """In the files' own order, and with the images of the likeliest findings first."""
    categories = {category["name"]: category for category in whole.categories}
    next_id = coco.next_category_id(whole.categories)
    files = dict.fromkeys(whole.files)
    suggestions: dict[str, list[Json]] = {}
    for item, finding in ranked:
        if (file := item.records.file(finding.image)) not in files:
            continue
        if finding.detection is None:
            box, suggested = item.records.objects.box[finding.object].tolist(), marks.REMOVE
            rotated = item.rotated and item.rotated.true[finding.object].tolist()
        else:
            _, *box, _, label = item.rows[finding.detection].tolist()
            suggested = whole.own_name(file, item.records.classes[int(label)])
            rotated = item.rotated and item.rotated.found[finding.detection].tolist()
        name = marks.suggestion_class(suggested)
        if name not in categories:
            categories[name] = {"id": next_id, "name": name}
            next_id += 1
        suggestion = model_labelled(categories[name], box, finding.score, obb=rotated)
        suggestion["attributes"] = suggestion.get("attributes", {}) | {"finding": finding.kind}
        suggestions.setdefault(file, []).append(suggestion)

    def in_the_order_of(order: list[str]) -> LabelSet:
        def images() -> Iterator[LabelledImage]:
            for file in order:
                image = whole.image(file)
                yield replace(image, objects=image.objects + suggestions.get(file, []))

        return LabelSet(images, list(categories.values()), whole.root, _description(whole, sets))

    return in_the_order_of(list(files)), in_the_order_of(list(suggestions | files))


def _description(whole: WholeSets, sets: Sequence[LabelledSet]) -> str:
    origins = " and ".join(item.origin for item in sets)
    sentences = [f"Every image and label of {origins}."]
    if whole.lacking:
        sentences = [f"PARTIAL: only a part of {origins}. It {_what_it_lacks(whole)}"]
    if len(sets) > 1:
        sentences.append(f"{_EACH_SET}/ has a file for each set.")
    sentences.append(f"The classes that begin with '{marks.MODEL_VERSION}' hold a model's suggestions.")
    return " ".join(sentences)


def _what_it_lacks(whole: WholeSets) -> str:
    return f"lacks {'; '.join(whole.lacking)}. Import it only into a new task, and do not replace your files with it."
