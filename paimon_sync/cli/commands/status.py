"""The `status` and `history` commands."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paimon_sync.cli.options import SelectionFlags
from paimon_sync.cli.output.console import (
    CliOutput,
    StyledText,
    add_timestamp,
    format_count,
    format_remedy,
)
from paimon_sync.cli.output.prometheus import format_metrics
from paimon_sync.config.identifier import append_branch
from paimon_sync.config.values import format_duration
from paimon_sync.errors import InvalidArgument
from paimon_sync.redaction import redact_value

if TYPE_CHECKING:
    from paimon_sync.cli.stream_handle import StreamHandle
    from paimon_sync.cli.stream_selector import StreamSelector
    from paimon_sync.stream import Status

_STATE_STYLES = {"caught up": "green", "blocked": "bold red", "diverged": "red", "retired": "dim"}


def show_status(
    output: CliOutput,
    selection: SelectionFlags,
    prometheus: Annotated[
        bool, typer.Option("--prometheus", help="Print Prometheus's text format.")
    ] = False,
) -> None:
    """Show each stream's position, lag and blocking error."""
    if prometheus and output.json:
        raise InvalidArgument("--json and --prometheus are mutually exclusive")
    statuses: list[Status] = []
    failed_handles: list[StreamHandle] = []
    selector, handles = _select_streams(selection, output)
    with output.show_progress("Reading stream statuses", len(handles), "streams") as advance:
        for handle, result in selector.inspect_streams(handles, lambda item: item.read_status()):
            advance(1)
            if isinstance(result, Exception):
                output.report_error(result)
                failed_handles.append(handle)
            else:
                statuses.append(result)
    if prometheus:
        print("\n".join(format_metrics(statuses, failed_handles)))
        return
    records = [status.to_dict() for status in statuses]
    for record in records:
        output.print_json(add_timestamp(record))
    labelled_statuses = list(zip(statuses, _format_table_labels(records), strict=True))
    if statuses:
        headings = ["Stream", "Table", "State", "Snapshot", "Lag", "Expiry"]
        rows = [_format_status_row(status, table) for status, table in labelled_statuses]
        if any(status.last_verification for status in statuses):
            headings.append("Verified (UTC)")
            for row, status in zip(rows, statuses, strict=True):
                row.append(_format_verification(status.last_verification))
        output.print_table(headings, rows)
    for status, table in labelled_statuses:
        _print_status_details(status, table, output)


def show_history(output: CliOutput, selection: SelectionFlags) -> None:
    """Show who recovered each stream, when and why."""
    events: list[dict[str, Any]] = []
    _, handles = _select_streams(selection, output)
    for handle in handles:
        with output.report_errors(), handle.add_error_context():
            labels = handle.get_labels()
            events += [labels | event for event in handle.stream_without_table.history()]
    events.sort(key=lambda event: event["at"])
    for event in events:
        output.print_json(event)
    if not events:
        output.print_note("The history has no events.")
        return
    rows = [
        [
            _format_timestamp(event["at"]),
            event["stream"],
            table,
            event["action"],
            _format_cursor_change(event),
            event["by"],
            event["reason"],
        ]
        for event, table in zip(events, _format_table_labels(events), strict=True)
    ]
    headings = ["When (UTC)", "Stream", "Table", "Action", "Snapshot", "By", "Reason"]
    output.print_table(headings, rows)


def _select_streams(
    selection: SelectionFlags, output: CliOutput
) -> tuple[StreamSelector, list[StreamHandle]]:
    from paimon_sync.cli.stream_selector import StreamSelector

    selector = StreamSelector(selection, output)
    if not (handles := selector.select_existing()) and not output.exit_code:
        output.print_note(f"There are no streams in {selector.environment.store.url}")
    return selector, handles


def _format_table_labels(records: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return each record's table and branch. A location replaces a name that two tables share."""
    tables = {(record["table"], record["location"]) for record in records}
    counts = Counter(name for name, _ in tables)
    return [
        append_branch(
            record["table"] if counts[record["table"]] == 1 else redact_value(record["location"]),
            None if record["branch"] == "main" else record["branch"],
        )
        for record in records
    ]


def _format_status_row(status: Status, table: str) -> list[StyledText]:
    lag_rows = [] if status.lag_rows is None else [format_count(status.lag_rows, "row")]
    lag = ""
    if status.lag_snapshots:
        lag = ", ".join([*lag_rows, format_duration(status.lag_seconds)])
    expiry: StyledText = ("retained", "dim") if status.is_protected else ""
    if status.consumer_id and not (status.is_protected or status.state == "retired"):
        expiry = ("unprotected", "yellow")
    if (seconds := status.expires_in_seconds) is not None:
        commit_count = status.expires_in_commits
        imminent = f"in {format_count(commit_count, 'commit')}" if commit_count else "any time"
        expiry = f"in {format_duration(seconds)}" if seconds else (imminent, "red")
    return [
        status.stream,
        table,
        (status.state, _STATE_STYLES.get(status.state, "yellow")),
        f"{'-' if status.cursor is None else status.cursor} of {status.latest or 0}",
        lag,
        expiry,
    ]


def _format_verification(verification: Mapping[str, Any] | None) -> StyledText:
    if verification is None:
        return ""
    result, style = ("equal", "green") if verification["is_equal"] else ("DIFFERENT", "bold red")
    return f"{result}, {_format_timestamp(verification['at'])[:16]}", style


def _print_status_details(status: Status, table: str, output: CliOutput) -> None:
    """Print why the stream is paused, diverged or blocked, if it is."""
    lines: list[StyledText] = []
    if pause := status.paused:
        timestamp = _format_timestamp(pause["at"])
        lines.append(f"Paused by {pause['by']} since {timestamp} UTC: {pause['reason']}")
    if status.diverged:
        ranges = ", ".join("-".join(map(str, dict.fromkeys(bounds))) for bounds in status.diverged)
        lines.append(
            f"Differs from the table until a repair or resync. Abandoned snapshots: {ranges}"
        )
    if status.stale_views:
        view_names = ", ".join(status.stale_views)
        lines.append(f"Materialized views are stale: {view_names}. Refill them, then run adopt.")
    if blocked := status.blocked:
        lines.append((f"{blocked['error']}: {blocked['message']}", "red"))
        lines += format_remedy(blocked["remedy"])
    if lines:
        output.print_line()
        output.print_line((status.stream, "bold"), (f" {table}", "dim"))
    for line in lines:
        output.print_line(line)


def _format_cursor_change(event: Mapping[str, Any]) -> str:
    snapshot_ids = dict.fromkeys(event[key] for key in ("from", "to") if event.get(key) is not None)
    return " to ".join(map(str, snapshot_ids))


def _format_timestamp(iso_timestamp: str) -> str:
    return iso_timestamp[:19].replace("T", " ")
