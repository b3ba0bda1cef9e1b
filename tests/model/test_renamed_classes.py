"""`model.rename`, and the question that a job gets when a class of its starting weights may have been renamed."""

import re
import shutil
from pathlib import Path

import pytest
import torch

import raydet
from raydet import InputError
from raydet.run.dry_run import dry_run
from raydet.run.resolve import Resolver
from raydet.store.weights import deserialise
from raydet.utils import yamlio
from raydet.weights.renaming import Renaming
from tests.support.drawn import BOX, photo, photos, write_set
from tests.support.jobs import edit_json, weights

HEAD = "head.cls_score.weight"
SHAPES = ("circle", "square", "triangle", "cross")
DISC = ("disc", *SHAPES[1:])


def coco(classes, folder="a"):
    return write_set(folder, photos(range(len(classes))), classes, [[(name, BOX)] for name in classes])


def voc(classes):
    Path("voc").mkdir()
    for number, name in enumerate(classes):
        photo(number).save(f"voc/{number}.png")
        box = "<bndbox><xmin>8</xmin><ymin>8</ymin><xmax>30</xmax><ymax>30</ymax></bndbox>"
        about = f"<filename>{number}.png</filename><size><width>64</width><height>64</height></size>"
        Path(f"voc/{number}.xml").write_text(
            f"<annotation>{about}<object><name>{name}</name>{box}</object></annotation>"
        )
    return {"path": "voc"}


@pytest.fixture
def start(scoring):
    """The classes and the starting weights of a job that starts from `trained`."""

    def started(data, rename=None, **others):
        resolved = Resolver()(scoring({"data": {"train": data}, "model.rename": rename or {}, **others}))
        return resolved.datasets.classes, deserialise(dry_run(resolved, was_tried=True).weights)

    return started


def rows_of(state, label, classes):
    return state[HEAD].unflatten(0, (-1, classes))[:, label]


@pytest.fixture(scope="module")
def renamed(workspace, trained, shapes):
    """A run that goes on from `trained` after `circle` has become `disc` in the files."""
    with workspace() as tiny:
        data = {}
        for role in ("train", "val"):
            file = shutil.copy(shapes / f"studio_{role}.json", ".")
            edit_json(file, lambda content: content["categories"][0].update(name="disc"))
            data[role] = [{"path": file, "images": str(shapes)}]
        changes = {"model.weights": trained.folder, "model.rename": {"circle": "disc"}, "data": data}
        job = tiny(changes | {"training.steps": 1, "training.lr": 1e-6})
        return job, raydet.train(job)


def test_a_renamed_class_keeps_its_number_its_id_and_its_score(renamed, trained, shapes):
    job, run = renamed
    model, before = raydet.load_model(run.folder), raydet.load_model(trained.folder)
    assert (tuple(model.classes), model.class_ids) == (DISC, before.class_ids)
    score = raydet.evaluate(trained.folder, {"data.val": [{"path": str(shapes / "studio_val.json")}]})["bbox/AP-circle"]
    assert 0 < score == pytest.approx(run.starting_scores["disc"], abs=0.01)
    assert raydet.evaluate(job)["bbox/AP-disc"] == pytest.approx(score, abs=0.01)
    assert "disc" in model.best_thresholds()


def test_a_job_without_data_predicts_the_new_names(scoring):
    job = scoring({"data": {}, "model.rename": {"circle": "disc", "cross": None}})
    assert raydet.load_model(job).classes == ["disc", "square", "triangle"]


def test_a_run_resumes_only_with_the_same_key(renamed):
    job, run = renamed
    assert raydet.train(job).best == run.best
    with pytest.raises(InputError, match=r"other settings: model\.rename was"):
        raydet.train(raydet.load_job(f"{run.folder}/job.yaml", {"model.rename.circle": None}))


@pytest.mark.parametrize("alone", [False, True])
def test_a_third_round_may_keep_the_key(renamed, start, alone):
    source = shutil.copy(Path(renamed[1].folder, "model_best.pth"), "alone.pth") if alone else renamed[1].folder
    classes, state = start(coco(DISC), {"circle": "disc"}, **{"model.weights": source})
    assert classes == DISC
    assert torch.equal(state[HEAD], weights(renamed[1].folder, "best")[HEAD])


