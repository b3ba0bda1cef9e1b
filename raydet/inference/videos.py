"""Reads and writes videos frame by frame, with PyAV. It needs the extra: pip install 'raydet[video]'."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from raydet.data.images.deep_images import PixelScaling
from raydet.data.images.reading import from_values
from raydet.utils import downloads, paths
from raydet.utils.errors import InputError

# FFmpeg also opens playlists, which name other files and addresses, and text, which it shows as a terminal would.
_CONTAINERS = (
    "mov,avi,matroska,mpeg,mpegts,mpegvideo,asf,flv,ogg,mxf,h264,hevc,mjpeg,jpeg_pipe,yuv4mpegpipe,gif,nut,dv,m4v"
)
_LONGEST_SIDE = 8190  # that MPEG-4 can store


def _open(stream: Any) -> Any:
    """From an open file, as FFmpeg cannot take every name."""
    return av.open(stream, "r", container_options={"format_whitelist": _CONTAINERS})


def holds_a_video(file: str) -> bool:
    """For a file whose suffix does not say."""
    try:
        with paths.open_input(file) as stream, _open(stream) as container:
            return any(
                video.codec_context.width and not video.disposition.attached_pic & video.disposition
                for video in container.streams.video
            )
    except (av.FFmpegError, OSError):
        return False


class Video:
    """Iterating gives its frames, upright and in 8 bits. It raises at the end if the file is cut off or damaged."""

    def __init__(self, file: str, scaling: PixelScaling) -> None:
        self._file, self._scaling = file, scaling
        self.rate = Fraction(25)  # it is known from the first frame on
        self._count = self._announced = 0

    def __iter__(self) -> Iterator[Image.Image]:
        try:
            with open(downloads.local_copy(self._file), "rb") as stream, _open(stream) as container:
                if not container.streams.video:
                    raise InputError(f"{self._file} holds no video. Leave it out.")
                yield from self._frames(container)
        except (av.FFmpegError, OSError) as error:
            if self._count:
                raise self._cut_off() from None
            raise InputError(f"{self._file} cannot be read as a video ({error.strerror}). Replace it.") from None

    def _frames(self, container: Any) -> Iterator[Image.Image]:
        video, end = container.streams.video[0], 0.0
        self.rate = video.average_rate or video.guessed_rate or self.rate
        seconds = _stated_seconds(container)
        self._announced = video.frames or round(seconds * self.rate)
        for packet in container.demux():
            time = packet.dts if packet.pts is None else packet.pts
            if time is not None:
                end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
            for frame in packet.decode() if packet.stream.index == video.index else ():
                self._count += 1
                yield self._picture(frame)
        # FFmpeg withholds the length of a WMV file that is shorter than its header says.
        is_short_wmv = container.format.name == "asf" and not seconds
        if not self._count or is_short_wmv or end < 0.97 * seconds - 2 / self.rate:
            raise self._cut_off()

    def _cut_off(self) -> InputError:
        of = f" of {self._announced:,}" if self._announced > self._count else ""
        return InputError(
            f"{self._file} ends after {self._count:,}{of} frames, as it is cut off or damaged. Replace it."
        )

    def _picture(self, frame: Any) -> Image.Image:
        bits, is_grey = frame.format.components[0].bits, frame.format.name.startswith(("gray", "ya"))
        # Ten bits of YUV are a camera's finer steps between black and white, unless the run knows better.
        if 8 < bits <= 16 and (is_grey or frame.format.is_rgb or self._scaling.range):
            values = frame.to_ndarray(format="gray16le" if is_grey else "rgb48le") >> (16 - bits)
            picture = from_values(np.atleast_3d(values), self._scaling, self._file).convert("RGB")
        else:
            picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
        return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture


def _stated_seconds(container: Any) -> float:
    """A count of frames is often an estimate, but a container knows how long it lasts. AVI counts that in frames."""
    video = container.streams.video[0]
    if container.format.name == "avi":
        return float(video.frames * video.time_base)
    return float((container.duration or 0) / av.time_base)


@contextmanager
def video_writer(file: str, source: Video) -> Iterator[Callable[[Image.Image], None]]:
    """Yields a function that adds a picture. The file appears at the end, with the frames so far."""
    with tempfile.TemporaryDirectory() as folder:
        local = Path(folder, "video.mp4")
        container: Any = av.open(str(local), "w")

        def add(picture: Image.Image) -> None:
            if not container.streams.video:
                stream = container.add_stream(
                    "mpeg4", Fraction(source.rate).limit_denominator(max(60000 // int(source.rate + 1), 1))
                )
                scale = min(_LONGEST_SIDE / max(picture.size), 1)
                codec = stream.codec_context
                codec.width, codec.height = (max(2 * round(side * scale / 2), 2) for side in picture.size)
                codec.options = {"qmax": "4"}
            container.mux(container.streams.video[0].encode(av.VideoFrame.from_image(picture)))

        try:
            yield add
        finally:
            for stream in container.streams.video:
                container.mux(stream.encode())
            container.close()
            if local.exists() and local.stat().st_size:
                paths.write_bytes(file, local.read_bytes())
