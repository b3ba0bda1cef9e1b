"""Notes when rank 0 has done each step."""

import time

from detectron2.engine import HookBase
from detectron2.utils import comm


def note(file, step):
    with open(file, "a") as log:
        print(step, time.time(), file=log)


class Clock(HookBase):
    def __init__(self, file):
        self._file = file

    def after_step(self):
        if comm.is_main_process():
            note(self._file, self.trainer.iter + 1)
