"""Committing a prepared batch: claiming its tables, checking continuity, and recording it."""

import logging
from dataclasses import dataclass, replace

from paimon_sync.errors import CursorConflict, DestinationRefused
from paimon_sync.sinks.clickhouse.batch_writer import BatchWriter, PreparedBatch
from paimon_sync.sinks.clickhouse.block_transfer import is_fence_error
from paimon_sync.sinks.clickhouse.commit_log import CommitLogEntry, CommitProgress
from paimon_sync.sinks.clickhouse.connection import (
    MISSING_TABLE_CODES,
    Rejected,
    parse_error_code,
)
from paimon_sync.sinks.clickhouse.destination import PreparedAttempt, TableManager
from paimon_sync.sinks.clickhouse.inspection import InspectionResult
from paimon_sync.sinks.clickhouse.introspection import TableInfo
from paimon_sync.sinks.clickhouse.replicas import SessionLost
from paimon_sync.sinks.clickhouse.staging_tables import strip_claim_suffix
from paimon_sync.sinks.clickhouse.stale_views import RESEND_CAUSE, SWAP_CAUSE
from paimon_sync.sinks.clickhouse.swap import (
    is_swapped,
    replace_partitions,
    swap_tables,
    validate_swap,
)
from paimon_sync.stream.remedies import RESYNC_HINT

logger = logging.getLogger(__name__)

type _CurrentNames = dict[str, str]
"""The current name of each claimable table, by its original name."""


@dataclass(frozen=True)
class PublishResult:
    stale_views: tuple[str, ...]
    tables: dict[str, TableInfo] | None = None
    """The stream's tables, if the attempt has described all of its staging tables."""


