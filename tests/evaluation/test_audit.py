"""Finding wrong labels."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from pycocotools.coco import COCO

import raydet
from raydet import InputError
from raydet.api import auditing
from raydet.data import datasets, readers
from raydet.data.demo import draw_dataset
from raydet.data.requirements import DataRequirements
from raydet.evaluation.audit import find_label_errors
from raydet.job.schema import Data, Dataset
from raydet.store.image_record import ImageRecord
from tests.support.drawn import photos, write_set
from tests.support.jobs import edit_json
from tests.support.scored import scored, val_of


def box(place):
    return [60 * place, 0, 40, 40]


def good_case(images=60):
    """A cat and a dog in each image, which the model finds, among some faint false alarms."""
    random = np.random.default_rng(0)
    truth = [[(0, box(0)), (1, box(1))] for _ in range(images)]
    rows = [[image, *box(label), random.uniform(0.7, 0.99), label] for image in range(images) for label in (0, 1)]
    rows += [[image, 0, 300, 40, 40, random.uniform(0.01, 0.2), image % 2] for image in range(images)]
    return truth, rows


def findings(val, rows):
    case = scored(val, rows)
    return find_label_errors(val.records, case.detections.rows, case.box_matches)


def test_a_planted_error_of_each_kind_comes_first():
    truth, rows = good_case()
    assert [finding for finding in findings(val_of(truth), rows) if finding.score > 0.3] == []
    del truth[0][0]
    truth[1][0] = (1, box(0))
    truth[2][0] = (0, [20, 0, 40, 40])
    truth[3].append((0, box(4)))
    first = findings(val_of(truth), rows)[:4]
    assert {finding.image: finding.kind for finding in first} == dict(
        enumerate(["missing", "wrong_class", "bad_box", "spurious"])
    )
    assert min(finding.score for finding in first) > 0.5


@pytest.mark.parametrize("seed", range(3))
def test_the_surest_detection_is_suggested_when_pairs_are_taken_a_few_at_a_time(seed, monkeypatch):
    truth, rows = good_case()
    del truth[0][0]
    truth[1][0] = (1, box(0))
    truth[2][0] = (0, [20, 0, 40, 40])
    truth[3].append((0, box(4)))
    truth[4][0] = (-1, box(0), True)
    surest = [rows[2 * image] for image in range(3)]
    rows += [[image, 1, 1, 40, 40, 0.65, 0] for image in range(3)]  # each has a less sure rival
    rows = np.random.default_rng(seed).permutation(rows).tolist()
    at_once = findings(val_of(truth), rows)
    monkeypatch.setattr("raydet.evaluation.overlaps._PAIRS_AT_ONCE", 3)
    found = findings(val_of(truth), rows)
    assert {(item.image, item.kind, item.detection) for item in found if item.score > 0.3} == {
        (0, "missing", rows.index(surest[0])),
        (1, "wrong_class", rows.index(surest[1])),
        (2, "bad_box", rows.index(surest[2])),
        (3, "spurious", None),
    }
    assert found == at_once


def test_a_class_that_the_model_never_learnt_is_not_doubted():
    truth, rows = good_case()
    for image in range(30):  # it takes every fox for a cat, and overlooks every owl
        truth[image] += [(2, box(2)), (3, box(3))]
        rows.append([image, *box(2), 0.8, 0])
    assert max(finding.score for finding in findings(val_of(truth, ("cat", "dog", "fox", "owl")), rows)) < 0.3


@pytest.mark.parametrize("region", [(0, box(0), True), (1, [0, 0, 50, 50], True), (-1, box(0), True)])
def test_nothing_is_missing_in_a_crowd_or_an_ignored_region(region):
    truth, rows = good_case()
    truth[0][0] = region
    assert [finding for finding in findings(val_of(truth), rows) if finding.score > 0.3] == []


def test_no_detections_are_no_findings():
    assert findings(val_of(good_case()[0]), []) == []


def test_a_runs_audit_uses_its_kept_detections(trained, tmp_path, monkeypatch):
    run = shutil.copytree(trained.folder, tmp_path / "run")
    monkeypatch.setattr(auditing, "evaluation_of", None)
    assert raydet.audit(run) == str(run / "audit")


@pytest.fixture(scope="module")
def audited(workspace, trained, shapes):
    """A run's audit of a set that has lost three labels."""
    with workspace():
        run = shutil.copytree(trained.folder, Path("run").absolute())
        content = json.loads((shapes / "studio_train.json").read_text())
        removed = content["annotations"][:3]
        text = json.dumps(content | {"annotations": content["annotations"][3:]})
        labels = Path("lost.json").absolute()
        labels.write_text(text)
        lost = {"path": str(labels), "images": str(shapes)}
        folder = Path(
            raydet.audit(run, {"data.train": [lost], "data.test": [lost]}, out="doubts", test=True)
        ).absolute()
    found = json.loads((folder / "findings.json").read_text())
    return SimpleNamespace(run=run, folder=folder, findings=found, removed=removed, labels=labels, labels_before=text)


def test_an_audit_lists_the_likeliest_error_first(audited):
    scores = [finding["score"] for finding in audited.findings]
    assert scores == sorted(scores, reverse=True)
    assert scores[0] > scores[-1]


