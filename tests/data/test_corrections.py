"""`data.corrections` applies a person's decisions as the labels are read."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from hypothesis import given, settings
from hypothesis import strategies as st

import raydet
from raydet import InputError
from raydet.data import datasets
from raydet.data.checks.problems import Problems, raise_fatal
from raydet.data.corrections.images import checksums_of
from raydet.data.requirements import DataRequirements
from raydet.job.schema import Data
from tests.laws.formats import FORMATS
from tests.laws.made_up import Mark, picture
from tests.support.drawn import photo, write_set
from tests.support.jobs import edit_json
from tests.support.scored import scored

A, B, C, D, MOVED = [2, 2, 20, 20], [30, 2, 20, 20], [2, 30, 20, 20], [30, 30, 20, 20], [38, 6, 20, 20]
CLASSES = ("cat", "dog")
NEEDS = DataRequirements(filter_empty=False)


def decision(kind, box, was=None, to=None, file="data/a.png", **more):
    """`to` is the new box of a bad one, and otherwise the new class. It has the fields of the first format."""
    entry = {"kind": kind, "file_name": str(Path(file).absolute()), "bbox": box, "labelled_as": was, "version": 1}
    suggestion = {"suggested": was, "suggested_bbox": to} if kind == "bad_box" else {"suggested": to}
    return entry | suggestion | {"decision": "accept"} | more


def with_checksum(entry):
    return entry | {"version": 2, "image_checksum": checksums_of([entry["file_name"]])[0]}


def saved(*decisions, name="decisions.json"):
    Path(name).write_text(json.dumps(decisions))
    return str(Path(name).absolute())


def one_image(objects, folder="data", classes=CLASSES, seed=0, **category):
    return write_set(folder, {"a.png": photo(seed).resize((64, 64))}, classes, [objects], **category)


def load(corrections, needs=NEEDS, **data):
    data = Data(corrections=corrections, near_duplicates="ignore", **data)
    loaded = datasets.load(data, needs, for_training=bool(data.train))
    raise_fatal(loaded.problems)
    return loaded


def labels(records, image=0):
    annotations = records[image]["annotations"]
    return sorted((records.classes[item["category_id"]], [round(x) for x in item["bbox"]]) for item in annotations)


def corrected(objects, *decisions, **entry):
    return labels(load(saved(*decisions), train=[one_image(objects) | entry]).train)


def notes(loaded, kind="corrections"):
    return [str(problem) for problem in loaded.problems if problem.kind == kind]


@pytest.mark.parametrize("form", FORMATS)
def test_each_kind_is_applied_in_every_format_and_no_file_changes(form):
    (folder := Path("data").absolute()).mkdir()
    marks = [Mark("duck", "whole", *A[:3]), Mark("duck", "whole", *B[:3]), Mark("carp", "whole", *C[:3])]
    picture(marks, 0).save(folder / "a.png")
    entry = FORMATS[form].write(folder, {"a.png": marks}, "boxes")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    changes = [decision("wrong_class", A, "duck", "carp"), decision("bad_box", B, "duck", MOVED)]
    changes += [decision("spurious", C, "carp"), decision("missing", D, to="duck")]
    rejected = decision("missing", [60, 60, 9, 9], to="carp", decision="reject")
    try:
        loaded = load(saved(*map(with_checksum, changes), rejected), train=[entry])
    finally:
        if form == "catalog":
            DatasetCatalog.remove("data")
            MetadataCatalog.remove("data")
    assert labels(loaded.train) == [("carp", A), ("duck", D), ("duck", MOVED)]
    assert notes(loaded) == [
        "data.corrections: applied 4 of 4 accepted decisions; rejected: 1. Your label files are not changed."
    ]
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["wrong_class", "bad_box", "spurious"])), max_size=7),
    st.integers(0, 7),
)
def test_the_labels_end_the_same_however_many_rounds_the_file_has_carried_out(rounds, carried_out):
    now = {0: ("cat", A), 1: ("dog", B), 2: ("cat", C)}  # by corner
    with tempfile.TemporaryDirectory() as folder:
        states, decisions, file = [list(now.values())], [], f"{folder}/a.png"
        for step, (corner, kind) in enumerate(rounds, 1):
            # No box is drawn twice in one place.
            elsewhere = [32 * (corner % 2) + 3 * step, 32 * (corner // 2) + 10 * (step % 2), 8, 8]
            if corner not in now:
                now[corner] = ("dog", elsewhere)
                decisions.append(decision("missing", elsewhere, to="dog", file=file))
            else:
                name, box = now.pop(corner)
                to = {"wrong_class": CLASSES[name == "cat"], "bad_box": elsewhere, "spurious": None}[kind]
                decisions.append(decision(kind, box, name, to, file))
                if to:
                    now[corner] = (name, to) if kind == "bad_box" else (to, box)
            states.append(list(now.values()))
        stays = ("cat", [58, 58, 5, 5])
        entry = one_image([*states[min(carried_out, len(rounds))], stays], folder)
        loaded = load(saved(*decisions, name=f"{folder}/decisions.json"), train=[entry])
        assert labels(loaded.train) == sorted([*states[-1], stays])


@pytest.mark.parametrize("order", [[0, 1], [1, 0], [0, 0, 1], [0, 1, 0], [0, 2], [2, 0]])
def test_rounds_may_be_listed_twice_or_out_of_order(order):
    first = [decision("missing", D, to="cat"), decision("bad_box", B, "dog", MOVED)]
    second = [decision("spurious", D, "cat"), decision("wrong_class", MOVED, "dog", "cat")]
    files = [saved(*own, name=f"{number}.json") for number, own in enumerate([first, second, first + second])]
    loaded = load([files[number] for number in order], train=[one_image([("dog", B)])])
    assert labels(loaded.train) == [("cat", MOVED)]


def test_the_later_decision_on_a_finding_holds():
    removal = decision("spurious", A, "cat")
    assert corrected([("cat", A)], removal, removal | {"decision": "reject"}) == [("cat", A)]


@pytest.mark.parametrize(("again", "expected"), [("accept", [B, D]), ("reject", [D])])
@pytest.mark.parametrize("in_file", [[], [("cat", D)]])
def test_a_finding_that_later_changes_bring_back_is_a_new_one(again, expected, in_file):
    added, moved = decision("missing", B, to="cat"), decision("bad_box", B, "cat", D)
    found = corrected([("cat", A), *in_file], added, moved, added | {"decision": again})
    assert found == [("cat", box) for box in (A, *expected)]


@pytest.mark.parametrize("in_file", [("cat", B), ("dog", B), ("cat", MOVED), ("dog", MOVED)])
def test_a_new_class_and_a_new_box_for_one_label_go_together(in_file):
    both = decision("wrong_class", B, "cat", "dog"), decision("bad_box", B, "cat", MOVED)
    assert corrected([in_file], *both) == [("dog", MOVED)]


@pytest.mark.parametrize("in_file", [[("cat", A), ("cat", B)], [("cat", MOVED)], [("dog", MOVED)]])
def test_two_labels_that_are_moved_to_one_box_are_one_from_then_on(in_file):
    first = decision("bad_box", A, "cat", MOVED), decision("bad_box", B, "cat", MOVED)
    assert corrected(in_file, *first, decision("wrong_class", MOVED, "cat", "dog")) == [("dog", MOVED)]


def test_decisions_that_contradict_each_other_are_refused():
    with pytest.raises(InputError, match=r"decision 2 .*another accepted decision"):
        corrected([("cat", A)], decision("wrong_class", A, "cat", "dog"), decision("spurious", A, "cat"))


@pytest.mark.parametrize(
    ("in_file", "change"),
    [
        (("cat", [33, 2, 20, 20]), ("spurious", B, "cat")),
        (("dog", B), ("spurious", B, "cat")),
        (("cat", [33, 2, 20, 20]), ("wrong_class", B, "cat", "dog")),
        (("cat", C), ("wrong_class", B, "cat", "dog")),
        (("cat", [31, 2, 20, 20]), ("bad_box", B, "cat", MOVED)),
        (("dog", [31, 2, 20, 20]), ("missing", B, None, "cat")),
    ],
)
def test_a_decision_whose_label_has_changed_is_refused_by_name(in_file, change):
    named = rf"decisions.json, decision 1 \(.*a.png, {change[0]} 'cat' at \[30, 2, 20, 20\]\).*changed.*\nRemove that"
    with pytest.raises(InputError, match=named):
        corrected([in_file], decision(*change))


def test_what_a_person_has_mended_by_hand_is_not_mended_again():
    by_hand = [("cat", [3, 3, 19, 20]), ("cat", [37, 6, 21, 20]), ("dog", [3, 30, 20, 20])]
    changes = [decision("missing", A, to="cat"), decision("bad_box", B, "cat", MOVED)]
    changes.append(decision("spurious", C, "dog", neighbours=[by_hand[2][1]]))
    loaded = load(saved(*changes), train=[one_image(by_hand)])
    assert labels(loaded.train) == by_hand
    assert "applied 0 of 3 accepted decisions; already in the labels: 3" in notes(loaded)[0]


def test_a_label_is_found_as_cleaning_left_it():
    in_file = [("cat", [50, 50, 30, 30]), ("cat", [22, 22, -20, -20]), ("dog", B), ("dog", B), ("dog", C)]
    removed = [("cat", [50, 50, 14, 14]), ("cat", A), ("dog", B)]
    assert corrected(in_file, *(decision("spurious", box, name) for name, box in removed)) == [("dog", C)]


@pytest.mark.parametrize("name", ["lion", "cat", "Cat"])
def test_a_decision_holds_from_before_and_after_a_rename(name):
    changes = decision("bad_box", B, name, MOVED), decision("missing", A, to=name)
    assert corrected([("cat", B)], *changes, rename={"cat": "lion"}) == [("lion", A), ("lion", MOVED)]


def audited_as(entry, **names_in_file):
    return entry | {"names_in_file": names_in_file}


@pytest.mark.parametrize(("then", "name"), [("cat", "dog"), ("dog", "cat")])
def test_a_decision_follows_a_swap_only_if_that_is_newer_than_the_audit(then, name):
    added = audited_as(decision("missing", A, to="cat"), cat=then)
    assert corrected([], added, rename={"cat": "dog", "dog": "cat"}) == [(name, A)]


def test_a_decision_follows_its_own_sets_rename_though_another_set_keeps_the_name():
    train = one_image([("cat", A)], "other", seed=1)
    val = one_image([("cat", A)]) | {"rename": {"cat": "lion"}}
    loaded = load(saved(audited_as(decision("missing", B, to="cat"), cat="cat")), train=[train], val=[val])
    assert labels(loaded.val[0].records) == [("lion", A), ("lion", B)]


@pytest.mark.parametrize("declared", [("lion",), ("cat", "lion")])
def test_a_decision_follows_model_rename_to_a_name_that_the_files_have_now(declared):
    changes = decision("bad_box", B, "cat", MOVED), decision("missing", A, to="cat")
    file = saved(*(audited_as(change, cat="cat") for change in changes))
    needs = replace(NEEDS, renamed=(("cat", "lion"),))
    loaded = load(file, needs, val=[one_image([("lion", B)], classes=declared)], classes=("lion",))
    assert labels(loaded.val[0].records) == [("lion", A), ("lion", MOVED)]


def test_scoring_refuses_a_decision_on_a_class_that_the_files_have_renamed_or_that_the_model_lacks():
    val = [one_image([("lion", B)], classes=("lion",))]
    with pytest.raises(InputError, match="no longer has the class 'cat'"):
        load(saved(audited_as(decision("missing", A, to="cat"), cat="cat")), val=val, classes=("cat",))
    with pytest.raises(InputError, match="no set of the job has the class 'tiger'"):
        load(saved(decision("missing", A, to="tiger")), val=val, classes=("lion",))


def test_case_counts_where_a_file_tells_classes_apart_by_it():
    train = one_image([("a", A), ("A", B)], "letters", ("a", "A"), seed=1)
    val = one_image([("a", A)], classes=("a",))
    loaded = load(saved(decision("missing", B, to="A")), train=[train], val=[val])
    assert labels(loaded.val[0].records) == [("A", B), ("a", A)]


def test_a_class_that_the_job_no_longer_has_does_not_come_back():
    with pytest.raises(InputError, match=r"no set of the job has the class 'fish'.*renamed"):
        corrected([("cat", A)], decision("missing", B, to="fish"))


def test_one_added_box_does_not_make_the_rest_of_its_class_background():
    cats, dogs = one_image([("cat", A)], classes=("cat",)), one_image([("dog", A)], "dogs", ("dog",), seed=1)
    train = load(saved(decision("missing", B, to="dog")), train=[cats, dogs]).train
    assert labels(train) == [("cat", A), ("dog", B)]
    assert train.unlabelled(0).tolist() == [False, True]


def test_an_added_box_of_an_unlabelled_class_is_not_scored():
    cats = one_image([("cat", A)]) | {"unlabelled": ["dog"]}
    (val,) = load(saved(decision("missing", B, to="dog")), val=[cats], classes=CLASSES).val
    assert labels(val.records) == [("cat", A)]


def test_where_two_sets_label_one_image_each_keeps_to_its_classes():
    cats = one_image([("cat", A)], classes=("cat",))
    cats["path"] = shutil.move(cats["path"], Path("data/cats.json").absolute()).as_posix()
    dogs = one_image([("dog", B), ("dog", D)], classes=("dog",))
    changes = decision("missing", C, to="cat"), decision("spurious", D, "dog")
    train = load(saved(*changes), train=[cats, dogs]).train
    assert [labels(train, 0), labels(train, 1)] == [[("cat", A), ("cat", C)], [("dog", B)]]


@pytest.mark.parametrize("version", [dict, with_checksum])
@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_a_moved_set_is_corrected_and_a_namesake_is_not(version, transfer):
    for seed, split in enumerate(("train", "valid")):
        one_image([("cat", A)], f"old/{split}/images", seed=seed)
    file = saved(version(decision("missing", B, to="cat", file="old/train/images/a.png")))
    transfer("old", "new")
    train, val = ({"path": str(Path(f"new/{split}/images/labels.json").absolute())} for split in ("train", "valid"))
    loaded = load(file, train=[train], val=[val])
    assert [labels(loaded.train), labels(loaded.val[0].records)] == [[("cat", A), ("cat", B)], [("cat", A)]]
    only_val = load(file, val=[val])
    assert labels(only_val.val[0].records) == [("cat", A)]
    assert "on images that are not read here: 1" in notes(only_val)[0]


def test_a_decision_on_an_image_that_was_replaced_is_refused():
    one_image([("cat", A)], seed=1)
    with pytest.raises(InputError, match="the image has changed"):
        corrected([("cat", A)], with_checksum(decision("missing", B, to="cat")))


def test_decisions_on_no_image_of_the_job_do_not_pass_silently():
    entry, gone = one_image([("cat", A)]), decision("missing", B, to="cat", file="gone.png")
    with pytest.raises(InputError, match=r"decisions.json: no set of the job has any.*gone.png"):
        load(saved(gone), train=[entry])
    loaded = load(saved(gone, decision("missing", B, to="cat")), train=[entry])
    assert "gone.png" in notes(loaded, "unmatched_decisions")[0]


def test_an_image_without_a_label_file_gets_its_box():
    Path("data").mkdir()
    for seed, name in enumerate("ab"):
        photo(seed).resize((60, 60)).save(f"data/{name}.png")
    Path("data/b.txt").write_text("0 0.333333 0.333333 0.166667 0.166667")
    Path("data/data.yaml").write_text("{names: [cat, dog], train: .}")
    changes = decision("missing", B, to="cat"), decision("wrong_class", [15, 15, 10, 10], "cat", "dog", "data/b.png")
    train = load(saved(*changes), train=[{"path": str(Path("data/data.yaml").absolute())}]).train
    assert [labels(train, 0), labels(train, 1)] == [[("cat", B)], [("dog", [15, 15, 10, 10])]]


def test_a_shape_that_no_longer_fits_is_neither_taught_nor_scored():
    def outlined(box):
        left, top = box[:2]
        polygon = [left, top, left + 20, top, left, top + 20]
        return ("cat", box, {"segmentation": [polygon], "keypoints": [left, top, 2], "area": 200})

    entry = one_image([outlined(A), outlined(B), outlined(C)], keypoints=["nose"])
    edit_json(entry["path"], lambda content: content["categories"][1].update(keypoints=["tail"]))
    changes = decision("bad_box", B, "cat", MOVED), decision("wrong_class", C, "cat", "dog")
    needs = DataRequirements(tasks=("bbox", "segm", "keypoints"))
    (val,) = load(saved(*changes, decision("missing", D, to="cat")), needs, val=[entry]).val
    shapes = [{"segmentation", "keypoints", "area"} & val.records.annotation(row).keys() for row in range(4)]
    assert shapes == [{"segmentation", "keypoints", "area"}, set(), {"segmentation", "area"}, set()]
    exact = [[0, *box, 0.9, label] for box, label in ((A, 0), (MOVED, 0), (C, 1), (D, 0))]
    case = scored(val, exact)
    assert case.scorer.score(case.detections)["bbox/AP"] == pytest.approx(100)


def test_lvis_lists_keep_saying_which_classes_are_labelled():
    entry = one_image([("cat", A)], classes=("cat", "dog", "fox"))
    lists = {"neg_category_ids": [2], "not_exhaustive_category_ids": []}
    edit_json(entry["path"], lambda content: content["images"][0].update(lists))
    changes = decision("wrong_class", A, "cat", "dog"), decision("missing", B, to="fox")
    train = load(saved(*changes), train=[entry | {"unlabelled": "lvis"}], classes=["cat", "dog", "fox"]).train
    assert [train[0][key] for key in lists] == [[1], [3]]
    assert train.unlabelled(0).tolist() == [False, False, True]


def test_commands_that_read_one_role_get_its_corrections():
    data = Data(train=[one_image([("cat", A)])], corrections=saved(decision("wrong_class", A, "cat", "dog")))
    (item,) = datasets.read_sets(data, "train", NEEDS, Problems())
    assert labels(item.records) == [("dog", A)]


GOOD = {"decision": "accept", "kind": "spurious", "file_name": "a.png", "bbox": A, "labelled_as": "cat"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty. Save it again"),
        ('[{"kind": "spurious",}]', "line 1"),
        ({"images": []}, "is not a list of decisions"),
        ([{"kind": "spurious"}], "has findings, and no `decision`"),
        ([GOOD, GOOD | {"decision": "yes"}], 'decision 2 has the `decision` "yes"'),
        ([GOOD | {"kind": "extra"}], "decision 1 is malformed.*kind"),
        ([GOOD | {"bbox": [1, 2]}], "decision 1 is malformed.*bbox"),
        ([GOOD | {"bbox": [1, 2, float("nan"), 3]}], "decision 1 has a box with no area"),
        ([GOOD | {"kind": "bad_box"}], "has no `suggested_bbox`"),
        ([GOOD | {"version": 4}], "Upgrade raydet"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(content, message):
    Path("bad.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError, match=f"bad.json.*{message}"):
        load(str(Path("bad.json").absolute()), train=[one_image([("cat", A)])])


def test_a_file_is_relative_to_the_job_file_and_may_come_from_windows():
    entry = one_image([("cat", A), ("cat", B)])
    Path("data/decisions.json").write_text(json.dumps([GOOD], indent=1), "utf-8-sig", newline="\r\n")
    Path("data/none.json").write_text("[]")
    Path("data/job.yaml").write_text("{model: {config: x}, data: {corrections: [decisions.json, none.json]}}")
    assert labels(load(raydet.load_job("data/job.yaml").data.corrections, train=[entry]).train) == [("cat", B)]
