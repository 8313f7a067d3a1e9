"""The commands that list, describe and read tables."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paimon_sync.cli.flag_errors import attribute_errors_to_flag, format_flag
from paimon_sync.cli.options import (
    BranchOption,
    ColumnsOption,
    ConnectionFlags,
    TableArgument,
    WhereOption,
    define_option,
    parse_column_list,
    reject_empty_value,
)
from paimon_sync.cli.output.console import CliOutput, StyledText, format_count
from paimon_sync.config.values import parse_count
from paimon_sync.errors import InvalidArgument
from paimon_sync.redaction import redact_value

if TYPE_CHECKING:
    from paimon_sync.cli.environment import CliEnvironment
    from paimon_sync.read.result import Result
    from paimon_sync.table import Table

_define_version_option = partial(define_option, panel="Time travel")


@dataclass
class OutputFlags:
    """Flags that select the rows and columns to output, their format and their file."""

    columns: ColumnsOption = None
    where: WhereOption = None
    limit: Annotated[str | None, define_option("--limit", "N", "Maximum number of rows.")] = None
    output_path: Annotated[
        str | None,
        define_option(
            "--output",
            "FILE",
            "A .parquet, .csv or .jsonl file or URL.",
            short_flag="-o",
            callback=reject_empty_value,
        ),
    ] = None
    output_format: Annotated[
        str | None,
        define_option(
            "--format", "FORMAT", "table (at a terminal), csv (in a pipe), jsonl or parquet."
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.limit is not None:
            parse_count("--limit", self.limit, minimum=0)


@dataclass
class VersionFlags:
    """Flags that select a table version. Each field has the name of a parameter of `Table.scan`."""

    snapshot: Annotated[int | None, _define_version_option("--snapshot", "ID", "A snapshot.")] = (
        None
    )
    tag: Annotated[str | None, _define_version_option("--tag", "NAME", "A tag.")] = None
    as_of: Annotated[
        str | None, _define_version_option("--as-of", "TIME", "Such as '2027-01-31 10:00' (UTC).")
    ] = None
    watermark: Annotated[
        int | None, _define_version_option("--watermark", "N", "The first snapshot to reach it.")
    ] = None


def list_tables(
    output: CliOutput,
    connection: ConnectionFlags,
    pattern: Annotated[str, typer.Argument(help="A database, or a pattern: 'shop.*'.")] = "*",
) -> None:
    """List a catalog's tables."""
    catalog = _create_environment(connection).catalog
    names = catalog.match(pattern if "." in pattern else f"{pattern}.*")
    for name in names:
        output.print_json({"table": name})
        output.print_line(name)
    if not names:
        output.print_note("No table matches the pattern.")


def describe_table(
    output: CliOutput,
    connection: ConnectionFlags,
    table: TableArgument,
    branch: BranchOption = None,
) -> None:
    """Show a table's columns, keys, options and snapshots."""
    metadata = _read_table_metadata(_open_table(_create_environment(connection), table, branch))
    output.print_json(metadata)
    latest = metadata["latest_snapshot"]
    snapshot_range = latest and f"{metadata['earliest_snapshot']} to {latest['id']}"
    overview = {
        "Table": metadata["table"],
        "Location": metadata["location"],
        "Comment": metadata["comment"],
        "Snapshots": f"{snapshot_range}, the last at {latest['time']}" if latest else "none",
        "Records": latest and latest["records"] and f"{latest['records']:,} stored",
        "Tags": ", ".join(metadata["tags"]),
        "Branches": ", ".join(metadata["branches"]),
        "Consumers": ", ".join(
            f"{name} (next {snapshot_id})" for name, snapshot_id in metadata["consumers"].items()
        ),
    }
    output.print_fields({name: value for name, value in overview.items() if value})
    output.print_line()
    column_rows = [_format_column_row(column, metadata) for column in metadata["columns"]]
    output.print_table(["Column", "Type", "Notes"], column_rows)
    if metadata["options"]:
        output.print_line()
        output.print_table(["Option", "Value"], sorted(metadata["options"].items()))


def read_table(
    output: CliOutput,
    output_flags: OutputFlags,
    version: VersionFlags,
    connection: ConnectionFlags,
    table: TableArgument,
    branch: BranchOption = None,
) -> None:
    """Print a table's rows, or write them to a file."""
    environment = _create_environment(connection)
    query = _open_table(environment, table, branch).scan
    _export_query(query, asdict(version), output_flags, environment, output)


