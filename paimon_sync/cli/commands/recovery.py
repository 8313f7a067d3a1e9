"""The recovery commands. Each prints its plan, and asks for confirmation before applying it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paimon_sync.cli.options import (
    SelectionFlags,
    SinkKeysOption,
    SinkOption,
    StreamFlags,
    define_option,
    parse_key_values,
)
from paimon_sync.cli.output.console import CliOutput, add_timestamp, format_count
from paimon_sync.config.identifier import append_branch
from paimon_sync.errors import InvalidArgument, RecoveryRefused

if TYPE_CHECKING:
    from paimon_sync.cli.stream_handle import StreamHandle
    from paimon_sync.stream import RecoveryPlan

ReasonOption = Annotated[
    str, define_option("--reason", "TEXT", "The reason to record in the stream's history.")
]


@dataclass
class ConfirmationFlags:
    """Flags that control whether a recovery plan is applied, and in whose name."""

    skip_prompt: Annotated[
        bool, typer.Option("--yes", "-y", help="Apply the plan without confirmation.")
    ] = False
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the plan.")] = False
    plan_token: Annotated[
        str | None,
        define_option("--plan", "TOKEN", "Fail if the cursor has changed since this dry run."),
    ] = None
    operator: Annotated[
        str | None, define_option("--by", "NAME", "The operator to record. Default: user@host.")
    ] = None


def drain_streams(
    output: CliOutput,
    selection: SelectionFlags,
    confirmation: ConfirmationFlags,
    sink_url: SinkOption = None,
    sink_keys: SinkKeysOption = None,
    reason: ReasonOption = "deliver what can be read",
) -> None:
    """Deliver everything before the first unreadable snapshot."""
    handles = add_sink_options(select_streams(selection, output, sink_url), sink_keys)
    run_recovery(output, handles, confirmation, reason, "drain")


def abandon_snapshot(
    output: CliOutput,
    selection: SelectionFlags,
    confirmation: ConfirmationFlags,
    snapshot_id: Annotated[int, define_option("--snapshot", "ID", "The snapshot to abandon.")],
    reason: ReasonOption,
    drain_first: Annotated[
        bool, typer.Option("--drain", help="First deliver the snapshots before it.")
    ] = False,
    sink_url: SinkOption = None,
    sink_keys: SinkKeysOption = None,
) -> None:
    """Abandon an unreadable snapshot, or the expired snapshots up to it."""
    handles = add_sink_options(select_streams(selection, output, sink_url), sink_keys)
    _require_single_table(handles)
    action = "drain_then_abandon" if drain_first else "abandon"
    run_recovery(output, handles, confirmation, reason, action, snapshot=snapshot_id)


def reset_cursors(
    output: CliOutput,
    selection: SelectionFlags,
    confirmation: ConfirmationFlags,
    snapshot_id: Annotated[int, define_option("--to", "ID", "The snapshot to continue after.")],
    reason: ReasonOption,
) -> None:
    """Set the cursor, and leave the destination unchanged."""
    handles = select_streams(selection, output)
    _require_single_table(handles)
    run_recovery(output, handles, confirmation, reason, "reset", to=snapshot_id)


def resync_streams(
    output: CliOutput,
    selection: SelectionFlags,
    confirmation: ConfirmationFlags,
    reason: ReasonOption,
    partitions: Annotated[
        list[str] | None,
        define_option("--partition", "KEY=VALUE", "Only this partition. Repeatable."),
    ] = None,
) -> None:
    """Make the next run replace the destination, or some of its partitions."""
    run_recovery(
        output,
        select_streams(selection, output),
        confirmation,
        reason,
        "resync",
        partitions=partitions or None,
    )


def adopt_destinations(
    output: CliOutput,
    selection: SelectionFlags,
    confirmation: ConfirmationFlags,
    stream_flags: StreamFlags,
    reason: ReasonOption,
    snapshot_id: Annotated[
        int | None, define_option("--at", "ID", "The last snapshot that the destination contains.")
    ] = None,
    sink_url: SinkOption = None,
    sink_keys: SinkKeysOption = None,
) -> None:
    """Take over a destination that already contains the table's rows."""
    from paimon_sync.cli.stream_selector import StreamSelector
    from paimon_sync.config.values import parse_count
    from paimon_sync.stream.recovery.adopt import UnknownSnapshot

    _require_name(selection)
    handles = StreamSelector(selection, output, stream_flags.to_dict(), sink_url).select_adoptable()
    handles = add_sink_options(handles, sink_keys)
    _require_single_table(handles)
    if snapshot_id is None:
        try:
            for handle in handles:
                _call_action(handle, "adopt", {}, reason=reason, dry_run=True)
        except UnknownSnapshot as error:
            response = output.read_response(
                "Which is the last snapshot that the destination contains?",
                flag="--at",
                remedy=f"{error.message}. Pass --at ID.",
            )
            snapshot_id = parse_count("The snapshot id", response, minimum=0)
    run_recovery(output, handles, confirmation, reason, "adopt", at=snapshot_id)


def accept_changes(
    output: CliOutput,
    selection: SelectionFlags,
    confirmation: ConfirmationFlags,
    reason: ReasonOption,
) -> None:
    """Continue after a transform was added, or accept stale materialized views once."""
    run_recovery(output, select_streams(selection, output), confirmation, reason, "accept")


def pause_streams(
    output: CliOutput,
    selection: SelectionFlags,
    confirmation: ConfirmationFlags,
    reason: ReasonOption,
) -> None:
    """Pause streams for every runner and sensor."""
    run_recovery(output, select_streams(selection, output), confirmation, reason, "pause")


