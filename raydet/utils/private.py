"""Every use of a private name of detectron2, torch or wandb, so that an upgrade has one place to look."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module, resources
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from raydet.utils.errors import private_names_of

LAZY_CONFIG_MODULES = "detectron2._cfg_loader"  # how the names of the files that a LazyConfig imports begin
# Source code that reaches into a trainer's loader, as to change its mapper.
REACHES_INTO_THE_LOADER = re.compile(
    r"\.data_loader\.(dataset|sampler|batch_sampler)|len\(self\.(\w*trainer\.)*data_loader"
    r"|trainer\.(_data_loader_iter|data_loader) = |reset_data_loader"
)


def set_local_process_group(group: Any) -> None:
    """`comm.get_local_rank()` needs this. The git main's public way assumes equally many workers on each node."""
    comm._LOCAL_PROCESS_GROUP = group


@contextmanager
def as_the_world(group: Any) -> Iterator[None]:
    """In the block, `group` is the default process group, which a collective goes to unless it names another.

    detectron2's `NaiveSyncBatchNorm` still counts the real ranks, or it would take a path that needs less memory.
    """
    world = torch.distributed.group.WORLD
    ranks = comm.get_world_size()
    with mock.patch("detectron2.layers.batch_norm.comm", SimpleNamespace(get_world_size=lambda: ranks)):
        torch.distributed.group.WORLD = group
        try:
            yield
        finally:
            torch.distributed.group.WORLD = world


@private_names_of("detectron2")
def take_images(storage: EventStorage) -> list[tuple[str, Any, int]]:
    """The (name, RGB image with channels first, iteration) of each `put_image` since the last call."""
    images = list(storage._vis_data)
    storage.clear_images()
    return images


@private_names_of("torch")
def cpu_has_bf16() -> bool:
    """In hardware: torch also emulates bf16, many times slower than fp32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def mappers_in(dataset: Any) -> list[Any]:
    """The function that one of detectron2's `MapDataset`s applies, or nothing for another kind of dataset."""
    function = getattr(dataset, "_map_func", None)
    return [] if function is None else [getattr(function, "_obj", function)]


def inner_dataset(wrapper: Any) -> Any:
    """What a loader, or one of detectron2's wrappers, draws from. None for the innermost."""
    return getattr(wrapper, "dataset", getattr(wrapper, "_dataset", None))


def hooks_of(trainer: Any) -> list[Any]:
    """The very list that one of detectron2's trainers calls."""
    return getattr(trainer, "_hooks", [])


@contextmanager
def with_hooks(trainer: Any, hooks: list[Any]) -> Iterator[None]:
    """For the block, one of detectron2's trainers has only these."""
    with mock.patch.object(trainer, "_hooks", hooks, create=True):
        yield


def inner_trainer(trainer: Any) -> Any:
    """The `SimpleTrainer` to which a `DefaultTrainer` hands its step. Any other trainer is its own."""
    return getattr(trainer, "_trainer", trainer)


def eval_function(hook: Any) -> Any:
    """What an `EvalHook`, or a project's copy of it, calls. None for another hook."""
    return getattr(hook, "_func", None)


def metric_of_best_checkpointer(hook: Any) -> tuple[str, str] | None:
    """Its metric and its mode. None for another hook."""
    if not hasattr(hook, "_val_metric"):
        return None
    return hook._val_metric, "max" if hook._compare(1, 0) else "min"


def set_eval_results(trainer: Any, results: dict[str, Any]) -> None:
    """Where a `DefaultTrainer` keeps its latest scores."""
    trainer._last_eval_results = results


@contextmanager
def samplers_shuffled_by(offset: int) -> Iterator[None]:
    """detectron2's samplers that are made in the block draw the same images in another order."""

    def set_attribute(sampler: Any, name: str, value: Any) -> None:
        object.__setattr__(sampler, name, value + offset if name == "_seed" and type(value) is int else value)

    with mock.patch.object(torch.utils.data.Sampler, "__setattr__", set_attribute):
        yield


@contextmanager
def ddp_made_with(**settings: Any) -> Iterator[None]:
    """In the block, these arguments of `DistributedDataParallel` take the place of its caller's."""
    kind = torch.nn.parallel.DistributedDataParallel
    init = kind.__init__

    def init_with_settings(ddp: Any, module: torch.nn.Module, *devices: Any, **arguments: Any) -> None:
        init(ddp, module, **arguments | settings)
        # Copies of an early `DefaultTrainer` call this, which torch has dropped. All our ranks load the same weights.
        ddp._sync_params_and_buffers = lambda: None

    with mock.patch.object(kind, "__init__", init_with_settings):
        yield


@private_names_of("detectron2")
def shuffles(sampler: Any) -> bool:
    """Whether one of detectron2's training samplers does."""
    return bool(sampler._shuffle)


@private_names_of("detectron2")
def draws_per_pass(sampler: Any, count: int) -> np.ndarray:
    """How often one of detectron2's training samplers draws each of `count` records."""
    draws = np.zeros(count)
    if hasattr(sampler, "_int_part"):
        factors = (sampler._int_part + sampler._frac_part).numpy()[:count]
        draws[: len(factors)] = factors
    elif hasattr(sampler, "_indexes_subset"):
        chosen = sampler._indexes_subset.numpy()
        draws[chosen[chosen < count]] = 1
    else:
        draws[: getattr(sampler, "_size", count)] = 1
    return draws


