"""`raydet export`: a model file that needs neither raydet nor detectron2, and model.json beside it."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

import raydet
from raydet.data.datasets import ValSet
from raydet.inference import export_check, thresholds
from raydet.inference.export_check import Runner
from raydet.inference.graph import Graph
from raydet.inference.predictor import Predictor
from raydet.inference.sources import OpenedModel, Source, open_model
from raydet.model.build import build_model
from raydet.model.state import load_weights
from raydet.store import documents
from raydet.store.weights import deserialise
from raydet.utils import paths, private
from raydet.utils.errors import InputError, RaydetError, one_line

FORMAT_VERSION = 1
_OPSET = 18  # the first with an antialiased Resize
_CPU = torch.device("cpu")


def export(run: Source, out: str, kind: str, which: str | None, say: Callable[[str], None]) -> str:
    """Writes the model as `onnx` or `torchscript`, once it has been seen to agree with the run. Returns its path."""
    if kind == "onnx":
        _require_onnx()
    opened, sets = _open(run, which, say)
    recipe = opened.recipe
    if tiling := recipe.job.tiling:
        say(
            f"The run uses tiling, and the exported model is for one tile of {tiling.size} pixels. Cut images up first."
        )
        recipe.job = recipe.job.model_copy(update={"tiling": None})
    predictor = Predictor(opened, _CPU)
    model = build_model(recipe, _CPU)  # untuned: a runtime has its own ways to be fast
    load_weights(model, deserialise(opened.weights))
    graph = Graph(model, recipe)
    examples = export_check.examples(sets, tiling.size if tiling else None)
    with _naming_the_fault(graph, kind), private.cascade_without_gradient_scaling():
        content = _trace(graph, examples[0], kind)
        runner = _onnx_runner(content) if kind == "onnx" else _torchscript_runner(content, graph.names)
        export_check.require_same_detections(runner, predictor, examples)
    measured = export_check.require_same_scores(runner, predictor, recipe, () if tiling else sets, say)
    latency = export_check.latency(runner, examples[0])
    say(f"One image of {examples[0].shape[1]}x{examples[0].shape[0]} takes {1000 * latency:.0f} ms on this CPU.")

    best, data_metadata = thresholds.best_thresholds(run, which) if sets else {}, recipe.data_metadata
    about = {
        "format": kind,
        "raydet": raydet.__version__,
        "outputs": graph.names,
        "classes": data_metadata.classes,
        "class_ids": data_metadata.class_ids,
        "thresholds": [best.get(name, thresholds.DEFAULT) for name in data_metadata.classes],
        "pixel_range": data_metadata.pixel_range,
        "keypoint_names": data_metadata.metadata.get("keypoint_names"),
        "tiling": tiling and tiling.model_dump(),
        "scores": measured,
    }
    file = paths.join(out, "model.onnx" if kind == "onnx" else "model.ts")
    paths.write_bytes(file, content)
    documents.write(paths.join(out, "model.json"), FORMAT_VERSION, about)
    return file


def _require_onnx() -> None:
    try:
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
    except ImportError:
        raise InputError("ONNX export needs onnx and onnxruntime: pip install 'raydet[export]'") from None


def _open(run: Source, which: str | None, say: Callable[[str], None]) -> tuple[OpenedModel, tuple[ValSet, ...]]:
    try:
        opened = open_model(run, which, say, for_scoring=True)
    except InputError as error:
        opened = open_model(run, which, say)
        say(
            f"The export is checked on drawn images only, and its thresholds are {thresholds.DEFAULT}, because: {error}"
        )
        return opened, ()
    return opened, opened.datasets.val if opened.datasets else ()


def _trace(graph: Graph, example: np.ndarray, kind: str) -> bytes:
    file, image = io.BytesIO(), torch.from_numpy(example)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # the checks that follow find what matters
        if kind == "torchscript":
            torch.jit.save(torch.jit.trace(graph, image, check_trace=False), file)
            return file.getvalue()
        axes = {"image": {0: "height", 1: "width"}} | {name: {0: "detections"} for name in graph.names}
        names = {"input_names": ["image"], "output_names": graph.names, "dynamic_axes": axes}
        # The newer exporter cannot follow shapes that depend on the data, as those after NMS do.
        torch.onnx.export(graph, (image,), file, opset_version=_OPSET, dynamo=False, **names)  # type: ignore[arg-type]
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
