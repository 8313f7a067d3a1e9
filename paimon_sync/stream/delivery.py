"""The two-phase commit of one batch: begin, stage, prepare, publish, and advance the cursor."""

import json
import logging
import time
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from paimon_sync.errors import CursorConflict, InvalidArgument, PaimonError, StreamChanged
from paimon_sync.format.path_factory import PathFactory
from paimon_sync.read.result import Result
from paimon_sync.stream.context import StreamContext
from paimon_sync.stream.definition import BoundDefinition
from paimon_sync.stream.destination import DestinationChecker, build_commit_record, get_sink_kind
from paimon_sync.stream.failures import classify_read_errors, handle_failure
from paimon_sync.stream.origin import attribute_errors_to_sink
from paimon_sync.stream.sink import Delivery, Sink, Staged
from paimon_sync.stream.state.change_set import MAX_LISTED_PARTITIONS, ChangeSet, limit_partitions
from paimon_sync.stream.state.cursor import Cursor, PendingBatch, PreparedCommit

logger = logging.getLogger(__name__)

MAX_REPORTED_PARTITIONS = 100
_MAX_SHARD_COUNT = 32


@dataclass(frozen=True)
class BatchReport:
    """A delivered batch.

    Attributes:
        id: The batch's id.
        after: The snapshot before its range, or 0 in a full load.
        through: The last snapshot of its range.
        rows: The rows that were delivered.
        bytes: The size of the files that it read.
        seconds: The time from planning to commit.
        partitions: The names of the partitions that it changed.
        replaced: Whether it replaced partitions, or was part of a replacement of the table.
        is_partition_list_complete: If false, any partition may have changed. See `ChangeSet`.
        replaces_table: Whether it was part of a replacement of the whole table.
    """

    id: str
    after: int
    through: int
    rows: int
    bytes: int
    seconds: float
    partitions: tuple[str, ...]
    replaced: bool
    is_partition_list_complete: bool = True
    replaces_table: bool = False

    def to_change_set(self) -> ChangeSet:
        """Return the change set of this batch alone."""
        return ChangeSet(
            batches=1,
            rows=self.rows,
            bytes=self.bytes,
            after=self.after,
            through=self.through,
            partitions=self.partitions,
            is_partition_list_complete=self.is_partition_list_complete,
            replaces_table=self.replaces_table,
        )


class Shard(NamedTuple):
    """A run of adjacent splits, so that the shards in order have the batch's rows in order."""

    shard_index: int
    shard_count: int
    split_count: int
    """That of the whole batch, as the worker planned it."""


class StagedShard(NamedTuple):
    part: Any
    """What `Sink.stage` returned."""
    row_count: int
    shard: Shard

    def to_json(self) -> list[Any]:
        """Return the form that Airflow stores in an XCom."""
        shard = self.shard
        return [
            self.part,
            self.row_count,
            [shard.shard_index, shard.shard_count, shard.split_count],
        ]

    @classmethod
    def from_json(cls, value: Sequence[Any]) -> StagedShard:
        part, row_count, (shard_index, shard_count, split_count) = value
        return cls(part, row_count, Shard(shard_index, shard_count, split_count))