@pytest.mark.parametrize(
    ("names", "rename", "expected"),
    [
        (DISC, {"Circle": "disc"}, {"disc": 0, "square": 1, "triangle": 2, "cross": 3}),
        (SHAPES, {"circle": "square", "square": "circle"}, {"square": 0, "circle": 1, "triangle": 2, "cross": 3}),
        (("blob", *SHAPES[2:]), {"square": "blob", "circle": "blob"}, {"blob": 1, "triangle": 2, "cross": 3}),
        (SHAPES[1:], {"circle": "cross"}, {"square": 1, "triangle": 2, "cross": 3}),
        (DISC, {"circle": None}, {"square": 1, "triangle": 2, "cross": 3, "disc": None}),
        (DISC, {"circle": "circle"}, {"circle": 0, "square": 1, "triangle": 2, "cross": 3, "disc": None}),
    ],
)
def test_each_class_starts_from_the_rows_that_the_key_gives_it(start, trained, names, rename, expected):
    classes, state = start(coco(names), rename)
    assert classes == tuple(expected)
    theirs = weights(trained.folder, "best")
    for label, source in enumerate(expected.values()):
        same = [old for old in range(4) if torch.equal(rows_of(state, label, len(classes)), rows_of(theirs, old, 4))]
        assert same == ([] if source is None else [source])


@pytest.mark.parametrize(
    "make",
    [
        lambda: coco(DISC),
        lambda: voc(DISC),
        lambda: coco(("cross", "disc", "square", "triangle")),  # numbered anew, by name
    ],
)
def test_a_class_that_may_be_renamed_is_asked_about_and_each_answer_is_taken(start, make):
    data = make()
    with pytest.raises(InputError, match="Say which is meant") as refusal:
        start(data)
    answers = [yamlio.parse(text, "") for text in re.findall(r"model\.rename: (.*)", str(refusal.value))]
    assert answers == [{"circle": "disc"}, {"circle": None}, {"circle": "circle"}]
    assert [set(start(data, answer)[0]) - set(DISC) for answer in answers] == [set(), set(), {"circle"}]


def test_a_weights_file_alone_and_a_scored_job_are_asked_too(scoring, trained):
    job = scoring({"model.weights": shutil.copy(Path(trained.folder, "model_best.pth"), "alone.pth")})
    with pytest.raises(InputError, match="'disc' has the id of 'circle'"):
        raydet.evaluate(job, {"data": {"val": coco(DISC)}})


def test_a_class_with_an_id_of_its_own_and_another_dataset_are_not_asked_about(start):
    data = coco((*SHAPES, "disc"))
    edit_json(data["path"], lambda content: (content["categories"].pop(0), content["annotations"].pop(0)))
    assert start(data)[0] == (*SHAPES, "disc")
    assert start(coco(("nut", "bolt"), "b"))[0] == ("nut", "bolt")


@pytest.mark.parametrize(
    ("names", "rename", "others", "message"),
    [
        (DISC, {"circel": "disc"}, {}, "no class of .* Did you mean 'circle'"),
        (DISC, {"circle": "disk"}, {}, "no class of the data. Did you mean 'disc'"),
        (SHAPES, {"circle": "disc"}, {}, "still has boxes of 'circle'.\nGive that set `rename: {circle: disc}`"),
        (DISC, {"circle": " "}, {}, "needs a new name, or null"),
        (DISC, {"circle": "disc"}, {"model.weights": "none"}, r"\(none\) names none"),
        (DISC, {"circle": "disc"}, {"model.weights": "bare.pth"}, r"bare.pth\) names none"),
    ],
)
def test_a_key_that_cannot_be_meant_is_refused(start, trained, names, rename, others, message):
    torch.save({"model": weights(trained.folder)}, "bare.pth")
    with pytest.raises(InputError, match=message):
        start(coco(names), rename, **others)


def test_a_swap_is_not_undone_by_the_next_round():
    swap = {"cat": "dog", "dog": "cat"}
    second = Renaming.of(["cat", "dog"], swap, {}, "first").classes
    assert second == Renaming.of(second, swap, swap, "second").classes == ("dog", "cat")
