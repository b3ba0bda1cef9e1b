"""The first look at the images: what it decodes, and where a later driver finds its answers."""

import io
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

import raydet
from raydet import InputError
from raydet.api.checking import check
from raydet.cluster import first_look
from raydet.data.images import index, reading, thumbnails
from raydet.data.images.deep_images import PixelScaling
from raydet.data.images.hashes import index_images
from raydet.data.images.headers import read_headers
from raydet.data.images.index import ImageIndex
from raydet.reporting.console import Screen
from tests.support.drawn import photo, photos, write_set
from tests.support.jobs import tiny_job_file
from tests.support.servers import S3, serving


@pytest.fixture
def looked_at(monkeypatch):
    """The files that the index has had to read."""
    files, look_at = [], index.look_at

    def recording(look, batch):
        files.extend(Path(arguments[0]).name for arguments in batch)
        return look_at(look, batch)

    monkeypatch.setattr(index, "look_at", recording)
    monkeypatch.setattr(first_look, "look_at", recording)
    return files


def saved(pictures):
    for name, picture in pictures.items():
        picture.save(name)
    return [str(Path(name).absolute()) for name in pictures]


def test_a_driver_with_an_empty_disk_reads_no_image_again(shapes, tmp_path, looked_at):
    deep = Image.fromarray(np.asarray(photo(9).convert("L"), np.uint16) * 16)
    train = write_set("a", photos(range(4)) | {"copy.jpg": photo(1), "deep.png": deep})
    overrides = {"data.train": [train], "data.val": [write_set("b", photos([20]))], "training.steps": 1}
    job_file = tiny_job_file(shapes, tmp_path)
    assert check(str(job_file), overrides, None, lambda job: first_look.looking_at_images(job, Screen()))["can_train"]
    assert len(set(looked_at)) == 7
    shutil.rmtree(".cache")
    looked_at.clear()
    photo(30).save("a/photo0.png")
    raydet.train(raydet.load_job(job_file, overrides))
    assert set(looked_at) == {"photo0.png"}


def test_the_index_of_a_bucket_is_kept_in_a_bucket(monkeypatch, looked_at):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    local = saved(photos(range(3)))
    expected = index_images(local)
    with serving(S3) as s3:
        options = f"?endpoint_override={s3.address}&scheme=http&region=us-east-1"
        s3.objects |= {f"bucket/images/{Path(file).name}": Path(file).read_bytes() for file in local}
        for _ in ("the first driver", "the second"):
            shutil.rmtree(".cache")
            with index.using(ImageIndex(f"s3://bucket/runs{options}")):
                found = index_images([f"s3://{key}{options}" for key in s3.objects if key.endswith(".png")])
            assert found.tobytes() == expected.tobytes()
    assert [request[0] for request in s3.requests if request[1].endswith(".png")].count("GET") == 3


def test_two_drivers_keep_each_others_answers_and_a_damaged_index_costs_only_time(looked_at):
    files = saved(photos(range(4)))
    with index.using(ImageIndex("runs")):
        index_images(files[:2])
        with index.using(ImageIndex("runs")):
            index_images(files[2:])
    shutil.rmtree(".cache")
    with index.using(ImageIndex("runs")):
        expected = index_images(files)
    assert len(looked_at) == 4
    for file in Path().rglob("*.entries"):
        file.write_bytes(file.read_bytes()[:100])
    with index.using(ImageIndex("runs")):
        assert index_images(files).tobytes() == expected.tobytes()


def test_what_a_long_look_found_outlives_a_refusal(monkeypatch):
    files = saved(photos(range(2)))
    with pytest.raises(InputError), index.using(ImageIndex("quick")):
        index_images(files)
        raise InputError
    monkeypatch.setattr(index, "_SAVE_SECONDS", 0)
    with pytest.raises(InputError), index.using(ImageIndex("long")):
        read_headers(files)
        raise InputError
    assert (Path("quick").exists(), len(list(Path("long").rglob("*.headers")))) == (False, 1)


