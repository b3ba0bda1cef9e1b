"""The second tutorial as it is printed, on the real data, but for fewer steps."""

import json
import re
from pathlib import Path

import pytest

import raydet
from tests.support.command_line import run
from tests.support.jobs import ROOT, require_weights, shared
from tests.support.manual import follow

ACCEPTED = 10


def decide():
    """In place of the reader, who does this on the audit's page."""
    findings = json.loads(Path("runs/round1/audit/findings.json").read_text())
    missing = [finding for finding in findings if finding["kind"] == "missing"]
    Path("decisions.json").write_text(json.dumps([finding | {"decision": "accept"} for finding in missing[:ACCEPTED]]))


def run_shortened(arguments):
    run([*arguments, "training.steps=25"] if arguments[0] == "train" else arguments)
    if arguments[0] == "audit":
        decide()


def test_the_second_tutorial_leads_from_a_third_of_the_labels_to_a_paired_verdict(capsys):
    require_weights("resnet18.tv_in1k")
    Path("datasets").mkdir()
    Path("datasets/bccd").symlink_to(shared("bccd"))
    follow((ROOT / "docs/getting-started/second-round.md").read_text(), run_shortened)
    assert len(list(Path("labelled").glob("*.xml"))) == 69 + 70
    assert raydet.load_model("runs/round2").classes == ["Thrombocytes", "RBC", "WBC"]
    printed = " ".join(capsys.readouterr().out.split())
    assert f"applied {ACCEPTED} of {ACCEPTED} accepted decisions" in printed
    verdict = re.search(r"bbox/AP goes from (\S+) to (\S+): (\S+) \(95% interval (\S+) to (\S+)\)", printed)
    before, after, gain, low, high = map(float, verdict.groups())
    mended = raydet.evaluate("runs/round1", ["data.corrections=decisions.json"])
    assert before == pytest.approx(mended["bbox/AP"], abs=0.01) and before > 20
    assert low < gain < high and gain == pytest.approx(after - before, abs=0.02)
