"""The review of an audit, in a real browser and by its keys."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from raydet.data import datasets
from raydet.data.requirements import DataRequirements
from raydet.evaluation.audit import KINDS, Finding
from raydet.job.schema import Data
from raydet.reporting.audit_files import Audited, write_audit
from raydet.reporting.audit_page import Review
from raydet.store.outputs import Outputs
from tests.support.browser import CONTROL, Browser, until
from tests.support.drawn import photo, write_set

NAMES = ("</script><b id=markup>", "\"'><img src=x onerror=alert(1)> 红 &amp;")
FILE = "<img src=x onerror=alert(2)>\"'{}.png"
LABELS = [[2 + 10 * place, 4, 8, 8] for place in range(6)]
FINDINGS = 408


def records_of(entry, *corrections):
    data = Data(val=[entry], corrections=list(map(str, corrections)), near_duplicates="ignore")
    return datasets.load(data, DataRequirements(), for_training=False).val[0].records


def audited_set():
    """Each image has one finding of each kind, on its first labels, and they are ranked image by image."""
    images = range(FINDINGS // 4)
    pictures = {FILE.format(image): photo(image).resize((64, 48)) for image in images}
    labels = [(NAMES[place == 5], box) for place, box in enumerate(LABELS)]
    entry = write_set("data", pictures, NAMES, [labels] * len(images)) | {"source": '"><b>lab'}
    rows, findings = [], []
    for image in images:
        rows += [[image, 20, 30, 9, 9, 0.9, 1], [image, *LABELS[0], 0.9, 1], [image, 12, 9, 8, 8, 0.9, 0]]
        objects = [None, 6 * image, 6 * image + 1, 6 * image + 2]
        detections = [3 * image, 3 * image + 1, 3 * image + 2, None]
        for kind, label, detection in zip(KINDS, objects, detections, strict=True):
            findings.append(Finding(kind, 1 - len(findings) / 1000, image, label, detection))
    return entry, Audited("val", records_of(entry), np.array(rows, float), findings)


def write(folder, audited, **review):
    write_audit(Outputs(str(Path(folder).absolute()), "audit"), "run", [audited], Review(**review))
    return Path(folder, "audit.html").absolute()


def progress(accepted, rejected, undecided):
    return f"{accepted} accepted, {rejected} rejected, {undecided} undecided"


@pytest.fixture(scope="module")
def review(workspace):
    """Someone accepts the findings of every other image and rejects the rest, through a reload and a restart."""
    seen = SimpleNamespace()
    keys = "aaaarrrr" * 50
    with workspace():
        seen.entry, seen.audited = audited_set()
        seen.page = write("audit", seen.audited, identity="first")
        with Browser(".") as browser:
            browser.open(seen.page)
            seen.stage = browser.evaluate("[...stage.querySelectorAll('.name')].map(name => name.textContent)")
            seen.question = browser.text("#question")
            seen.elements = browser.evaluate("[document.scripts.length, document.images.length, !!window.markup]")
            browser.press(*keys[:150])
            browser.reload()
            seen.after_reload = browser.text("#position"), browser.text("#progress")
            browser.press(*keys[150:250])
            seen.events = browser.events
        with Browser(".") as browser:
            browser.open(seen.page)
            seen.after_restart = browser.text("#position"), browser.text("#progress")
            browser.press(*keys[250:], "s")
            seen.saved = browser.take_download("decisions.json", "audit").absolute()
        seen.folder = Path.cwd()
    return seen


@pytest.fixture(scope="module")
def browser(review):
    with Browser(review.folder) as browser:
        yield browser


@pytest.fixture
def few(review):
    return replace(review.audited, findings=review.audited.findings[:8])


def test_a_reload_and_a_restart_lose_nothing(review):
    assert review.after_reload == ("151 of 400", progress(76, 74, 250))
    assert review.after_restart == ("251 of 400", progress(126, 124, 150))


def test_the_saved_file_is_the_findings_with_their_decisions(review):
    findings = json.loads((review.page.parent / "findings.json").read_text())
    decisions = (["accept"] * 4 + ["reject"] * 4) * 50
    expected = [finding | {"decision": decision} for finding, decision in zip(findings, decisions, strict=False)]
    assert (len(findings), json.loads(review.saved.read_text())) == (FINDINGS, expected)


def test_the_saved_file_corrects_the_labels(review):
    records = records_of(review.entry, review.saved)
    as_it_was = [(int(place == 5), box) for place, box in enumerate(LABELS)]
    corrected = [(1, LABELS[0]), (0, [12, 9, 8, 8]), *as_it_was[3:], (1, [20, 30, 9, 9])]
    found = [[(item["category_id"], item["bbox"]) for item in record["annotations"]] for record in records]
    assert found == [corrected, as_it_was] * 50 + [as_it_was] * 2


def test_names_stay_text_and_the_neighbours_have_theirs(review):
    assert sorted(review.stage) == sorted([NAMES[0]] * 5 + [NAMES[1]] * 2)
    assert f"Accepting adds the orange box, as {NAMES[1]}." in review.question
    assert FILE.format(0) in review.question
    assert review.elements == [1, 401, False]


def test_the_page_fetches_nothing_and_breaks_no_rule_of_its_own(review):
    requests = [item["params"]["request"]["url"] for item in review.events if "request" in item["params"]]
    assert {url for url in requests if not url.startswith("data:")} == {review.page.as_uri()}
    assert not [item for item in review.events if item["method"] in ("Log.entryAdded", "Runtime.exceptionThrown")]


def test_decisions_follow_their_findings_when_the_audit_is_written_again(review, browser, few):
    reordered = replace(few, findings=[replace(item, score=1 - item.score) for item in few.findings])
    shutil.copy(review.saved, "decisions.json")
    browser.open(write(".", reordered, identity="first"))
    badges = browser.evaluate("[...document.querySelectorAll('.badge')].map(badge => badge.textContent)")
    assert badges == ["Rejected"] * 4 + ["Accepted"] * 4
    assert Path("decisions.json").read_bytes() == review.saved.read_bytes()


def test_another_runs_audit_starts_with_no_decisions(browser, few):
    browser.open(write("audit", few, identity="another"))
    assert browser.text("#progress") == progress(0, 0, 8)


def test_keys_and_buttons_move_undo_and_keep_to_the_filters(browser, few):
    browser.open(write("audit", few, identity="keys"))
    browser.press("a", "ArrowRight", "R", "a", "u")
    assert (browser.text("#position"), browser.text("#progress")) == ("4 of 8", progress(1, 1, 6))
    browser.press("ArrowLeft", "ArrowLeft", "ArrowLeft", "n", "n")
    assert browser.text("#position") == "4 of 8"
    browser.press("a", modifiers=CONTROL)
    browser.press("a", autoRepeat=True)
    browser.click("#reject")
    assert browser.text("#progress") == progress(1, 2, 5)
    browser.evaluate("document.querySelector('select[name=kind]').focus()")
    browser.press("ArrowDown", "a")  # of the two bad boxes, the first is rejected already
    assert (browser.text("#position"), browser.text("#progress")) == ("2 of 2", progress(2, 2, 4))


def test_a_saved_file_goes_on_elsewhere_and_keeps_what_this_page_does_not_show(review, browser, few):
    browser.open(write("audit", few, identity="elsewhere"))
    browser.choose_file("l", review.page.parent / "findings.json")
    until(lambda: "Nothing was loaded" in browser.text("#message"))
    browser.choose_file("l", review.saved)
    until(lambda: browser.text("#progress") == progress(4, 4, 0))
    browser.reload()
    browser.press("s")
    again = json.loads(browser.take_download("decisions.json", ".").read_text())
    assert sorted(again, key=lambda entry: -entry["score"]) == json.loads(review.saved.read_text())


def test_a_later_round_saves_the_earlier_decisions_too(review, browser):
    earlier = json.loads(review.saved.read_text())
    rest = replace(review.audited, findings=review.audited.findings[400:])
    browser.open(write("audit", rest, identity="later", earlier=earlier))
    browser.press("r", "s")
    *before, new = json.loads(browser.take_download("decisions.json", ".").read_text())
    assert (before, Path(new["file_name"]).name, new["decision"]) == (earlier, FILE.format(100), "reject")


def test_without_storage_the_page_says_so_and_guards_what_is_not_saved(few):
    with Browser(".", "--disable-local-storage") as browser:
        browser.open(write("audit", few))
        assert browser.evaluate("document.getElementById('no-storage').offsetHeight")
        browser.press("a")
        assert browser.reload()
        browser.press("s")
        assert len(json.loads(browser.take_download("decisions.json", ".").read_text())) == 1
        assert not browser.reload()
