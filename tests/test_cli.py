import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import raydet
from raydet.api.init.choices import choose
from raydet.data.readers.catalog import from_dicts
from tests.support.command_line import exit_code
from tests.support.jobs import shared, tiny_job_file, write_coco


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        return exit_code(arguments), *capsys.readouterr()

    return run


@pytest.fixture
def job_file(shapes, tmp_path):
    return tiny_job_file(shapes, tmp_path)


def modules_after(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()


def test_help_imports_neither_torch_nor_ray():
    assert not {"torch", "ray"} & set(modules_after("from raydet.cli import main; main(['--help'])"))


def test_a_job_is_loaded_and_a_model_is_used_without_ray(trained, shapes):
    use = f"raydet.load_model({trained.folder!r})({str(shapes / 'images/studio_val_000.png')!r})"
    modules = modules_after(f"import raydet; raydet.load_job({trained.folder + '/job.yaml'!r}); {use}")
    assert "torch" in modules
    assert "ray" not in modules


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.stesp=3", "Did you mean 'steps'"),
        ("data.train.0.path=absent.json", "absent.json does not exist"),
        ("scaling.workers=5", "too small for 5 workers"),
        ("wandb={project: lab/cells}", "put the team in wandb.entity"),
        (f"wandb={{tags: [{'long' * 20}]}}", "wandb refuses its settings: run_tags"),
        ("loggers=[{target: mlflow, tracking_uri: 'htp://host'}]", "MLflow refuses the tracking_uri htp://host"),
        ("scaling={workers: 4, cpus_per_worker: 1000}", "there is room for 0"),
    ],
)
def test_bad_input_is_one_line_and_status_2(command, job_file, override, message):
    status, _, error = command("train", job_file, override)
    assert (status, error.count("\n")) == (2, 1)
    assert message in error


def test_check_prints_one_object_and_draws_samples(command, job_file):
    status, output, _ = command("check", job_file, "sampling.balance=equal", "evaluation.schedule.every=3", "--json")
    found = json.loads(output)
    assert (status, found["train"]["images"], found["eval_steps"]) == (0, 16, [3, 6, 8])
    assert sum(found["train"]["classes"].values()) == found["train"]["boxes"]
    assert found["train"]["sources"]["field"] == pytest.approx({"images": 4, "share": 0.25, "sampled_share": 0.5})
    assert Image.open(found["sheet"]).width > 1000
    assert "Ready to train" in command("check", job_file)[1]


@pytest.mark.parametrize(
    ("override", "kind"), [("data.train.0.images=.", "missing_image"), ("trianing.lr=1", "bad_input")]
)
def test_check_exits_2_where_training_could_not_start(command, job_file, override, kind):
    status, output, _ = command("check", job_file, override, "--json")
    assert status == 2
    assert kind in [problem["kind"] for problem in json.loads(output)["problems"]]


