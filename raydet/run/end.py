"""The end of a run, on its driver."""

from collections.abc import Iterator
from contextlib import contextmanager

from raydet.store.lock import LeaseLost
from raydet.store.result import RunResult, record_failure
from raydet.utils import paths


@contextmanager
def recording_failure(folder: str) -> Iterator[None]:
    """If the block fails, result.json says so, unless the folder has become another command's."""
    try:
        yield
    except LeaseLost:
        raise
    except BaseException as error:
        record_failure(folder, error)
        raise


def conclude(folder: str) -> RunResult:
    """The result of a run whose workers have ended. It gets its report, if it has none yet."""
    if not paths.is_file(paths.join(folder, "report.html")):
        from raydet.reporting.report import write_report  # matplotlib is slow to import

        write_report(folder)
    result = RunResult.read(folder)
    assert result
    return result
