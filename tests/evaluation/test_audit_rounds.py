"""From an audit to decisions, to a run that is trained with them, and to the next audit."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import raydet
from raydet import InputError
from raydet.api import auditing
from raydet.data.corrections.decisions import Decision
from raydet.evaluation.audit import Finding, ap_by_label, without_rejected
from tests.support.drawn import photos, write_set
from tests.support.jobs import TOY
from tests.support.scored import scored, val_of

FOUND, OTHER = [0, 0, 60, 60], [70, 70, 20, 20]  # the toy model always finds the first


def labelled_set(name, seeds):
    """The first two images lack the label of what the model finds."""
    pictures = {file: picture.resize((128, 128)) for file, picture in photos(seeds).items()}
    objects = [[("bolt", OTHER if number < 2 else FOUND)] for number in range(len(seeds))]
    return write_set(name, pictures, objects=objects)


def findings(folder, kind="missing"):
    return [item for item in json.loads(Path(folder, "findings.json").read_text()) if item["kind"] == kind]


def decide(file, found, *decisions):
    Path(file).write_text(json.dumps([item | {"decision": own} for item, own in zip(found, decisions, strict=True)]))
    return str(Path(file).absolute())


def precision_is(scores, hits, labels):
    """AP50 where the first of the model's equal detections are hits, to within a step of COCO's 101 recalls."""
    return scores["bbox/AP50"] == pytest.approx(100 * hits / labels, abs=1)


@pytest.fixture(scope="module")
def rounds(workspace):
    """A run, its audit, and a second run that has both missing validation labels."""
    with workspace() as tiny:
        sets = {"train": range(10), "val": range(10, 16), "test": range(20, 26)}
        data = {role: [labelled_set(role, seeds)] for role, seeds in sets.items()}

        def job(overrides):
            return tiny(TOY | {"data": data, "training.steps": 1, "loggers": []} | overrides)

        first = raydet.train(job({"name": "first"})).folder
        found = findings(raydet.audit(first))
        file = decide(f"{first}/audit/decisions.json", found, "accept", "accept")
        second = raydet.train(job({"name": "second", "data.corrections": [file]}))
        return SimpleNamespace(data=data, first=first, found=found, file=file, second=second)


@pytest.fixture
def job(rounds, toy):
    return lambda overrides: toy({"data": rounds.data, "training.steps": 1, "loggers": []} | overrides)


def test_a_run_is_scored_on_the_corrected_labels(rounds):
    assert precision_is(rounds.second.metrics, 6, 8)
    assert precision_is(raydet.evaluate(rounds.first, {"data.corrections": rounds.file}), 6, 8)


@pytest.mark.parametrize("part", ["", "model_final.pth"])
def test_a_run_keeps_its_decisions_when_their_file_is_overwritten_and_it_moves(rounds, job, part):
    shutil.copy(rounds.file, "decisions.json")
    raydet.train(job({"data.corrections": "decisions.json"}))
    Path("decisions.json").write_text("[]")
    shutil.move("runs/run", "moved")
    assert precision_is(raydet.evaluate(Path("moved", part)), 6, 8)


def test_other_decisions_on_training_images_are_other_data_to_resume_with(rounds, job):
    raydet.train(job({}))
    entry = {"kind": "missing", "file_name": "photo0.png", "bbox": FOUND, "suggested": "bolt"}
    with pytest.raises(InputError, match="was started with other data"):
        raydet.train(job({"data.corrections": decide("decisions.json", [entry], "accept")}))


def test_a_decided_finding_does_not_come_back_and_nothing_is_predicted_again(rounds, monkeypatch, capsys):
    monkeypatch.setattr(auditing, "evaluation_of", None)
    file = decide("decisions.json", rounds.found, "accept", "reject")
    assert findings(raydet.audit(rounds.first, [f"data.corrections=[{file}]"], out="again")) == []
    said = capsys.readouterr().out
    assert "applied 1 of 1 accepted decision; rejected: 1" in said
    assert "as you have rejected them: 1 finding" in said


def test_decisions_in_the_audits_folder_are_kept_and_pointed_to(rounds, capsys):
    run = shutil.copytree(rounds.first, "run")
    raydet.audit(run)
    assert Path(run, "audit/decisions.json").read_bytes() == Path(rounds.file).read_bytes()
    said = capsys.readouterr().out
    assert "decisions.json has decisions that this audit does not know" in said
    assert "raydet audit run data.corrections=decisions.json" in said


def test_the_test_set_is_audited_only_when_asked(rounds):
    with_test = findings(raydet.audit(rounds.first, out="both", test=True))
    folders = [{Path(item["file_name"]).parent.name for item in found} for found in (rounds.found, with_test)]
    assert folders == [{"val"}, {"val", "test"}]


def test_a_next_round_of_folds_trains_nothing_and_takes_decisions_on_other_sets(rounds, job, capsys):
    found = findings(raydet.audit(job({"data.corrections": rounds.file}), folds=2))
    file = decide("decisions.json", found, "accept", "reject")
    capsys.readouterr()
    assert findings(raydet.audit(job({"data.corrections": [rounds.file, file]}), folds=2)) == []
    assert capsys.readouterr().out.count("is already finished") == 2


@pytest.mark.parametrize(("labels", "is_weak"), [([FOUND] * 3, False), ([FOUND, *[OTHER] * 6], True)])
def test_an_audit_says_first_that_its_model_is_weak(rounds, labels, is_weak, capsys):
    pictures = {file: picture.resize((128, 128)) for file, picture in photos(range(30, 30 + len(labels))).items()}
    other = write_set("other", pictures, objects=[[("bolt", box)] for box in labels])
    page = Path(raydet.audit(rounds.first, {"data.val": [other]}, out="audit"), "audit.html").read_text()
    assert ("too weak to judge" in capsys.readouterr().out.partition("Possible label errors")[0]) == is_weak
    assert ("too weak to judge" in page.partition('<div class="cards">')[0]) == is_weak


def test_a_tail_of_rare_classes_does_not_make_a_model_weak():
    val = val_of([[(0, FOUND)]] * 8 + [[(1, FOUND), (2, OTHER)]], ("cat", "dog", "fox"))
    case = scored(val, [[image, *FOUND, 0.9, 0] for image in range(8)])
    assert ap_by_label(case.box_matches).mean() == pytest.approx(80)


def test_a_rejection_covers_a_slightly_different_box_and_no_other_doubt():
    records = val_of([[(0, OTHER)], [(0, OTHER)]]).records
    rows = np.array([[0, 3, 2, 58, 61, 1, 0], [0, 200, 0, 60, 60, 1, 0], [0, *FOUND, 1, 1], [1, *FOUND, 1, 0]], float)
    missing = [Finding("missing", 1, int(rows[row, 0]), None, row) for row in range(4)]
    on_labels = [Finding("spurious", 1, 0, 0, None), Finding("wrong_class", 1, 0, 0, 2)]
    rejected = [
        Decision("reject", "missing", "0.png", FOUND, suggested="Cat"),
        Decision("reject", "spurious", "0.png", OTHER, labelled_as="cat"),
    ]
    assert without_rejected(missing + on_labels, records, rows, {"0.png": rejected}) == [*missing[1:], on_labels[1]]
