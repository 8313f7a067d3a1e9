"""Verifying a destination at the cursor's position, and reporting the result."""

import logging
import time
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from paimon_sync.config.values import parse_count
from paimon_sync.errors import (
    CursorConflict,
    InvalidArgument,
    PaimonError,
    SnapshotsExpired,
    SnapshotUnreadable,
    VerificationRefused,
)
from paimon_sync.format.arrays import to_arrow, to_string_array
from paimon_sync.format.snapshot import Snapshot
from paimon_sync.stream.context import StreamContext
from paimon_sync.stream.definition import BoundDefinition
from paimon_sync.stream.inspection import reread_range
from paimon_sync.stream.origin import is_source_error
from paimon_sync.stream.plan.batch_reader import BatchReader
from paimon_sync.stream.sink import Sink
from paimon_sync.stream.state.cursor import Cursor, VerificationRecord, has_moved
from paimon_sync.stream.state.history import get_timestamp
from paimon_sync.stream.verification.comparison import Comparison, ComparisonOptions
from paimon_sync.stream.verification.differences import DIFFERENCE_NAMES, EXTRA, Differences
from paimon_sync.stream.verification.hashing import Hashes, compute_digests, list_identity_names
from paimon_sync.stream.verification.lease import DeliveryLease
from paimon_sync.stream.verification.report import DIFFERENCE_COLUMN, VerificationReport
from paimon_sync.stream.verification.source import ExpectedData, iter_batches

logger = logging.getLogger(__name__)

DEFAULT_MAX_DIFFERENCES = 1000
_MAX_ATTEMPTS = 5
_RUN_STREAM_HINT = "Run the stream first."


def verify_destination(
    context: StreamContext, sink: Sink, options: ComparisonOptions, max_differences: int
) -> VerificationReport:
    max_differences = parse_count("max_differences", max_differences, minimum=0)
    validate_sink(sink)
    context.require_transform()
    _require_position(context.cursor_manager.load_cursor())
    lease = DeliveryLease(context)
    with lease.hold_delivery():
        return verify_under_lease(context, lease, sink, options, max_differences)


def verify_under_lease(
    context: StreamContext,
    lease: DeliveryLease,
    sink: Sink,
    options: ComparisonOptions,
    max_differences: int = DEFAULT_MAX_DIFFERENCES,
) -> VerificationReport:
    """Verify, and store the result in the cursor."""
    start_time = time.monotonic()

    def verify_position(cursor: Cursor) -> VerificationReport:
        _require_position(cursor)
        if cursor.pending and cursor.is_prepared:
            raise VerificationRefused(
                f"Batch {cursor.pending.id} is prepared, and may be partly visible",
                remedy=_RUN_STREAM_HINT,
            )
        snapshot = _retain_position(context, lease, cursor)
        bound = bind_delivered_definition(context, cursor)
        comparison = compare_snapshot(context, cursor, bound, snapshot, sink, options)
        return _ReportBuilder(context, cursor, comparison, options).build_report(
            max_differences, start_time
        )

    _, report = run_at_one_position(context, lease, verify_position)
    _record_report(context, report)
    return report


def run_at_one_position[T](
    context: StreamContext, lease: DeliveryLease, read: Callable[[Cursor], T]
) -> tuple[Cursor, T]:
    """Call `read` until the cursor stays as it was: a batch may have begun before the lease."""
    for _ in range(_MAX_ATTEMPTS):
        cursor = lease.wait_for_pending_batch()
        try:
            result = read(cursor)
        except PaimonError:
            if not has_moved(cursor, context.cursor_manager.load_cursor()):
                raise
        else:
            if not has_moved(cursor, context.cursor_manager.load_cursor()):
                return cursor, result
    raise CursorConflict(
        f"The stream moved during each of {_MAX_ATTEMPTS} comparisons, although a lease held it",
        remedy="Check that its runners' clocks are right, or pause the stream.",
    )


def validate_sink(sink: object) -> None:
    if not isinstance(sink, Sink):
        raise InvalidArgument(
            f"sink has type {type(sink).__name__}, expected a Sink: only that can be read back"
        )


