"""Notes when rank 0 has done each step, and what the processes around the workers use meanwhile."""

import time
from pathlib import Path

import psutil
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


class Bystanders(HookBase):
    """Writes how many cores were kept busy between two steps by the children of `parent`, less workers and loaders."""

    def __init__(self, file, parent, first, last):
        self._file, self._parent, self._first, self._last = file, parent, first, last

    def after_step(self):
        step = self.trainer.iter + 1
        if comm.is_main_process() and step == self._first:
            title, family = psutil.Process().cmdline(), psutil.Process(self._parent).children(recursive=True)
            self._others = [process for process in family if process.is_running() and process.cmdline() != title]
            for process in self._others:
                process.cpu_percent()  # starts its clock
        if comm.is_main_process() and step == self._last:
            percent = sum(process.cpu_percent() for process in self._others if process.is_running())
            Path(self._file).write_text(str(percent / 100))


class CpuClock(HookBase):
    """Writes the CPU seconds of all steps, with loading. The last ends in scoring, so it counts as a mean one."""

    def __init__(self, file):
        self._file = file

    def before_step(self):
        steps = self.trainer.max_iter
        if self.trainer.iter == 0:
            self._start = time.process_time()
        if self.trainer.iter == steps - 1:
            Path(self._file).write_text(str((time.process_time() - self._start) * steps / (steps - 1)))
