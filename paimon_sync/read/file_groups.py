"""Grouping of files by size, and coalesced decoding of small files.

Frequent commits produce thousands of them, and decoding each has a fixed cost.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Protocol

import pyarrow as pa

from paimon_sync.format.data_file import DataFile

# With fewer files, importing the footer parser costs more time than coalescing saves.
MIN_GROUP_FILES = 16
_MAX_FILE_ROWS = 4096
_MAX_FILE_BYTES = 512 << 10
_MAX_GROUP_BYTES = 8 << 20


class _SizedFile(Protocol):
    @property
    def size(self) -> int: ...


class SmallFileGroup:
    """Files that are decoded in one call when the first of them is requested."""

    def __init__(self, files: Sequence[DataFile]) -> None:
        self._files = files
        self._batches: dict[Hashable, pa.RecordBatch] | None = None
        self._lock = threading.Lock()

    def take_batch(
        self, file: DataFile, decode: Callable[[Sequence[DataFile]], pa.RecordBatch | None]
    ) -> pa.RecordBatch | None:
        """Remove and return the rows of `file`, or None if it must be read individually."""
        with self._lock:
            if self._batches is None:
                self._batches = dict(self._split_by_file(decode(self._files)))
            return self._batches.pop(file.identity, None)

    def _split_by_file(
        self, batch: pa.RecordBatch | None
    ) -> Iterator[tuple[Hashable, pa.RecordBatch]]:
        if batch is None:
            return
        start = 0
        for file in self._files:
            yield file.identity, batch.slice(start, file.row_count)
            start += file.row_count


def group_by_stored_size[File: _SizedFile](
    files: Iterable[File], max_bytes: int
) -> Iterator[tuple[File, ...]]:
    """Group consecutive `files` up to `max_bytes`. A larger file is alone."""
    group: list[File] = []
    group_bytes = 0
    for file in files:
        if group_bytes and group_bytes + file.size > max_bytes:
            yield tuple(group)
            group = []
            group_bytes = 0
        group.append(file)
        group_bytes += file.size
    yield tuple(group)


def group_small_files(
    files: Iterable[DataFile], get_group_key: Callable[[DataFile], Hashable], max_rows: int
) -> Iterator[list[DataFile]]:
    """Group small Parquet files with equal `get_group_key`, in order, up to `max_rows` each."""
    files_by_key: dict[Hashable, dict[Hashable, DataFile]] = defaultdict(dict)
    for file in filter(_is_small_parquet, files):
        files_by_key[get_group_key(file)][file.identity] = file
    for compatible_files in files_by_key.values():
        groups: list[list[DataFile]] = []
        row_count = size = 0
        for file in compatible_files.values():
            row_count += file.row_count
            size += file.size
            if not groups or row_count > max_rows or size > _MAX_GROUP_BYTES:
                groups.append([])
                row_count = file.row_count
                size = file.size
            groups[-1].append(file)
        yield from (group for group in groups if len(group) >= MIN_GROUP_FILES)


def _is_small_parquet(file: DataFile) -> bool:
    is_small = 0 < file.row_count <= _MAX_FILE_ROWS and file.size <= _MAX_FILE_BYTES
    return is_small and file.name.endswith(".parquet") and not file.column_groups