def bind_delivered_definition(context: StreamContext, cursor: Cursor) -> BoundDefinition:
    """Return the columns and the filter of the latest batch, whatever the table has now."""
    if (bound := BoundDefinition.from_cursor(cursor)) is None:
        return BatchReader(context).bind_unchecked(cursor)
    if bound.definition.has_transform != context.options.has_transform:
        raise InvalidArgument(
            f"The delivered rows had {'a' if bound.definition.has_transform else 'no'} transform,"
            " expected the same of this stream",
            remedy="Use the definition of the stream's last run.",
        )
    return bound.with_table_options(context.table.schema)


def compare_snapshot(
    context: StreamContext,
    cursor: Cursor,
    bound: BoundDefinition,
    snapshot: Snapshot | None,
    sink: Sink,
    options: ComparisonOptions,
) -> Comparison:
    """Compare checksums. The abandoned files are left out only if they are still unreadable."""

    def compare(expected: ExpectedData) -> Comparison:
        keeps_dropped = bound.mode == "mirror" and context.options.on_removal == "keep"
        comparison = Comparison(expected, sink, options, keeps_dropped_partitions=keeps_dropped)
        comparison.compare_checksums()
        return comparison

    try:
        return compare(ExpectedData(context, bound, snapshot))
    except SnapshotUnreadable as error:
        if not (cursor.abandoned_files and is_source_error(error)):
            raise
    return compare(ExpectedData(context, bound, snapshot, cursor.abandoned_files))


def _require_position(cursor: Cursor | None) -> None:
    if cursor is None or not cursor.has_started:
        raise VerificationRefused("The stream has delivered nothing yet", remedy=_RUN_STREAM_HINT)
    if cursor.load:
        raise VerificationRefused(
            "A load is in progress, so the destination is at no snapshot", remedy=_RUN_STREAM_HINT
        )


def _retain_position(
    context: StreamContext, lease: DeliveryLease, cursor: Cursor
) -> Snapshot | None:
    """Retain the cursor's snapshot, and return it. None stands for an empty table."""
    tracker = context.snapshot_tracker
    # The first call keeps a consumer file out of the directory of a dropped table.
    lease.retain_snapshot(tracker.resolve_position(cursor).position.snapshot_id)
    resolved = tracker.resolve_position(cursor)
    snapshot_id = resolved.position.snapshot_id
    if snapshot_id and resolved.snapshot is None:
        raise SnapshotsExpired(
            f"The cursor's snapshot {snapshot_id} has expired or is unreadable",
            snapshot=snapshot_id,
            remedy="Run the stream first, so that its cursor is at a later snapshot.",
        )
    return resolved.snapshot


def _record_report(context: StreamContext, report: VerificationReport) -> None:
    logger.info(
        "Stream %s of %s: the destination %s snapshot %d",
        *(report.stream, report.table),
        *("equals" if report.is_equal else "differs from", report.snapshot),
    )
    # That some partitions are equal says nothing about an earlier result for the others.
    if report.is_partial and report.is_equal:
        return
    record = VerificationRecord(
        timestamp=report.verified_at,
        snapshot_id=report.snapshot,
        is_equal=report.is_equal,
        difference_count=len(report.differences),
        is_truncated=report.is_truncated,
    )
    context.cursor_manager.update_metadata(lambda cursor: cursor.replace(last_verification=record))


