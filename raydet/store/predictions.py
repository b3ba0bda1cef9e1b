"""Detections as Parquet files, one for each fixed part of the inputs. A part exists only once it is whole."""

import io
import json
from collections.abc import Iterable
from typing import Any

from raydet.store import documents
from raydet.utils import paths  # before pyarrow
from raydet.utils.errors import InputError

FORMAT_VERSION = 1


def encode_part(rows: Iterable[dict[str, Any]], ids_are_numbers: bool, unreadable: list[str]) -> bytes:
    """`unreadable` is read once the rows have all come."""
    import pyarrow as pa
    from pyarrow import parquet

    columns = {
        "image_id": pa.int64(),
        "file_name": pa.string(),
        "frame": pa.int64(),
        "category_id": pa.int64() if ids_are_numbers else pa.string(),
        "category_name": pa.string(),
        "bbox": pa.list_(pa.float64()),
        "score": pa.float64(),
        "segmentation": pa.struct({"size": pa.list_(pa.int64()), "counts": pa.string()}),
        "keypoints": pa.list_(pa.float64()),
    }
    rows = [row | {"file_name": row["file_name"].encode(errors="backslashreplace").decode()} for row in rows]
    rows = rows if ids_are_numbers else [row | {"category_id": str(row["category_id"])} for row in rows]
    file = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(rows, pa.schema(columns, {"unreadable": json.dumps(unreadable)})), file)
    return file.getvalue()


class PredictionParts:
    """The folder `detections`. Parquet's readers pass over its manifest, whose name starts with an underscore."""

    def __init__(self, out: str) -> None:
        self.folder = paths.join(out, "detections")

    def begin(self, identity: dict[str, Any]) -> None:
        """Refuses a folder whose parts came from other inputs, weights or settings."""
        manifest = paths.join(self.folder, "_manifest.json")
        stored = documents.read(manifest, FORMAT_VERSION)
        if stored is None and paths.visible_files(self.folder):
            raise InputError(f"{self.folder} holds files that raydet did not write. Name another folder with --out.")
        if differing := [name for name in stored or () if stored and stored[name] != identity.get(name)]:
            raise InputError(
                f"{self.folder} was begun with other {' and '.join(differing)}. Undo that to go on, "
                "or name another folder with --out."
            )
        documents.write(manifest, FORMAT_VERSION, identity)

    def _file(self, number: int) -> str:
        return paths.join(self.folder, f"part-{number:06}.parquet")

    def write(self, number: int, content: bytes) -> None:
        paths.write_bytes(self._file(number), content)

    def summary(self, number: int) -> tuple[int, list[str]] | None:
        """A written part's number of detections, and why any of its files could not be read."""
        from pyarrow import parquet

        if not paths.is_file(self._file(number)):
            return None
        with paths.open_input(self._file(number)) as file:
            about = parquet.read_metadata(file)
        return about.num_rows, json.loads(about.metadata[b"unreadable"])
