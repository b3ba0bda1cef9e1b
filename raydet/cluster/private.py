"""Every use of a name that Ray does not promise to keep."""

import ray
from ray._private.state import state
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

# TorchTrainer's parent. Unlike TorchTrainer, it does not make Ray Train's controller spend seconds importing torch.
__all__ = ["DataParallelTrainer", "cluster_can_grow", "time_attribute"]


def cluster_can_grow() -> bool:
    """Whether an autoscaler may add nodes."""
    most, present = state.get_max_resources_from_cluster_config() or {}, ray.cluster_resources()
    return any(most.get(name, 0) > present.get(name, 0) for name in ("CPU", "GPU"))


def time_attribute(scheduler: object) -> str | None:
    """What a Tune scheduler counts progress in."""
    return getattr(scheduler, "_time_attr", None)