class _ReportBuilder:
    def __init__(
        self,
        context: StreamContext,
        cursor: Cursor,
        comparison: Comparison,
        options: ComparisonOptions,
    ) -> None:
        self._context = context
        self._cursor = cursor
        self._comparison = comparison
        self._layout = comparison.layout
        self._is_partial = options.partitions is not None

    def build_report(self, max_differences: int, start_time: float) -> VerificationReport:
        comparison = self._comparison
        parts, is_truncated = self._collect_differences(max_differences)
        differences = self._build_table(parts)
        key_hashes = np.concatenate(
            [np.empty(0, np.uint64), *(p.digests.key_hashes for p in parts)]
        )
        is_abandoned = self._find_abandoned_keys(key_hashes)
        unexplained = None if is_abandoned is None else differences.filter(to_arrow(~is_abandoned))
        has_extra_rows = any((part.codes == EXTRA).any() for part in parts)
        return VerificationReport(
            table=self._context.key.table,
            stream=self._context.key.name,
            snapshot=comparison.expected.snapshot_id,
            verified_at=get_timestamp(),
            seconds=round(time.monotonic() - start_time, 3),
            method=comparison.method,
            key_columns=self._layout.key_names,
            compared_columns=self._layout.schema.names,
            partitions=sorted(comparison.report_partitions().values(), key=lambda p: p.name),
            is_partial=self._is_partial,
            differences=self._sort_by_key(differences),
            is_truncated=is_truncated,
            abandoned_snapshots=[list(bounds) for bounds in self._cursor.diverged_ranges],
            unexplained_differences=None if unexplained is None else self._sort_by_key(unexplained),
            notes=[*comparison.notes, *self._iter_notes(has_extra_rows=has_extra_rows)],
        )

    def _collect_differences(self, max_count: int) -> tuple[list[Differences], bool]:
        """Return at most `max_count` differences, one for each copy, and whether there are more."""
        parts = []
        count = 0
        for differences in self._comparison.iter_differences(max_count + 1):
            weights = differences.digests.weights
            if remaining := max(max_count - count, 0):
                copy_counts = np.diff(np.minimum(np.cumsum(weights), remaining), prepend=0)
                parts.append(differences.take_rows(np.repeat(np.arange(len(weights)), copy_counts)))
            count += int(weights.sum())
        return parts, count > max_count

    def _build_table(self, parts: list[Differences]) -> pa.Table:
        layout = self._layout
        schema = pa.schema(map(layout.schema.field, list_identity_names(layout)))
        table = pa.Table.from_batches([part.digests.identities for part in parts], schema)
        names = [DIFFERENCE_NAMES[code] for part in parts for code in part.codes.tolist()]
        return table.select(layout.key_names or schema.names).append_column(
            DIFFERENCE_COLUMN, to_string_array(names)
        )

    def _sort_by_key(self, differences: pa.Table) -> pa.Table:
        sort_keys = [
            (index, "ascending")
            for index, field in enumerate(differences.schema)
            if not pa.types.is_nested(field.type)
        ]
        return differences.sort_by(sort_keys)

    def _find_abandoned_keys(self, key_hashes: Hashes) -> np.ndarray | None:
        """Return which keys the abandoned snapshots changed, or None if that is unknown."""
        is_abandoned = np.zeros(len(key_hashes), np.bool_)
        for first_id, last_id in self._cursor.diverged_ranges if len(key_hashes) else ():
            try:
                for batch in iter_batches(reread_range(self._context, first_id - 1, last_id)):
                    changed_hashes = compute_digests(batch, self._layout).key_hashes
                    is_abandoned |= np.isin(key_hashes, changed_hashes)
            except PaimonError as error:
                if error.retryable:
                    raise
                return None
        return is_abandoned

    def _iter_notes(self, *, has_extra_rows: bool) -> Iterator[str]:
        cursor = self._cursor
        options = self._context.options
        if file_count := len(self._comparison.expected.abandoned_files):
            yield f"The rows of {file_count} abandoned files were not compared: one is unreadable."
        if not self._comparison.differing_partition_ids:
            return
        if cursor.diverged_ranges:
            ranges = ", ".join(f"{first}-{last}" for first, last in cursor.diverged_ranges)
            yield f"The stream has abandoned snapshots {ranges}, whose changes were not delivered."
        if options.normalized_start not in ("full", 0):
            yield f"The stream has start={options.start!r}, which may have left out earlier rows."
        if options.on_removal == "keep" and has_extra_rows:
            yield 'With on_removal="keep", extra rows may be from before a partition was dropped.'
        if cursor.pending:
            yield f"Batch {cursor.pending.id} is pending, and its columns may be yet to be applied."
