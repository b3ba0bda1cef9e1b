"""Turns planned batches into model inputs, in loader processes or in this one."""

import copy
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from detectron2.data.detection_utils import SizeMismatchError
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch.utils.data import DataLoader, Dataset

from raydet.data.images.reading import BadImage, read_image
from raydet.data.readers.catalog import from_dicts
from raydet.data.records import Records
from raydet.data.sampling.image_weights import image_weights
from raydet.data.sampling.plan import share_out
from raydet.data.sampling.sampler import WeightedSampler
from raydet.data.sampling.user_sampler import UserSampler
from raydet.data.transforms.augment import Augmenter
from raydet.data.transforms.resize import letterbox
from raydet.data.transforms.rotated_forms import in_detectron2s_form, in_raydets_form, is_in_detectron2s_form
from raydet.job.schema import Balance, Job, RepeatBy, Sampling
from raydet.utils import downloads, paths, watchdog
from raydet.utils.errors import InputError
from raydet.utils.seeds import Stream, derive, generator, seeded

Sample = dict[str, Any]
Mapper = Callable[[Sample], Sample]
AnyDataset = Records | Sequence[Sample]
_DOWNLOAD_AHEAD = 8  # batches
_MOST_REPLACEMENTS = 20


@dataclass(frozen=True)
class Augmenting:
    """Which entries of `augment` apply to one image, and the other images that they mix in."""

    entries: Sequence[int] = ()
    others: Sequence[int] = ()


@dataclass(frozen=True)
class Request:
    """All that a loader process needs to make one batch. The size travels here, so it cannot arrive late."""

    images: Sequence[int]
    seeds: Sequence[int]
    size: tuple[int, int] | None = None
    augmenting: Sequence[Augmenting] = ()  # for each image, if the job has `augment`
    skips_bad_images: bool = False
    step: int = 0  # in training

    @property
    def all_images(self) -> list[int]:
        return [*self.images, *(other for own in self.augmenting for other in own.others)]


class _Batches(Dataset[Any]):
    def __init__(self, dataset: AnyDataset, mapper: Mapper, ignore_label: int, augmenter: Augmenter | None) -> None:
        self._dataset, self._mapper, self._ignore_label, self._augmenter = dataset, mapper, ignore_label, augmenter
        self._has_unlabelled = isinstance(dataset, Records) and bool(dataset.images.unlabelled.shape[1])

    def __getitem__(self, request: Request) -> tuple[Request, list[Sample | InputError]]:
        """An error stands in its sample's place. Raised here, torch would bury its message in a traceback."""
        samples: list[Sample | InputError] = []
        for place, seed in enumerate(request.seeds):
            try:
                with seeded(seed):
                    samples.append(self._sample(request, place))
            except InputError as error:
                samples.append(error.with_traceback(None))
        return request, samples

    def _sample(self, request: Request, place: int) -> Sample:
        mapped = self._map(request.images[place], request.size)
        sample = in_raydets_form(mapped)
        if self._augmenter and request.augmenting:
            others = (
                in_raydets_form(self._other(index, request, sample)) for index in request.augmenting[place].others
            )
            sample = self._augmenter.apply(sample, request.augmenting[place].entries, others)
        if request.size:
            sample = letterbox(sample, request.size, self._ignore_label)
        return in_detectron2s_form(sample) if is_in_detectron2s_form(mapped) else sample

    def _other(self, index: int, request: Request, own: Sample) -> Sample:
        try:
            return self._map(index, request.size)
        except BadImage:
            if not request.skips_bad_images:
                raise
            return own  # the bad image is listed when its own turn comes

    def _map(self, index: int, size: tuple[int, int] | None) -> Sample:
        record = self._dataset[index] if isinstance(self._dataset, Records) else copy.deepcopy(self._dataset[index])
        file, recorded = record.get("file_name", ""), (record.get("height", 0), record.get("width", 0))
        at_size = getattr(self._mapper, "at_size", None)
        try:
            sample: Sample | None = at_size(record, size) if at_size else self._mapper(record)
        except (OSError, SizeMismatchError):
            read_image(file, recorded if all(recorded) else None)  # names the fault, if it is the image's
            raise
        if sample is None:
            raise InputError(f"The mapper returned None for {file}. Remove such images from the dataset instead.")
        if isinstance(self._dataset, Records) and self._has_unlabelled:
            sample["unlabelled_classes"] = torch.from_numpy(self._dataset.unlabelled(index))
        return sample


def samples_in(batch: Any) -> list[Sample]:
    """Those of a batch of any form, such as a pair of lists."""
    if isinstance(batch, dict):
        return [batch] if "image" in batch or "file_name" in batch else samples_in(list(batch.values()))
    if isinstance(batch, list | tuple):
        return [sample for part in batch for sample in samples_in(part)]
    return []


def input_size(batch: Any) -> tuple[int, int]:
    """The largest height and width of its images, or zeros if it shows none."""
    shapes = [sample["image"].shape for sample in samples_in(batch) if hasattr(sample.get("image"), "shape")]
    return max((shape[-2] for shape in shapes), default=0), max((shape[-1] for shape in shapes), default=0)


