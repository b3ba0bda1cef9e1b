"""Finds every dataset in a folder, by the files' content, and decides what each is for."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from raydet.data import readers
from raydet.data.readers import bare_images, coco, cvat, dota_layout, formats, voc, yolo_layout
from raydet.data.readers.documents import NotASetOfBoxes
from raydet.data.readers.image_files import AmbiguousImages
from raydet.data.readers.splits import split_in, split_named
from raydet.job.schema import Data, Dataset
from raydet.utils import paths
from raydet.utils.errors import InputError, counted

HOLDOUT = 0.2
_SKIPPED = "left out, as --skip asks"


@dataclass
class Finding:
    """An annotation file, a folder of them, or one split of either."""

    name: str  # its path inside the folder
    dataset: Dataset | None = None
    split: str | None = None
    fate: str = ""  # what is done with it, and why; empty until that is decided
    images: set[str] = field(default_factory=set)
    boxes: int = 0
    can_be_split: bool = True  # whether both sides of a holdout can have objects
    content: int | None = None  # the same for two that have the same boxes on the same images

    @property
    def is_background(self) -> bool:
        """Whether it was read, and has no object."""
        return bool(self.images) and not self.boxes

    def __str__(self) -> str:
        counts = f"{len(self.images):,} images, {self.boxes:,} boxes; " if self.images else ""
        return f"{self.name}: {counts}{self.fate}"


@dataclass(frozen=True)
class Discovery:
    data: Data
    findings: list[Finding]


def discover(place: str, skip: Sequence[str] = (), ours: Collection[str] = ()) -> Discovery:
    """`place` is a folder or one annotation file. `skip` names findings to leave out. Two readings are an error.

    `ours` has the paths of the folder's files that are as raydet wrote them, such as pre-labels.
    """
    readers.require(Dataset(path=place))
    if paths.is_file(place):
        findings = list(_splits_of(place, readers.detect_format(place), paths.name(place)))
    else:
        findings = list(_in_folder(place, skip, ours))
    for finding in findings:
        if _is_skipped(finding.name, skip):
            finding.fate = _SKIPPED
        elif finding.dataset and not finding.fate:
            _measure(finding, may_be_detections=not paths.is_file(place))
    _leave_out_copies(findings)
    usable = [finding for finding in findings if not finding.fate]
    if all(finding.is_background for finding in usable):
        for finding in usable:
            finding.fate = "left out, as it has no boxes"
        seen = "".join(f"\n  {finding}" for finding in findings)
        advice = bare_images.advice_for(place)
        formats = f"raydet reads {readers.FORMAT_NAMES}."
        raise InputError(f"{place} holds no annotations to train on.{seen}\n{formats}{advice}")
    return Discovery(_assign(usable), findings)


def _is_skipped(name: str, skip: Sequence[str]) -> bool:
    return any(name == given or name.startswith((f"{given.rstrip('/')}/", f"{given} (")) for given in skip)


def _in_folder(root: str, skip: Sequence[str], ours: Collection[str]) -> Iterator[Finding]:
    files = [name for name in paths.visible_files(root) if paths.join(root, name) not in ours]
    if ours:
        fate = "left out, as nobody has changed them. To train on pre-labels as they are, name the file in a job"
        yield Finding(counted(len(ours), "file") + " that raydet wrote", fate=fate)
    by_folder: dict[tuple[str, str], list[str]] = defaultdict(list)  # the formats that have a file for each image
    described = []
    for name in files:
        file, folder = paths.join(root, name), name.rpartition("/")[0]
        if paths.suffix(name) in (".yaml", ".yml", ".data") and _describes_yolo(file):
            described.append(folder)
            if not dota_layout.is_described_by(file):
                yield from _splits_of(file, "yolo", name)
        elif coco.is_beside_the_boxes(file):
            yield Finding(name, fate="left out, as it is for another task than the `instances` file beside it")
        elif paths.suffix(name) in (".json", ".xml"):
            try:
                kind = formats.of_json(file) if paths.suffix(name) == ".json" else formats.of_xml(file)
            except InputError:
                if not _is_skipped(name, skip):
                    raise
                yield Finding(name, fate=_SKIPPED)
                continue
            if kind in ("voc", "labelme", "createml"):
                by_folder[_voc_root(folder) if kind == "voc" else folder, kind].append(name)
            elif kind in ("detections", "other"):
                what = "a model's detections" if kind == "detections" else "no annotations"
                yield Finding(name, fate=f"left out, as it holds {what}")
            else:
                yield from _splits_of(file, kind, name)
    for (folder, kind), names in by_folder.items():
        is_for_each_image = (
            kind != "createml" or not any(split_in(paths.name(name)) for name in names) or len(names) > 3
        )
        for name in [folder] if is_for_each_image and (len(names) > 1 or kind != "createml") else names:
            yield from _splits_of(paths.join(root, name), kind, name or ".")
    for name in files:
        is_a_list = paths.name(name) in yolo_layout.NAME_LISTS and not name.startswith(tuple(described))
        if is_a_list and not dota_layout.is_described_by(paths.join(root, name)):
            yield from _splits_of(paths.join(root, name), "yolo", name)
    yield from _dota_sets(root, files)


def _dota_sets(root: str, files: list[str]) -> Iterator[Finding]:
    """One for each folder of DOTA's label files."""
    for name in dict.fromkeys(file.rpartition("/")[0] for file in files if paths.suffix(file) == ".txt"):
        folder = paths.join(root, name)
        if not dota_layout.holds_labels(folder):
            continue
        if not dota_layout.images_of(folder):
            yield Finding(name or ".", fate="left out, as there is no folder `images` beside these DOTA labels")
            continue
        # A set is named after its path, and `valid` says more than `labelTxt`.
        above = paths.parent(folder)
        is_the_only_one = bool(name) and dota_layout.splits(above) == {"": [folder]}
        yield from _splits_of(above if is_the_only_one else folder, "dota", name or ".")


