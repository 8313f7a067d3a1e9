"""`SinkContractTests`."""

import json
import pickle
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, ClassVar
from unittest.mock import patch

import pytest

from paimon_sync.errors import (
    CursorConflict,
    DestinationMismatch,
    DestinationRefused,
    RowsRemoved,
    StreamChanged,
)
from paimon_sync.read.result import Result
from paimon_sync.sinks.testing.destination import DestinationFixture
from paimon_sync.sinks.testing.harness import FaultPoint, StreamHarness
from paimon_sync.sinks.testing.source import ColumnChanges, Row
from paimon_sync.stream.sink import Delivery, Sink, Staged

_ROWS = ((1, "a", 1), (2, "a", None), (3, "b'\"é", 3))
_BEFORE_PUBLISH = FaultPoint("before", "publish")
_AFTER_PUBLISH = FaultPoint("after", "publish")
_AFTER_STAGE = FaultPoint("after", "stage")
_BEFORE_CLEAN = FaultPoint("before", "clean")
_CRASH_POINTS = (
    FaultPoint("after", "begin"),
    _AFTER_STAGE,
    _BEFORE_PUBLISH,
    _AFTER_PUBLISH,
    _BEFORE_CLEAN,
)
_STALL_POINTS = (
    FaultPoint("before", "begin"),
    FaultPoint("before", "stage"),
    _BEFORE_PUBLISH,
    _BEFORE_CLEAN,
)
_with_both_table_types = pytest.mark.parametrize(
    "harness", ["append", "primary-key"], indirect=True
)
_with_primary_key = pytest.mark.parametrize("harness", ["primary-key"], indirect=True)


