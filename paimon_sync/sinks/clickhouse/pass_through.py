"""Sending a batch's Parquet files to ClickHouse without decoding them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from paimon_sync.read.file_groups import group_by_stored_size
from paimon_sync.read.raw_files import RawFile, concatenate_raw_files
from paimon_sync.read.result import Result
from paimon_sync.sinks.clickhouse.introspection import TableInfo
from paimon_sync.sinks.clickhouse.replicas import ReplicaConnection
from paimon_sync.sinks.clickhouse.schema import ExpectedSchema
from paimon_sync.sinks.clickhouse.types import to_clickhouse_type
from paimon_sync.sinks.clickhouse.values import ColumnConverter
from paimon_sync.storage import Storage

MIN_PASS_THROUGH_FILE_BYTES = 1 << 20
"""The minimum average size of Parquet files that are sent without decoding."""
# Each INSERT creates a data part, which has a fixed cost to write, move, drop and merge.
_MAX_CONCATENATED_BYTES = 16 << 20
_READ_CHUNK_BYTES = 8 << 20
_INSERT_SETTINGS: dict[str, Any] = {
    "input_format_null_as_default": 0,
    "input_format_parquet_allow_missing_columns": 0,
    # The limits of an INSERT's block. Smaller blocks from the decoder would be copied to build one.
    "input_format_parquet_max_block_size": 1 << 20,
    "input_format_parquet_prefer_block_bytes": 256 << 20,
}
# The Parquet decoders of older servers ignore page checksums, and would store corrupt values.
_CHECKSUM_SUPPORT_QUERY = (
    "SELECT countIf(value = '1') = 2 FROM system.settings WHERE name IN"
    " ('input_format_parquet_verify_checksums', 'input_format_parquet_use_native_reader_v3')"
)


class PassThroughUnsafe(Exception):
    """ClickHouse might decode a Parquet file differently from this library's reader."""


@dataclass(frozen=True)
class ParquetPassThrough:
    """Inserts files into `table_name`, which has the columns of `template`."""

    connection: ReplicaConnection
    table_name: str
    template: TableInfo
    schema: ExpectedSchema
    converters: Mapping[str, ColumnConverter]

    def select_files(self, rows: Result) -> list[RawFile]:
        """Return the files of `rows`, or none if sending them could alter a value or is slower."""
        schema = self.schema
        if schema.is_changelog or schema.key_columns or schema.renamed_columns:
            return []
        if not (
            all(map(self._has_default_type, schema.fields)) and (files := rows._list_raw_files())
        ):
            return []
        if sum(file.size for file in files) < MIN_PASS_THROUGH_FILE_BYTES * len(files):
            return []
        return files if self.connection.fetch_value(_CHECKSUM_SUPPORT_QUERY) else []

    def iter_inserts(
        self, storage: Storage, files: Sequence[RawFile]
    ) -> Iterator[Callable[[], None]]:
        """Yield functions that together insert `files`. Each may raise `PassThroughUnsafe`."""
        for group in group_by_stored_size(files, _MAX_CONCATENATED_BYTES):
            if len(group) == 1:
                yield partial(self._stream_file, storage, group[0])
            else:
                yield partial(self._insert_concatenated, storage, group)

    def _has_default_type(self, field: pa.Field) -> bool:
        if pa.types.is_nested(field.type) or pa.types.is_time(field.type):
            return False
        return self.template.columns[field.name].type == to_clickhouse_type(field)

    def _stream_file(self, storage: Storage, file: RawFile) -> None:
        with storage.open_input(file.path, file.size) as source:
            self._validate_footer(file, source)
            self._insert_chunks(
                source.read_at(min(_READ_CHUNK_BYTES, file.size - offset), offset)
                for offset in range(0, file.size, _READ_CHUNK_BYTES)
            )

    def _insert_concatenated(self, storage: Storage, files: Sequence[RawFile]) -> None:
        contents = storage.read_files([file.path for file in files])
        for file, content in zip(files, contents, strict=True):
            if len(content) != file.size:
                raise PassThroughUnsafe
            self._validate_footer(file, pa.BufferReader(content))
        concatenated = concatenate_raw_files(files, contents)
        for content in [concatenated] if concatenated else contents:
            self._insert_chunks([content])

    def _insert_chunks(self, chunks: Iterable[bytes]) -> None:
        self.connection.insert_data(
            self.table_name, list(self.converters), chunks, "Parquet", **_INSERT_SETTINGS
        )

    def _validate_footer(self, file: RawFile, source: pa.NativeFile) -> None:
        """Check the file's types, its row count, and the bounds of its temporal columns."""
        if (bounds := file.read_temporal_bounds(source)) is None:
            raise PassThroughUnsafe
        for field in self.schema.fields:
            converter = self.converters[field.name]
            column_type = self.template.columns[field.name].type
            for ticks in bounds.get(field.name, ()):
                if not converter.is_in_range(ticks, field.type, column_type):
                    raise PassThroughUnsafe
