"""Detections as Parquet files, one for each fixed part of the inputs. A part exists only once it is whole."""

import io
import json
from collections.abc import Callable, Iterable
from typing import Any

from raydet.store import documents
from raydet.tasks import shape_tasks
from raydet.utils import paths

FORMAT_VERSION = 3  # from 2, each part says which state of its inputs it was made from. 3 has the column `obb`.


def encode_part(rows: Iterable[dict[str, Any]], ids_are_numbers: bool, about: Callable[[], dict[str, Any]]) -> bytes:
    """`about` is called once the rows have all come."""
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
        **{task.key: task.column_type() for task in shape_tasks()},
    }
    rows = [row | {"file_name": row["file_name"].encode(errors="backslashreplace").decode()} for row in rows]
    rows = rows if ids_are_numbers else [row | {"category_id": str(row["category_id"])} for row in rows]
    file = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(rows, pa.schema(columns, {"raydet": json.dumps(about())})), file)
    return file.getvalue()


class PredictionParts:
    """The folder `detections`. Parquet's readers pass over its manifest, whose name starts with an underscore."""

    MANIFEST = "detections/_manifest.json"

    def __init__(self, out: str) -> None:
        self._out = out

    @staticmethod
    def name(number: int) -> str:
        """Of a part, in the output folder."""
        return f"detections/part-{number:06}.parquet"

    def identity(self) -> dict[str, Any]:
        """The inputs, weights and settings that the parts here were made with."""
        return documents.read(paths.join(self._out, self.MANIFEST), FORMAT_VERSION) or {}

    def begin(self, identity: dict[str, Any]) -> None:
        documents.write(paths.join(self._out, self.MANIFEST), FORMAT_VERSION, identity)

    def write(self, number: int, content: bytes) -> None:
        paths.write_bytes(paths.join(self._out, self.name(number)), content)

    def remove(self) -> None:
        """Deletes the parts and their manifest."""
        paths.remove(paths.join(self._out, "detections"))

    def count(self) -> int:
        """How many parts there are, once all are written."""
        return sum(name.endswith(".parquet") for name in paths.listing(paths.join(self._out, "detections")))

    def rows(self, number: int, columns: list[str] | None = None) -> list[dict[str, Any]]:
        """A written part's detections, with all their fields or only with `columns`."""
        from pyarrow import parquet

        with paths.open_input(paths.join(self._out, self.name(number))) as file:
            return list(parquet.ParquetFile(file).read(columns, use_threads=False).to_pylist())

    def summary(self, number: int) -> dict[str, Any] | None:
        """What a written part says about itself, with its number of `detections`."""
        from pyarrow import parquet

        if not paths.is_file(path := paths.join(self._out, self.name(number))):
            return None
        with paths.open_input(path) as file:
            about = parquet.read_metadata(file)
        return {"detections": about.num_rows, **json.loads(about.metadata[b"raydet"])}
