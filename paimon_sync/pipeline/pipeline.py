"""`Pipeline`: the streams of many tables, run as one unit."""

import signal
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor
from datetime import timedelta
from typing import Any

from paimon_sync.catalog import Catalog
from paimon_sync.config.signals import catch_stop_signals
from paimon_sync.config.values import parse_count, parse_seconds, parse_size
from paimon_sync.errors import InvalidArgument, NotFound, PaimonError, build_unknown_name_error
from paimon_sync.pipeline.change_sets import acknowledge_changes, map_streams
from paimon_sync.pipeline.definition import PipelineDefinition, SinkSpec
from paimon_sync.pipeline.dropped_tables import TableMissing
from paimon_sync.pipeline.inspection import poll_members
from paimon_sync.pipeline.listeners import CallbackListener, PipelineSummary, SummaryCollector
from paimon_sync.pipeline.member import Membership, PipelineMember
from paimon_sync.pipeline.registry import StreamRegistry
from paimon_sync.pipeline.scheduler import (
    PipelineLimits,
    PipelineListener,
    RunOptions,
    StepScheduler,
)
from paimon_sync.pipeline.threads import DEFAULT_MAX_WORKERS
from paimon_sync.stream import BatchReport, ChangeSet, Poll, Stream, Summary
from paimon_sync.stream.runner import SinkOrFunction
from paimon_sync.stream.stream import StoreLocation

type Duration = float | str | timedelta
type StopCondition = threading.Event | Callable[[], bool] | None

DEFAULT_MAX_MEMORY = "1 GB"
_MAX_WORKERS = 1024


