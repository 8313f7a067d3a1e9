"""Operators that apply a recovery action to a stream."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context

from airflow_paimon.arguments import normalize_templated, parse_flag, parse_list
from airflow_paimon.events import SUBSCRIBER
from airflow_paimon.exceptions import translate_errors
from airflow_paimon.operators.base import PaimonOperator, get_table_label
from airflow_paimon.operators.batch import bind_arguments, validate_callable
from airflow_paimon.table_destinations import DestinationSpec, to_destination
from paimon_sync.config.recovery_actions import RECOVERY_PARAMETERS, get_action_spec
from paimon_sync.errors import (
    CursorConflict,
    InvalidArgument,
    NotFound,
    RecoveryRefused,
    StreamChanged,
    TransformAdded,
)

if TYPE_CHECKING:
    from paimon_sync import Stream, Table
    from paimon_sync.stream import RecoveryPlan
    from paimon_sync.stream.runner import SinkOrFunction

ACTIONS_WITHOUT_DELIVERY = ("drain", "pause", "retire", "delete")
"""After these, the stream cannot run or would stop at once."""


class PaimonRecoveryOperator(PaimonOperator):
    """Plans or applies any recovery action, with the options of the stream's last run.

    It returns the fields of `RecoveryPlan`, the plan as ``text`` and ``markdown``, the
    ``destination``'s description, and the `Summary` of `deliver` as ``delivered``.

    :param table: ``db.table``, or a table's location.
    :param stream: The stream's name.
    :param action: ``drain_then_abandon``, ``drain``, ``abandon``, ``repair``, ``resync``,
        ``reset``, ``adopt``, ``accept``, ``pause``, ``resume``, ``retire`` or ``delete``.
    :param snapshot: The snapshot to abandon. By default, the plan's, or else the blocking one.
    :param to: For ``reset``, the snapshot to continue after.
    :param at: For ``adopt``, the last snapshot that the destination contains.
    :param partitions: For ``resync``, such as ``["day={{ ds }}"]``. By default, the whole table.
    :param first_partition: For ``resync``, instead of `partitions`, the start of a range.
    :param last_partition: The end of that range, which includes it.
    :param ignore_columns: For ``repair``, the columns not to compare.
    :param deliver: Run the stream after the action, instead of leaving that to its own Dag.
    :param destination: Where the stream delivers. By default, where Airflow last ran it to.
    :param python_callable: Instead of `destination`, the stream's function.
    :param transform: The stream's transform, if it has one.
    :param stream_arguments: Arguments of `Stream`, for a stream whose cursor is lost.
    :param reason: The reason to record in the stream's history.
    :param by: Who decided. By default, whoever triggered the Dag run.
    :param dry_run: Change nothing, and return what the action would cost.
    :param plan: A dry run's output. The action is rejected if the stream has moved since. For
        ``repair``, ``resync``, ``pause``, ``resume`` and ``retire``, only a recovery counts.
    :param approval: An `ApprovalOperator`'s output, which supplies `by` and `reason`.
    :raises InvalidArgument: Both `destination` and `python_callable` are set.
    """

    template_fields: Sequence[str] = (
        *("table", "stream", "paimon_conn_id", "action", *RECOVERY_PARAMETERS),
        *("deliver", "destination", "reason", "by", "plan", "approval"),
    )
    shallow_copy_attrs: Sequence[str] = ("python_callable", "transform")
    ui_color = "#ffe9c7"
    _allows_progress = True

    def __init__(
        self,
        *,
        table: str,
        stream: str,
        action: str,
        snapshot: int | str | None = None,
        to: int | str | None = None,
        at: int | str | None = None,
        partitions: Any = None,
        first_partition: str | None = None,
        last_partition: str | None = None,
        ignore_columns: str | Sequence[str] | None = None,
        deliver: bool | str = False,
        destination: DestinationSpec | None = None,
        python_callable: Callable[..., object] | None = None,
        transform: Callable[[Any], Any] | None = None,
        stream_arguments: Mapping[str, Any] | None = None,
        reason: str | None = None,
        by: str | None = None,
        dry_run: bool = False,
        plan: Any = None,
        approval: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if destination is not None and python_callable is not None:
            raise InvalidArgument(
                "Expected one of `destination` and `python_callable`, but got both"
            )
        self.table = table
        self.stream = stream
        self.action = action
        self.snapshot = snapshot
        self.to = to
        self.at = at
        self.partitions = partitions
        self.first_partition = first_partition
        self.last_partition = last_partition
        self.ignore_columns = ignore_columns
        self.deliver = deliver
        self.destination = destination
        self.python_callable = python_callable and validate_callable(python_callable)
        self.transform = transform
        self.stream_arguments = stream_arguments
        self.reason = reason
        self.by = by
        self.is_dry_run = dry_run  # `dry_run` is a method of every operator
        self.plan = plan
        self.approval = approval
        self._has_input = {"plan": plan is not None, "approval": approval is not None}

    def execute(self, context: Context) -> dict[str, Any]:
        from paimon_sync.stream.recovery.dispatch import run_recovery_action

        with translate_errors():
            arguments = self._build_recovery_arguments(context)
            stream = self._open_stream()
            delivers = parse_flag("deliver", self.deliver, False)
            if delivers:
                self._validate_delivery(context, stream)
            destination = self._describe_destination(stream)
            if self.action == "abandon":
                self._adapt_remedies(context, stream)
            parameters = self._parse_parameters()
            writes_destination = delivers or get_action_spec(self.action).needs_sink
            key = stream._context.key
            request = {
                "stream": f"{key.name} of {key.location} on {key.branch}",
                "destination": destination if writes_destination else None,
                "deliver": delivers,
                **{name: str(value) for name, value in parameters.items() if value is not None},
            }
            self._validate_request(request)
            plan = run_recovery_action(
                stream,
                self.action,
                parameters,
                open_sink=lambda: self._open_sink(context, stream),
                allows_progress=self._allows_progress,
                **arguments,
            )
            if delivers:
                plan = replace(plan, description=f"{plan.description} Then run the stream.")
            self.log.info("%s\n%s", "Applied:" if plan.applied else "Planned, not applied:", plan)
            delivered = (
                self._deliver_batches(context, stream) if delivers and plan.applied else None
            )
        return {
            **plan.to_dict(),
            "text": str(plan),
            "markdown": _format_markdown(plan, stream, destination, arguments["reason"]),
            "destination": destination,
            "delivered": delivered,
            "request": request,
        }

    def _set_stream_code(self, table: Table) -> None:
        """A hook for the recovery Dag, which has the functions of many streams."""

    def _open_stream(self) -> Stream:
        from airflow_paimon.stored_streams import open_stream
        from paimon_sync import Stream
        from paimon_sync.pipeline.dropped_tables import TableMissing

        def create_stream(table: Table) -> Stream:
            self._set_stream_code(table)
            arguments: dict[str, Any] = {
                "name": self.stream,
                "store": self.hook.store,
                "transform": self.transform,
            }
            try:
                return Stream.attach(table, **arguments)
            except NotFound:
                if self.stream_arguments is None:
                    raise
            return Stream(table, **{**arguments, **self.stream_arguments})

        needs_table = get_action_spec(self.action).needs_table
        try:
            return open_stream(self.hook, self.table, self.stream, create_stream)
        except TableMissing as missing:
            if needs_table:
                raise missing.to_error() from None
            return missing.stream

    def _parse_parameters(self) -> dict[str, Any]:
        parameters = {
            name: normalize_templated(getattr(self, name)) for name in RECOVERY_PARAMETERS
        }
        parameters["ignore_columns"] = parse_list(
            "ignore_columns", self.ignore_columns, splits_commas=True
        )
        if isinstance(parameters["partitions"], str):
            # An empty list stays one, and is rejected: it must not select the whole table.
            parameters["partitions"] = parse_list("partitions", self.partitions) or []
        return parameters

    def _build_recovery_arguments(self, context: Context) -> dict[str, Any]:
        # The output of a task that was skipped, or marked as a success, is None.
        for name, has_input in self._has_input.items():
            if has_input and not getattr(self, name):
                raise RecoveryRefused(f"`{name}` is empty: its upstream task returned nothing")
        reason = normalize_templated(self.reason)
        triggering_user = getattr(context["dag_run"], "triggering_user_name", None)
        by = normalize_templated(self.by) or triggering_user
        if self.approval:
            if (options := list(self.approval["chosen_options"])) != ["Approve"]:
                raise RecoveryRefused(
                    f"This recovery was not approved: `approval` has {options}, not ['Approve']"
                )
            reason = self.approval["params_input"].get("reason") or reason
            # The default answer after a timeout has no user.
            by = (self.approval["responded_by_user"] or {}).get("name")
            if reason and triggering_user not in (None, by):
                reason = f"{reason} (requested by {triggering_user})"
        return {
            "reason": reason or ("a dry run" if self.is_dry_run else ""),
            "by": by or f"the Airflow task {self.dag_id}.{self.task_id}",
            "dry_run": self.is_dry_run,
            "plan": self._parse_plan(),
        }

    def _parse_plan(self) -> Any:
        from paimon_sync.stream import RecoveryPlan

        if not isinstance(self.plan, Mapping):
            return self.plan
        if self.plan["action"] != self.action:
            raise RecoveryRefused(f"`plan` is of {self.plan['action']}, expected {self.action}")
        return RecoveryPlan(**{field.name: self.plan[field.name] for field in fields(RecoveryPlan)})

    def _validate_request(self, request: Mapping[str, Any]) -> None:
        """Reject what differs from the dry run's `request`: its token covers only the cursor."""
        planned = self.plan.get("request") if isinstance(self.plan, Mapping) else None
        if not planned:
            return
        # Either task may leave `snapshot` to its default.
        snapshot_id = self.plan["details"].get("snapshot")
        defaults = {"snapshot": snapshot_id and str(snapshot_id)}
        for name in {**planned, **request}:
            expected, actual = (
                values.get(name, defaults.get(name)) for values in (planned, request)
            )
            if actual != expected:
                raise RecoveryRefused(
                    f"{name} is {actual!r}, but `plan` was made for {expected!r}",
                    remedy="Plan the action again.",
                )

    def _describe_destination(self, stream: Stream) -> str | None:
        from airflow_paimon.stored_streams import LastRun

        if self.destination:
            return to_destination(self.destination).describe(stream.table.name)
        if self.python_callable:
            return "A Python function"
        return LastRun.from_stream(stream).describe_destination(stream.table.name)

    def _adapt_remedies(self, context: Context, stream: Stream) -> None:
        """Make a printed `abandon --drain` name the destination's table. Nothing connects."""
        from paimon_sync.stream import Sink

        # `abandon` needs no destination, so one that cannot be opened must not fail it.
        with suppress(Exception), self._open_sink(context, stream) as sink:
            if isinstance(sink, Sink):
                stream._context.adapt_remedies(sink)

    def _open_sink(
        self, context: Context, stream: Stream
    ) -> AbstractContextManager[SinkOrFunction]:
        from airflow_paimon.stored_streams import LastRun

        if self.python_callable:
            return nullcontext(bind_arguments(self.python_callable, context, (), {}))
        if self.destination:
            return to_destination(self.destination).open(self.hook, stream.table)
        last_run = LastRun.from_stream(stream)
        if sink := last_run.open_destination(self.hook, stream.table):
            return sink
        if not last_run.task_id:
            cause = "no Airflow task has stored it in the cursor"
        else:
            description = last_run.describe_destination(stream.table.name)
            cause = f"code and secrets are not stored, and it is: {description}"
        raise InvalidArgument(
            f"The stream's destination is needed, but {cause}",
            table=stream.table.name,
            stream=stream.name,
            remedy="Pass it to build_paimon_recovery_dag in `destinations` or `functions`, or to "
            "the operator as `destination` or `python_callable`.",
        )

    def _validate_delivery(self, context: Context, stream: Stream) -> None:
        """Fail before the action is planned, if the stream could not run after it."""
        if self.action in ACTIONS_WITHOUT_DELIVERY:
            raise InvalidArgument(f"deliver is true, but the stream cannot run after {self.action}")
        cursor = stream._context.cursor_manager.cached_cursor
        if cursor and cursor.pause_event and self.action != "resume":
            raise InvalidArgument("deliver is true, but the stream is paused", stream=stream.name)
        # The cursor has the former arguments, so a run from here would omit a new filter or mask.
        if cursor and any(map(cursor.is_blocked_by, (StreamChanged, TransformAdded))):
            raise InvalidArgument(
                "deliver is true, but the stream has changed, so its cursor may have old arguments",
                stream=stream.name,
                remedy="Set deliver to false, and let the stream's own Dag deliver.",
            )
        stream._context.require_transform()
        with self._open_sink(context, stream):
            pass

    def _deliver_batches(self, context: Context, stream: Stream) -> dict[str, Any] | None:
        if self.stream_arguments is not None:
            # A cursor that replaces a lost one has no subscriber, for the stream's next event.
            stream.track_changes(SUBSCRIBER)
        with suppress(CursorConflict), self._open_sink(context, stream) as sink:
            summary = stream.sync(sink)
            self.log.info("Delivered %s rows in %s batch(es).", summary.rows, summary.batches)
            return summary.to_dict()
        self.log.info("Another run of the stream has taken over its delivery.")
        return None


