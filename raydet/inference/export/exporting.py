"""`raydet export`: a model file that needs neither raydet nor detectron2, and model.json beside it."""

import hashlib
import io
import json
import os
import timeit
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import nn

import raydet
from raydet.data.validation import ValSet
from raydet.evaluation.thresholds import DEFAULT_THRESHOLD
from raydet.inference import thresholds
from raydet.inference.export import export_check
from raydet.inference.export.export_check import Runner
from raydet.inference.export.graph import Graph
from raydet.inference.export.tiled_graph import Merge, Views, join_onnx, join_torchscript, merge_example
from raydet.inference.predictor import Predictor
from raydet.inference.sources import OpenedModel, Source, open_model
from raydet.job import jobfile
from raydet.job.schema import Model, Tiling
from raydet.reporting.run_settings import RunSettings
from raydet.reporting.summary import Summary, summarise, summarise_run
from raydet.store import documents
from raydet.store.outputs import Outputs
from raydet.utils import paths, private
from raydet.utils.errors import InputError, RaydetError, one_line

# 2 names the run and the model file, and a tiled model takes whole images. 3 has the run's summary.
FORMAT_VERSION = 3
_OPSET = 18  # the first with an antialiased Resize
_CPU = torch.device("cpu")


def export(run: Source, out: str, kind: str, which: str | None, say: Callable[[str], None]) -> str:
    """Writes the model as `onnx` or `torchscript`, once it has been seen to agree with the run. Returns its path."""
    if kind == "onnx" and not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("ONNX export needs onnx and onnxruntime: pip install 'raydet[export]'")
    name = "model.onnx" if kind == "onnx" else "model.ts"
    outputs = _output_folder(paths.join(os.getcwd(), out))
    outputs.require_free([name, "model.json"])
    opened, sets = _open(run, which, say)
    builder, predictor = opened.builder, Predictor(opened, _CPU)
    model = opened.for_prediction(_CPU, is_tuned=False)
    graph = Graph(model, opened.traits.tasks, builder.image_format, builder.scoring_augmentations())
    tiling = opened.job.tiling
    examples = export_check.examples(sets)
    with _naming_the_fault(graph, kind), private.traceable_heads():
        if tiling:
            content = _trace_tiled(graph, examples[0], kind, tiling, predictor.max_detections)
        else:
            content = _trace(graph, examples[0], kind)
        runner = _onnx_runner(content) if kind == "onnx" else _torchscript_runner(content, graph.names)
        export_check.require_same_detections(runner, predictor, examples)
    measured = export_check.require_same_scores(runner, predictor, opened.scoring_rules, sets, say)
    latency = np.median(timeit.repeat(lambda: runner(examples[0]), number=1, repeat=5))
    say(f"One image of {examples[0].shape[1]}x{examples[0].shape[0]} takes {1000 * latency:.0f} ms on this CPU.")

    best = thresholds.best_thresholds(run, which, opened) if sets else thresholds.stored_thresholds(opened, True) or {}
    data_metadata = builder.data_metadata
    about = {
        "format": kind,
        "file": name,
        "sha256": hashlib.sha256(content).hexdigest(),
        "raydet": raydet.__version__,
        "run": opened.job.name,
        "run_id": opened.run and opened.run.record.id,
        "step": opened.about.get("step", 0),
        "outputs": graph.names,
        "classes": data_metadata.classes,
        "class_ids": data_metadata.class_ids,
        "thresholds": [best.get(label, DEFAULT_THRESHOLD) for label in data_metadata.classes],
        "pixel_range": data_metadata.pixel_range,
        "keypoint_names": data_metadata.metadata.get("keypoint_names"),
        "tiling": None,  # format 1 left the cutting of a tiled run's images to the caller, and said so here
        "scores": measured,
        **_summary(opened, which),
    }
    # model.json goes first and comes last, so it never stands beside another model.
    outputs.remove_earlier()
    with outputs.writing(["model.json", name]):
        paths.write_bytes(outputs.path(name), content)
        documents.write(outputs.path("model.json"), FORMAT_VERSION, about)
    return outputs.path(name)


def _summary(opened: OpenedModel, which: str | None) -> Summary:
    """What the run's report begins with. A weights file alone has its model, its training data and its best score."""
    run = opened.run
    if run and not run.weights_file:
        return summarise_run(run.place, opened.about["step"], which)
    settings = RunSettings.of(opened.job, opened.builder)
    if run:  # opening it has put another name in the place of its config's
        if "run" in opened.about:
            model = Model(**json.loads(opened.about["run"])["job.yaml"]["model"])
        else:
            model = jobfile.load_job(paths.join(run.place, "job.yaml")).model
        settings = replace(settings, job=opened.job.model_copy(update={"model": model}))
    best = opened.about.get("best")
    scores = {"val": {best["metric"]: best["value"]}} if best else {}
    return summarise(settings, run.record if run else None, counts={}, scores=scores)