def resume_streams(
    output: CliOutput,
    selection: SelectionFlags,
    confirmation: ConfirmationFlags,
    reason: ReasonOption,
) -> None:
    """Resume paused streams, and let runners retry blocked ones."""
    run_recovery(output, select_streams(selection, output), confirmation, reason, "resume")


def retire_streams(
    output: CliOutput,
    selection: SelectionFlags,
    confirmation: ConfirmationFlags,
    reason: ReasonOption = "no longer needed",
) -> None:
    """Pause streams indefinitely, and let their unread snapshots expire."""
    run_recovery(output, select_streams(selection, output), confirmation, reason, "retire")


def delete_streams(
    output: CliOutput,
    selection: SelectionFlags,
    confirmation: ConfirmationFlags,
    reason: ReasonOption,
) -> None:
    """Remove the cursor, history and consumer file of streams. Their destinations stay."""
    run_recovery(output, select_streams(selection, output), confirmation, reason, "delete")


def _require_name(selection: SelectionFlags) -> None:
    if not selection.name:
        raise InvalidArgument(
            "--name is required to select the streams to recover",
            remedy="Pass --name NAME, or --name '*' for all streams.",
        )


def select_streams(
    selection: SelectionFlags, output: CliOutput, sink_url: str | None = None
) -> list[StreamHandle]:
    from paimon_sync.cli.stream_selector import StreamSelector

    _require_name(selection)
    return StreamSelector(selection, output, sink_url=sink_url).select_existing()


def add_sink_options(
    handles: list[StreamHandle], arguments: list[str] | None
) -> list[StreamHandle]:
    """Return `handles` with the values of `--sink-option`."""
    if not (options := parse_key_values("--sink-option", arguments)):
        return handles
    if not all(handle.sink_url for handle in handles):
        raise InvalidArgument("--sink-option requires --sink, which is not set")
    return [replace(handle, sink_options=options) for handle in handles]


def _require_single_table(handles: Sequence[StreamHandle]) -> None:
    if len(tables := {handle.label for handle in handles}) > 1:
        raise InvalidArgument(
            f"A snapshot id applies to one table, but --name selects streams of {len(tables)}: "
            f"{', '.join(sorted(tables))}",
            remedy="Pass the TABLE argument as well.",
        )


def run_recovery(
    output: CliOutput,
    handles: Sequence[StreamHandle],
    confirmation: ConfirmationFlags,
    reason: str,
    action: str,
    **parameters: Any,
) -> None:
    """Plan, confirm and apply a recovery. An error in one stream does not stop the others."""

    def try_recover(handle: StreamHandle, dry_run: bool, token: str | None) -> RecoveryPlan | None:
        with (
            output.report_errors(),
            handle.add_error_context(),
            output.show_phases(handle.name) as on_progress,
        ):
            return _call_action(
                handle,
                action,
                parameters,
                reason=reason,
                by=confirmation.operator,
                dry_run=dry_run,
                plan=token,
                # A busy stream advances during the prompt. An explicit --plan is checked exactly.
                allows_progress=confirmation.plan_token is None,
                on_progress=on_progress,
            )
        return None

    approved = [(handle, confirmation.plan_token) for handle in handles]
    needs_prompt = not (confirmation.skip_prompt or confirmation.dry_run)
    if needs_prompt:
        plans = [(handle, try_recover(handle, True, token)) for handle, token in approved]
        for handle, plan in plans:
            _print_plan(output, handle, plan)
        approved = [(handle, plan.token) for handle, plan in plans if plan]
        if approved:
            _require_confirmation(output, len(approved))
    for handle, token in approved:
        if plan := try_recover(handle, confirmation.dry_run, token):
            if not needs_prompt:
                _print_plan(output, handle, plan)
            if plan.applied:
                description = f"{plan.action} of {handle.name}".replace("_then_", " and ", 1)
                output.print_line(("Done: ", "green"), description)
            else:
                output.print_line(f"Nothing was changed. Plan: {plan.token}")


def _call_action(
    handle: StreamHandle, action: str, parameters: Mapping[str, Any], **arguments: Any
) -> RecoveryPlan:
    from paimon_sync.config.recovery_actions import RECOVERY_ACTIONS
    from paimon_sync.stream.recovery.dispatch import run_recovery_action

    stream = handle.stream if RECOVERY_ACTIONS[action].needs_table else handle.stream_without_table
    return run_recovery_action(stream, action, parameters, open_sink=handle.open_sink, **arguments)


def _require_confirmation(output: CliOutput, stream_count: int) -> None:
    scope = "" if stream_count == 1 else f" with {format_count(stream_count, 'stream')}"
    response = output.read_response(
        f"Proceed{scope}? [y/N]",
        flag="--yes",
        remedy="Pass --yes to apply the plan, or --dry-run to only show it.",
    )
    if response.lower() not in ("y", "yes"):
        raise RecoveryRefused("Nothing was changed: the response was not 'y' or 'yes'")


def _print_plan(output: CliOutput, handle: StreamHandle, plan: RecoveryPlan | None) -> None:
    if plan:
        labels = handle.get_labels()
        output.print_json(add_timestamp(labels | plan.to_dict()))
        table = append_branch(labels["table"], handle.branch)
        output.print_line((handle.name, "bold"), (f" {table} at {labels['location']}", "dim"))
        for line in str(plan).splitlines():
            output.print_line(f"  {line}")
