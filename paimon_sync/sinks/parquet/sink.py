"""`ParquetSink`: an append-only log of Parquet files, with one directory per batch.

A batch is one file, because no object store can create several files atomically.
"""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from paimon_sync.config.values import parse_choice
from paimon_sync.errors import (
    CursorConflict,
    DestinationRefused,
    NotFound,
    SnapshotUnreadable,
)
from paimon_sync.redaction import redact_value
from paimon_sync.sinks.batching import group_by_size
from paimon_sync.sinks.parquet.column_names import ColumnNameMapper, ColumnNames
from paimon_sync.sinks.parquet.commit_log import ParquetCommitLog
from paimon_sync.sinks.parquet.read_back import read_log
from paimon_sync.sinks.parquet.writer import write_parquet
from paimon_sync.sinks.staging import WORK_DIRECTORY, StagedFile, StagingDirectory, StagingEntry
from paimon_sync.storage import Storage
from paimon_sync.stream.continuity import CommitRecord, DestinationState, check_continuity
from paimon_sync.stream.destination_reader import DestinationReader
from paimon_sync.stream.remedies import RESYNC_HINT
from paimon_sync.stream.sink import Delivery, Sink, Staged, Target

if TYPE_CHECKING:
    from paimon_sync.read.result import Result

logger = logging.getLogger(__name__)

COMPRESSIONS = ("zstd", "snappy", "gzip", "brotli", "lz4", "none")
ROW_GROUP_BYTES = 32 << 20


