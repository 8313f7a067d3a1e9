"""Attributing an error to the source table, the transform or the sink.

Only an error of the source may trigger `on_expired` or get the source's remedy.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from paimon_sync.errors import PaimonError
from paimon_sync.read.result import Result
from paimon_sync.read.splits import Split


class SourceResult(Result):
    """A batch's rows. Read errors get `origin` "source" before they propagate through a sink."""

    def _read_split(self, split: Split) -> Iterator[pa.Table]:
        try:
            yield from super()._read_split(split)
        except PaimonError as error:
            error.origin = error.origin or "source"
            raise


@contextmanager
def attribute_errors_to_transform() -> Iterator[None]:
    try:
        yield
    except PaimonError as error:
        error.origin = "transform"
        raise


@contextmanager
def attribute_errors_to_sink() -> Iterator[None]:
    """Set each error's `origin` to "sink", unless it comes from reading a `SourceResult`."""
    try:
        yield
    except PaimonError as error:
        # If `error.stream` is already set, the error is from another stream that the sink runs.
        if error.origin is None or (error.stream is not None and error.origin != "transform"):
            error.origin = "sink"
        raise


def is_source_error(error: PaimonError) -> bool:
    return error.origin in (None, "source")
