"""Turns planned batches into model inputs, in loader processes or in this one."""

import copy
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from detectron2.data.detection_utils import SizeMismatchError
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch.utils.data import DataLoader, Dataset

from raydet.data import sampling
from raydet.data.images import read_image
from raydet.data.plan import BatchPlan, share_out
from raydet.data.readers.catalog import from_dicts
from raydet.data.records import Records
from raydet.data.resize import letterbox
from raydet.job.schema import Balance
from raydet.utils import paths
from raydet.utils.errors import InputError
from raydet.utils.seeds import seeded

Sample = dict[str, Any]
Mapper = Callable[[Sample], Sample]
AnyDataset = Records | Sequence[Sample]
_DOWNLOAD_AHEAD = 8  # batches


@dataclass(frozen=True)
class Request:
    """All that a loader process needs to make one batch. The size travels here, so it cannot arrive late."""

    images: Sequence[int]
    seeds: Sequence[int]
    size: tuple[int, int] | None = None


class _Batches(Dataset[Any]):
    def __init__(self, dataset: AnyDataset, mapper: Mapper, ignore_label: int) -> None:
        self._dataset, self._mapper, self._ignore_label = dataset, mapper, ignore_label

    def __getitem__(self, request: Request) -> list[Sample] | InputError:
        try:
            return [self._map(*pair, request.size) for pair in zip(request.images, request.seeds, strict=True)]
        except InputError as error:
            return error  # raised here, torch would bury its message in a traceback

    def _map(self, index: int, seed: int, size: tuple[int, int] | None) -> Sample:
        record = self._dataset[index] if isinstance(self._dataset, Records) else copy.deepcopy(self._dataset[index])
        file, recorded = record.get("file_name", ""), (record.get("height", 0), record.get("width", 0))
        at_size = getattr(self._mapper, "at_size", None)
        try:
            with seeded(seed):
                sample = at_size(record, size) if at_size else self._mapper(record)
        except (OSError, SizeMismatchError):
            read_image(file, recorded if all(recorded) else None)  # names the fault, if it is the image's
            raise
        if sample is None:
            raise InputError(f"The mapper returned None for {file}. Remove such images from the dataset instead.")
        return letterbox(sample, size, self._ignore_label) if size else sample


def _as_is(batch: Any) -> Any:
    return batch


def load_batches(
    dataset: AnyDataset, mapper: Mapper, requests: Iterable[Request], processes: int = 0, ignore_label: int = 255
) -> Iterator[list[Sample]]:
    """Starts loading at once, and leaves the global random generators alone."""
    loader = DataLoader(
        _Batches(dataset, mapper, ignore_label),
        batch_size=None,
        sampler=_downloaded(dataset, requests) if isinstance(dataset, Records) else requests,
        collate_fn=_as_is,
        num_workers=processes,
        generator=torch.Generator(),
        pin_memory=torch.cuda.is_initialized(),
        # Only forked processes go on sharing the records' memory.
        multiprocessing_context="fork" if processes and sys.platform == "linux" else None,
    )
    return map(_raise_errors, iter(loader))


def _raise_errors(batch: list[Sample] | InputError) -> list[Sample]:
    if isinstance(batch, InputError):
        raise batch
    return batch


def _downloaded(records: Records, requests: Iterable[Request]) -> Iterator[Request]:
    """Passes each request on once its remote images are in this node's cache.

    This runs in the parent, because pyarrow's S3 client does not survive a fork.
    """
    waiting: deque[tuple[Request, list[Future[str]]]] = deque()

    def oldest() -> Request:
        request, downloads = waiting.popleft()
        for download in downloads:
            download.result()
        return request

    with ThreadPoolExecutor(16) as pool:
        for request in requests:
            remote = filter(paths.is_remote, map(records.file, request.images))
            waiting.append((request, [pool.submit(paths.local_copy, file) for file in remote]))
            if len(waiting) > _DOWNLOAD_AHEAD:
                yield oldest()
        while waiting:
            yield oldest()


class TrainLoader:
    """This rank's share of every global batch, without end.

    `dataset` holds detectron2 dataset dicts; `balance` reads each one's `source`. Iteration starts at the step that
    detectron2's `EventStorage` has reached, so a resumed trainer continues the same sequence of batches.
    """

    def __init__(
        self,
        dataset: AnyDataset,
        mapper: Mapper,
        batch_size: int,
        *,
        repeat_threshold: float = 0,
        balance: Balance = False,
        aspect_ratio_grouping: bool = True,
        seed: int = 0,
        num_workers: int = 0,
        ignore_label: int = 255,
    ) -> None:
        records = dataset if isinstance(dataset, Records) else from_dicts(dataset)
        if not len(records):
            raise InputError("The training set is empty.")
        height, width = records.images.size.T
        weights = sampling.image_weights(records, repeat_threshold, balance)
        self.plan = BatchPlan(weights, batch_size, seed, width > height if aspect_ratio_grouping else None)
        self._dataset, self._mapper, self._processes, self._ignore_label = dataset, mapper, num_workers, ignore_label
        self._sizes: np.ndarray | None = None
        self._interval = 1
        self.limit_forward_pass(batch_size)

    def limit_forward_pass(self, largest: int) -> None:
        """Cuts this rank's share into `pieces` of at most `largest` images. A batch lists them one after another."""
        self.pieces = share_out(self.plan.batch_size, comm.get_rank(), comm.get_world_size(), largest)

    def use_sizes(self, sizes: np.ndarray, interval: int) -> None:
        self._sizes, self._interval = sizes, interval

    def size_at(self, step: int) -> tuple[int, int] | None:
        if self._sizes is None:
            return None
        height, width = self._sizes[min((step - 1) // self._interval, len(self._sizes) - 1)].tolist()
        return height, width

    def request(self, step: int) -> Request:
        images, seeds = self.plan.images(step), self.plan.seeds(step)
        places = [place for piece in self.pieces for place in piece.places]
        return Request([images[place] for place in places], [seeds[place] for place in places], self.size_at(step))

    def batches(self, steps: Iterable[int]) -> Iterator[list[Sample]]:
        return load_batches(self._dataset, self._mapper, map(self.request, steps), self._processes, self._ignore_label)

    def __iter__(self) -> Iterator[list[Sample]]:
        try:
            done = get_event_storage().iter
        except AssertionError:  # outside a training loop
            done = 0
        yield from self.batches(count(done + 1))
