"""`SqlSink`: stages rows without locks, then commits them and their record in one transaction."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import msgspec
import pyarrow as pa

from paimon_sync.config.values import parse_boolean
from paimon_sync.errors import DestinationRefused, SnapshotUnreadable
from paimon_sync.sinks.sql.commit_log import COMMIT_LOG, create_commit_log
from paimon_sync.sinks.sql.destination import Destination
from paimon_sync.sinks.sql.dialect import Dialect, Session, StagingArea
from paimon_sync.sinks.sql.history import GAP_LOG, create_gap_log
from paimon_sync.sinks.sql.layout import Layout
from paimon_sync.sinks.sql.names import build_internal_name
from paimon_sync.sinks.sql.row_writer import Removal
from paimon_sync.sinks.sql.staged_rows import (
    RowEncoder,
    StagedPart,
    StagingHandle,
    encode_columns,
    open_row_source,
)
from paimon_sync.stream.continuity import CommitRecord, DestinationState
from paimon_sync.stream.destination_reader import DestinationReader
from paimon_sync.stream.remedies import RESYNC_HINT
from paimon_sync.stream.sink import Delivery, DestinationNames, Sink, Staged, Target

if TYPE_CHECKING:
    from paimon_sync.read.result import Result

logger = logging.getLogger(__name__)


class _AccessCheckFinished(Exception):
    """Rolls back the transaction of `check_access`."""


class SqlSink(Sink):
    """The common base of `PostgresSink` and `DuckDBSink`. `Sink` documents the methods."""

    can_replace = True

    def __init__(self, dialect: Dialect, *, keep_history: bool, check_row_count: bool) -> None:
        self._dialect = dialect
        self._keeps_history = parse_boolean("keep_history", keep_history)
        self._checks_row_count = parse_boolean("check_row_count", check_row_count)
        self.needs_commit_times = self._keeps_history

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.get_address()!r})"

    def get_address(self) -> str:
        return self._dialect.get_address()

    def describe_destination(self) -> DestinationNames:
        return DestinationNames(self._dialect.table.schema, self._dialect.table.table)

    def get_remedy_options(self) -> dict[str, object]:
        return {
            "table": str(self._dialect.table),
            "keep_history": True if self._keeps_history else None,
            "check_row_count": None if self._checks_row_count else False,
        }

    def holds_rows(self, target: Target) -> bool:
        table = self._dialect.table.table
        with self._dialect.begin_transaction(is_write=False) as session:
            return session.describe_table(table) is not None and session.has_rows(table)

    def read_destination_state(self, target: Target) -> DestinationState:
        with self._read_destination(target) as destination:
            return destination.read_state()

    def write_commit_record(self, target: Target, record: CommitRecord) -> None:
        with self._dialect.begin_transaction(is_write=True) as session:
            create_commit_log(session)
            self._load_destination(session, target).write_record(record)

    def adopt(self, target: Target) -> None:
        layout = self._build_layout(target)
        with self._dialect.begin_transaction(is_write=True) as session:
            _create_logs(session, layout)
            self._load_destination(session, target).adopt_table(layout)

    def count_rows(self, target: Target) -> int:
        with self._read_destination(target) as destination:
            return destination.count_rows()

    def read_rows(
        self, target: Target, partitions: pa.Table | None = None
    ) -> Iterator[pa.RecordBatch]:
        with self._read_destination(target) as destination:
            yield from destination.read_rows(self._build_layout(target))

    def open_reader(self, target: Target) -> DestinationReader:
        reader = super().open_reader(target)
        reader.is_ordered = True
        return reader

    def check_access(self, target: Target) -> None:
        if self._dialect.check_missing_database():
            return
        probe_name = build_internal_name(os.urandom(8).hex())
        with (
            suppress(_AccessCheckFinished),
            self._dialect.begin_transaction(is_write=True) as session,
        ):
            session.create_schema()
            session.execute(f"CREATE TABLE {session.qualify_name(probe_name)} (id INTEGER)")
            for table in (self._dialect.table.table, COMMIT_LOG):
                session.check_privileges(table)
            raise _AccessCheckFinished

    def begin(self, delivery: Delivery) -> Any:
        layout = self._build_layout(delivery.target)
        with self._dialect.begin_transaction(is_write=False) as session:
            destination = self._load_destination(session, delivery.target)
            destination.check_continuity(delivery)
            columns = destination.check_table(delivery, layout)
            has_logs = _has_logs(session, layout)
        if not has_logs:
            # Inside a batch's transaction, this would make the schema's other tables wait for it.
            with self._dialect.begin_transaction(is_write=True) as session:
                _create_logs(session, layout)
        attempt_id = os.urandom(4).hex()
        data_names = [column.name for column in layout.data_columns if column.name in columns]
        max_lengths = {name: columns[name].max_length for name in data_names}
        handle = StagingHandle(
            attempt_id=attempt_id,
            partitions=self._stage_partitions(delivery, layout, attempt_id),
            keeps_history=self._keeps_history,
            not_null_names=tuple(name for name in data_names if not columns[name].is_nullable),
            max_lengths={name: length for name, length in max_lengths.items() if length},
            min_time_millis=destination.commit_time_millis,
            end_time_millis=max([destination.commit_time_millis, *delivery.commit_times.values()]),
        )
        return msgspec.to_builtins(handle)

    def stage(self, delivery: Delivery, area: Any, rows: Result) -> Any:
        handle = msgspec.convert(area, StagingHandle)
        encoder = RowEncoder(self._dialect, self._build_layout(delivery.target), delivery, handle)
        with rows.to_batches() as reader:
            name = self._dialect.stage_rows(
                self._get_area(delivery, handle.attempt_id), encoder.encode_batches(reader)
            )
        if name is None:
            return None
        return msgspec.to_builtins(StagedPart(name, encoder.row_count, encoder.retraction_count))

    def publish(self, delivery: Delivery, staged: Staged) -> None:
        dialect = self._dialect
        handle = msgspec.convert(staged.area, StagingHandle)
        # A prepared batch keeps the layout that it was staged in.
        layout = Layout.from_target(delivery.target, dialect, keeps_history=handle.keeps_history)
        area = self._get_area(delivery, handle.attempt_id)
        parts = [msgspec.convert(part, StagedPart) for part in staged.parts if part]
        with _report_lost_parts(delivery), dialect.begin_transaction(is_write=True) as session:
            destination = self._load_destination(session, delivery.target)
            if destination.record and destination.record.version == delivery.version:
                logger.info("Skipping batch %s: it is already committed to %r", delivery.id, self)
                return
            state = destination.check_continuity(delivery)
            destination.check_table(delivery, layout)
            if not _has_logs(session, layout):
                _create_logs(session, layout)
            source = open_row_source(dialect, session, area, parts, layout.staged_columns)
            removal = Removal() if len(delivery.replaces_partitions) else None
            if handle.partitions:
                columns = layout.partition_columns
                partitions = open_row_source(dialect, session, area, [handle.partitions], columns)
                removal = Removal(partitions.relation, columns)
            destination.publish_batch(delivery, state, layout, handle, source, removal)
        logger.debug("Committed batch %s to %r", delivery.id, self)

    def discard(self, delivery: Delivery, staged: Staged) -> None:
        area = self._get_area(delivery, msgspec.convert(staged.area, StagingHandle).attempt_id)
        self._dialect.delete_staged_parts(area, includes_earlier=False)

    def clean(self, delivery: Delivery) -> None:
        self._dialect.delete_staged_parts(self._get_area(delivery, ""), includes_earlier=True)

    def close(self) -> None:
        self._dialect.close()

    def _build_layout(self, target: Target) -> Layout:
        return Layout.from_target(target, self._dialect, keeps_history=self._keeps_history)

    def _get_area(self, delivery: Delivery, attempt_id: str) -> StagingArea:
        table = self._dialect.fold_name(self._dialect.table.table)
        prefix = build_internal_name(table, delivery.target.stream_id)
        return StagingArea(prefix, delivery.version, attempt_id)

    def _load_destination(self, session: Session, target: Target) -> Destination:
        return Destination(self._dialect, session, target, checks_row_count=self._checks_row_count)

    @contextmanager
    def _read_destination(self, target: Target) -> Iterator[Destination]:
        with self._dialect.begin_transaction(is_write=False) as session:
            yield self._load_destination(session, target)

    def _stage_partitions(
        self, delivery: Delivery, layout: Layout, attempt_id: str
    ) -> StagedPart | None:
        partitions = delivery.replaces_partitions
        if not (len(partitions) and partitions.num_columns):
            return None
        if partitions.column_names != list(delivery.target.partition_keys):
            raise DestinationRefused(
                f"Batch {delivery.id} replaces partitions, but the stream does not deliver the "
                f"partition columns {', '.join(partitions.column_names)}",
                remedy=RESYNC_HINT,
            )
        batches = (
            pa.record_batch(encode_columns(self._dialect, layout.partition_columns, batch))
            for batch in partitions.to_batches()
        )
        name = self._dialect.stage_rows(self._get_area(delivery, attempt_id), batches)
        assert name is not None
        return StagedPart(name, len(partitions))


@contextmanager
def _report_lost_parts(delivery: Delivery) -> Iterator[None]:
    try:
        yield
    except SnapshotUnreadable as error:
        raise DestinationRefused(
            f"The staged rows of prepared batch {delivery.id} are missing or corrupt: "
            f"{error.message}",
            remedy=RESYNC_HINT,
        ) from None


def _has_logs(session: Session, layout: Layout) -> bool:
    has_gap_log = layout.kind != "history" or session.has_table(GAP_LOG)
    return has_gap_log and session.has_table(COMMIT_LOG)


def _create_logs(session: Session, layout: Layout) -> None:
    create_commit_log(session)
    if layout.kind == "history":
        create_gap_log(session)