def _as_is(batch: Any) -> Any:
    return batch


def load_batches(
    dataset: AnyDataset,
    mapper: Mapper,
    requests: Iterable[Request],
    processes: int = 0,
    ignore_label: int = 255,
    instead: Callable[[BadImage, int, Request], Sample] | None = None,
    augmenter: Augmenter | None = None,
) -> Iterator[list[Sample]]:
    """Starts loading at once, and leaves the global random generators alone.

    `instead` is called in this process for an image that cannot be read, with its place in the request.
    """
    loader = DataLoader(
        _Batches(dataset, mapper, ignore_label, augmenter),
        batch_size=None,
        sampler=_downloaded(dataset, requests) if isinstance(dataset, Records) else requests,
        collate_fn=_as_is,
        num_workers=processes,
        generator=torch.Generator(),
        pin_memory=torch.cuda.is_initialized(),
        # Only forked processes go on sharing the records' memory.
        multiprocessing_context="fork" if processes and sys.platform == "linux" else None,
    )

    def complete(loaded: tuple[Request, list[Sample | InputError]]) -> list[Sample]:
        watchdog.progress()
        request, batch = loaded[0], []
        for place, sample in enumerate(loaded[1]):
            if isinstance(sample, BadImage) and instead:
                sample = instead(sample, place, request)
            if isinstance(sample, InputError):
                raise sample
            batch.append(sample)
        return batch

    return map(complete, iter(loader))


def _downloaded(records: Records, requests: Iterable[Request]) -> Iterator[Request]:
    """Passes each request on once its remote images are in this node's cache.

    This runs in the parent, because pyarrow's S3 client does not survive a fork.
    """
    waiting: deque[tuple[Request, list[Future[str]]]] = deque()

    def oldest() -> Request:
        request, fetching = waiting.popleft()
        for download in fetching:
            with suppress(FileNotFoundError):  # the mapper finds that out too, and it is reported from there
                download.result()
        return request

    with ThreadPoolExecutor(16) as pool:
        for request in requests:
            remote = filter(paths.is_remote, map(records.file, request.all_images))
            waiting.append((request, [pool.submit(downloads.local_copy, file) for file in remote]))
            if len(waiting) > _DOWNLOAD_AHEAD:
                yield oldest()
        while waiting:
            yield oldest()


