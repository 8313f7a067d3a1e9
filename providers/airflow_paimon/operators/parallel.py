"""The task group in which many workers stage one batch, and one worker publishes it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context, TaskGroup
from airflow.sdk.exceptions import AirflowSkipException

from airflow_paimon.destinations import Destination
from airflow_paimon.exceptions import translate_errors
from airflow_paimon.operators.base import PaimonStreamOperator, get_table_label
from airflow_paimon.table_destinations import DestinationSpec, to_destination
from paimon_sync.errors import InvalidArgument, PaimonError

if TYPE_CHECKING:
    from paimon_sync import Stream
    from paimon_sync.sinks import Sink
    from paimon_sync.stream import BatchReport
    from paimon_sync.stream.delivery import BatchDelivery, StagedShard


def paimon_parallel_batch(
    group_id: str,
    *,
    destination: DestinationSpec,
    max_workers: int = 8,
    outlets: Sequence[Any] = (),
    **arguments: Any,
) -> TaskGroup:
    """Build a task group, plan >> stage >> publish, that delivers a stream's next batch.

    :param group_id: The task group's id.
    :param destination: One of `airflow_paimon.destinations`, or a sink's URL or mapping.
    :param max_workers: The maximum number of `stage` tasks. Each stages one shard of the splits.
    :param outlets: The outlets of the `publish` task.
    :param arguments: ``table``, ``stream``, `Stream`'s and Airflow's arguments, for every task.
    :return: The task group.
    :raises InvalidArgument: `max_workers` is not a positive integer.
    """
    if not (isinstance(max_workers, int) and max_workers > 0):
        raise InvalidArgument(f"max_workers must be a positive integer, not {max_workers!r}")
    arguments["destination"] = to_destination(destination)
    # Any other trigger rule would start `publish` although a shard is missing.
    downstream_arguments = {**arguments, "trigger_rule": "all_success"}
    with TaskGroup(group_id, ui_color=PaimonStreamOperator.ui_color) as group:
        plan = PaimonPlanOperator(task_id="plan", max_workers=max_workers, **arguments)
        stage = PaimonStageOperator.partial(task_id="stage", **downstream_arguments).expand(
            shard=plan.output
        )
        PaimonPublishOperator(
            task_id="publish", shards=stage.output, outlets=[*outlets], **downstream_arguments
        )
    return group


@dataclass(frozen=True)
class _StagingAttempt:
    """One execution of the `plan` task. The XCom keys are stored: do not change them."""

    batch_id: str
    start_timestamp: float
    staging_handle: Any = None
    split_count: int | None = None
    """None if the batch was prepared already, so that there is nothing to stage."""

    def to_xcom(self) -> dict[str, Any]:
        xcom = {"batch": self.batch_id, "started": self.start_timestamp}
        if self.split_count is None:
            return xcom
        return xcom | {"area": self.staging_handle, "splits": self.split_count}

    @classmethod
    def from_xcom(cls, xcom: Mapping[str, Any]) -> _StagingAttempt:
        return cls(
            batch_id=xcom["batch"],
            start_timestamp=xcom["started"],
            staging_handle=xcom.get("area"),
            split_count=xcom.get("splits"),
        )


@dataclass(frozen=True)
class _ShardAssignment:
    """The input and output of a `stage` task. The XCom keys are stored: do not change them."""

    attempt: _StagingAttempt
    shard_index: int
    shard_count: int
    staged_shard: StagedShard | None = None

    def to_xcom(self) -> dict[str, Any]:
        xcom = {
            "attempt": self.attempt.to_xcom(),
            "share": self.shard_index,
            "of": self.shard_count,
        }
        if self.staged_shard is None:
            return xcom
        return xcom | {"staged": self.staged_shard.to_json()}

    @classmethod
    def from_xcom(cls, xcom: Mapping[str, Any]) -> _ShardAssignment:
        from paimon_sync.stream.delivery import StagedShard

        return cls(
            attempt=_StagingAttempt.from_xcom(xcom["attempt"]),
            shard_index=xcom["share"],
            shard_count=xcom["of"],
            staged_shard=StagedShard.from_json(xcom["staged"]) if "staged" in xcom else None,
        )


class _ParallelStepOperator(PaimonStreamOperator):
    template_fields: Sequence[str] = (*PaimonStreamOperator.template_fields, "destination")

    def __init__(self, *, destination: Destination, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.destination = destination

    def run_step(self, context: Context, stream: Stream, sink: Sink) -> Any:
        """Run this task's step of the delivery, and return its XCom value."""
        raise NotImplementedError

    def execute(self, context: Context) -> Any:
        with translate_errors():
            stream = self.open_stream(self.destination)
            with self.destination.open(self.hook, stream.table) as sink:
                try:
                    return self.run_step(context, stream, sink)
                except PaimonError:
                    self.send_status_metrics(stream, None)
                    raise