@pytest.mark.parametrize(
    ("folder", "preset"), [("bccd", "aligned"), ("chess", "aligned"), ("fruits_nuts", "mask_rcnn")]
)
def test_init_writes_a_job_that_trains(command, folder, preset, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert command("init", shared(folder))[0] == 0
    assert raydet.load_job("job.yaml").model.config == f"raydet/{preset}_r18"
    quick = [
        "model.weights=none",
        "training={steps: 1, batch_size: 2}",
        "data.limit=3",
        "scaling.workers=0",
        "wandb.mode=disabled",
    ]
    assert command("train", "job.yaml", *quick)[0] == 0
    assert "already exists" in command("init", shared(folder))[2]


@pytest.mark.parametrize("has_gpu", [False, True])
def test_init_tiles_large_images_of_small_objects_and_suits_the_machine(command, monkeypatch, has_gpu):
    monkeypatch.setattr("raydet.api.init.command.machine_has_gpu", lambda: has_gpu)
    cells = [("cell", (15 * number, 40, 12, 12)) for number in range(120)]
    write_coco("aerial/all.json", [cells] * 5, size=(2000, 3000))
    assert command("init", "aerial")[0] == 0
    job = raydet.load_job("job.yaml")
    assert 12 * job.model.overrides["INPUT.MIN_SIZE_TEST"] / job.tiling.size == 20
    assert job.data.background_images == "auto"
    assert job.model.config == f"raydet/aligned_{'large' if has_gpu else 'r18'}"
    assert ("mosaic" in [entry.target for entry in job.augment]) == has_gpu


def test_eval_of_a_moved_run_gives_the_scores_in_its_result(command, trained, shapes):
    shutil.copytree(trained.folder, "moved")
    best, final = (json.loads(command("eval", "moved", "--json", "--weights", which)[1]) for which in ("best", "final"))
    assert best["bbox/AP"] == trained.best.value
    assert final.items() <= trained.metrics.items()
    other = json.loads(
        command("eval", "moved", f"data.val=[{{path: {shapes}/field_val.json}}]", "--json", "--weights", "final")[1]
    )
    assert other["bbox/AP"] == trained.metrics["field/bbox/AP"]
    assert "all: AP50" in command("eval", "moved")[1]
    Path("moved/report.html").unlink()
    assert command("report", "moved")[1].strip() == str(Path("moved/report.html").absolute())
    assert Path(command("report", "moved", "--out", "page.html")[1].strip()).samefile("page.html")


@pytest.fixture
def predict(command, trained, shapes):
    """Predicts on a folder that has two images of one name. Returns the status, stderr and the detections."""
    Path("photos/more").mkdir(parents=True)
    for place in ("photos/a.png", "photos/more/a.png"):
        shutil.copy(shapes / "images/studio_train_000.png", place)

    def run():
        status, _, error = command("predict", trained.folder, "photos", "--threshold", "0.2")
        return status, error, json.loads(Path("predictions/detections.json").read_text())

    return run


def test_predict_writes_the_detections_above_the_threshold_with_their_class_names(predict):
    status, _, found = predict()
    names = {1: "circle", 2: "square", 3: "triangle", 4: "cross"}
    assert status == 0
    assert [item["category_name"] for item in found] == [names[item["category_id"]] for item in found]
    assert min(item["score"] for item in found) >= 0.2


def test_predict_keeps_two_images_of_one_name_apart(predict):
    _, _, found = predict()
    assert {item["image_id"] for item in found} == {0, 1}
    assert len(list(Path("predictions/images").rglob("*.jpg"))) == 2


def test_predict_names_what_it_cannot_read_and_still_writes_the_rest(predict):
    _, _, before = predict()
    Path("photos/broken.jpg").write_text("no image")
    status, error, found = predict()
    assert status == 2
    assert "broken.jpg" in error
    assert [item["bbox"] for item in found] == [item["bbox"] for item in before]


def test_a_loaded_model_takes_a_path_a_pil_image_or_a_bgr_array(trained, shapes):
    model, file = raydet.load_model(trained.folder), shapes / "images/studio_train_000.png"
    scores = [
        model(image)["instances"].scores for image in (file, Image.open(file), np.array(Image.open(file))[..., ::-1])
    ]
    assert len(scores[0])
    assert torch.equal(scores[0], scores[1])
    assert torch.equal(scores[0], scores[2])


@pytest.mark.parametrize(("gpus", "batch", "rate", "warm_up"), [(3, 9, 0.005625, 45), (16, 32, 0.02, 133)])
def test_init_writes_the_job_for_gpus_that_this_machine_lacks(command, shapes, gpus, batch, rate, warm_up):
    code, out, _ = command("init", shapes / "studio_train.json", "--gpus", gpus)
    assert (code, f"The job is for {gpus} GPUs." in out) == (0, True)
    job = raydet.load_job("job.yaml")
    assert (job.model.weights, job.training.batch_size, job.training.lr) == ("zoo", batch, rate)
    assert (job.training.steps, job.model.overrides["SOLVER.WARMUP_ITERS"]) == (400, warm_up)


@pytest.mark.parametrize(
    ("images", "gpus", "preset"), [(200, 0, "r18"), (20_000, 0, "nano"), (200, 1, "large"), (20_000, 8, "large")]
)
def test_init_chooses_a_preset_for_boxes_by_the_hardware_and_the_length_of_the_run(images, gpus, preset):
    box = {"bbox": [10, 10, 40, 40], "bbox_mode": 1, "category_id": 0}
    train = from_dicts([{"file_name": "a.jpg", "height": 480, "width": 640, "annotations": [box]}] * images)
    job = raydet.Job(**yaml.safe_load(choose(train, gpus)[0]))
    assert (job.model.config, job.model.weights, job.training.lr) == (f"raydet/aligned_{preset}", None, None)


@pytest.mark.parametrize(("name", "value"), [("WANDB_PROJECT", "lab/cells"), ("WANDB_MODE", "of")])
def test_a_variable_that_wandb_rejects_is_refused(command, job_file, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    code, _, error = command("train", job_file, "wandb={}")
    assert (code, error.startswith("error: wandb refuses")) == (2, True)


def test_overrides_may_come_from_a_generator(trained, shapes, tmp_path):
    run = shutil.copytree(trained.folder, tmp_path / "copy")
    overrides = [f"data.val=[{{path: {shapes}/field_val.json}}]"]
    assert raydet.evaluate(run, iter(overrides)) == raydet.evaluate(run, overrides) != raydet.evaluate(run)