class Pipeline:
    """Delivers many tables side by side, each through a stream of its own.

    Args:
        catalog: The tables' catalog.
        name: The name of each table's stream, so that existing cursors continue.
        tables: Names and patterns, such as "shop.*". They are matched again in every round.
        exclude: Names and patterns to leave out. One with no database applies in every database.
        sink: A URL or a mapping as for `open_sink`, or a function from table name to sink.
        store: The cursor store's URL, or a SQLite file. By default, one in the home directory.
        overrides: For a table or a pattern, its own `sink`, `on_dropped_table` or arguments of
            `Stream`. A mapping as `sink` adds to the pipeline's URL or mapping.
        max_workers: How many tables are delivered at once. The default is 64.
        max_memory: The memory budget, such as "4 GB". Large batches wait for their share.
        batch_timeout: After this long, plus a second for each MB of its files, a batch counts as
            hung and its table as failed. The default is 30 minutes, or a run's `time_limit`.
        on_dropped_table: "report" or "retire". Neither deletes rows in the destination.
        **stream_arguments: Arguments of `Stream`, as the default for every table.

    Raises:
        InvalidArgument: An argument, a pattern or an override is invalid.
    """

    def __init__(
        self,
        catalog: Catalog,
        *,
        name: str,
        tables: str | Sequence[str],
        exclude: str | Sequence[str] | None = None,
        sink: SinkSpec | None = None,
        store: StoreLocation = None,
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
        max_workers: int | None = None,
        max_memory: int | str | None = DEFAULT_MAX_MEMORY,
        batch_timeout: Duration | None = None,
        on_dropped_table: str = "report",
        **stream_arguments: Any,
    ) -> None:
        definition = PipelineDefinition(
            catalog,
            name,
            store,
            tables=tables,
            exclude=exclude,
            overrides=overrides,
            defaults={**stream_arguments, "sink": sink, "on_dropped_table": on_dropped_table},
        )
        limits = parse_limits(max_workers, max_memory, batch_timeout)
        self._initialize(name, definition.discover_members, limits)
        self._definition = definition

    @classmethod
    def _from_discovery(
        cls, name: str, discover: Callable[[], Membership], limits: PipelineLimits
    ) -> Pipeline:
        """Create a pipeline of any streams, such as all those of a configuration file.

        It has no definition, so it runs only through `_run_streams`.
        """
        pipeline = cls.__new__(cls)
        pipeline._initialize(name, discover, limits)
        return pipeline

    def sync_tables(
        self,
        tables: str | Sequence[str] | None = None,
        time_limit: Duration | None = None,
        stop: StopCondition = None,
        executor: Executor | None = None,
        on_batch: Callable[[str, BatchReport], object] | None = None,
        *,
        max_batches: int | None = None,
        on_table: Callable[[str, Summary | PaimonError], object] | None = None,
    ) -> PipelineSummary:
        """Run one round: deliver every table until it has caught up or failed.

        Args:
            tables: Names or patterns that narrow the round to some of the pipeline's tables.
            time_limit: Start no further batch after this long. Each table still gets its first.
            stop: Start no batch once this event is set, or this function returns true.
            executor: Its workers deliver the batches, in place of this process's threads.
            on_batch: Called with the table's name and each batch's report, on the calling thread.
            max_batches: The maximum number of batches for each table.
            on_table: Called with the table's name and its summary or error as soon as it has
                finished, on the calling thread.

        Returns:
            Each table's summary or error. A failed table holds up no other.

        Raises:
            InvalidArgument: Tables of a new pipeline would share a destination, or the pipeline is
                running already.
            StorageError: Discovery has timed out.
        """
        options = _build_options(time_limit, stop, executor)._replace(tracks_changes=True)
        if max_batches is not None:
            options = options._replace(max_batches=parse_count("max_batches", max_batches))
        collector = SummaryCollector(on_batch, tables, on_table)
        self._run_streams(options, collector)
        summary = collector.build_summary()
        if self._definition.subscriber is None:
            self.acknowledge_changes(summary.changes)
        else:
            changes = self._map_streams(summary.errors, lambda _, stream: stream.read_changes())
            summary.changes |= {table: value for table, value in changes.items() if value}
        return summary

    def track_changes(self, subscriber: str) -> None:
        """Apply `Stream.track_changes` to every table's stream. Call it before the first round.

        Args:
            subscriber: A name for the code that reports changes, such as "airflow".
        """
        self._definition.subscriber = subscriber

    def acknowledge_changes(self, changes: Mapping[str, ChangeSet]) -> None:
        """Apply `Stream.acknowledge_changes` to tables of the last round.

        A failure is only logged: that table's next change set includes this one again.

        Args:
            changes: `PipelineSummary.changes`, or a part of it.
        """
        acknowledge_changes(self._registry, self._limits, changes)

    def follow_tables(
        self,
        interval: Duration = "1 s",
        stop: StopCondition = None,
        *,
        time_limit: Duration | None = None,
        executor: Executor | None = None,
        on_batch: Callable[[str, BatchReport], object] | None = None,
        on_error: Callable[[str, PaimonError], object] | None = None,
    ) -> None:
        """Deliver each table at its own pace, until stopped. A failing one is retried with backoff.

        On the main thread, SIGTERM stops it between batches, unless the program handles SIGTERM.

        Args:
            interval: How often each table is checked for commits, and the catalog for tables.
            stop: Return once this event is set, or this function returns true.
            time_limit: Return after this long.
            executor: Its workers deliver the batches, in place of this process's threads.
            on_batch: Called with the table's name and each batch's report, on the calling thread.
            on_error: Called with the table's name and each error, which is also logged.

        Raises:
            InvalidArgument: Tables of a new pipeline would share a destination, or the pipeline is
                running already.
        """
        options = _build_options(time_limit, stop, executor)
        is_stopped = options.should_stop
        with catch_stop_signals(*_list_unhandled_signals()) as is_terminated:
            options = options._replace(
                interval=parse_seconds("interval", interval),
                should_stop=lambda: is_terminated() or is_stopped(),
            )
            self._run_streams(options, CallbackListener(on_batch, on_error))

    def poll_tables(self) -> dict[str, Poll]:
        """Check cheaply which tables a round has work for, and refresh their consumer files.

        Returns:
            Each table's poll. One that is dropped or cannot be read has work: a round reports it.

        Raises:
            StorageError: The catalog or the cursor store cannot be listed.
        """
        return poll_members(self._list_members(), self._limits)

    def list_tables(self) -> list[str]:
        """List the tables that a round would cover, including dropped ones that have a cursor.

        Returns:
            Their names.

        Raises:
            StorageError: The catalog or the cursor store cannot be listed.
        """
        return [member.label for member in self._list_members()]

    def open_stream(self, table: str) -> Stream:
        """Open one table's stream with the pipeline's arguments, to watch or recover it.

        Args:
            table: The table's name. A dropped table's stream can be paused, retired and deleted.

        Returns:
            The stream.

        Raises:
            InvalidArgument: The table is not one of the pipeline's.
            NotFound: It does not exist, and has no cursor.
        """
        try:
            if stream := self._find_member(table).open_stream():
                return stream
        except TableMissing as missing:
            return missing.stream
        raise NotFound(f"There is no table {table!r}")

    def open_sink(self, table: str) -> SinkOrFunction:
        """Create one table's sink, as a recovery action needs it. The caller closes it.

        Args:
            table: The table's name.

        Returns:
            The sink.

        Raises:
            InvalidArgument: The table is not one of the pipeline's, or has no sink.
        """
        return self._find_member(table).create_sink()

    def __repr__(self) -> str:
        return f"<Pipeline {self.name}>"

    def _initialize(
        self, name: str, discover: Callable[[], Membership], limits: PipelineLimits
    ) -> None:
        self.name = name
        self._registry = StreamRegistry(discover)
        self._limits = limits
        self._run_lock = threading.Lock()

    def _annotate(self, adapter: str, annotate: Callable[[str], Mapping[str, Any]]) -> None:
        """Apply `Stream._annotate` to every stream. `annotate` takes the table's name."""
        self._definition.annotators[adapter] = annotate

    def _map_streams[Result](
        self, tables: Collection[str], function: Callable[[str, Stream], Result]
    ) -> dict[str, Result]:
        return map_streams(self._registry, self._limits, tables, function)

    def _run_streams(self, options: RunOptions, listener: PipelineListener) -> None:
        """As `sync_tables` and `follow_tables`, for adapters that need every event."""
        if not self._run_lock.acquire(blocking=False):
            raise InvalidArgument(
                f"The pipeline {self.name!r} is running already",
                remedy="Create another Pipeline for a concurrent run.",
            )
        try:
            StepScheduler(self._registry, self._limits, options, listener).run_steps()
        finally:
            self._run_lock.release()

    def _list_members(self) -> Sequence[PipelineMember]:
        membership = self._registry.discover()
        for error in membership.errors.values():
            raise error
        return membership.members

    def _find_member(self, table: str) -> PipelineMember:
        members = {member.label: member for member in self._list_members()}
        if table not in members:
            raise build_unknown_name_error("table", table, members)
        return members[table]