class PaimonPlanOperator(_ParallelStepOperator):
    """Records the next batch, prepares the destination, and returns a shard for each worker."""

    def __init__(self, *, max_workers: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_workers = max_workers

    def run_step(self, context: Context, stream: Stream, sink: Sink) -> list[dict[str, Any]]:
        if (delivery := stream._start_delivery(sink)) is None:
            cursor = stream._context.cursor_manager.cached_cursor
            if not (cursor and cursor.recent_batches and stream.read_changes()):
                raise AirflowSkipException(
                    f"The stream {self.stream} is paused or has no new batch"
                )
            # `publish` emits the event of batches that are committed already.
            attempt = _StagingAttempt(cursor.recent_batches[-1].id, time.time())
            return [_ShardAssignment(attempt, 0, 1).to_xcom()]
        attempt = _StagingAttempt(delivery.pending.id, time.time())
        shard_count = 1
        if not delivery.is_prepared:
            attempt = replace(
                attempt,
                staging_handle=delivery.begin_attempt(sink),
                split_count=len(delivery.rows.plan()),
            )
            shard_count = delivery.count_shards(self.max_workers)
        self.log.debug("Planned batch %s in %s shard(s)", attempt.batch_id, shard_count)
        return [
            _ShardAssignment(attempt, shard_index, shard_count).to_xcom()
            for shard_index in range(shard_count)
        ]


class PaimonStageOperator(_ParallelStepOperator):
    """Stages one shard, invisibly to readers. Running it again is harmless."""

    def __init__(self, *, shard: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shard = shard

    def run_step(self, context: Context, stream: Stream, sink: Sink) -> dict[str, Any]:
        assignment = _ShardAssignment.from_xcom(self.shard)
        attempt = assignment.attempt
        delivery = _find_pending_delivery(stream, sink, attempt.batch_id)
        if delivery is None or delivery.is_prepared:
            self.log.info("Not staging batch %s: it is prepared or not pending", attempt.batch_id)
            return assignment.to_xcom()
        if (split_count := len(delivery.rows.plan())) != attempt.split_count:
            raise _create_replan_error(
                f"Batch {attempt.batch_id} has {split_count} splits on this worker, "
                f"but {attempt.split_count} in the plan task"
            )
        staged_shard = delivery.stage_shard(
            sink, attempt.staging_handle, assignment.shard_index, assignment.shard_count
        )
        return replace(assignment, staged_shard=staged_shard).to_xcom()


class PaimonPublishOperator(_ParallelStepOperator):
    """Commits the staged shards to the destination, and moves the cursor."""

    template_fields: Sequence[str] = (*_ParallelStepOperator.template_fields, "shards")

    def __init__(self, *, shards: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shards = shards

    def run_step(self, context: Context, stream: Stream, sink: Sink) -> dict[str, Any]:
        from paimon_sync.stream import Summary

        assignments = [_ShardAssignment.from_xcom(xcom) for xcom in self.shards or () if xcom]
        if not assignments:
            raise _create_replan_error("No stage task returned a shard")
        assignments.sort(key=lambda assignment: assignment.shard_index)
        attempt = assignments[0].attempt
        if delivery := _find_pending_delivery(stream, sink, attempt.batch_id):
            report = _publish_shards(delivery, sink, assignments)
            self.record_batch(get_table_label(stream), report)
        else:
            report = _read_batch_report(stream, attempt.batch_id)
            self.log.info("Not publishing batch %s: it is committed already", attempt.batch_id)
        summary = Summary(stream.table.name, stream.name)
        summary.add(report)
        if changes := stream.read_changes():
            summary.include_unreported(changes)
        # The subscriber's own poll would count that change set as work.
        poll = self.hook.get_stream(self.table, self.stream, **self.get_stream_arguments()).poll()
        summary.cursor = poll.cursor
        summary.paused = poll.paused
        summary.caught_up = not (poll.has_work or poll.paused or poll.blocked)
        summary.seconds = round(time.time() - attempt.start_timestamp, 3)
        self.send_status_metrics(stream, summary)
        self.acknowledge_after_success(context, partial(stream.acknowledge_changes, changes))
        address = self.destination.address(self.hook, stream.table)
        return self.report_summary(context, stream, summary, address)


def _find_pending_delivery(stream: Stream, sink: Sink, batch_id: str) -> BatchDelivery | None:
    """Return the delivery of `batch_id`, or None if that batch is no longer pending."""
    # Poll first, so that a late task does not record the next batch.
    if stream.poll().pending != batch_id:
        return None
    if (delivery := stream._start_delivery(sink)) is None:
        raise AirflowSkipException(f"The stream {stream.name} is paused")
    return delivery if delivery.pending.id == batch_id else None


def _publish_shards(
    delivery: BatchDelivery, sink: Sink, assignments: Sequence[_ShardAssignment]
) -> BatchReport:
    if delivery.is_prepared:
        return delivery.publish_batch(sink, None, [])
    attempt = assignments[0].attempt
    shard_count = assignments[0].shard_count
    staged_shards = [
        assignment.staged_shard
        for assignment in assignments
        if assignment.attempt == attempt and assignment.staged_shard
    ]
    # `publish_batch` validates the shards. Its remedy for a missing one, to stage it again, does
    # not help where the stage tasks belong to different attempts.
    if len(staged_shards) < shard_count:
        raise _create_replan_error(
            f"Batch {attempt.batch_id} has {len(staged_shards)} staged shards in this attempt, "
            f"but {shard_count} are expected"
        )
    return delivery.publish_batch(sink, attempt.staging_handle, staged_shards)


def _read_batch_report(stream: Stream, batch_id: str) -> BatchReport:
    """Rebuild the report of a batch that an earlier try, or another runner, delivered."""
    from paimon_sync.stream import BatchReport

    for batch in stream.status().recent_batches:
        if batch["id"] == batch_id:
            return BatchReport(
                id=batch_id,
                after=batch["after"],
                through=batch["through"],
                rows=batch["rows"],
                bytes=batch["bytes"],
                seconds=batch["seconds"],
                partitions=(),
                replaced=False,
                # The cursor's change set has them, unless an earlier try has emitted them.
                is_partition_list_complete=bool(stream.read_changes()),
            )
    raise _create_replan_error(f"Batch {batch_id} is no longer pending")


def _create_replan_error(message: str) -> PaimonError:
    return PaimonError(message, remedy="Nothing was published. Clear the whole task group.")
