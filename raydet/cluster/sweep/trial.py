"""What Tune runs for each trial: a supervisor, which needs neither torch nor a CPU of its own."""

from typing import Any

import ray

from raydet.cluster.supervisor import Supervisor
from raydet.errors import RaydetError


def run_trial(config: dict[str, str], mailbox: Any) -> dict[str, Any]:
    ticket = ray.get(mailbox.exchange.remote(config["trial"], []))["ticket"]
    try:
        return {"ended_as": Supervisor(ticket).run(), "cause": ""}
    except RaydetError as error:
        return {"ended_as": "failed", "cause": str(error)}
    finally:
        ray.get(mailbox.put.remote(config["trial"], "ticket", None))  # frees the starting weights
