"""A weights file alone is a model, also where nothing can be written."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import raydet
from tests.support.drawn import photo

PREDICT = "import raydet; print(raydet.load_model('model.pth')('photo.png', threshold=0)['instances'].scores.tolist())"
LOCK = """
for folder in /tmp /var/tmp /usr/tmp "$TMPDIR" "$HOME" "$PWD"; do
    if [ -d "$folder" ]; then mount --rbind "$folder" "$folder" && mount -o remount,bind,ro "$folder" || exit; fi
done
cd "$PWD" && exec "$@"
"""


@pytest.fixture
def expected(trained):
    """The run's own scores for `photo.png`. Its weights are copied to `model.pth`."""
    shutil.copy(Path(trained.folder, "model_best.pth"), "model.pth")
    photo(0).save("photo.png")
    return raydet.load_model(trained.folder)("photo.png", threshold=0)["instances"].scores.tolist()


def test_a_weights_file_needs_no_cache(expected, monkeypatch):
    monkeypatch.setenv("RAYDET_CACHE", str(Path("photo.png/cache").absolute()))
    assert raydet.load_model("model.pth")("photo.png", threshold=0)["instances"].scores.tolist() == expected


@pytest.fixture
def locked(monkeypatch):
    """The start of a command line, for a program that finds every usual folder read-only."""
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)  # torch has set it in this process
    start = ["unshare", "--mount", "sh", "-c", LOCK, "sh"]
    if not shutil.which("unshare") or subprocess.run([*start, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount folders")
    return start


def test_a_weights_file_needs_no_temporary_folder(expected, locked):
    printed = subprocess.check_output([*locked, sys.executable, "-c", PREDICT])
    assert json.loads(printed) == pytest.approx(expected, abs=1e-4)


def test_predict_writes_to_its_output_folder_alone(expected, locked):
    Path("out").mkdir()
    predict = f"{sys.executable} -m raydet predict model.pth photo.png --threshold 0 --out out/found >&2"
    script = f"mount -t tmpfs none out && {predict} && cat out/found/detections.json"
    rows = json.loads(subprocess.check_output([*locked, "sh", "-c", script]))
    assert [row["score"] for row in rows] == pytest.approx(expected, abs=1e-3)
