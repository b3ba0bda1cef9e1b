"""Every use of a name that Ray does not promise to keep."""

import copy
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil
import ray

from raydet.utils import yamlio
from raydet.utils.errors import private_names_of

with private_names_of("ray"):
    from ray._private import ray_constants
    from ray._private.state import state
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
    from ray.train.v2._internal.execution.checkpoint.checkpoint_manager import CheckpointManager
    from ray.train.v2.api.callback import UserCallback
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

# TorchTrainer's parent. Unlike TorchTrainer, it does not make Ray Train's controller spend seconds importing torch.
__all__ = [
    "DataParallelTrainer",
    "WithoutCheckpointIndex",
    "end_hyperband_round",
    "end_pbt_round",
    "first_points",
    "found_no_room",
    "has_first_scores",
    "has_run",
    "mutated_keys",
    "new_trial",
    "rank_by_default",
    "read_environment_again",
    "set_first_points",
    "startable_nodes",
    "time_attribute",
]


class WithoutCheckpointIndex(UserCallback):
    """Keeps Ray Train's controller from storing its index of checkpoints, which raydet never reads.

    The controller would write it after every report, and end the run if the storage failed just then.
    """

    def __reduce__(self) -> Any:
        return _switch_the_index_off, ()  # runs in the controller's process, before its first report


def _switch_the_index_off() -> WithoutCheckpointIndex:
    CheckpointManager._write_state_to_storage = lambda self: None  # type: ignore[method-assign]
    return WithoutCheckpointIndex()


def found_no_room(error: Exception) -> bool:
    """Whether Ray Train gave up because it could not place the workers in time."""
    return isinstance(getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError)


@private_names_of("ray")
def read_environment_again() -> None:
    """Ray reads these two variables as it is imported, which a user's program may have done before ours were set."""
    for constant, variable in (
        ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"),
        ("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"),
    ):
        if variable in os.environ:
            setattr(ray_constants, constant, ray_constants.env_bool(variable, True))


@private_names_of("ray")
def startable_nodes() -> list[tuple[dict[str, float], int]]:
    """The resources of each node type that an autoscaler may start, and the most nodes of that type."""
    if (config := state.get_cluster_config()) and (groups := config.node_group_configs):
        return [(dict(group.resources), group.max_count if group.max_count >= 0 else 1000) for group in groups]
    # Ray's own autoscaler tells the cluster nothing of its node types. Its file is on the head, where jobs run.
    ours = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    for process in psutil.process_iter(["cmdline"]):
        arguments = process.info["cmdline"] or []
        files = [word.partition("=")[2] for word in arguments if word.startswith("--autoscaling-config=")]
        if files and ours in arguments:
            file = Path(process.cwd(), Path(files[0]).expanduser())
            cluster = yamlio.parse(file.read_text(), str(file))
            most = cluster.get("max_workers", 1000)
            types = cluster.get("available_node_types", {}).values()
            return [(kind.get("resources", {}), min(kind.get("max_workers", most), most)) for kind in types]
    return []


def time_attribute(scheduler: object) -> str | None:
    """What a Tune scheduler counts progress in."""
    return getattr(scheduler, "_time_attr", None)


@private_names_of("ray")
def end_pbt_round(scheduler: Any) -> None:
    """Lets the trials of a synchronous `PopulationBasedTraining` train on to its next comparison."""
    scheduler._next_perturbation_sync += scheduler._perturbation_interval


@private_names_of("ray")
def end_hyperband_round(scheduler: Any, controller: Any) -> None:
    """Has a `HyperBandScheduler` halve each bracket whose trials all wait for it."""
    for band in scheduler._hyperbands:
        for bracket in band:
            if bracket and any(trial.status == "PAUSED" for trial in bracket.current_trials()):
                scheduler._process_bracket(controller, bracket)


def mutated_keys(scheduler: object) -> list[str]:
    """The keys that a `PopulationBasedTraining` or a `PB2` changes. Other schedulers have none."""
    return list(getattr(scheduler, "_hyperparam_mutations", ()))


def first_points(searcher: object) -> list[Any]:
    """The `points_to_evaluate` of one of Tune's searchers."""
    points = getattr(searcher, "_points_to_evaluate", None)
    return list(points) if isinstance(points, Iterable) else []  # HyperOpt keeps only a count, once it has a space


def set_first_points(searcher: Any, points: list[dict[str, Any]]) -> None:
    """Replaces `points_to_evaluate`, in a searcher that has no space yet."""
    searcher._points_to_evaluate = points


def has_first_scores(searcher: object) -> bool:
    """Whether a searcher has `evaluated_rewards`. It then learns from its first points, and does not propose them."""
    return bool(getattr(searcher, "_evaluated_rewards", None))


@private_names_of("ray")
def new_trial(experiment: Any, trial_id: str, config: dict[str, Any], is_paused: bool) -> Any:
    """One of Tune's trials, as its own search algorithms make them."""
    from ray.tune.experiment.config_parser import _create_trial_from_spec, _make_parser

    spec = copy.deepcopy(experiment.spec) | {"config": copy.deepcopy(config)}
    trial = _create_trial_from_spec(
        spec, _make_parser(), trial_id=trial_id, evaluated_params=config, experiment_tag=trial_id
    )
    if is_paused:
        trial.set_status("PAUSED")
    return trial


@private_names_of("ray")
def has_run(trial: Any) -> bool:
    """Whether one of Tune's trials has ever been started."""
    return trial.run_metadata.start_time is not None


@private_names_of("ray")
def rank_by_default(results: Any, metric: str, mode: str) -> None:
    """For `get_best_result()`. Given to the `Tuner`, they would be refused by a scheduler that has its own."""
    results._experiment_analysis.default_metric, results._experiment_analysis.default_mode = metric, mode


def mode_of(listener: Any) -> str | None:
    """`max` or `min`, if a scheduler or a searcher was given one. Only searchers show it."""
    return getattr(listener, "_mode", None)
