"""Prediction on Ray Data, and the Ray Serve example."""

import json
import os
import shutil
import signal
import socket
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pyarrow import parquet
from ray._private.state import actors

import raydet
from raydet import InputError
from raydet.api import predicting

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.on_each_ray
def test_workers_give_the_one_process_result_through_a_killed_worker_and_a_rerun(trained, shapes):
    files = sorted(shapes.glob("images/*.png"))
    Path("photos").mkdir()
    for number in range(1100):
        os.symlink(files[number % len(files)], f"photos/{number:04}.png")
    Path("photos/0500=broken.png").write_text("no image")

    def predict(out, workers, threshold=0.2):
        predicting.predict(trained.folder, ["photos"], out, threshold, False, None, workers)

    def kill_a_worker():
        while not list(Path("many/detections").glob("part*")):
            time.sleep(0.05)
        pool = [
            own["Pid"]
            for own in actors().values()
            if own["State"] == "ALIVE" and "PartPredictor" in own["ActorClassName"]
        ]
        os.kill(pool[0], signal.SIGKILL)

    with ThreadPoolExecutor() as pool:
        killing = pool.submit(kill_a_worker)
        with pytest.raises(InputError, match=r"broken\.png cannot be read"):
            predict("many", 2)
        killing.result()
    parts = sorted(Path("many/detections").glob("part*"))
    parts[3].unlink()
    shutil.copy(files[0], "photos/0500=broken.png")
    written = parts[0].stat().st_mtime_ns
    with pytest.raises(InputError, match="begun with other thresholds"):
        predict("many", 2, 0.3)
    os.remove("photos/1099.png")
    shutil.copy(files[1], "photos/1099.png")  # another picture under the same name
    predict("many", 1)
    assert (parts[0].stat().st_mtime_ns, Path("many/unreadable.txt").exists()) == (written, False)

    predict("one", 0)
    expected, found = (
        json.loads(Path("one/detections.json").read_text()),
        parquet.read_table("many/detections").to_pylist(),
    )
    assert len(found) == len(expected) > 1100
    for ours, theirs in zip(found, expected, strict=True):
        assert all(
            ours[key] == pytest.approx(value, abs=0.011 if key == "bbox" else 1e-5) for key, value in theirs.items()
        )


@pytest.mark.slow
def test_the_serve_example_batches_requests(trained, shapes):
    import cloudpickle
    from ray import serve

    from examples import serve as example

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    cloudpickle.register_pickle_by_value(example)
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    file = shapes / "images/studio_train_000.png"

    def post(content):
        return json.load(
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/", content)
        )

    try:
        serve.run(example.build({"run": trained.folder}))
        with ThreadPoolExecutor(12) as pool:
            answers = list(pool.map(post, [file.read_bytes()] * 12))
        with pytest.raises(urllib.error.HTTPError, match="400"):
            post(b"no image")
    finally:
        serve.shutdown()
    expected = raydet.load_model(trained.folder)(file, "best")["instances"].scores.tolist()
    assert all(
        [own["score"] for own in answer["detections"]] == pytest.approx(expected, abs=1e-5) for answer in answers
    )
    assert expected and max(answer["batch_size"] for answer in answers) > 1
