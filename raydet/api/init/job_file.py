"""`raydet init`: a commented job file that suits a dataset."""

import json
import os
import re
from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path

from raydet.api.init.choices import choose
from raydet.api.init.project import Project
from raydet.api.init.project_keys import code_keys, length_keys
from raydet.api.init.sound_split import with_a_sound_split
from raydet.cluster.tune.default_space import default_space
from raydet.data.checks import label_files
from raydet.data.datasets import Datasets
from raydet.data.labels import boxes_by_source
from raydet.data.readers.discover import discover
from raydet.data.records import Records
from raydet.data.sampling import image_weights
from raydet.data.sets import set_names
from raydet.job.schema import Data, Dataset, Job
from raydet.store.outputs import require_new, written_below
from raydet.utils import paths, yamlio
from raydet.utils.errors import InputError
from raydet.utils.secrets import redact

_USUAL_PART = re.compile(r"|_?annotations?(\.\w+)?|default|results?|labels?|data(set)?|obj|classes", re.IGNORECASE)
_BARE_TEMPLATE = """\
name: {name}
{model}data:
  train:{train}
  val:{val}
{test}"""
_TEMPLATE = """\
# {images:,} training images with {boxes:,} objects of {classes:,} classes. `raydet keys` explains every key.
name: {name}
{chosen}data:
  train:{train}
  val:{val}
{test}{background_images}{method}evaluation:
  schedule: {{every: {fifth}, then: [{{at: {late}, every: {tenth}}}]}}  # more often towards the end
scaling:
  workers: auto  # one for each GPU. 0 runs in this process, where breakpoint() works.
"""
_METHOD = """\
sampling:
  repeat_threshold: {threshold:g}  # repeats the images of classes that are in less than this share of them
validation_loss: {{every: {tenth}}}
"""
_BACKGROUND = "  background_images: auto  # images with no objects are trained on, which reduces false positives\n"
_OPEN_QUESTION = """\
  # Many images have no label file. Uncomment the line that is true of them.
  # background_images: with_label_file  # they are not labelled yet, so leave them out
  # background_images: keep  # they show no object
"""


