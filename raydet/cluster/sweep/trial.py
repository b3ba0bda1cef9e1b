"""What Tune runs for each trial: a supervisor, which needs neither torch nor a CPU of its own."""

from typing import Any

import ray
from ray.tune import Trainable

from raydet.cluster.crew import Crew
from raydet.cluster.supervisor import Supervisor
from raydet.utils.errors import RaydetError


class TrialRunner(Trainable):
    """A trial is one step. Tune gives the actor another trial, and so its workers are there for that one."""

    def setup(self, config: dict[str, str], mailbox: Any = None) -> None:
        self._mailbox = mailbox
        self._crew: Crew | None = None

    def step(self) -> dict[str, Any]:
        name = self.config["trial"]
        supervisor = Supervisor(ray.get(self._mailbox.get.remote(name, "ticket")), self._crew)
        try:
            return {"done": True, "ended_as": supervisor.run(), "cause": ""}
        except RaydetError as error:
            return {"done": True, "ended_as": "failed", "cause": str(error)}
        finally:
            self._crew = supervisor.crew
            ray.get(self._mailbox.put.remote(name, "ticket", None))  # frees the starting weights

    def reset_config(self, new_config: dict[str, str]) -> bool:
        return True

    def cleanup(self) -> None:
        if self._crew:
            self._crew.dismiss()