class TrainLoader:
    """An endless loader of this rank's share of every global batch.

    It starts at the step that detectron2's `EventStorage` has reached, so a resumed trainer continues the same
    sequence of batches.

    Args:
        dataset: detectron2 dataset dicts. `balance` reads each one's `source`.
        mapper: Turns a dataset dict into the model's input.
        batch_size: The global batch size, over all ranks.
        repeat_threshold: As `sampling.repeat_threshold`.
        balance: As `sampling.balance`.
        aspect_ratio_grouping: Whether a batch has only wide or only tall images.
        seed: The seed of the batches and their augmentations.
        num_workers: The number of loader processes.
    """

    def __init__(
        self,
        dataset: AnyDataset,
        mapper: Mapper,
        batch_size: int,
        *,
        repeat_threshold: float = 0,
        repeat_by: RepeatBy = "images",
        balance: Balance = False,
        aspect_ratio_grouping: bool = True,
        seed: int = 0,
        num_workers: int = 0,
        ignore_label: int = 255,
        factors: np.ndarray | None = None,
    ) -> None:
        records = dataset if isinstance(dataset, Records) else from_dicts(dataset)
        if not len(records):
            raise InputError("The training set is empty.")
        height, width = records.images.size.T
        sampling = Sampling.model_construct(repeat_threshold=repeat_threshold, repeat_by=repeat_by, balance=balance)
        self._weights = image_weights(records, sampling, factors)
        groups = width > height if aspect_ratio_grouping else None
        self.sampler: WeightedSampler | UserSampler = WeightedSampler(self._weights, batch_size, seed, groups)
        self.batch_size = batch_size
        self._seed = seed
        self._dataset = dataset
        self._mapper = mapper
        self._processes = num_workers
        self._ignore_label = ignore_label
        self._sizes: np.ndarray | None = None
        self._interval = 1
        self.limit_forward_pass(batch_size)
        self.records = records
        # By entry of `augment`: the sampler's latest weights, and the cumulative weights of the images to mix in.
        self._weights_of_others: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self.augmenter: Augmenter | None = None
        self.skipped: dict[str, str] | None = None  # make it a dict to skip bad images; it says why, by file

    def limit_forward_pass(self, largest: int) -> None:
        """Cuts this rank's share into `micro_batches` of at most `largest` images. A batch lists them in turn."""
        self.micro_batches = share_out(self.batch_size, comm.get_rank(), comm.get_world_size(), largest)

    def split_into_micro_batches(self, batch: list[Sample]) -> list[tuple[list[Sample], float]]:
        """The samples of each micro-batch, with the weight of their loss."""
        samples = iter(batch)
        return [(list(islice(samples, len(part.places))), part.weight) for part in self.micro_batches]

    def use_sampler_of(self, job: Job) -> None:
        """Draws by the resolved job's `sampling.sampler`, if it has one. Every rank calls this together."""
        if job.sampling.sampler:
            self.sampler = UserSampler(job, self.records, self._weights)
            self.sampler.require_same_on_all_ranks()

    def use_sizes(self, sizes: np.ndarray, interval: int) -> None:
        self._sizes, self._interval = sizes, interval

    def size_at(self, step: int) -> tuple[int, int] | None:
        if self._sizes is None:
            return None
        height, width = self._sizes[min((step - 1) // self._interval, len(self._sizes) - 1)].tolist()
        return height, width

    def request(self, step: int) -> Request:
        """This rank's part of the batch of `step`, which counts from 1."""
        return self._request(
            step, [place for micro_batch in self.micro_batches for place in micro_batch.places], self.size_at(step)
        )

    def _request(self, step: int, places: Sequence[int], size: tuple[int, int] | None) -> Request:
        all_images = self.sampler.images(step)
        all_seeds = derive(self._seed, Stream.AUGMENTATION, step, count=self.batch_size)
        images = [all_images[place] for place in places]
        seeds = [all_seeds[place] for place in places]
        augmenting = [self._augmenting(self.augmenter, step, seed) for seed in seeds] if self.augmenter else []
        return Request(images, seeds, size, augmenting, self.skipped is not None, step)

    def _augmenting(self, augmenter: Augmenter, step: int, seed: int) -> Augmenting:
        """The other images are drawn here, so that remote ones can be fetched ahead."""
        draws = generator(seed, Stream.AUGMENT)
        plan = augmenter.plan(step, draws)
        others: list[int] = []
        for entry, needed in plan:
            cumulative = self._cumulative_weights(augmenter, entry, step)
            others += cumulative.searchsorted(draws.random(needed) * cumulative[-1], "right").tolist()
        return Augmenting([entry for entry, _ in plan], others)

    def _cumulative_weights(self, augmenter: Augmenter, entry: int, step: int) -> np.ndarray:
        sampled = self.sampler.weights_at(step)
        if entry not in self._weights_of_others or self._weights_of_others[entry][0] is not sampled:
            cumulative = augmenter.weights_of_others(entry, self.records, sampled).cumsum()
            self._weights_of_others[entry] = sampled, cumulative
        return self._weights_of_others[entry][1]

    def batches(self, steps: Iterable[int]) -> Iterator[list[Sample]]:
        """This rank's part of each of these steps' batches."""
        return self._load(map(self.request, steps))

    def typical_batches(self, count: int) -> Iterator[list[Sample]]:
        """So many micro-batches that stand for the whole run."""
        return (self.split_into_micro_batches(batch)[0][0] for batch in self.batches(self.sampler.typical_steps(count)))

    def examples(self, count: int) -> list[Sample]:
        """`count` images as the model will get them, each from another batch, in the sizes of the first steps."""
        requests = [
            self._request(step, [number % self.batch_size], self.size_at(number + 1))
            for number, step in enumerate(self.sampler.typical_steps(count))
        ]
        return [sample for (sample,) in self._load(requests)]

    def _load(self, requests: Iterable[Request]) -> Iterator[list[Sample]]:
        return load_batches(
            self._dataset, self._mapper, requests, self._processes, self._ignore_label, self._replace, self.augmenter
        )

    def load_here(self, request: Request) -> list[Sample]:
        """One batch, loaded in this process. An image that cannot be read raises `BadImage`."""
        return next(load_batches(self._dataset, self._mapper, [request], 0, self._ignore_label, None, self.augmenter))

    def _replace(self, error: BadImage, place: int, request: Request) -> Sample:
        """Another image, drawn by the sampler's weights from the place's own seed: the same on any workers."""
        if self.skipped is None:
            failure = BadImage(f"{error} Or set data.on_bad_image: skip. Either way, the same command then resumes.")
            failure.image = self.records.file(request.images[place])
            raise failure
        index, seed = request.images[place], request.seeds[place]
        weights = self.sampler.weights_at(request.step)
        chances = weights / weights.sum()
        for spare in np.random.default_rng(seed).choice(len(chances), _MOST_REPLACEMENTS, p=chances).tolist():
            dataset = self._dataset
            self.skipped[dataset.file(index) if isinstance(dataset, Records) else str(index)] = str(error)
            try:
                return self.load_here(Request([spare], [seed], request.size))[0]
            except BadImage as another:
                error, index = another, spare
        raise BadImage(f"{error} So were the {_MOST_REPLACEMENTS} images that were drawn before it.")

    def __iter__(self) -> Iterator[list[Sample]]:
        try:
            done = get_event_storage().iter
        except AssertionError:  # outside a training loop
            done = 0
        yield from self.batches(count(done + 1))