def write_starter(
    place: str,
    file: Path,
    skip: Sequence[str],
    say: Callable[[str], None],
    gpus: int = 0,
    project: Project | None = None,
) -> Datasets:
    """Writes a job for the data in `place` and so many GPUs. `say` hears what is done with each annotation file.

    With a `project`, the job has no key that would change its method.
    """
    require_new(str(file.absolute()))
    place = paths.join(os.getcwd(), place)
    ours = written_below(place, paths.visible_files(place)) if paths.is_folder(place) else set()
    found = discover(place, skip, ours)
    for finding in found.findings:
        say(str(finding))
    data = _with_names(found.data, place)
    name = _quoted(re.sub(r"[\\?]", "_", paths.stem(place) if paths.is_file(place) else paths.name(place)))
    try:
        data, datasets = with_a_sound_split(data, say)
    except InputError as error:
        model = code_keys(project, file) if project else "model: {config: raydet/retinanet_r18}\n"
        _write(file, _BARE_TEMPLATE.format(name=name, model=model, **_sets(data, file)))
        raise InputError(f"{error}\n{file} is written, for you to edit.") from None
    train = datasets.train
    sets = _sets(data, file, _never_labelled(data.train, datasets))
    if project:
        length, steps = length_keys(project, len(train), gpus)
        chosen, background, method = code_keys(project, file) + length, "", ""
    else:
        chosen, steps = choose(train, gpus)
        background = _BACKGROUND
        method = _METHOD.format(threshold=image_weights.suggest_threshold(train), tenth=steps // 10)
    is_in_doubt = any(problem.kind == label_files.KIND for problem in datasets.problems)
    text = _TEMPLATE.format(
        name=name,
        images=len(train),
        boxes=train.boxes_per_class().sum(),
        classes=len(train.classes),
        chosen=chosen,
        method=method,
        tenth=max(steps // 10, 1),
        fifth=max(steps // 5, 1),
        late=max(steps * 4 // 5, 1),
        background_images=_OPEN_QUESTION if is_in_doubt else background,
        **sets,
    )
    _write(file, text if project else text + _sweep_as_a_comment(text, train))
    return datasets


def _sets(data: Data, file: Path, never_labelled: Sequence[list[str]] = ()) -> dict[str, str]:
    test = f"  test:  # only `raydet eval RUN --test` scores it{_entries(data.test, file)}\n" if data.test else ""
    return {"train": _entries(data.train, file, never_labelled), "val": _entries(data.val, file), "test": test}


def _sweep_as_a_comment(job_text: str, train: Records) -> str:
    job = Job.model_validate(yamlio.parse(job_text, "the job"))
    space = default_space(job, train, job.training.class_loss == "balanced")
    if not space:
        return ""
    lines = ["`raydet sweep` tries this space. Uncomment it to change it.", "sweep:", "  space:"]
    lines += [f"    {key}: {json.dumps(choices)}" for key, choices in space.items()]
    return "".join(f"# {line}\n" for line in lines)


def _with_names(data: Data, place: str) -> Data:
    """Scores and sources are shown under these, and a tool's file name, such as `instances_default`, says nothing."""
    above = paths.parent(paths.parent(place) if paths.is_file(place) else place)
    named = {}
    for role, sets in (("train", data.train), ("val", data.val), ("test", data.test)):
        names = [_telling_name(dataset, above) for dataset in sets]
        if all(names) and len(set(names)) == len(names):
            named[role] = tuple(item.model_copy(update={"name": name}) for item, name in zip(sets, names, strict=True))
    return data.model_copy(update=named)


def _telling_name(dataset: Dataset, above: str) -> str:
    """Its path from the folder that `init` was given, less the parts that every export has."""
    parts = paths.address(str(dataset.path)).removeprefix(paths.address(above)).strip("/").split("/")
    if paths.is_file(str(dataset.path)):
        parts[-1] = paths.stem(parts[-1])
    parts = [re.sub("^(instances|person_keypoints)_", "", part) for part in [*parts, dataset.split or ""]]
    telling = [part for part in parts if not _USUAL_PART.fullmatch(part)]
    return "-".join(dict.fromkeys(telling))


def _write(file: Path, text: str) -> None:
    try:
        paths.write_bytes(str(file), redact(text).encode())
    except OSError as error:
        raise InputError(f"{file} cannot be written: {error.strerror}. Name another file with --out.") from None


def _quoted(text: object) -> str:
    """JSON is YAML, and whatever a name holds stays inside its quotes."""
    return json.dumps(text, ensure_ascii=False)


def _never_labelled(sets: tuple[Dataset, ...], datasets: Datasets) -> list[list[str]]:
    """For each training set, the classes that it declares, and that only others have boxes of."""
    by_source = boxes_by_source(datasets.train)
    trained = {name for boxes in by_source.values() for name in boxes if boxes[name]}
    return [
        [name for name, boxes in by_source.get(source, {}).items() if name in trained and boxes == 0]
        for source in set_names(sets, "train")
    ]


def _entries(datasets: tuple[Dataset, ...], file: Path, never_labelled: Sequence[list[str]] = ()) -> str:
    entries = []
    for dataset, missing in zip_longest(datasets, never_labelled):
        entry, path = dataset.model_dump(exclude_defaults=True), Path(str(dataset.path))
        if not paths.is_remote(str(dataset.path)) and path.is_relative_to(file.absolute().parent):
            entry["path"] = path.relative_to(file.absolute().parent).as_posix()
        pairs = [f"{key}: {_quoted(value)}" for key, value in entry.items()]
        if missing:
            pairs.append(f"# unlabelled: {json.dumps(missing)}  # uncomment it if these images may show them")
        entries.append("\n    - " + ("\n      ".join(pairs) if missing else f"{{{', '.join(pairs)}}}"))
    return "".join(entries) or " []  # a training set's `holdout` is scored"