class PaimonDrainThenAbandonOperator(PaimonRecoveryOperator):
    """Delivers everything before an unreadable snapshot, then abandons that snapshot.

    It takes the arguments of `PaimonRecoveryOperator`, except `action`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(action="drain_then_abandon", **kwargs)


class PaimonResetCursorOperator(PaimonRecoveryOperator):
    """Moves a stream's cursor to a snapshot, without changing the destination.

    :param to: The last snapshot to count as delivered.
    """

    def __init__(self, *, to: int | str, **kwargs: Any) -> None:
        super().__init__(action="reset", to=to, **kwargs)


class PaimonResyncOperator(PaimonRecoveryOperator):
    """Makes a stream's next batches replace the destination, or some of its partitions.

    It takes the arguments of `PaimonRecoveryOperator`, except `action`. Any batch since `plan`
    makes that stale.
    """

    _allows_progress = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(action="resync", **kwargs)


def _format_markdown(
    plan: RecoveryPlan, stream: Stream, destination: str | None, reason: str
) -> str:
    """Format `plan` for an approval form, which wraps paragraphs but not code blocks."""
    key = stream._context.key
    paragraphs = [_escape_markdown(plan.description)]
    for row_count, label in (
        (plan.rows_given_up, "Rows that will never be delivered"),
        (plan.rows_deleted, "Rows that will be deleted in the destination"),
    ):
        if row_count != 0:
            paragraphs.append(f"**{label}: {_format_count(row_count)}**")
    details = {
        "Table": get_table_label(stream),
        "Location": key.location,
        "Stream": key.name,
        "Destination": destination or "unknown",
        "Cursor": f"from {_format_position(plan.cursor_before)} "
        f"to {_format_position(plan.cursor_after)}",
        "Rows to deliver": _format_count(plan.rows_to_deliver),
        "Reason": reason,
    }
    items = (f"- {label}: {_escape_markdown(value)}" for label, value in details.items())
    return "\n\n".join([*paragraphs, "\n".join(items)])


def _format_count(row_count: int | None) -> str:
    return "unknown" if row_count is None else f"{row_count:,}"


def _format_position(snapshot_id: int | None) -> str:
    return "none" if snapshot_id is None else f"snapshot {snapshot_id}"


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>&~|$#!])", r"\\\1", " ".join(text.split()))
