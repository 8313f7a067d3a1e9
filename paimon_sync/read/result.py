"""`Result`, the lazy result of a read."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import pyarrow as pa

from paimon_sync.config.display import format_html_table, format_text_table
from paimon_sync.errors import UnsupportedTable, add_error_context
from paimon_sync.format.arrays import to_arrow, to_string_array
from paimon_sync.format.types import Field, to_arrow_schema
from paimon_sync.read.columns import COMMIT_TIME, ROW_KIND, SNAPSHOT_ID
from paimon_sync.read.frames.pushdown import add_filter
from paimon_sync.read.merge.merger import RowsWithKinds
from paimon_sync.read.raw_files import RawFile, list_raw_files
from paimon_sync.read.read_ahead import ReadTask, read_ahead
from paimon_sync.read.scan_context import ScanContext
from paimon_sync.read.splits import FileSplit, SourceCommit, Split
from paimon_sync.storage import Storage

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

logger = logging.getLogger(__name__)

_MIN_READ_AHEAD_BYTES = 256 << 10
_ROW_KIND_NAMES = to_string_array(["+I", "-U", "+U", "-D"])

Transform = Callable[[pa.RecordBatch], pa.RecordBatch]


class Result:
    """The rows of a read. They are read on demand, and are the same on every read.

    A result is picklable. It implements the Arrow stream protocol, so Polars, DuckDB and pandas
    accept it directly, and then read all of it. They read only what a query needs from
    `to_polars(lazy=True)`.

    Attributes:
        schema: The Arrow schema of the rows.
    """

    def __init__(
        self,
        context: ScanContext,
        fields: Sequence[Field],
        plan: Callable[[], list[Split]],
        *,
        limit: int | None = None,
        snapshot_id: int | None = None,
        scan_plan: partial[list[Split]] | None = None,
    ) -> None:
        # Only a scan has a `scan_plan`. The rows of a diff depend on its columns and its filter, so
        # neither can be pushed down to it.
        self._scan_plan = scan_plan
        self._is_scan = scan_plan is not None
        self._context = context
        self._fields = tuple(fields)
        change_fields = (ROW_KIND, SNAPSHOT_ID, COMMIT_TIME)
        self._stored_fields = [field for field in fields if field not in change_fields]
        self._plan: Callable[[], list[Split]] | list[Split] = plan
        self._limit = limit
        self._snapshot_id = snapshot_id
        self._transform: Transform | None = None
        self._row_counts: dict[Split, int] = {}
        self._read_schema = self.schema = to_arrow_schema(fields)

    def plan(self) -> list[Split]:
        """Plan the read from metadata. The plan is computed once.

        Returns:
            The splits. Each is picklable, and has `row_count` (stored records) and `size`.

        Raises:
            SnapshotUnreadable: A manifest is missing or corrupt.
            UnsupportedTable: The plan needs an unsupported feature.
            StorageError: A storage request failed.
        """
        if callable(self._plan):
            with add_error_context(table=self._context.directory.root, snapshot=self._snapshot_id):
                self._plan = self._plan()
            logger.debug(
                "Planned %d splits of %s (snapshot %s): %s",
                len(self._plan),
                self._context.directory.root,
                self._snapshot_id,
                self._context.metrics,
            )
        return list(self._plan)

    def explain(self) -> dict[str, int]:
        """Plan the read, and count what it reads and what it prunes.

        Returns:
            The `manifests` and `files` considered, `manifests_pruned` and `files_pruned`, and the
            `splits`, stored `records` and `bytes` that remain.

        Raises:
            SnapshotUnreadable: A manifest is missing or corrupt.
            UnsupportedTable: The plan needs an unsupported feature.
            StorageError: A storage request failed.
        """
        splits = self.plan()
        metrics = self._context.metrics
        return {
            "manifests": metrics.manifests,
            "manifests_pruned": metrics.manifests_pruned,
            "files": metrics.files,
            "files_pruned": metrics.files_pruned,
            "splits": len(splits),
            "records": sum(split.row_count for split in splits),
            "bytes": sum(split.size for split in splits),
        }

    def to_arrow(self) -> pa.Table:
        """Read all rows into memory, reading splits in parallel.

        Returns:
            A table with the schema `schema`.

        Raises:
            SnapshotUnreadable: A manifest or data file is missing or corrupt.
            UnsupportedTable: A file or value uses an unsupported feature.
            StorageError: A storage request failed.
        """
        splits = self._list_subsplits()
        if self._limit is not None or len(splits) < 2:
            return pa.Table.from_batches(self._iter_batches(prefetch=False), self.schema)
        with ThreadPoolExecutor(self._thread_count, "paimon-read") as pool:
            tables_by_split = list(pool.map(lambda split: list(self._read_split(split)), splits))
        batches = (
            batch for tables in tables_by_split for table in tables for batch in table.to_batches()
        )
        return pa.Table.from_batches(batches, self.schema)

    def to_batches(self) -> pa.RecordBatchReader:
        """Stream the rows, in memory that is independent of the table's size.

        Returns:
            A reader of batches with the schema `schema`. Data file errors are raised from it.

        Raises:
            SnapshotUnreadable: A manifest or data file is missing or corrupt.
            UnsupportedTable: A file or value uses an unsupported feature.
            StorageError: A storage request failed.
        """
        self.plan()
        return pa.RecordBatchReader.from_batches(self.schema, self._iter_batches(prefetch=True))

    def to_pandas(self) -> pd.DataFrame:
        """Read all rows into a pandas frame. pandas must be installed.

        Returns:
            A frame with Arrow-backed columns, so an integer column with nulls stays exact.

        Raises:
            SnapshotUnreadable: A manifest or data file is missing or corrupt.
            UnsupportedTable: A file or value uses an unsupported feature.
            StorageError: A storage request failed.
        """
        import pandas as pd

        return self.to_arrow().to_pandas(types_mapper=pd.ArrowDtype)

    @overload
    def to_polars(self, lazy: Literal[False] = False) -> pl.DataFrame: ...
    @overload
    def to_polars(self, lazy: Literal[True]) -> pl.LazyFrame: ...
    @overload
    def to_polars(self, lazy: bool) -> pl.DataFrame | pl.LazyFrame: ...
    def to_polars(self, lazy: bool = False) -> pl.DataFrame | pl.LazyFrame:
        """Convert to a Polars frame. Polars must be installed.

        Args:
            lazy: Return a `LazyFrame`, which reads nothing until it is collected. The columns,
                filter and limit of each query on it are pushed down to the scan.

        Returns:
            A `DataFrame` of all rows, or a `LazyFrame` that is bound to this result's snapshot.

        Raises:
            SnapshotUnreadable: A manifest or data file is missing or corrupt.
            UnsupportedTable: A file or value uses an unsupported feature, or a column is a decimal
                of more than 38 digits.
            StorageError: A storage request failed.
        """
        from paimon_sync.read.frames.polars_frames import build_lazy_frame, read_frame

        return build_lazy_frame(self) if lazy else read_frame(self)

    def count_rows(self) -> int:
        """Count the rows, from manifests where files need neither merging nor a row filter.

        Returns:
            The number of rows that `to_arrow()` returns.

        Raises:
            SnapshotUnreadable: A manifest or data file is missing or corrupt.
            UnsupportedTable: A file or value uses an unsupported feature.
            StorageError: A storage request failed.
        """
        row_count = 0
        unread_splits = []
        for split in self.plan():
            if self._has_exact_row_count(split):
                with add_error_context(table=self._context.directory.root):
                    row_count += sum(map(self._context.count_live_rows, split.files))
            else:
                unread_splits.append(split)
        row_count += sum(map(len, self.select(unread_splits)._push_down(()).to_batches()))
        return row_count if self._limit is None else min(row_count, self._limit)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_batches().__arrow_c_stream__(requested_schema)

    def select(self, splits: Sequence[Split]) -> Result:
        """Restrict the result to some of its splits, for example to read in another process.

        Args:
            splits: Splits from `plan()`.

        Returns:
            A result with only the rows of `splits`.
        """
        result = copy(self)
        result._plan = list(splits)
        result._scan_plan = None
        return result

    def _push_down(
        self, names: Collection[str], where: str | None = None, limit: int | None = None
    ) -> Result:
        """Return a result for a query that reads `names` from the first `limit` rows.

        `names` and `where` are hints: the result may have more columns, and rows that do not match.
        """
        result = copy(self)
        result._row_counts = {}
        if limit is not None:
            result._limit = limit if self._limit is None else min(limit, self._limit)
        if self._is_scan and not self._transform:
            fields = [field for field in self._fields if field.name in names]
            # A batch needs one column to have a length.
            result._stored_fields = fields or [min(self._fields, key=_get_bit_width)]
            result._fields = tuple(result._stored_fields)
            result._read_schema = result.schema = to_arrow_schema(result._fields)
        # A filter would change which rows are within the limit.
        can_filter = result._limit is None and not self._transform
        if (
            where
            and can_filter
            and self._scan_plan
            and (scan := add_filter(self._scan_plan, where))
        ):
            result._context, plan = scan
            result._plan = result._scan_plan = plan
        else:
            result._plan = self.plan()
        return result

    def _has_exact_row_count(self, split: Split) -> bool:
        """Return whether each record of `split` that has no deletion vector bit is one row."""
        context = self._context
        return (
            type(split) is FileSplit
            and not self._transform
            and context.predicate == context.pruner.partition_predicate
            and not any(
                file.selection_vector or (context.schema.primary_keys and file.may_have_retractions)
                for file in split.files
            )
        )

    def _with_transform(self, transform: Transform, schema: pa.Schema) -> Result:
        """Return a result that applies `transform`, which must return batches of `schema`."""
        result = copy(self)
        result._transform = transform
        result.schema = schema
        return result

    def _count_rows_read(self) -> int:
        """Count the rows read. A split not decoded, such as a forwarded one, counts its records."""
        return sum(self._row_counts.get(split, split.row_count) for split in self._list_subsplits())

    @property
    def _storage(self) -> Storage:
        return self._context.directory.storage

    def _list_raw_files(self) -> list[RawFile] | None:
        """Return Parquet files that contain exactly these rows, or None if decoding is needed."""
        if self._transform or self._limit is not None:
            return None
        return list_raw_files(self._context, self.plan(), self._stored_fields)

    def __copy__(self) -> Result:
        duplicate = object.__new__(type(self))
        duplicate.__dict__.update(self.__dict__)
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_plan": self.plan(), "_row_counts": {}}

    def __repr__(self) -> str:
        return f"{self._format_title()}\n{format_text_table(self._list_columns())}"

    def _repr_html_(self) -> str:
        return format_html_table(self._format_title(), ("Column", "Type"), self._list_columns())

    def _format_title(self) -> str:
        """Describe the result without reading or planning it."""
        details = [f"Result of {self._context.directory.root}"]
        if self._snapshot_id is not None:
            details.append(f"snapshot {self._snapshot_id}")
        if self._context.predicate:
            details.append("filtered")
        if self._limit is not None:
            details.append(f"limit {self._limit:,}")
        return f"{', '.join(details)}. Read it with to_arrow(), to_pandas() or to_polars()."

    def _list_columns(self) -> list[tuple[str, str]]:
        return [(field.name, str(field.type)) for field in self.schema]

    @property
    def _thread_count(self) -> int:
        return self._context.options.get_thread_count(self._context.is_remote)

    def _list_subsplits(self) -> list[Split]:
        """Return the units of parallel work. Remote splits stay whole, to prefetch as a unit."""
        splits = self.plan()
        return (
            splits if self._context.is_remote else [p for s in splits for p in s.iter_subsplits()]
        )

    def _iter_batches(self, prefetch: bool) -> Iterator[pa.RecordBatch]:
        splits = self._list_subsplits()
        tables: Iterator[pa.Table] = chain.from_iterable(map(self._read_split, splits))
        # For one small split, handing its rows over from a thread costs more than reading them.
        is_small = len(splits) == 1 and splits[0].size < _MIN_READ_AHEAD_BYTES
        if prefetch and self._limit is None and not is_small:
            # A remote split prefetches its files, and releases each one after reading it.
            prefetched_fraction = 0.5 if self._context.is_remote else 0
            tasks = (
                ReadTask(
                    self._read_split(s), max(s.memory_weight, int(s.size * prefetched_fraction))
                )
                for s in splits
            )
            tables = read_ahead(tasks, self._thread_count)
        remaining = self._limit
        while remaining != 0 and (table := next(tables, None)) is not None:
            if remaining is not None:
                table = table.slice(0, remaining)
                remaining -= table.num_rows
            yield from table.to_batches(self._context.options.batch_rows)

    def _read_split(self, split: Split) -> Iterator[pa.Table]:
        snapshot_id = split.snapshot_id or self._snapshot_id
        with (
            add_error_context(table=self._context.directory.root, snapshot=snapshot_id),
            _translate_capacity_errors(),
        ):
            row_count = 0
            for commit, rows in split.read_rows_by_commit(self._context, self._stored_fields):
                if rows.table.num_rows:
                    row_count += rows.table.num_rows
                    yield self._to_output_table(rows, commit)
            self._row_counts[split] = row_count

    def _to_output_table(self, rows: RowsWithKinds, commit: SourceCommit) -> pa.Table:
        """Add the requested change columns, such as `_row_kind`, and apply the transform."""
        row_count = rows.table.num_rows
        stored_columns = iter(rows.table.columns)
        arrays = []
        for field in self._fields:
            if field.id == ROW_KIND.id:
                row_kinds = rows.row_kinds
                arrays.append(
                    pa.repeat(_ROW_KIND_NAMES[0], row_count)
                    if row_kinds is None
                    else _ROW_KIND_NAMES.take(to_arrow(row_kinds))
                )
            elif field.id == SNAPSHOT_ID.id:
                snapshot_id = commit.snapshot_id or self._snapshot_id
                arrays.append(to_arrow(np.full(row_count, snapshot_id, np.int64)))
            elif field.id == COMMIT_TIME.id:
                times = to_arrow(np.full(row_count, commit.commit_time_millis, np.int64))
                arrays.append(times.view(field.type.arrow_type))
            else:
                arrays.append(next(stored_columns))
        table = pa.Table.from_arrays(arrays, schema=self._read_schema)
        if self._transform is None:
            return table
        return pa.Table.from_batches(map(self._transform, table.to_batches()), self.schema)


@contextmanager
def _translate_capacity_errors() -> Iterator[None]:
    """Raise UnsupportedTable if a column overflows Arrow's 32-bit offsets.

    Batches are sized by stored bytes, which underestimate highly compressible values.
    """
    try:
        yield
    except (pa.ArrowCapacityError, pa.ArrowInvalid) as error:
        if isinstance(error, pa.ArrowInvalid) and "offset overflow" not in str(error):
            raise
        raise UnsupportedTable(
            "A column of one batch exceeds Arrow's limit of 2 GiB",
            remedy="Lower the read option read.batch-size.",
        ) from error


def _get_bit_width(field: Field) -> float:
    arrow_type = field.type.arrow_type
    return arrow_type.bit_width if pa.types.is_primitive(arrow_type) else float("inf")