@contextmanager
def box_count_times(factor: float, loss_module: Any) -> Iterator[None]:
    """For the block, the criteria in one of transformers' loss modules divide by a multiple of their count of boxes."""

    def scaled(get_loss: Any) -> Any:
        def call(criterion: Any, loss: str, outputs: Any, targets: Any, indices: Any, num_boxes: Any) -> Any:
            return get_loss(criterion, loss, outputs, targets, indices, num_boxes * factor)

        return call

    classes = [value for value in vars(loss_module).values() if isinstance(value, type)] if factor != 1 else []
    criteria: set[Any] = {base for kind in classes for base in kind.__mro__ if "get_loss" in vars(base)}
    with ExitStack() as stack:
        for kind in criteria:
            stack.callback(setattr, kind, "get_loss", kind.get_loss)
            kind.get_loss = scaled(kind.get_loss)
        yield


@contextmanager
def without_running_count(module: Any) -> Iterator[None]:
    """For the block, a dense detector divides its losses by the batch's own positives, not by their moving average."""
    with ExitStack() as stack:
        if hasattr(module, "_ema_update"):
            update = module._ema_update
            module._ema_update = lambda name, value, initial, momentum=0: update(name, value, initial, 0)
            stack.callback(delattr, module, "_ema_update")
        if hasattr(module, "loss_normalizer_momentum"):  # as in projects that copied an older RetinaNet
            stack.callback(setattr, module, "loss_normalizer_momentum", module.loss_normalizer_momentum)
            module.loss_normalizer_momentum = 0
        yield


@private_names_of("wandb")
def wandb_host() -> str:
    """The server in wandb's settings. The public `wandb.setup` would also start a service process."""
    from wandb.sdk import wandb_setup

    return str(wandb_setup.singleton().settings.base_url)


@private_names_of("wandb")
def apply_wandb_variables(settings: Any) -> None:
    """As `wandb.init` does. A malformed key is left out, since with that a run still logs offline."""
    settings.update_from_env_vars({name: value for name, value in os.environ.items() if name != "WANDB_API_KEY"})


@private_names_of("wandb")
def wandb_login(host: str) -> str | None:
    """The API key that wandb has for a server. The public `wandb.login` would also rewrite the user's settings."""
    from wandb.errors import Error
    from wandb.sdk.lib import wbauth

    try:
        login = wbauth.authenticate_session(host=host, source="raydet", prompt=False, update_session=False)
    except Error:  # a malformed key
        return None
    return getattr(login, "api_key", None)


@private_names_of("torch")
def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


@private_names_of("torch")
def copies_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """On a GPU, in a few launches for all of them."""
    return list(torch._foreach_mul(tensors, 1)) if tensors else []


@private_names_of("detectron2")
def running_count(model: Any, count: torch.Tensor, at_first: float, momentum: float) -> torch.Tensor:
    """Updates and returns a dense detector's moving average of positives."""
    return model._ema_update("loss_normalizer", count, at_first, momentum)  # type: ignore[no-any-return]


@private_names_of("torch")
def allow_recompiles(shapes: int) -> None:
    """torch's own limit is 8, after which it runs a function uncompiled."""
    import torch._dynamo

    torch._dynamo.config.recompile_limit = max(shapes, torch._dynamo.config.recompile_limit)


def detectron2_is_compiled() -> bool:
    """Its git main also runs unbuilt, and `raydet setup` leaves a Python file in that part's place."""
    spec = find_spec("detectron2._C")
    return spec is not None and not str(spec.origin).endswith(".py")


def detectron2_has_cuda() -> bool:
    return detectron2_is_compiled() and bool(import_module("detectron2._C").has_cuda())


def import_model_zoo() -> ModuleType:
    """`detectron2.model_zoo`, which imports `pkg_resources` for one function. setuptools has dropped that module."""
    stand_in = ModuleType("pkg_resources")
    vars(stand_in)["resource_filename"] = lambda package, name: str(resources.files(package) / name)
    sys.modules.setdefault("pkg_resources", stand_in)
    try:
        return import_module("detectron2.model_zoo")
    finally:
        if sys.modules["pkg_resources"] is stand_in:
            del sys.modules["pkg_resources"]


@contextmanager
def traceable_layers() -> Iterator[None]:
    """For the block, detectron2's box heads and timm's ViTs can be traced."""
    from detectron2.modeling.roi_heads import cascade_rcnn, fast_rcnn

    with ExitStack() as stack:
        # Cascade R-CNN scales gradients in a Python function, which no exported file can hold.
        stack.enter_context(mock.patch.object(cascade_rcnn._ScaleGradient, "apply", lambda features, scale: features))
        for module in (fast_rcnn, cascade_rcnn):  # Python's `len` would freeze the number of proposals
            stack.enter_context(mock.patch.object(module, "len", lambda items: items.__len__(), create=True))
        # Or an example of the pretrained size would leave the resizing of position embeddings out of the trace.
        stack.enter_context(mock.patch("timm.layers.pos_embed.is_exporting", lambda: True, create=True))
        yield


def evaluators_in(evaluator: Any) -> list[Any]:
    """Those that a `DatasetEvaluators` holds, at any depth, or else the evaluator itself."""
    from detectron2.evaluation import DatasetEvaluators

    if not isinstance(evaluator, DatasetEvaluators):
        return [evaluator]
    return [part for inner in evaluator._evaluators for part in evaluators_in(inner)]
