"""Run by accuracy.py in Ultralytics' own environment: trains on data.yaml for a given time, and writes found.json."""

import json
import sys
import time
from pathlib import Path

import torch
from ultralytics import YOLO, settings

seconds, size, seed, threads = float(sys.argv[1]), *map(int, sys.argv[2:])
settings.update(mlflow=False, tensorboard=False, raytune=False, sync=False)  # no tracker takes from its time
model, marks = YOLO("yolo11n.yaml"), []
model.add_callback("on_train_start", lambda _: (torch.set_num_threads(threads), marks.append(time.monotonic())))
model.train(
    data="data.yaml",
    time=seconds / 3600,
    imgsz=size,
    batch=4,
    nbs=4,  # an optimizer step for each batch, as on the other side; by default a short run would take few
    seed=seed,
    device="cpu",
    pretrained=False,
    val=False,
    plots=False,
    project=str(Path.cwd()),
)
spent, rows = time.monotonic() - marks[0], []
for file in Path("images/val").glob("*.jpg"):
    boxes = model.predict(file, imgsz=size, conf=0.001, max_det=100, verbose=False)[0].boxes
    columns = zip(boxes.xyxyn.tolist(), boxes.conf.tolist(), boxes.cls.tolist(), strict=True)
    rows += [[int(file.stem), *box, score, label] for box, score, label in columns]
Path("found.json").write_text(json.dumps({"seconds": spent, "rows": rows}))