def parse_limits(
    max_workers: object = None, max_memory: object = None, batch_timeout: object = None
) -> PipelineLimits:
    """Validate the limits of a pipeline. None selects a limit's default."""
    timeout = None if batch_timeout is None else parse_seconds("batch_timeout", batch_timeout)
    if timeout == 0:
        raise InvalidArgument("batch_timeout is 0, expected a positive duration")
    worker_count = DEFAULT_MAX_WORKERS if max_workers is None else max_workers
    return PipelineLimits(
        parse_count("max_workers", worker_count, _MAX_WORKERS),
        parse_size("max_memory", DEFAULT_MAX_MEMORY if max_memory is None else max_memory),
        timeout,
    )


def _build_options(
    time_limit: Duration | None, stop: StopCondition, executor: Executor | None
) -> RunOptions:
    if not isinstance(executor, Executor | None):
        raise InvalidArgument(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}",
            remedy="For Dask, pass client.get_executor(pure=False).",
        )
    seconds = None if time_limit is None else parse_seconds("time_limit", time_limit)
    options = RunOptions(time_limit=seconds, executor=executor)
    if stop is None:
        return options
    return options._replace(should_stop=stop if callable(stop) else stop.is_set)


def _list_unhandled_signals() -> list[int]:
    """Return SIGTERM, unless the program handles it or this thread cannot."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    is_unhandled = is_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    return [signal.SIGTERM] if is_unhandled else []