def read_changes(
    output: CliOutput,
    output_flags: OutputFlags,
    connection: ConnectionFlags,
    table: TableArgument,
    after: Annotated[
        str, define_option("--after", "VERSION", "A snapshot id (0: empty), tag or time.")
    ],
    through: Annotated[
        str | None, define_option("--through", "VERSION", "Default: the latest.")
    ] = None,
    mode: Annotated[
        str,
        define_option("--mode", "MODE", "diff (the net change, default), delta, changelog, auto."),
    ] = "diff",
    branch: BranchOption = None,
) -> None:
    """Print the changes between two versions of a table, or write them to a file."""
    environment = _create_environment(connection)
    source = _open_table(environment, table, branch)
    query = partial(source.changes, after=after, through=through)
    _export_query(query, {"mode": mode}, output_flags, environment, output)


def read_system_table(
    output: CliOutput,
    output_flags: OutputFlags,
    version: VersionFlags,
    connection: ConnectionFlags,
    table: TableArgument,
    name: Annotated[str, typer.Argument(help="Such as snapshots, files, partitions or tags.")],
    branch: BranchOption = None,
) -> None:
    """Print a system table, or write it to a file."""
    environment = _create_environment(connection)
    source = _open_table(environment, table, branch)
    query = partial(source.system, name.removeprefix("$"))
    _export_query(query, asdict(version), output_flags, environment, output)


def _create_environment(connection: ConnectionFlags) -> CliEnvironment:
    from paimon_sync.cli.environment import CliEnvironment

    return CliEnvironment(connection)


def _open_table(environment: CliEnvironment, table: str, branch: str | None) -> Table:
    from paimon_sync.config.variables import expand_variables

    return environment.open_table(expand_variables(table), branch)


def _export_query(
    query: Callable[..., Result],
    arguments: Mapping[str, Any],
    flags: OutputFlags,
    environment: CliEnvironment,
    output: CliOutput,
) -> None:
    """Call `query` with `arguments` and those of `flags`, and print or save its result."""
    from paimon_sync.cli.output import export

    output_path = None if flags.output_path == "-" else flags.output_path
    output_format = export.resolve_format(flags.output_format, output_path, output.json)
    is_preview = output_format == "table" and flags.limit is None
    limit = export.PREVIEW_ROW_COUNT + 1 if is_preview else flags.limit
    columns = parse_column_list(flags.columns)
    result = _call_query(
        query, {**arguments, "columns": columns, "where": flags.where, "limit": limit}
    )
    if output_path:
        storage_options = environment.storage_options if "://" in output_path else {}
        export.save_rows(result, output_format, output_path, storage_options, output)
    elif output_format != "table":
        export.print_rows(result, output_format, output)
    else:
        with output.show_progress("Reading"):
            rows = result.to_arrow()
        visible_rows = rows[: export.PREVIEW_ROW_COUNT] if is_preview else rows
        export.print_arrow_table(visible_rows, output)
        is_truncated = len(visible_rows) < len(rows)
        hint = ", and there are more: pass --limit or --output" if is_truncated else ""
        output.print_note(f"{format_count(len(visible_rows), 'row')}{hint}")


def _call_query(query: Callable[..., Result], arguments: Mapping[str, Any]) -> Result:
    """Call `query`. If it is invalid, add the arguments one at a time to find the flag to name."""
    try:
        return query(**arguments)
    except InvalidArgument:
        query()
        valid_arguments = {}
        for name, value in arguments.items():
            valid_arguments[name] = value
            with attribute_errors_to_flag(format_flag(name)):
                query(**valid_arguments)
        raise


def _read_table_metadata(table: Table) -> dict[str, Any]:
    """Return the JSON object that `describe --json` prints. Its keys are public."""
    schema = table.schema
    directory = table._directory
    latest = table.latest_snapshot()
    latest_metadata = latest and {
        "id": latest.id,
        "kind": latest.commit_kind,
        "time": datetime.fromtimestamp(latest.time_millis // 1000, UTC).isoformat(),
        "records": latest.total_record_count,
    }
    return {
        "table": table.name,
        "location": table.location,
        "branch": directory.branch,
        "comment": schema.comment,
        "columns": [
            {"name": field.name, "type": str(field.type), "comment": field.description}
            for field in schema.fields
        ],
        "primary_keys": schema.primary_keys,
        "partition_keys": schema.partition_keys,
        "options": {name: redact_value(value, name) for name, value in schema.options.items()},
        "earliest_snapshot": min(directory.list_snapshot_ids(), default=None),
        "latest_snapshot": latest_metadata,
        "tags": directory.list_tag_names(),
        "branches": directory.list_branch_names(),
        "consumers": directory.read_consumers(),
    }


def _format_column_row(column: dict[str, Any], metadata: dict[str, Any]) -> list[StyledText]:
    keys = {"primary key": metadata["primary_keys"], "partition key": metadata["partition_keys"]}
    roles = [role for role, names in keys.items() if column["name"] in names]
    return [column["name"], column["type"], ", ".join(filter(None, [*roles, column["comment"]]))]