def _describes_yolo(file: str) -> bool:
    try:
        return "names" in yolo_layout.describe(file) or paths.name(file) in yolo_layout.DESCRIPTIONS
    except InputError:
        if paths.name(file) in yolo_layout.DESCRIPTIONS:
            raise
        return False


def _voc_root(folder: str) -> str:
    parts = folder.split("/")
    return "/".join(
        parts[: next((at for at, part in enumerate(parts) if part in ("Annotations", "annotations")), None)]
    )


def _splits_of(path: str, kind: str, name: str) -> Iterator[Finding]:
    splits: list[str] = []
    if kind == "yolo":
        splits = yolo_layout.splits(yolo_layout.describe(path))
    elif kind == "dota":
        splits = list(filter(None, dota_layout.splits(path)))
    elif kind == "voc" and any(map(split_named, voc.splits(path))):
        splits = [
            split for split in voc.splits(path) if split_named(split) or "_" not in split
        ]  # not VOC's lists by class
    elif kind == "cvat" and len(subsets := cvat.subsets(path)) > 1 and all(subsets):
        splits = subsets
    stated = {} if paths.is_file(path) or readers.detect_format(path) == kind else {"format": kind}
    is_one_folder = kind == "yolo" and yolo_layout.is_one_folder(path)
    for split in splits:
        role = split_in(name) if is_one_folder else split_in(split)
        finding = Finding(f"{name} ({split})", Dataset.model_validate({"path": path, "split": split, **stated}), role)
        if kind == "yolo" and not yolo_layout.has_split(path, split):
            finding.fate = "left out, as the folder or the list that it names is not there"
        elif kind == "voc" and not split_named(split):
            finding.fate = "left out, as that is no usual name of a split"
        yield finding
    if not splits:
        yield Finding(name, Dataset.model_validate({"path": path, **stated}), split_in(name))


