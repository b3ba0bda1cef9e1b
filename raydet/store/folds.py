"""folds.json: which images are in which fold of an audit."""

from raydet.store import documents
from raydet.utils.errors import InputError

FORMAT_VERSION = 1
Folds = dict[str, list[list[str]]]  # the images, by training set and fold


def read_folds(file: str) -> Folds:
    """Refuses a file that is missing or of another kind."""
    content = documents.read(file, FORMAT_VERSION)
    if content is None or "folds" not in content:
        raise InputError(f"data.folds_file: {file} is not the file of an audit's folds. Correct it, or remove the key.")
    return content["folds"]  # type: ignore[no-any-return]


def write_folds(file: str, folds: Folds) -> None:
    """Writes over the file."""
    documents.write(file, FORMAT_VERSION, {"folds": folds})
