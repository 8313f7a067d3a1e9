"""The implementation that uses paimon-sync, with default settings."""

import time
from typing import Any

from benchmarks.implementations import (
    DESTINATION_TABLE,
    FILTER_AMOUNT_LIMIT,
    FILTER_COLUMNS,
    FILTER_DAY,
    FILTER_SQL,
    BenchmarkImplementation,
    TimedFunction,
)

SLOW_SINK_ROWS_PER_SECOND = 3_000_000


class PaimonSyncImplementation(BenchmarkImplementation):
    preloaded_modules = ("paimon_sync.catalog", "paimon_sync.table")

    def clear_cache(self) -> None:
        from paimon_sync.storage import metadata_cache

        metadata_cache.clear()

    def open_table(self) -> Any:
        from paimon_sync import Catalog

        return Catalog.open(self.catalog_options).table(self.table_name)

    def create_stream(self, **arguments: Any) -> Any:
        from paimon_sync import Stream

        store = f"sqlite:///{self.work_directory}/cursors.db"
        return Stream(self.open_table(), name="bench", store=store, **arguments)

    def prepare_scan(self) -> TimedFunction:
        return lambda: self.open_table().scan().to_arrow()

    def prepare_batches(self) -> TimedFunction:
        return lambda: self.compute_digest(self.open_table().scan().to_batches())

    def prepare_filter(self) -> TimedFunction:
        return lambda: self.open_table().scan(columns=FILTER_COLUMNS, where=FILTER_SQL).to_arrow()

    def prepare_lazy_filter(self) -> TimedFunction:
        import polars as pl

        predicate = (pl.col("dt") == FILTER_DAY) & (pl.col("amount") < FILTER_AMOUNT_LIMIT)

        def run() -> Any:
            frame = self.open_table().scan().to_polars(lazy=True)
            return frame.filter(predicate).select(FILTER_COLUMNS).collect().to_arrow()

        return run

    def prepare_travel(self) -> TimedFunction:
        timestamp = self.read_past_timestamp()
        return lambda: self.open_table().scan(as_of=timestamp).to_arrow()

    def prepare_system(self, name: str) -> TimedFunction:
        return lambda: self.open_table().system(name).to_arrow()

    def prepare_incremental(self, last_only: bool) -> TimedFunction:
        def run() -> Any:
            table = self.open_table()
            latest_id = table.latest_snapshot().id
            after = latest_id - 1 if last_only else 0
            return table.changes(after=after, through=latest_id, mode="delta").to_arrow()

        return run

    def prepare_plan(self) -> TimedFunction:
        def run() -> TimedFunction:
            splits = self.open_table().scan().plan()
            return lambda: sum(split.row_count for split in splits)

        return run

    def prepare_poll(self) -> TimedFunction:
        stream = self.create_stream(start="latest")
        stream.next_batch()
        return lambda: stream.poll().latest

    def prepare_status(self) -> TimedFunction:
        self.create_stream().reset(to=1, reason="start far behind")
        return lambda: self.create_stream().status().latest

    def prepare_diff(self, snapshot: int) -> TimedFunction:
        return lambda: self.open_table().changes(after=snapshot - 1, through=snapshot).to_arrow()

    def prepare_mirror(self, snapshot: int, mode: str = "mirror") -> TimedFunction:
        """Time one batch of an existing stream, from opening the stream to the commit."""
        arguments = {"start": snapshot - 2, "max_snapshots": 1, "mode": mode}
        self.create_stream(**arguments).next_batch().commit()

        def run() -> Any:
            batch = self.create_stream(**arguments).next_batch()
            rows = batch.to_arrow()
            batch.commit()
            return rows

        return run

    def prepare_changelog(self, snapshot: int) -> TimedFunction:
        return self.prepare_mirror(snapshot, "changelog")

    def prepare_catch_up(self, **arguments: Any) -> TimedFunction:
        """Time a new stream with `arguments` until it has delivered everything to a function."""
        batches: list[Any] = []

        def run() -> TimedFunction:
            self.create_stream(**arguments).sync(lambda batch: batches.extend(batch.to_batches()))
            return lambda: self.compute_digest(batches)

        return run

    def prepare_slow_sink(self) -> TimedFunction:
        digest = self.compute_digest([])

        def consume_slowly(batch: Any) -> None:
            for rows in batch.to_batches():
                digest.add_batch(rows)
                time.sleep(rows.num_rows / SLOW_SINK_ROWS_PER_SECOND)

        return self._prepare_sync(consume_slowly, lambda: digest)

    def prepare_to_clickhouse(self) -> TimedFunction:
        from paimon_sync.sinks import ClickHouseSink

        self.reset_clickhouse()
        return self._prepare_sync(
            ClickHouseSink(self.request["clickhouse_url"], DESTINATION_TABLE),
            self.compute_clickhouse_digest,
        )

    def prepare_to_parquet(self) -> TimedFunction:
        from paimon_sync.sinks import ParquetSink

        return self._prepare_sync(ParquetSink(self.output_path), self.compute_parquet_digest)

    def prepare_to_paimon(self) -> TimedFunction:
        from paimon_sync.sinks import open_sink

        sink = open_sink(f"paimon:{self.output_path}", self.table_name)
        return self._prepare_sync(sink, self.compute_paimon_digest)

    def _prepare_sync(self, sink: Any, fetch_digest: TimedFunction) -> TimedFunction:
        def run() -> TimedFunction:
            self.create_stream().sync(sink)
            return fetch_digest

        return run