def test_with_no_workers_a_long_look_needs_no_ray(tiny, monkeypatch):
    monkeypatch.setattr(first_look, "_WORTH_RAY_SECONDS", 0)
    monkeypatch.setattr(first_look, "_BATCH_SECONDS", 1e-9)
    monkeypatch.setattr(first_look.connect, "connected", lambda: pytest.fail("it asked for Ray"))
    with first_look.looking_at_images(tiny(), Screen()):
        assert index_images(saved(photos(range(9))))["is_readable"].all()


@given(
    st.sampled_from([1, 2, 3, 5]),
    st.sampled_from(["u1", "<u2", ">i2", "f4"]),
    st.sampled_from([{}, {"rowsperstrip": 7}, {"tile": (16, 32)}]),
    st.sampled_from([None, "zlib"]),
    st.booleans(),
    st.integers(9, 70),
)
def test_a_tiff_is_sampled_as_if_it_had_been_decoded_whole(bands, dtype, layout, compression, is_planar, least_side):
    values = np.random.default_rng(0).integers(0, 100, (45, 70, bands)).astype(dtype)
    options = {"planarconfig": "separate" if is_planar else "contig"} if bands > 1 else {}
    stored = (np.moveaxis(values, 2, 0) if is_planar else values).squeeze()
    stream = io.BytesIO()
    tifffile.imwrite(stream, stored, photometric="minisblack", compression=compression, **layout, **options)
    stream.seek(0)
    step = 70 // least_side
    sampled = thumbnails.sampled_values(stream, reading.header_of(stream), least_side)
    assert np.array_equal(sampled, values[::step, ::step, : 3 if bands >= 3 else 1])


def write_deep_png(name, pixels):
    Path(name).write_bytes(imagecodecs.png_encode(pixels.astype(np.uint16) * 257))


def turned(name, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return lambda pixels: Image.fromarray(np.rot90(pixels)).save(name, exif=exif, **options)


FORMATS = {
    "plain.jpg": lambda pixels: Image.fromarray(pixels).save("plain.jpg"),
    "turned.jpg": turned("turned.jpg", progressive=True),
    "turned.png": turned("turned.png"),
    "turned.webp": turned("turned.webp"),
    "turned.tif": turned("turned.tif"),
    "lab.tif": lambda pixels: Image.fromarray(pixels).convert("LAB").save("lab.tif"),
    "rgba.tif": lambda pixels: Image.fromarray(pixels).convert("RGBA").save("rgba.tif", compression="tiff_lzw"),
    "deep.png": lambda pixels: write_deep_png("deep.png", pixels),
    "deep-grey.png": lambda pixels: write_deep_png("deep-grey.png", np.asarray(Image.fromarray(pixels).convert("L"))),
    "deep.tif": lambda pixels: tifffile.imwrite("deep.tif", pixels.astype(np.float32), photometric="rgb"),
}


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_a_thumbnail_is_the_upright_picture_and_a_cut_off_file_has_none(name, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(thumbnails, "_LARGE_PIXELS", 0)
        monkeypatch.setattr(thumbnails, "_SAMPLED_SIDE", 256)
    picture = photo(3).resize((512, 384), Image.BICUBIC)
    FORMATS[name](np.asarray(picture))
    found, expected = thumbnails.read_thumbnail(name), picture.convert("L").resize((256, 192))
    assert found.size == expected.size
    assert np.corrcoef(np.ravel(found), np.ravel(expected))[0, 1] > (
        0.9 if name == "lab.tif" else 0.995
    )  # lightness is not luma
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size // 2])
    with pytest.raises(reading.BadImage, match=name):
        thumbnails.read_thumbnail(name)


@pytest.mark.parametrize("lost_bytes", [1, 12, 40])
@pytest.mark.parametrize("name", FORMATS)
def test_the_index_calls_an_image_sound_only_if_training_can_read_it(name, lost_bytes, monkeypatch):
    monkeypatch.setattr(thumbnails, "_SAMPLED_SIDE", 64)
    FORMATS[name](np.asarray(photo(3, 256)))
    Path(name).write_bytes(Path(name).read_bytes()[:-lost_bytes])
    try:
        can_train = bool(reading.read_image(name, scaling=PixelScaling((0, 255))))
    except reading.BadImage:
        can_train = False
    assert index_images([str(Path(name).absolute())])["is_readable"].tolist() == [can_train]