class BatchDelivery:
    """Takes the cursor's pending batch to its destination. Each step may run in another process."""

    def __init__(self, context: StreamContext, cursor: Cursor, rows: Result | None) -> None:
        """A prepared batch has no `rows`: it is published without the source."""
        bound = BoundDefinition.from_cursor(cursor)
        assert cursor.pending is not None
        assert bound is not None
        self._context = context
        self._cursor = cursor
        self._rows = rows
        self._bound = bound
        self._path_factory = PathFactory(context.table._directory, bound.schema)
        self._start_time = time.monotonic()
        self._handled_error: PaimonError | None = None
        self._checker: DestinationChecker | None = None
        self._has_heartbeat = False
        self.pending: PendingBatch = cursor.pending
        self.is_setup = False
        """Whether it has no rows, and only creates the destination and its commit record."""
        self.is_cancelled = False
        """Whether its files expired, and `on_expired` has moved the stream on."""
        self.truncated_partitions = self._path_factory.decode_partitions(
            map(bytes.fromhex, self.pending.truncated_partitions)
        )

    @property
    def is_prepared(self) -> bool:
        return self.pending.prepared is not None

    @property
    def rows(self) -> Result:
        if self._rows is None:
            raise self._create_sink_changed_error()
        return self._rows

    @property
    def schema(self) -> pa.Schema:
        if prepared := self.pending.prepared:
            return pa.ipc.read_schema(pa.py_buffer(b64decode(prepared.encoded_schema)))
        return self.rows.schema

    def deliver_to_sink(self, sink: Sink, executor: Executor | None = None) -> BatchReport:
        """Run every step. The workers of `executor` only stage."""
        if self.is_prepared:
            return self.publish_batch(sink, None, [])
        with self.run_heartbeat():
            staging_handle = self.begin_attempt(sink)
            try:
                if executor is None:
                    shards = [self.stage_shard(sink, staging_handle)]
                else:
                    shards = self._stage_in_executor(executor, sink, staging_handle)
            except Exception:
                self._discard_attempt(sink, Staged(staging_handle, []))
                raise
            return self.publish_batch(sink, staging_handle, shards)

    def begin_attempt(self, sink: Sink) -> Any:
        """Prepare the destination's schema, and return a staging handle, which is JSON."""
        with self.handle_errors():
            checker = self._get_checker(sink)
            delivery = self._build_delivery(checker)
            with checker.explain_errors(self._cursor):
                requires_empty = self._cursor.requires_empty_destination
                if not (requires_empty and sink.holds_rows(delivery.target)):
                    return sink.begin(delivery)
            checker.check_record(self._cursor)
            raise checker.create_not_empty_error()

    def count_shards(self, max_count: int = _MAX_SHARD_COUNT) -> int:
        """Return how many workers can usefully stage this batch."""
        return max(min(len(self.rows.plan()), max_count), 1)

    def stage_shard(
        self, sink: Sink, staging_handle: Any, shard_index: int = 0, shard_count: int = 1
    ) -> StagedShard:
        """Stage one shard. Repeating it is harmless, because only one result is published."""
        with self.handle_errors():
            checker = self._get_checker(sink)
            delivery = self._build_delivery(checker)
            shard = Shard(shard_index, shard_count, len(self.rows.plan()))
            rows = self._select_rows(shard)
            with checker.explain_errors(self._cursor):
                return _stage_rows(sink, delivery, staging_handle, rows, shard)

    def publish_batch(
        self, sink: Sink, staging_handle: Any, shards: Sequence[StagedShard]
    ) -> BatchReport:
        """Record `shards` as prepared, commit them to the destination, and advance the cursor.

        A batch that is prepared already ignores `staging_handle` and `shards`.
        """
        with self.handle_errors():
            pending = self.pending
            if pending.prepared is None:
                pending = self._prepare_commit(sink, staging_handle, shards)
            prepared = pending.prepared
            assert prepared is not None
            checker = self._get_checker(sink)
            if not checker.has_kind(prepared.sink_kind):
                raise self._create_sink_changed_error()
            delivery = self._build_delivery(checker)
            with checker.explain_errors(self._cursor):
                sink.publish(delivery, Staged(prepared.staging_handle, prepared.parts))
                stale_views = sink.list_stale_views(delivery)
            report = self._advance_cursor(pending, checker, prepared.row_count, stale_views)
            # The next batch deletes this one's staging data too.
            with suppress(PaimonError):
                sink.clean(delivery)
            return report

    def commit_without_sink(self, row_count: int | None) -> BatchReport:
        """Advance the cursor after a function or a loop has taken `row_count` rows, if known."""
        with self.handle_errors():
            checker = self._get_checker(None)
            checker.check_sink_identity(self._cursor)
            self._confirm_end_position()
            if row_count is None:
                row_count = self.rows._count_rows_read()
            return self._advance_cursor(self.pending, checker, row_count)

    @contextmanager
    def handle_errors(self) -> Iterator[None]:
        """Run the heartbeat, classify errors, and record them in the cursor."""
        try:
            with classify_read_errors(self._context, self._cursor), self.run_heartbeat():
                yield
        except PaimonError as error:
            if error is not self._handled_error:
                self._handled_error = error
                cursor = self._cursor
                self.is_cancelled |= handle_failure(self._context, cursor, cursor, error)
            raise

    @contextmanager
    def run_heartbeat(self) -> Iterator[None]:
        """Keep the consumer file from expiring while the source is read. Calls may nest."""
        context = self._context
        if self._has_heartbeat or self.is_prepared or not self._cursor.consumer_id:
            yield
            return
        expiration_time = context.table._cached_schema.options.get("consumer.expiration-time")
        self._has_heartbeat = True
        try:
            with context.consumer_file.run_heartbeat(expiration_time):
                yield
        finally:
            self._has_heartbeat = False

    def _get_checker(self, sink: Sink | None) -> DestinationChecker:
        checker = self._checker
        if checker is None or checker.sink is not sink:
            self._checker = checker = DestinationChecker(self._context, sink)
        return checker

    def _confirm_end_position(self) -> None:
        self._context.snapshot_tracker.confirm_position(
            self._cursor, self.pending.end_position, self.pending.equivalent_positions
        )

    def _create_sink_changed_error(self) -> StreamChanged:
        sink_kind = self.pending.prepared and self.pending.prepared.sink_kind
        return StreamChanged(
            f"Batch {self.pending.id} was prepared by a {sink_kind}, which alone can finish it",
            remedy="Run the stream once with that sink.",
        )

    def _select_rows(self, shard: Shard) -> Result:
        start_index = shard.split_count * shard.shard_index // shard.shard_count
        end_index = shard.split_count * (shard.shard_index + 1) // shard.shard_count
        return self.rows.select(self.rows.plan()[start_index:end_index])

    def _stage_in_executor(
        self, executor: Executor, sink: Sink, staging_handle: Any
    ) -> list[StagedShard]:
        with self.handle_errors():
            checker = self._get_checker(sink)
            delivery = self._build_delivery(checker)
            shard_count = self.count_shards()
            split_count = len(self.rows.plan())
            shards = [Shard(index, shard_count, split_count) for index in range(shard_count)]
            futures = [
                executor.submit(
                    _stage_rows, sink, delivery, staging_handle, self._select_rows(shard), shard
                )
                for shard in shards
            ]
            try:
                with checker.explain_errors(self._cursor):
                    return [future.result() for future in futures]
            finally:
                wait([future for future in futures if not future.cancel()])

    def _prepare_commit(
        self, sink: Sink, staging_handle: Any, shards: Sequence[StagedShard]
    ) -> PendingBatch:
        _validate_shards([staged.shard for staged in shards])
        parts = [staged.part for staged in shards]
        row_count = sum(staged.row_count for staged in shards)
        # The first attempt publishes the same JSON values as a retry will find in the store.
        prepared = PreparedCommit(
            sink_kind=get_sink_kind(sink),
            staging_handle=json.loads(json.dumps(staging_handle)),
            parts=json.loads(json.dumps(parts)),
            encoded_schema=b64encode(self.schema.serialize().to_pybytes()).decode(),
            row_count=row_count,
            changes=self._describe_changes(row_count),
        )
        try:
            self._confirm_end_position()
            self._cursor = self._store_prepared_commit(prepared)
        except PaimonError as error:
            # After a store's failure the write may have succeeded, so the staged rows must stay.
            if isinstance(error, CursorConflict) or not error.retryable:
                self._discard_attempt(sink, Staged(staging_handle, parts))
            raise
        assert self._cursor.pending is not None
        return self._cursor.pending

    def _store_prepared_commit(self, prepared: PreparedCommit) -> Cursor:
        return self._context.cursor_manager.prepare_batch(self.pending, prepared)

    def _discard_attempt(self, sink: Sink, staged: Staged) -> None:
        with suppress(PaimonError):
            sink.discard(self._build_delivery(self._get_checker(sink)), staged)

    def _advance_cursor(
        self,
        pending: PendingBatch,
        checker: DestinationChecker,
        row_count: int,
        stale_views: Sequence[str] = (),
    ) -> BatchReport:
        def record_destination(cursor: Cursor) -> Cursor:
            all_stale_views = sorted({*cursor.stale_views, *stale_views})
            cursor = checker.mark_as_checked(cursor).replace(stale_views=all_stale_views)
            return (
                cursor if self.is_setup else context.annotate_cursor(cursor).with_changes(changes)
            )

        context = self._context
        prepared_changes = pending.prepared.changes if pending.prepared else None
        changes = prepared_changes or self._describe_changes(row_count)
        seconds = time.monotonic() - self._start_time
        cursor = context.cursor_manager.commit_batch(
            pending, row_count, seconds, record_destination
        )
        logger.info(
            "Stream %s of %s committed batch %s: %d rows in %.3f s",
            *(context.key.name, context.key.table, pending.id, row_count, seconds),
        )
        # The batch is delivered, and a consumer file that lags only retains more.
        with suppress(PaimonError):
            context.consumer_file.write_position_if_due(cursor)
        return BatchReport(
            id=pending.id,
            after=pending.after,
            through=pending.end_position.snapshot_id,
            rows=row_count,
            bytes=pending.byte_count,
            seconds=seconds,
            partitions=changes.partitions,
            replaced=bool(pending.replacement_id or pending.truncated_partitions),
            is_partition_list_complete=changes.is_partition_list_complete,
            replaces_table=changes.replaces_table,
        )

    def _describe_changes(self, row_count: int) -> ChangeSet:
        pending = self.pending
        through = pending.end_position.snapshot_id
        partitions = set(map(bytes.fromhex, pending.truncated_partitions))
        is_complete = pending.replacement_id is None
        if self._bound.schema.partition_keys and row_count:
            splits = self._rows.plan() if self._rows else ()
            # A repair by key may delete rows of a partition that the source does not have.
            is_key_repair = pending.after == through and not (pending.is_load or partitions)
            is_complete = is_complete and bool(splits) and not is_key_repair
            partitions.update(file.partition for split in splits for file in split.files)
        listed = sorted(partitions)[:MAX_LISTED_PARTITIONS]
        names, is_complete = limit_partitions(
            set(self._path_factory.format_partition_names(listed)),
            is_complete=is_complete and len(listed) == len(partitions),
        )
        return ChangeSet(
            batches=1,
            rows=row_count,
            bytes=pending.byte_count,
            after=pending.after,
            through=through,
            partitions=names,
            is_partition_list_complete=is_complete,
            replaces_table=pending.replacement_id is not None,
        )

    @cached_property
    def _commit_times(self) -> dict[int, int]:
        tracker = self._context.snapshot_tracker
        after = self.pending.after
        through = self.pending.end_position.snapshot_id
        load = self._cursor.load
        if load or after >= through:
            snapshot = load.snapshot if load else tracker.find_snapshot(through)
            snapshots = [snapshot] if snapshot else []
        else:
            is_changelog = self._bound.mode == "changelog"
            snapshots = tracker.read_snapshots(after if is_changelog else through - 1, through)
        return {snapshot.id: snapshot.time_millis for snapshot in snapshots}

    def _build_delivery(self, checker: DestinationChecker) -> Delivery:
        sink = checker.sink
        needs_times = sink is not None and sink.needs_commit_times and not self.is_prepared
        pending = self.pending
        cursor = self._cursor
        record = build_commit_record(cursor.advance_position(pending), pending.version)
        has_earlier_batches = bool(cursor.recent_batches) and checker.has_kind(cursor.sink_kind)
        return Delivery(
            target=self._context.build_target(self._bound, self.schema),
            id=pending.id,
            version=pending.version,
            after=pending.after,
            through=pending.end_position.snapshot_id,
            replaces_table=pending.replaces_table,
            replacement=pending.replacement_id,
            completes_replacement=pending.completes_replacement,
            replaces_partitions=self.truncated_partitions,
            keeps_emptied_partitions=pending.keeps_dropped_partitions,
            continues=has_earlier_batches and pending.replacement_id is None,
            previous_version=cursor.delivered_version,
            baseline=checker.get_baseline(cursor),
            snapshot=record.snapshot,
            digest=record.digest,
            accepts_stale_views=cursor.accepts_stale_views,
            commit_times=self._commit_times if needs_times else {},
        )


def _stage_rows(
    sink: Sink, delivery: Delivery, staging_handle: Any, rows: Result, shard: Shard
) -> StagedShard:
    with attribute_errors_to_sink():
        part = sink.stage(delivery, staging_handle, rows)
    return StagedShard(part, rows._count_rows_read(), shard)


def _validate_shards(shards: Sequence[Shard]) -> None:
    """Check that each `shard_index` appears once, in order, with the same `split_count`."""
    expected = [Shard(index, len(shards), shards[0].split_count) for index in range(len(shards))]
    if not shards or shards != expected:
        actual = ", ".join(f"{shard.shard_index} of {shard.shard_count}" for shard in shards)
        raise InvalidArgument(
            f"Publishing needs each shard once and in order, but got: {actual or 'none'}",
            remedy="Nothing was published. Stage the shards that are missing.",
        )
