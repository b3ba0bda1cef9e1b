"""The headers of many images, through the image index."""

from collections.abc import Sequence

import msgspec

from raydet.data.images import index
from raydet.data.images.deep_images import Header
from raydet.data.images.reading import BadImage, read_header


def read_headers(files: Sequence[str]) -> list[Header | None]:
    """None for a file that is missing or is no image. `read_header` says why."""
    decode = msgspec.msgpack.Decoder(Header).decode
    return [decode(answer) if answer else None for answer in index.current().of_files("headers", _header, files)]


def _header(file: str) -> bytes | None:
    try:
        return msgspec.msgpack.encode(read_header(file))
    except BadImage:
        return None
