"""Options that several commands share. Flag names are public, so each is declared explicitly."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import typer

from paimon_sync.config.values import split_column_names
from paimon_sync.errors import InvalidArgument
from paimon_sync.redaction import RedactedRepr

_CONNECTION_PANEL = "Connection"
_STREAM_PANEL = "Stream definition"


def reject_empty_value(value: str | None) -> str | None:
    """Reject what an unset shell variable expands to, where it would act as an omitted argument."""
    if value is not None and not value.strip():
        raise typer.BadParameter("it is empty. Pass a value, or omit the argument")
    return value


def define_option(
    flag: str,
    metavar: str,
    help: str,
    *,
    short_flag: str | None = None,
    panel: str | None = None,
    callback: Callable[[str | None], str | None] | None = None,
) -> Any:
    """Return a Typer option that takes a value, with no default shown in `--help`."""
    flags = [flag, short_flag] if short_flag else [flag]
    return typer.Option(
        *flags,
        metavar=metavar,
        help=help,
        rich_help_panel=panel,
        show_default=False,
        callback=callback,
    )


def _define_key_value_option(flag: str, help: str) -> Any:
    return define_option(flag, "KEY=VALUE", help, panel=_CONNECTION_PANEL)


def _define_stream_option(flag: str, metavar: str, help: str) -> Any:
    return define_option(flag, metavar, help, panel=_STREAM_PANEL)


TableArgument = Annotated[
    str,
    typer.Argument(metavar="TABLE", help="A table's directory or URL, or db.table in a catalog."),
]
ColumnsOption = Annotated[str | None, define_option("--columns", "A,B", "Only these columns.")]
WhereOption = Annotated[str | None, define_option("--where", "SQL", "Only the rows that match.")]
BranchOption = Annotated[
    str | None,
    define_option("--branch", "NAME", "A branch of the table.", callback=reject_empty_value),
]
SinkOption = Annotated[
    str | None,
    define_option(
        "--sink",
        "URL",
        "http(s)://host:8123/db for ClickHouse, postgresql://host/db, duckdb:FILE, "
        "parquet:LOCATION, paimon:WAREHOUSE, or a plugin's URL, with arguments as ?table=db.t.",
        callback=reject_empty_value,
    ),
]
SinkKeysOption = Annotated[
    list[str] | None,
    define_option("--sink-option", "KEY=VALUE", "A key to add to --sink, such as table=db.t."),
]
QuietOption = Annotated[
    bool, typer.Option("--quiet", "-q", help="Print only errors, warnings and failures.")
]


@dataclass(repr=False)
class ConnectionFlags(RedactedRepr):
    """Flags that configure the catalog, the storage and the reader."""

    config: Annotated[
        str | None,
        typer.Option(
            "--config",
            "-c",
            metavar="FILE",
            envvar="PAIMON_SYNC_CONFIG",
            callback=reject_empty_value,
            help="A YAML file with a catalog, a store and streams. Flags override it.",
            rich_help_panel=_CONNECTION_PANEL,
        ),
    ] = None
    warehouse: Annotated[
        str | None,
        define_option(
            "--warehouse",
            "LOCATION",
            "A catalog's warehouse directory.",
            short_flag="-w",
            callback=reject_empty_value,
            panel=_CONNECTION_PANEL,
        ),
    ] = None
    catalog_option: Annotated[
        list[str] | None,
        _define_key_value_option("--catalog-option", "Such as metastore=hive. Repeatable."),
    ] = None
    storage_option: Annotated[
        list[str] | None,
        _define_key_value_option("--storage-option", "Such as 's3.secret-key=${KEY}'."),
    ] = None
    read_option: Annotated[
        list[str] | None,
        _define_key_value_option("--read-option", "Such as writer.time-zone=UTC."),
    ] = None


@dataclass(repr=False)
class SelectionFlags(ConnectionFlags):
    """Flags that select streams."""

    table: Annotated[
        str | None,
        typer.Argument(
            metavar="TABLE",
            help="A directory, a URL, db.table or a pattern: 'shop.*'.",
            callback=reject_empty_value,
        ),
    ] = None
    name: Annotated[
        str | None,
        define_option(
            "--name",
            "NAME",
            "The stream's name, or a pattern: 'ch-*'.",
            short_flag="-n",
            callback=reject_empty_value,
        ),
    ] = None
    branch: BranchOption = None
    store: Annotated[
        str | None,
        define_option(
            "--store",
            "URL",
            "The cursor store. Default: $PAIMON_SYNC_STORE, or ~/.paimon-sync/cursors.db.",
            panel=_CONNECTION_PANEL,
        ),
    ] = None


@dataclass
class StreamFlags:
    """Flags that define a stream. Each field has the name of a parameter of `Pipeline`."""

    mode: Annotated[
        str | None, _define_stream_option("--mode", "MODE", "mirror (default) or changelog.")
    ] = None
    start: Annotated[
        str | None,
        _define_stream_option(
            "--start",
            "POSITION",
            "full (default), latest, earliest, a snapshot id, a tag or a time.",
        ),
    ] = None
    columns: Annotated[
        str | None, _define_stream_option("--columns", "A,B", "Only these columns.")
    ] = None
    where: Annotated[
        str | None, _define_stream_option("--where", "SQL", "Only the rows that match.")
    ] = None
    max_snapshots: Annotated[
        str | None, _define_stream_option("--max-snapshots", "N", "Maximum snapshots per batch.")
    ] = None
    max_rows: Annotated[
        str | None, _define_stream_option("--max-rows", "N", "Maximum rows per batch.")
    ] = None
    max_bytes: Annotated[
        str | None,
        _define_stream_option("--max-bytes", "SIZE", "Maximum bytes per batch, as '256 MB'."),
    ] = None
    on_removal: Annotated[
        str | None, _define_stream_option("--on-removal", "POLICY", "replace, keep or stop.")
    ] = None
    on_schema_change: Annotated[
        str | None,
        _define_stream_option("--on-schema-change", "POLICY", "apply (default) or stop."),
    ] = None
    on_expired: Annotated[
        str | None,
        _define_stream_option("--on-expired", "POLICY", "stop (default), resync or skip."),
    ] = None
    consumer_id: Annotated[
        str | None,
        _define_stream_option("--consumer-id", "NAME", "Protect unread snapshots from expiry."),
    ] = None

    exclude: Annotated[
        list[str] | None,
        _define_stream_option("--exclude", "PATTERN", "Exclude these tables. Repeatable."),
    ] = None
    on_dropped_table: Annotated[
        str | None,
        _define_stream_option("--on-dropped-table", "POLICY", "report (default) or retire."),
    ] = None

    def to_dict(self) -> dict[str, Any]:
        """Return the flags that are set, by parameter name."""
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass
class LimitFlags:
    """Flags that limit a run as a whole. Each field has the name of a parameter of `Pipeline`."""

    max_workers: Annotated[
        str | None, define_option("--max-workers", "N", "Maximum concurrent streams. Default: 64.")
    ] = None
    max_memory: Annotated[
        str | None, define_option("--max-memory", "SIZE", "The memory budget. Default: 1 GB.")
    ] = None
    batch_timeout: Annotated[
        str | None,
        define_option("--batch-timeout", "TIME", "Fail a stream whose batch takes this long."),
    ] = None


def parse_key_values(flag: str, arguments: Sequence[str] | None) -> dict[str, str]:
    """Parse the KEY=VALUE arguments of a repeatable flag."""
    options = {}
    for argument in arguments or ():
        name, separator, value = argument.partition("=")
        if not (name.strip() and separator):
            # The argument may be a secret, so the error omits it.
            raise InvalidArgument(f"Each value of {flag} must have the form KEY=VALUE")
        options[name.strip()] = value
    return options


def parse_column_list(value: str | None) -> list[str] | None:
    """Parse comma-separated column names. A name in double quotes may contain commas."""
    return None if value is None else split_column_names(value)