def _output_folder(folder: str) -> Outputs:
    """An export of format 1 has no list of its files, but its model.json says that it is raydet's."""
    outputs = Outputs(folder, "export")
    with suppress(InputError):  # it is not ours
        about = documents.read(outputs.path("model.json"), FORMAT_VERSION) or {}
        if "raydet" in about and "sha256" not in about:
            outputs.adopt(["model.json", "model.onnx" if about.get("format") == "onnx" else "model.ts"])
    return outputs


def _open(run: Source, which: str | None, say: Callable[[str], None]) -> tuple[OpenedModel, tuple[ValSet, ...]]:
    try:
        opened = open_model(run, which, say, for_scoring=True)
    except InputError as error:
        opened = open_model(run, which, say)
        has_stored = thresholds.stored_thresholds(opened, of_any_step=True)
        source = "those that the run has stored" if has_stored else DEFAULT_THRESHOLD
        say(f"The export is checked on drawn images only, and its thresholds are {source}, because: {error}")
        return opened, ()
    return opened, opened.datasets.val if opened.datasets else ()


def _trace(graph: Graph, example: np.ndarray, kind: str) -> bytes:
    image = torch.from_numpy(example)
    if kind == "torchscript":
        return _saved(_traced(graph, (image,)))
    return _as_onnx(graph, {"image": image}, graph.names)


def _trace_tiled(graph: Graph, example: np.ndarray, kind: str, tiling: Tiling, most: int) -> bytes:
    image, tile = torch.from_numpy(example), torch.from_numpy(example[: tiling.size, : tiling.size].copy())
    with torch.no_grad():
        outputs = list(graph(tile))
    views, merge, found = Views(tiling), Merge(graph.names, most), merge_example(outputs)
    if kind == "torchscript":
        parts = _traced(views, (image,)), _traced(graph, (tile,)), _traced(merge, found)
        return _saved(join_torchscript(*parts, len(outputs)))
    inputs = dict(zip(["views", "view_of", *(f"each_{name}" for name in graph.names)], found, strict=True))
    return join_onnx(
        _as_onnx(views, {"image": image}, ["views"]),
        _as_onnx(graph, {"image": tile}, graph.names),
        _as_onnx(merge, inputs, graph.names),
        outputs,
    )


def _traced(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Any:
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # the checks that follow find what matters
        return torch.jit.trace(module, inputs, check_trace=False)


def _saved(module: Any) -> bytes:
    file = io.BytesIO()
    torch.jit.save(module, file)
    return file.getvalue()


def _as_onnx(module: nn.Module, inputs: dict[str, torch.Tensor], outputs: list[str]) -> bytes:
    """An image may have any size, and everything else any length."""
    axes = {name: {0: f"{name}_rows"} for name in inputs} | {name: {0: "detections"} for name in outputs}
    if "image" in inputs:
        axes["image"] = {0: "height", 1: "width"}
    names = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes}
    file = io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        # The newer exporter cannot follow shapes that depend on the data, as those after NMS do.
        torch.onnx.export(module, tuple(inputs.values()), file, opset_version=_OPSET, dynamo=False, **names)  # type: ignore[arg-type]
    return file.getvalue()


def _onnx_runner(content: bytes) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda image: dict(zip(names, session.run(None, {"image": image}), strict=True))


def _torchscript_runner(content: bytes, names: list[str]) -> Runner:
    model = torch.no_grad()(torch.jit.load(io.BytesIO(content)).forward)
    return lambda image: {name: own.numpy() for name, own in zip(names, model(torch.from_numpy(image)), strict=True)}


@contextmanager
def _naming_the_fault(graph: nn.Module, kind: str) -> Iterator[None]:
    """Says which module was running, if the trace failed. The exporter's and the runtime's errors name an operator."""
    running: list[str] = []
    for name, module in list(graph.named_modules())[1:]:
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(lambda own, _, name=name: running.append(f"{name} ({type(own).__name__})"))  # type: ignore[misc]
            module.register_forward_hook(lambda *_: running.__delitem__(-1))
    try:
        yield
    except RaydetError:
        raise
    except Exception as error:  # torch and onnxruntime share no base class
        where = f" in {running[-1]}" if running else ""
        other = " Try --format torchscript." * (kind == "onnx")
        raise RaydetError(f"Export fails{where}, so nothing is written: {one_line(error):.600}{other}") from error
