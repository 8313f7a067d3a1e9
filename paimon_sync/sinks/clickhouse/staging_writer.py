"""Staging one part of a batch: as blocks, or in a staging table with concurrent INSERTs."""

import logging
from collections.abc import Buffer, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from paimon_sync.errors import DestinationRefused, PaimonError, SnapshotUnreadable
from paimon_sync.format.arrays import to_arrow, to_mask
from paimon_sync.sinks.batching import group_by_size, run_in_order
from paimon_sync.sinks.clickhouse.alter import MAX_MERGE_SIZE_SETTING
from paimon_sync.sinks.clickhouse.bookkeeping import Bookkeeping
from paimon_sync.sinks.clickhouse.connection import Rejected
from paimon_sync.sinks.clickhouse.introspection import TableInfo
from paimon_sync.sinks.clickhouse.pass_through import ParquetPassThrough, PassThroughUnsafe
from paimon_sync.sinks.clickhouse.replicas import ReplicaConnection
from paimon_sync.sinks.clickhouse.schema import (
    DELETED_COLUMN,
    PART_COLUMN,
    ROW_COLUMN,
    ROW_KIND_COLUMN,
    STREAM_COLUMN,
    VERSION_COLUMN,
    ExpectedSchema,
)
from paimon_sync.sinks.clickhouse.staged_blocks import BLOCK_READ_SETTINGS, StagedBlock
from paimon_sync.sinks.clickhouse.values import ColumnConverter

if TYPE_CHECKING:
    from paimon_sync.read.result import Result

logger = logging.getLogger(__name__)

MAX_CONCURRENT_INSERTS = 3
TARGET_INSERT_BYTES = 12 << 20
MAX_SMALL_PART_BYTES = 4 << 20
"""Above this size, moving data parts saves more than a staging table costs."""

# With no merges, the rows of a staging table can be counted and its parts keep their names.
_STAGING_SETTINGS = (
    f"{MAX_MERGE_SIZE_SETTING} = 0, max_number_of_merges_with_ttl_in_pool = 0,"
    " parts_to_delay_insert = 100000, parts_to_throw_insert = 100000"
)
# A wide part has several files for each column, which are slow to create, move and drop. Merges
# in the destination table follow its own settings.
_COMPACT_PART_SETTING = f"min_bytes_for_wide_part = {64 << 20}"
_MAX_YEAR_EXPRESSIONS = {
    "Date32": "toYear(toDate32OrNull('9999-12-31'))",
    "DateTime64": "toYear(fromUnixTimestamp64Milli(253402300799000, 'UTC'))",
}


@dataclass(frozen=True)
class StagedPart:
    """A staging table or a run of blocks, as the cursor stores it with a prepared batch."""

    id: int
    row_count: int
    tombstone_count: int | None = None
    """None in a batch that a release of format 1 prepared."""
    block_row_counts: tuple[int, ...] = ()
    """Empty if the rows are in a staging table."""

    @property
    def blocks(self) -> list[StagedBlock]:
        return [
            StagedBlock(self.id + index, row_count)
            for index, row_count in enumerate(self.block_row_counts)
        ]

    def to_list(self) -> list[int | None]:
        return [self.id, self.row_count, self.tombstone_count, *self.block_row_counts]

    @classmethod
    def from_list(cls, stored: Sequence[int]) -> StagedPart:
        tombstone_count = stored[2] if len(stored) > 2 else None
        return cls(stored[0], stored[1], tombstone_count, tuple(stored[3:]))