class ParquetSink(Sink):
    """Writes each batch, exactly once, to `<location>/<batch id>/<stream id>.parquet`.

    Published files are immutable, so the sink rejects a batch that replaces partitions, and a
    resync into a location that contains Parquet files. `Sink` documents the methods.

    Args:
        location: The directory of the log, as a local path or a storage URL.
        storage_options: Credentials and other storage options, as for `Table.open`.
        compression: "zstd", "snappy", "gzip", "brotli", "lz4" or "none".

    Raises:
        InvalidArgument: `location`, `storage_options` or `compression` is invalid.
    """

    kind = "ParquetSink"
    is_immutable_log = True

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
        compression: str = "zstd",
    ) -> None:
        self._compression = parse_choice("compression", compression, COMPRESSIONS)
        self._storage, self._root = Storage.open(location, storage_options)

    def __repr__(self) -> str:
        return f"ParquetSink({redact_value(self._root)!r})"

    def holds_rows(self, target: Target) -> bool:
        return any(name.endswith(".parquet") for name in self._storage.list_files(self._root))

    def read_rows(
        self, target: Target, partitions: pa.Table | None = None
    ) -> Iterable[pa.RecordBatch]:
        mapper = ColumnNameMapper(self._open_log(target).read_state().column_names, target)
        return read_log(self._storage, self._root, target.stream_id, mapper)

    def open_reader(self, target: Target) -> DestinationReader:
        reader = super().open_reader(target)
        reader.is_ordered = True
        return reader

    def get_address(self) -> str:
        return self._root

    def read_destination_state(self, target: Target) -> DestinationState:
        return self._open_log(target).read_state().destination

    def write_commit_record(self, target: Target, record: CommitRecord) -> None:
        commit_log = self._open_log(target)
        commit_log.write_record(
            record, ColumnNameMapper(commit_log.read_state().column_names, target).names
        )

    def begin(self, delivery: Delivery) -> dict[str, Any]:
        state = self._open_log(delivery.target).read_state()
        check_continuity(state.destination, delivery.previous_version, delivery.baseline)
        if len(delivery.replaces_partitions):
            raise DestinationRefused(
                f"Batch {delivery.id} replaces partitions, but the Parquet log in {self._root} "
                "is append-only",
                remedy=f"Start a new log in an empty location. {RESYNC_HINT}",
            )
        if delivery.replaces_table and self.holds_rows(delivery.target):
            raise DestinationRefused(
                f"A resync starts a new log, but {self._root} already has Parquet files",
                remedy="Move the batch directories out of it, or use an empty location. "
                "Then run the stream again: the resync is still requested.",
            )
        stored_names = {} if delivery.replaces_table else state.column_names
        column_names = ColumnNameMapper(stored_names, delivery.target).names
        return {"attempt": os.urandom(8).hex(), "columns": column_names}

    def stage(self, delivery: Delivery, area: Any, rows: Result) -> list[Any] | None:
        handle = _StagingHandle.from_area(area)
        mapper = ColumnNameMapper(handle.column_names, delivery.target)
        staging = self._open_log(delivery.target).directory
        entry = StagingEntry(delivery.version, handle.attempt_id)
        name = f"{os.urandom(8).hex()}.staged"
        with rows.to_batches() as reader:
            batches = map(mapper.rename_columns, reader)
            staged_file = staging.write_file(entry, name, batches, self._encode_file)
        return staged_file.to_list() if staged_file else None

    def publish(self, delivery: Delivery, staged: Staged) -> None:
        commit_log = self._open_log(delivery.target)
        if self._check_already_published(commit_log, delivery):
            return
        handle = _StagingHandle.from_area(staged.area)
        staging = commit_log.directory
        entry = StagingEntry(delivery.version, handle.attempt_id)
        files = [StagedFile.from_part(part) for part in staged.parts if part]
        path = f"{self._root}/{delivery.id}/{delivery.target.stream_id}.parquet"
        needs_move = bool(files) and not self._storage.get_file_info(path)
        if not commit_log.has_intent(delivery.version):
            try:
                if needs_move:
                    self._assemble_final_file(staging, entry, files)
            except (NotFound, SnapshotUnreadable) as error:
                if commit_log.has_intent(delivery.version) or self._check_already_published(
                    commit_log, delivery
                ):
                    raise CursorConflict(
                        f"Another runner is publishing batch {delivery.id}"
                    ) from None
                raise DestinationRefused(
                    f"The staged files of prepared batch {delivery.id} are missing or corrupt: "
                    f"{error.message}",
                    remedy=f"Restore them, or start a new log in an empty location. {RESYNC_HINT}",
                ) from None
            commit_log.write_intent(delivery.version)
        # If runners with two cursor stores publish concurrently, at least one sees both intents.
        if self._check_already_published(commit_log, delivery):
            return
        if needs_move:
            # The file existed when the intent was written, so an earlier attempt has moved it.
            with suppress(NotFound):
                self._storage.move_file(staging.get_path(entry, _get_final_name(files)), path)
        # The commit record proves the delivery even after a consumer has removed the file.
        column_names = ColumnNameMapper(handle.column_names, delivery.target).names
        commit_log.write_record(delivery.commit_record, column_names)
        logger.debug("Committed batch %s to %r", delivery.id, self)

    def discard(self, delivery: Delivery, staged: Staged) -> None:
        handle = _StagingHandle.from_area(staged.area)
        entry = StagingEntry(delivery.version, handle.attempt_id)
        self._open_log(delivery.target).directory.delete_staged_files(entry)

    def clean(self, delivery: Delivery) -> None:
        self._open_log(delivery.target).delete_entries(delivery.version)

    def _open_log(self, target: Target) -> ParquetCommitLog:
        path = f"{self._root}/{WORK_DIRECTORY}/{target.stream_id}"
        return ParquetCommitLog(StagingDirectory(self._storage, path))

    def _check_already_published(self, commit_log: ParquetCommitLog, delivery: Delivery) -> bool:
        """Return whether the batch is committed. Raise DestinationMismatch if it may not be."""
        state = commit_log.read_state(delivery.version).destination
        if state.record and state.record.version == delivery.version:
            logger.info("Skipping batch %s: it is already committed to %r", delivery.id, self)
            return True
        check_continuity(state, delivery.previous_version, delivery.baseline)
        return False

    def _assemble_final_file(
        self, staging: StagingDirectory, entry: StagingEntry, files: Sequence[StagedFile]
    ) -> None:
        """Check the row count of each staged file, and concatenate several into one."""
        if len(files) > 1:
            batches = _read_files(staging, entry, files)
            staging.write_file(entry, _get_final_name(files), batches, self._encode_file)
        else:
            with _open_parquet_file(staging, entry, files[0]):
                pass

    def _encode_file(self, file: Any, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
        # A tombstone may have nulls in all columns except its key.
        nullable_schema = pa.schema(field.with_nullable(True) for field in schema)
        groups = group_by_size(batches, ROW_GROUP_BYTES)
        return write_parquet(file, nullable_schema, groups, self._compression)


class _StagingHandle(NamedTuple):
    """The result of `begin`. In cursor format 1 it is only the attempt id."""

    attempt_id: str
    column_names: ColumnNames

    @classmethod
    def from_area(cls, area: Any) -> _StagingHandle:
        return cls(area, {}) if isinstance(area, str) else cls(area["attempt"], area["columns"])


def _read_files(
    staging: StagingDirectory, entry: StagingEntry, files: Sequence[StagedFile]
) -> Iterator[pa.RecordBatch]:
    for staged_file in files:
        with _open_parquet_file(staging, entry, staged_file) as parquet_file:
            yield from parquet_file.iter_batches()


@contextmanager
def _open_parquet_file(
    staging: StagingDirectory, entry: StagingEntry, staged_file: StagedFile
) -> Iterator[pq.ParquetFile]:
    """Open a staged file, and check its row count against the one that `stage` returned."""
    with staging.open_file(entry, staged_file) as file:
        parquet_file = pq.ParquetFile(file)
        staging.validate_row_count(entry, staged_file, parquet_file.metadata.num_rows)
        yield parquet_file


def _get_final_name(files: Sequence[StagedFile]) -> str:
    return files[0].name if len(files) == 1 else "concatenated.staged"
