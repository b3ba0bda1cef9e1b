"""Finds room for a job's workers."""

from collections.abc import Iterator
from contextlib import contextmanager

from raydet.cluster import connect
from raydet.cluster.capacity import Capacity, place
from raydet.job.schema import Job


@contextmanager
def capacity_for(job: Job) -> Iterator[Capacity]:
    """Connects to Ray, unless the job needs none, and yields what its workers can be placed on."""
    if job.scaling.workers == 0:
        yield Capacity.of_this_machine()
        return
    if connect.will_be_local():
        place(job, Capacity.of_this_machine())  # a refusal need not wait for Ray to start
    with connect.connected():
        yield Capacity.of_the_cluster()
