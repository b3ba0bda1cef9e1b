"""Law 3: a score comes from images that the weights never saw, nor any weights that they started from.

Each world has photos, videos and tiled scenes. A photo may be there several times: as it is, saved again, or as
Roboflow's rotated versions, under a name that other photos have too. A chain of runs then trains on parts of it.
"""

import random
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from hypothesis import event, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

from raydet import InputError
from raydet.data import datasets
from raydet.data.checks.problems import raise_fatal
from raydet.data.requirements import DataRequirements
from raydet.data.splits.seen import Seen
from raydet.data.splits.stored_split import StoredSplit
from raydet.job.schema import Data
from tests.support.drawn import names, photo, write_set

COPIES = [
    lambda picture: picture,
    lambda picture: picture.resize((80, 72)),
    lambda picture: ImageEnhance.Brightness(picture).enhance(1.15),
    ImageOps.mirror,
]


@dataclass(frozen=True)
class Drawn:
    name: str
    picture: Image.Image
    photo: int  # the truth: which photo it shows
    group: str = ""


def world(rng, with_rotations):
    images, seed = [], rng.randrange(10**6) * 1000
    for number in range(45):
        picture = photo(seed + number, 96, blobs=10)
        if number % 3 == 0:
            for version in range(rng.randint(1, 3) if with_rotations else 1):
                name = f"{number // 6}_jpg.rf.{number}v{version}.jpg"
                images.append(Drawn(name, picture.rotate(20 * version, Image.BILINEAR), number))
        else:
            images.append(Drawn(f"IMG_{number}.png", picture, number))
            if rng.random() < 0.15:
                images.append(Drawn(f"copy {number} of it.jpg", rng.choice(COPIES)(picture), number))
    for number in range(100, 118):
        group, place = f"g{number // 3}", 96 * (number % 3)
        name = f"{group}_mp4-{number}.png" if number // 3 % 2 else f"{group}_{place}_0_{place + 96}_96.png"
        images.append(Drawn(name, photo(seed + number, 96, blobs=10), number, group))
    rng.shuffle(images)
    return images


def entry_of(folder, images):
    objects = [[("bolt", [side / 4 for side in 2 * image.picture.size])] for image in images]
    return write_set(folder, {image.name: image.picture for image in images}, objects=objects)


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from(["run folder", "weights file"]))
def test_no_scored_image_was_trained_on_and_no_different_photo_is_left_out(seed, handed_on_as):
    rng, root = random.Random(seed), Path(tempfile.mkdtemp(dir=".")).absolute()
    # Without the earlier images, only hashes tell copies, and those cannot see through a rotation.
    images = world(rng, with_rotations=handed_on_as == "run folder")
    by_name = {image.name: image for image in images}
    seen, trained, runs = Seen(), set(), 0
    for generation in range(3):
        # Each has some images that are new, and some that an earlier run has had.
        known, new = images[: 20 * generation], images[20 * generation : 20 * generation + 28]
        own = rng.sample(known, len(known) // 5) + new
        rng.shuffle(own)
        has_holdout, folder = rng.random() < 0.5, root / str(generation)
        test, val, train = own[:8], [] if has_holdout else own[8:16], own[8 if has_holdout else 16 :]
        data = Data(
            train=[entry_of(folder / "train", train) | {"holdout": 0.25 if has_holdout else None}],
            val=[entry_of(folder / "val", val)] if val else [],
        )
        try:
            loaded = datasets.load(data, DataRequirements(), settled=StoredSplit(seen=seen.handed_on()))
            raise_fatal(loaded.problems)
        except InputError as error:
            assert "too few" in str(error) or "too many" in str(error)
            event("refused")
            continue
        runs += 1
        now_trained, scored = ([by_name[name] for name in names(own)] for own in (loaded.train, loaded.val[0].records))
        before = set(trained)
        trained |= {image.photo for image in now_trained}
        validated = {image.photo for image in scored}
        assert not {image.photo for image in scored} & trained
        for name in {image.name for image in train + val} - {image.name for image in now_trained + scored}:
            is_in_a_gap = has_holdout and by_name[name].group in {image.group for image in scored} - {""}
            assert is_in_a_gap or by_name[name].photo in before | {image.photo for image in scored}, name
        if has_holdout and not generation:
            assert not {image.group for image in scored} & {image.group for image in now_trained} - {""}

        seen = Seen.of_document(loaded.seen.as_document())
        if handed_on_as == "weights file":
            seen = Seen.of(seen.rows)
            shutil.rmtree(folder)
        on_test = StoredSplit(seen=seen, scores_test=True)
        tested = datasets.load(
            Data(val=[entry_of(folder / "test", test)]), DataRequirements(), settled=on_test, for_training=False
        )
        if unseen := [image.name for image in test if image.photo not in trained | validated]:
            assert names(tested.val[0].records) == unseen
            assert tested.val[0].leakage.left_out == len(test) - len(unseen)
    assert runs