def test_a_finding_has_the_keys_that_the_manual_lists(audited):
    keys = {"kind", "file_name", "bbox", "score", "labelled_as", "suggested", "suggested_bbox", "set", "source"}
    assert keys <= audited.findings[0].keys()


def test_an_audit_finds_a_label_that_was_removed(audited):
    missing = [finding["bbox"] for finding in audited.findings if finding["kind"] == "missing"]
    assert any(np.allclose(ours, item["bbox"], atol=12) for ours in missing for item in audited.removed)


def test_an_audit_leaves_the_labels_alone(audited):
    assert audited.labels.read_text() == audited.labels_before


def test_only_the_models_suggestions_are_in_classes_of_their_own_in_the_review(audited):
    review = COCO(audited.folder / "review.json")
    kinds = {
        ("model_labelled" in item, review.cats[item["category_id"]]["name"].startswith("model-labelled: "))
        for item in review.anns.values()
    }
    assert kinds == {(True, True), (False, False)}


def test_the_review_opens_as_a_dataset_with_its_images(audited):
    review = COCO(audited.folder / "review.json")
    images = review.dataset["info"]["images"]
    records = readers.read(Dataset(path=str(audited.folder / "review.json"), images=images), "review").records
    assert len(records) == len(review.imgs) > 0
    assert all(Path(images, image["file_name"]).exists() for image in review.imgs.values())


def test_a_review_that_a_person_has_corrected_is_not_overwritten(audited):
    review = shutil.copytree(audited.folder, Path("doubts")) / "review.json"
    review.write_text("corrected by a person")
    with pytest.raises(InputError, match=r"review\.json.*raydet did not write it as it is now"):
        raydet.audit(audited.run, out="doubts")
    assert review.read_text() == "corrected by a person"


def test_folds_are_refused_before_any_trains_if_the_starting_weights_saw_their_images(scoring):
    with pytest.raises(InputError, match="trained on 8 of this fold's 8"):
        raydet.audit(scoring(), folds=2)
    assert not list(Path("runs").glob("*/fold-*"))


def test_folds_are_dealt_once_and_a_source_may_lie_in_one(toy):
    lab, field = write_set("lab", photos(range(8))), write_set("field", photos([20]))
    sets = [lab | {"name": "lab"}, field | {"name": "field"}]
    job = toy({"data.train": sets, "sampling.balance": {"lab": 0.8, "field": 0.2}, "training.steps": 1})

    def held_out():
        folds = map(ImageRecord.read, map(str, sorted(Path(raydet.audit(job, folds=3)).glob("fold-*"))))
        return [[name for listed in fold.held_out.values() for name in listed] for fold in folds]

    before = held_out()
    gone = next(name for name in before[0] if name != "photo20.png")
    before[0].remove(gone)
    write_set("lab", {name: picture for name, picture in photos(range(8)).items() if name != gone})
    for later in (2, 3):
        shutil.rmtree(f"runs/run-audit/fold-{later}-of-3")
    assert held_out() == before
    # An earlier release kept no file of the folds.
    Path("runs/run-audit/3-folds.json").unlink()
    shutil.rmtree("runs/run-audit/fold-2-of-3")
    assert held_out() == before


def test_each_training_image_is_judged_once_by_a_model_that_never_saw_it(scoring, capsys):
    draw_dataset(Path("new"), {("studio", "known"): 30, ("studio", "more"): 12, ("field", "more"): 4})
    sets = [{"path": "new/studio_more.json"}, {"path": "new/field_more.json", "source": "field"}]
    sets[1] |= {"rename": {"circle": "square"}, "unlabelled": ["circle"]}
    # The second set does not label circles, so none of them is missing there.
    job = scoring({"training.steps": 2, "data.train": sets})
    folder = Path(raydet.audit(job, folds=2))
    folds = [ImageRecord.read(str(fold)) for fold in sorted(folder.glob("fold-*"))]
    held = [[name for names in fold.held_out.values() for name in names] for fold in folds]
    assert (folder.name, len({*held[0], *held[1]}), [len(fold.checksums) for fold in folds]) == (
        "run-audit",
        16,
        [8, 8],
    )
    found = json.loads((folder / "findings.json").read_text())
    assert found
    assert not [item for item in found if (item["source"], item["suggested"]) == ("field", "circle")]
    capsys.readouterr()
    raydet.audit(job, folds=2)
    assert capsys.readouterr().out.count("is already finished") == 2


def test_the_versions_of_a_photo_are_in_one_fold(shapes):
    shutil.copytree(shapes, "data")

    def add_copies(content):
        for image in content["images"][:4]:
            copy = image["file_name"].replace("studio_train", "again")
            shutil.copy(f"data/{image['file_name']}", f"data/{copy}")
            content["images"].append(image | {"id": 100 + image["id"], "file_name": copy})

    edit_json("data/studio_train.json", add_copies)
    for number in (1, 2, 3):
        data = Data(train=[{"path": str(Path("data/studio_train.json").absolute())}], fold={"number": number, "of": 3})
        loaded = datasets.load(data, DataRequirements(keeps_background=True))
        held, trained = ({file[-7:] for file in part.files()} for part in (loaded.val[0].records, loaded.train))
        assert held and held.isdisjoint(trained)