@dataclass(frozen=True)
class BatchPublisher:
    """Commits one prepared batch to the destination table."""

    manager: TableManager
    batch: PreparedBatch
    attempt_id: str

    def run_first_attempt(self, attempt: PreparedAttempt) -> PublishResult | None:
        """Commit without claiming the tables. Only the runner that staged them may, and only once.

        Returns:
            None if a statement was rejected, as it is when another runner has claimed the batch
            or the table has changed. `run_retry` then succeeds, or raises the permanent error.
        """
        names = {name: name for name in self._claimable_names}
        is_steady = self._is_steady(attempt)
        inspection = attempt.inspection
        try:
            if not is_steady:
                inspection = self.manager.inspector.inspect_destination(self._version)
            if not names.keys() <= inspection.tables.keys():
                return None
            stale_views = self._commit_batch(inspection, names, is_steady=is_steady)
        except SessionLost:
            self.manager.connection.pin_replica()
            return None
        except Rejected as error:
            logger.info(
                "Retrying batch %s after ClickHouse error code %s",
                self.batch.delivery.id,
                parse_error_code(error),
            )
            return None
        return PublishResult(stale_views, inspection.tables)

    def run_retry(self) -> PublishResult:
        """Claim the batch's tables, and finish whatever earlier attempts left undone."""
        staging_tables = self.manager.staging_tables
        batch_id = self.batch.delivery.id
        names = {}
        if self._claimable_names:
            # The log is read after the names, because tables are dropped after it is written.
            tables = self.manager.bookkeeping.read_metadata().tables
            if record := self.manager.bookkeeping.read_log().get_entry("record", self._version):
                return PublishResult(record.stale_views)
            current_names = {strip_claim_suffix(name): name for name in tables}
            names = {
                name: current_names[name] for name in self._claimable_names if name in current_names
            }
        logger.info("Resuming batch %s, and claiming %d of its tables", batch_id, len(names))
        try:
            for name, current_name in names.items():
                names[name] = staging_tables.claim_table(current_name)
            inspection = self.manager.inspector.inspect_destination(self._version)
            return PublishResult(self._commit_batch(inspection, names, is_retry=True))
        except DestinationRefused as error:
            # Any other missing table, such as a view's target, would be missing on every retry.
            # A listing may also have omitted a table while another runner was renaming it.
            claimable_names = self._claimable_names
            was_renamed = set(names.values()) != {
                name
                for name in staging_tables.list_names()
                if strip_claim_suffix(name) in claimable_names
            }
            is_missing_table = parse_error_code(error) in MISSING_TABLE_CODES
            is_claimed = was_renamed and (is_missing_table or not isinstance(error, Rejected))
            if is_claimed or is_fence_error(error):
                raise CursorConflict(f"Another runner is publishing batch {batch_id}") from None
            raise

    @property
    def _version(self) -> int:
        return self.batch.delivery.version

    @property
    def _staging_names(self) -> dict[int, str]:
        """The original name of each staging table, by part id."""
        build_name = self.manager.staging_tables.build_name
        return {
            part.id: build_name(self._version, self.attempt_id, part.id)
            for part in self.batch.parts
            if not part.blocks
        }

    @property
    def _claimable_names(self) -> list[str]:
        shadow_name = self.batch.progress.shadow_table
        will_swap = shadow_name and self.batch.delivery.completes_replacement
        return [*self._staging_names.values(), *([shadow_name] if will_swap else [])]

    def _is_steady(self, attempt: PreparedAttempt) -> bool:
        """Whether the batch only adds one block to a local table that `begin` left unchanged."""
        delivery = self.batch.delivery
        inspection = attempt.inspection
        bookkeeping = self.manager.bookkeeping
        log_table = inspection.tables.get(bookkeeping.commit_log.name)
        return (
            len(self.batch.block_ids) == 1
            and not self._staging_names
            and not (delivery.replacement or len(delivery.replaces_partitions))
            and not bookkeeping.connection.is_pinned
            and attempt.table is inspection.tables.get(bookkeeping.table_name)
            and bookkeeping.block_store.name in inspection.tables
            and bool(log_table and "details" in log_table.columns)
            and inspection.state.is_exact
        )

    def _commit_batch(
        self,
        inspection: InspectionResult,
        names: _CurrentNames,
        *,
        is_retry: bool = False,
        is_steady: bool = False,
    ) -> tuple[str, ...]:
        """Commit the batch, and return the materialized views that it leaves stale."""
        manager = self.manager
        inspector = manager.inspector
        delivery = self.batch.delivery
        progress = self.batch.progress
        if record := inspection.log.get_entry("record", self._version):
            return record.stale_views
        inspector.check_delivery(inspection, delivery)

        visible_table = inspection.tables.get(manager.table_name)
        was_swapped = is_swapped(visible_table, progress.shadow_table)
        is_bound = visible_table and inspector.get_counter(visible_table).is_bound
        skips_swap = bool(progress.shadow_table and is_bound and self.batch.keeps_all_rows)
        writes_shadow = bool(progress.shadow_table) and not (was_swapped or skips_swap)
        shadow_name = names.get(progress.shadow_table, progress.shadow_table)
        table = self._require_table(
            inspection, shadow_name if writes_shadow else manager.table_name
        )
        manager.bookkeeping.ensure_tables(inspection.tables, table)
        writer = BatchWriter(manager, self.batch, inspection, table, is_steady=is_steady)

        if writes_shadow and delivery.completes_replacement:
            validate_swap(manager, visible_table, table)
            writer.accept_stale_views(SWAP_CAUSE)
        elif delivery.replaces_table and not progress.shadow_table:
            writer.accept_stale_views(RESEND_CAUSE)
        with writer.store_receipt_on_error():
            if writes_shadow or not progress.shadow_table:
                staging_tables = {
                    part_id: self._require_table(inspection, names.get(name, name))
                    for part_id, name in self._staging_names.items()
                }
                # An INSERT of a block that is missing fails, and its retry counts.
                staged_row_count = (
                    self.batch.row_count
                    if is_steady
                    else self._count_staged_rows(staging_tables, is_replicated=table.is_replicated)
                )
                writer.write_batch(staging_tables, staged_row_count, is_retry=is_retry)
            expected = writer.confirm_batch()
            if delivery.completes_replacement:
                if writes_shadow and not is_swapped(table, progress.shadow_table):
                    expected = replace_partitions(manager, table, progress, expected)
                elif writes_shadow or was_swapped:
                    swap_tables(manager, progress, shadow_name)
                progress = CommitProgress(self._version)
            entry = CommitLogEntry.from_record(delivery.commit_record, expected)
            entry = replace(entry, progress=progress, stale_views=writer.stale_views)
            manager.bookkeeping.commit_log.write_entry("record", entry)
        logger.debug(
            "Committed batch %s to %s: %d rows",
            delivery.id,
            manager.table_name,
            self.batch.row_count,
        )
        return entry.stale_views

    def _count_staged_rows(
        self, staging_tables: dict[int, TableInfo], *, is_replicated: bool
    ) -> int:
        connection = self.manager.connection
        store = self.manager.bookkeeping.block_store
        queries = {
            table.name: f"SELECT count() FROM {connection.qualify_table(table.name)}"
            for table in staging_tables.values()
        }
        if block_ids := self.batch.block_ids:
            queries[store.name] = store.build_count_query(self._version, block_ids)

        def count_rows() -> int:
            results = connection.run_queries(queries) if queries else {}
            return sum(rows[0][0] for rows in results.values())

        row_count = count_rows()
        # A synchronization also waits for the blocks of other streams, so it is avoided.
        if is_replicated and row_count < self.batch.row_count:
            connection.sync_table(store.name)
            row_count = count_rows()
        return row_count

    def _require_table(self, inspection: InspectionResult, name: str) -> TableInfo:
        table = inspection.tables.get(name)
        if table is None or not self.manager.inspector.get_counter(table).is_bound:
            problem = "has lost this stream's metadata" if table else "is not on this server"
            raise DestinationRefused(
                f"Prepared batch {self.batch.delivery.id} needs the table {name}, which {problem}",
                remedy=f"Connect to the server that staged it. If it was dropped: {RESYNC_HINT}",
            )
        return table