def _measure(finding: Finding, may_be_detections: bool) -> None:
    assert finding.dataset
    try:
        read = readers.read(finding.dataset, "")
    except NotASetOfBoxes as error:
        finding.fate = f"left out, as it is no set of boxes: {error}"
        return
    except voc.NoLabels:
        if finding.split != "test":
            raise
        finding.fate = "left out, as it lists images whose labels are withheld"
        return
    except AmbiguousImages:  # to choose, there must be a job file to edit
        return
    records = read.records
    files, objects = records.files(), records.objects
    finding.images, finding.boxes = set(files), int((objects.label >= 0).sum())
    finding.can_be_split = bool(records.has_objects().sum() > 1)
    finding.content = hash((*files, *records.classes, objects.box.tobytes(), objects.label.tobytes()))
    scored = sum(problem.count for problem in read.problems if problem.kind == "scored_box")
    causes = "".join(f". {problem}" for problem in read.problems if problem.kind in ("no_label_file", "unread_shape"))
    if any(problem.kind == "no_label_file" and problem.severity == "error" for problem in read.problems):
        raise InputError(causes.removeprefix(". "))
    # An image has a file of its own, with no object in it, because someone has looked at it.
    were_checked = bool(read.files) and len(set(read.files)) == len(read.files) and not causes
    if not finding.boxes and not (were_checked and finding.split not in ("val", "test")):
        finding.fate = f"left out, as it has no {'boxes' if finding.images else 'images'}{causes}"
    elif may_be_detections and scored and scored >= finding.boxes:
        finding.fate = (
            "left out, as every box has a score, like a model's detections. To train on it, name the file itself"
        )


def _leave_out_copies(findings: list[Finding]) -> None:
    """Such as `train - Copy.json`. The shortest name is taken for the original."""
    originals: dict[tuple[int, str | None], Finding] = {}
    for finding in sorted(findings, key=lambda finding: len(finding.name)):
        if finding.content is not None and not finding.fate:
            original = originals.setdefault((finding.content, finding.split), finding)
            if original is not finding:
                finding.fate = f"left out, as it is a copy of {original.name}"


def _assign(usable: list[Finding]) -> Data:
    by_split: dict[str | None, list[Finding]] = defaultdict(list)
    for finding in usable:
        by_split[finding.split].append(finding)
    in_splits = {image for split in ("train", "val", "test") for item in by_split[split] for image in item.images}
    whole = by_split["trainval"] + by_split[None]
    for finding in whole:
        if by_split["train"] and finding.images and finding.images <= in_splits:
            finding.fate = "left out, as the splits hold all of its images"
    train = by_split["train"] + [finding for finding in whole if not finding.fate]
    spare = [sets for sets in (by_split["val"], by_split["test"]) if sets]
    if all(finding.is_background for finding in train):
        train += spare.pop(0)  # such as Roboflow's valid and test alone
    trained = {image for finding in train for image in finding.images}
    # A test set is used only where there is no other, and a trainval set already holds the val set.
    val = next((sets for sets in spare if not all(item.images and item.images <= trained for item in sets)), [])
    taken = trained | {image for finding in val for image in finding.images}
    test = [
        item for item in by_split["test"] if item not in (*train, *val) and not (item.images and item.images <= taken)
    ]
    for first, second in (*combinations(train, 2), *combinations(val, 2)):
        if shared := first.images & second.images:
            raise InputError(
                f"{first.name} and {second.name} both label {paths.name(min(shared))}, so there are two readings. "
                f"Choose one, with --skip '{first.name}' or --skip '{second.name}'."
            )
    to_split = [] if val else [item for item in train if len(item.images) != 1 and not item.is_background]
    to_split = [item for item in to_split if item.can_be_split] or to_split
    for finding in usable:
        if finding in to_split:
            finding.fate = "used for training, less a fifth that is held out for validation"
        elif finding in train:
            finding.fate = "used for training, as background" if finding.is_background else "used for training"
        elif finding in val:
            finding.fate = "used for validation"
            if finding.split == "test":
                finding.fate += ", as there is no other set for that"
        elif finding in test:
            finding.fate = "kept as the test set, for `raydet eval --test`"
        elif not finding.fate:
            finding.fate = f"left out, as {'training' if finding.images <= trained else 'validation'} has its images"
    held_out = [{"holdout": HOLDOUT} if item in to_split else {} for item in train]
    return Data(
        train=tuple(
            item.dataset.model_copy(update=held) for item, held in zip(train, held_out, strict=True) if item.dataset
        ),
        val=tuple(item.dataset for item in val if item.dataset),
        test=tuple(item.dataset for item in test if item.dataset),
    )