class SinkContractTests:
    """A pytest base class that runs a real stream into a sink, with faults at each step.

    A subclass defines the fixture `destination`, which returns a new `DestinationFixture`. Faults
    are injected between the sink's methods, so test a `publish` that is not atomic yourself too.

    Attributes:
        destination_events: The administrator's actions that the sink must detect: any of "drop",
            "truncate" and "restore".
        follows_schema_changes: Whether the sink follows added, widened, renamed and dropped
            columns. If not, it must stop the stream until a resync.
    """

    destination_events: ClassVar[Sequence[str]] = ("drop", "truncate", "restore")
    follows_schema_changes: ClassVar[bool] = True

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Run the tests that take `destination_event` for each of `destination_events`."""
        if "destination_event" in metafunc.fixturenames:
            metafunc.parametrize("destination_event", self.destination_events)

    @pytest.fixture
    def harness(
        self,
        request: pytest.FixtureRequest,
        destination: DestinationFixture,
        tmp_path_factory: pytest.TempPathFactory,
    ) -> StreamHarness:
        """By default the source is an append table, in which a repeated batch shows."""
        has_primary_key = getattr(request, "param", None) == "primary-key"
        directory = tmp_path_factory.mktemp("source")
        return StreamHarness(destination, directory, has_primary_key=has_primary_key)

    @_with_both_table_types
    def test_mirror_follows_commits(self, harness: StreamHarness) -> None:
        """Inserts, updates and deletes arrive, and verification agrees if the sink offers it."""
        harness.deliver_rows(*_ROWS)
        harness.source.write_rows(_ROWS[0], (2, "a", 20), (4, "c", 4))
        if harness.source.key_names:
            harness.source.delete_rows(_ROWS[2], (9, "a", None))
        harness.assert_run_catches_up()
        assert not harness.run_stream().batches
        with harness.open_sink() as sink:
            sink_class = type(sink)
            if (sink_class.read_rows, sink_class.open_reader) != (Sink.read_rows, Sink.open_reader):
                assert harness.open_stream().verify_destination(sink).is_equal

    @_with_primary_key
    def test_changelog_keeps_every_change(self, harness: StreamHarness) -> None:
        """A changelog's rows are stored with `_row_kind` and `_snapshot_id`, and never merged."""
        harness.stream_options["mode"] = "changelog"
        harness.source.write_rows((1, "a", 1))
        harness.run_stream()
        harness.source.write_rows((1, "a", 2))
        harness.source.delete_rows((1, "a", 2))
        harness.run_stream()
        names = ("_snapshot_id", "_row_kind", "v")
        rows = Counter(tuple(map(row.get, names)) for row in harness.destination.read_rows())
        assert rows == Counter([(1, "+I", 1), (2, "-U", 1), (2, "+U", 2), (3, "-D", 2)])

    def test_shards_staged_twice_by_other_processes_arrive_once(
        self, harness: StreamHarness
    ) -> None:
        """An executor pickles the sink, and may run a task again."""

        def stage_twice(delivery: Delivery, area: Any, rows: Result) -> Any:
            for _ in range(2):
                with closing(pickle.loads(pickled_sink)) as worker_sink:
                    part = worker_sink.stage(delivery, json.loads(json.dumps(area)), rows)
            return part

        harness.source.write_rows(*_ROWS)
        with harness.open_sink() as sink, ThreadPoolExecutor(2) as executor:
            pickled_sink = pickle.dumps(sink)
            with patch.object(sink, "stage", stage_twice):
                harness.open_stream().sync(sink, executor=executor)
        harness.assert_mirrors_source()
        assert not list(harness.destination.list_staged_parts())

    @_with_primary_key
    def test_initial_load_resumes_after_crashes(self, harness: StreamHarness) -> None:
        """Staged rows do not count as the destination's rows."""
        harness.source.write_rows(*_ROWS)
        harness.run_until_crash(_AFTER_STAGE)
        harness.run_until_crash(_AFTER_PUBLISH)
        harness.assert_run_catches_up()

    def test_crash_at_each_step_delivers_each_row_once(self, harness: StreamHarness) -> None:
        """No row is visible before `publish`, and a later batch deletes what a crash left."""
        harness.deliver_rows(*_ROWS)
        for row_id, point in enumerate(reversed(_CRASH_POINTS), 10):
            earlier_rows = harness.read_destination()
            harness.source.write_rows((row_id, "a", 0))
            harness.run_until_crash(point)
            if point not in (_AFTER_PUBLISH, _BEFORE_CLEAN):
                assert harness.read_destination() == earlier_rows, f"Rows are visible {point}"
            harness.assert_run_catches_up()
        assert not list(harness.destination.list_staged_parts())

    def test_runner_stalled_at_each_step_changes_nothing(self, harness: StreamHarness) -> None:
        """While one runner is stalled, another delivers its batch and prepares the next."""

        def overtake_runner(*_: object) -> None:
            harness.run_stream()
            harness.source.write_rows((0, "b", 0))
            harness.run_until_crash(_BEFORE_PUBLISH)

        harness.deliver_rows(*_ROWS)
        for point in _STALL_POINTS:
            harness.source.write_rows((0, "b", 0))
            with suppress(CursorConflict):
                harness.run_with_action(point, overtake_runner)
            harness.assert_run_catches_up()

    @_with_primary_key
    def test_publish_repeated_after_later_batch_changes_nothing(
        self, harness: StreamHarness
    ) -> None:
        """A stalled runner's `publish` does not bring back older values."""

        def deliver_later_batch(*_: object) -> None:
            harness.run_stream()
            harness.source.delete_rows(_ROWS[0])
            harness.deliver_rows((2, "a", 20))

        harness.source.write_rows(*_ROWS)
        with suppress(CursorConflict):
            harness.run_with_action(_BEFORE_PUBLISH, deliver_later_batch)
        harness.assert_run_catches_up()

    def test_discard_keeps_other_attempt(self, harness: StreamHarness) -> None:
        """Two runners stage the same batch, and the one that loses discards its attempt."""

        def discard_other_attempt(delivery: Delivery, _: Any, rows: Result) -> None:
            with harness.open_sink() as sink:
                area = sink.begin(delivery)
                sink.discard(delivery, Staged(area, [sink.stage(delivery, area, rows)]))

        harness.source.write_rows(*_ROWS)
        harness.run_with_action(_AFTER_STAGE, discard_other_attempt)
        harness.assert_mirrors_source()

    def test_publish_without_staged_rows_is_refused(self, harness: StreamHarness) -> None:
        """A batch whose staging data was deleted is not committed as an empty one."""

        def delete_staged_rows(delivery: Delivery, staged: Staged) -> None:
            with harness.open_sink() as sink:
                sink.discard(delivery, staged)

        harness.source.write_rows(*_ROWS)
        try:
            harness.run_with_action(_BEFORE_PUBLISH, delete_staged_rows)
        except DestinationRefused:
            assert not harness.read_destination()
            harness.request_resync()
        harness.assert_run_catches_up()

    @_with_both_table_types
    def test_overwritten_partition_is_replaced_or_refused(self, harness: StreamHarness) -> None:
        """The sink's `can_replace` says which."""
        harness.stream_options["on_removal"] = "replace"
        harness.deliver_rows(*_ROWS)
        harness.source.overwrite_partitions((2, "a", 20), (4, "a", 4))
        with harness.open_sink() as sink:
            can_replace = sink.can_replace
        if can_replace:
            harness.assert_run_catches_up()
        else:
            harness.assert_run_stops((RowsRemoved, DestinationRefused))

    @_with_both_table_types
    def test_resync_in_several_batches_replaces_rows(self, harness: StreamHarness) -> None:
        """A sink that cannot replace rows may refuse the resync until its destination is empty."""
        harness.deliver_rows(*_ROWS)
        harness.source.overwrite_partitions((2, "a", 20))
        harness.source.write_rows((4, "c", 4))
        harness.stream_options["max_rows"] = 1
        harness.open_stream().resync(reason="contract test")
        try:
            harness.run_until_crash(_AFTER_PUBLISH)
        except DestinationRefused, RowsRemoved:
            with harness.open_sink() as sink:
                assert not sink.can_replace
            harness.destination.drop()
        assert harness.run_stream().batches > 1
        harness.assert_mirrors_source()

    def test_destination_event_blocks_until_resync(
        self, harness: StreamHarness, destination_event: str
    ) -> None:
        """The stream does not continue into a destination that has lost rows."""
        harness.deliver_rows(*_ROWS)
        if destination_event == "restore":
            harness.destination.back_up()
            harness.deliver_rows((4, "a", 4))
        getattr(harness.destination, destination_event)()
        harness.source.write_rows((5, "a", 5))
        harness.assert_run_stops(DestinationMismatch)
        harness.request_resync()
        harness.assert_run_catches_up()

    def test_lost_cursor_blocks_until_adopt_fences_former_store(
        self, harness: StreamHarness
    ) -> None:
        """`adopt` continues at the commit record, and the former cursor store then stops."""
        harness.deliver_rows(*_ROWS)
        harness.source.write_rows((4, "a", 4))
        harness.use_cursor_store("second")
        harness.assert_run_stops(DestinationMismatch, "cursor is new")
        with harness.open_sink() as sink:
            harness.open_stream().adopt(sink, reason="contract test")
        harness.use_cursor_store("first")
        harness.assert_run_stops(DestinationMismatch)
        harness.use_cursor_store("second")
        harness.assert_run_catches_up()

    def test_initial_load_of_other_stream_is_refused(self, harness: StreamHarness) -> None:
        """A renamed stream does not load the rows a second time."""
        harness.deliver_rows(*_ROWS)
        harness.stream_options["name"] = "renamed"
        harness.assert_run_stops(DestinationRefused)

    @_with_primary_key
    def test_schema_changes_are_followed_or_refused(self, harness: StreamHarness) -> None:
        """`follows_schema_changes` says which. An immutable log may keep a column's first name."""
        harness.deliver_rows(*_ROWS)
        steps: list[tuple[ColumnChanges, Row]] = [
            ({2: ("v", "BIGINT"), 3: ("note", "STRING")}, (2**40, "added")),
            ({2: ("w", "BIGINT")}, (5, "renamed")),
            ({3: None}, (6,)),
        ]
        for row_id, (changes, values) in enumerate(steps, 4):
            harness.source.alter_columns(changes)
            harness.source.write_rows((row_id, "a", *values))
            if not self.follows_schema_changes:
                harness.assert_run_stops((StreamChanged, DestinationRefused))
                harness.request_resync()
            harness.run_stream()
            with harness.open_sink() as sink:
                has_new_name = any("w" in row for row in harness.destination.read_rows())
                keeps_name = sink.is_immutable_log and not has_new_name
            harness.assert_mirrors_source({"w": "v"} if keeps_name else None)