@dataclass(frozen=True)
class StagingWriter:
    """Stages rows for the table `template`. `table_name` is for a staging table, if one is used."""

    bookkeeping: Bookkeeping
    table_name: str
    template: TableInfo
    schema: ExpectedSchema
    version: int
    part_id: int

    @property
    def connection(self) -> ReplicaConnection:
        return self.bookkeeping.connection

    def write_rows(self, rows: Result) -> StagedPart:
        """Stage `rows`. A staging table is local, so a replicated table gets only blocks."""
        if not self.template.is_replicated and (row_count := self._send_parquet_files(rows)):
            return self._count_staged_rows(row_count)
        with rows.to_batches() as reader:
            groups = group_by_size(
                reader, TARGET_INSERT_BYTES, extra_bytes_per_row=8 * len(self._constant_columns)
            )
            first_group = next(groups, None)
            if first_group is None:
                return StagedPart(self.part_id, 0, 0)
            is_small = sum(map(self._compute_size, first_group)) <= MAX_SMALL_PART_BYTES
            # Unlike a list, an iterator releases the group once it has been consumed.
            groups = chain(iter([first_group]), groups)
            del first_group
            if is_small or self.template.is_replicated:
                return self._write_blocks(groups)
            return self._count_staged_rows(self._send_record_batches(groups))

    def _compute_size(self, batch: pa.RecordBatch) -> int:
        return int(batch.nbytes) + 8 * len(self._constant_columns) * len(batch)

    def _write_blocks(self, groups: Iterable[list[pa.RecordBatch]]) -> StagedPart:
        row_counts: list[int] = []
        tombstone_count = 0
        try:
            for group in groups:
                batches = self._convert_batches(group, sum(row_counts))
                block = StagedBlock(self.part_id + len(row_counts), sum(map(len, batches)))
                data = b"".join(_iter_messages(batches))
                self.bookkeeping.run_on_any_replica(partial(self._write_block, block, data))
                row_counts.append(block.row_count)
                if self.schema.key_columns:
                    tombstone_count += sum(
                        pc.sum(batch[DELETED_COLUMN]).as_py() for batch in batches
                    )
        except Exception:
            # A large batch that fails on every attempt would otherwise fill the disk.
            if block_ids := [self.part_id + index for index in range(len(row_counts))]:
                with suppress(PaimonError):
                    self.bookkeeping.block_store.delete_blocks(block_ids)
            raise
        return StagedPart(self.part_id, sum(row_counts), tombstone_count, tuple(row_counts))

    def _write_block(self, block: StagedBlock, data: bytes) -> None:
        store = self.bookkeeping.block_store
        store.write_block(self.version, block, data, is_replicated=self.template.is_replicated)
        # Only the server can reject a value of these types, and it must before the prepare step.
        column_types = (self.template.columns[name].type_string for name in self._converters)
        if any("Enum" in name or "FixedString" in name for name in column_types):
            source = store.build_source(self.version, block.id, self.template, self.schema)
            self.connection.fetch_rows(
                f"SELECT count() FROM {source} WHERE NOT ignore(*)",
                **BLOCK_READ_SETTINGS,
            )

    def _count_staged_rows(self, sent_row_count: int) -> StagedPart:
        tombstone_expression = f"countIf({DELETED_COLUMN})" if self.schema.key_columns else "0"
        ((row_count, tombstone_count),) = self.connection.fetch_rows(
            f"SELECT count(), {tombstone_expression} FROM {self._qualified_name}"
        )
        if row_count != sent_row_count:
            raise DestinationRefused(
                f"Staging table {self.table_name} has {row_count} rows, expected {sent_row_count}"
            )
        return StagedPart(self.part_id, row_count, tombstone_count)

    @property
    def _qualified_name(self) -> str:
        return self.connection.qualify_table(self.table_name)

    @property
    def _constant_columns(self) -> dict[str, int]:
        return {
            STREAM_COLUMN: self.schema.owner_id,
            VERSION_COLUMN: self.version,
            PART_COLUMN: self.part_id,
        }

    @cached_property
    def _converters(self) -> dict[str, ColumnConverter]:
        @cache
        def has_extended_range(type_name: str) -> bool:
            query = f"SELECT {_MAX_YEAR_EXPRESSIONS[type_name]} = 9999"
            fetch_value = partial(self.connection.fetch_value, query)
            return bool(self.bookkeeping.run_on_any_replica(fetch_value))

        return {
            field.name: ColumnConverter(
                field.name, field.name in self.schema.key_columns, has_extended_range
            )
            for field in self.schema.fields
        }

    def _create_table(self) -> None:
        clauses = f"{self.template.clauses}, {_STAGING_SETTINGS}"
        if "_for_wide_part = " not in self.template.clauses:
            clauses += f", {_COMPACT_PART_SETTING}"
        self.connection.execute_statement(
            f"CREATE OR REPLACE TABLE {self._qualified_name}"
            f" AS {self.connection.qualify_table(self.template.name)} ENGINE = MergeTree {clauses}"
        )
        # The server fills the constant columns, which would be a large part of a narrow row.
        commands = (
            f"MODIFY COLUMN {name} MATERIALIZED {value}"
            for name, value in self._constant_columns.items()
        )
        self.connection.execute_statement(
            f"ALTER TABLE {self._qualified_name} {', '.join(commands)}"
        )

    def _send_record_batches(self, groups: Iterable[list[pa.RecordBatch]]) -> int:
        """Insert `groups` into a new staging table, and return their row count."""
        row_count = 0

        def iter_inserts() -> Iterator[Callable[[], None]]:
            nonlocal row_count
            for batches in groups:
                yield partial(self._insert_batches, batches, row_count)
                row_count += sum(map(len, batches))

        self._create_table()
        list(run_in_order(iter_inserts(), MAX_CONCURRENT_INSERTS))
        return row_count

    def _insert_batches(self, batches: list[pa.RecordBatch], row_offset: int) -> None:
        batches = self._convert_batches(batches, row_offset)
        # After validation, only tombstones have nulls in columns that are not Nullable.
        self.connection.insert_data(
            self.table_name,
            batches[0].schema.names,
            _iter_messages(batches),
            "ArrowStream",
            input_format_null_as_default=1,
        )

    def _convert_batches(
        self, batches: list[pa.RecordBatch], row_offset: int
    ) -> list[pa.RecordBatch]:
        converted_batches = []
        for batch in batches:
            converted_batches.append(self._convert_batch(batch, row_offset))
            row_offset += len(batch)
        return converted_batches

    def _convert_batch(self, batch: pa.RecordBatch, row_offset: int) -> pa.RecordBatch:
        row_count = len(batch)
        metadata: dict[str, npt.NDArray[Any]] = {}
        live_mask = None
        if self.schema.is_changelog:
            metadata[ROW_COLUMN] = np.arange(row_offset, row_offset + row_count, dtype=np.uint64)
        elif self.schema.key_columns:
            deleted_mask = pc.starts_with(batch[ROW_KIND_COLUMN], "-D")
            metadata[DELETED_COLUMN] = to_mask(deleted_mask).view(np.uint8)
            live_mask = pc.invert(deleted_mask) if deleted_mask.true_count else None
        batch = self.schema.rename_columns(batch)
        converted = {
            name: converter.convert_array(
                batch[name],
                self.template.columns[name].type,
                None if converter.is_key else live_mask,
            )
            for name, converter in self._converters.items()
        }
        columns = {column.name: column.select_array(converted) for column in self.schema.columns}
        columns |= {name: to_arrow(values) for name, values in metadata.items()}
        return pa.record_batch(columns)

    def _send_parquet_files(self, rows: Result) -> int:
        """Insert Parquet files without decoding them. Return 0 if that could alter a value."""
        pass_through = ParquetPassThrough(
            self.connection, self.table_name, self.template, self.schema, self._converters
        )
        if not (files := pass_through.select_files(rows)):
            return 0
        self._create_table()
        inserts = pass_through.iter_inserts(rows._storage, files)
        try:
            list(run_in_order(inserts, MAX_CONCURRENT_INSERTS))
        except PassThroughUnsafe, Rejected, SnapshotUnreadable:
            # The library's reader either succeeds, or names the corrupt file or the value.
            logger.info("Parquet pass-through to %s failed; decoding instead", self.table_name)
            return 0
        return sum(file.row_count for file in files)


def _iter_messages(batches: Sequence[pa.RecordBatch]) -> Iterator[Buffer]:
    """Yield `batches` in the Arrow streaming format."""
    for message in (batches[0].schema, *batches):
        yield message.serialize()
