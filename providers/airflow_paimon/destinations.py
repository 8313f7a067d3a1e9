"""Destinations: a sink's connection ids and options, which are opened only when a task runs.

In a table name or location, `{database}` and `{table}` stand for those of the source table.
"""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow_paimon.connections import (
    to_clickhouse_arguments,
    to_clickhouse_url,
    to_sink_keys,
    to_store_url,
)
from airflow_paimon.hooks import PaimonHook
from airflow_paimon.masking import mask_secrets
from paimon_sync.config.identifier import split_database
from paimon_sync.config.placeholders import expand_placeholders
from paimon_sync.errors import InvalidArgument, require_extra
from paimon_sync.redaction import find_secrets, redact
from paimon_sync.sinks.table_names import (
    format_clickhouse_table,
    format_paimon_table,
    format_sql_table,
)

if TYPE_CHECKING:
    from paimon_sync import Table
    from paimon_sync.sinks import Sink
    from paimon_sync.sinks.sql.names import TableName


class Address(NamedTuple):
    """A dataset's OpenLineage identifier. It contains no credentials.

    :param namespace: The storage or server, such as ``s3://bucket``.
    :param name: The path or table name within the namespace.
    """

    namespace: str
    name: str

    @classmethod
    def from_location(cls, location: str) -> Address:
        """Return the address of the directory at `location`."""
        scheme, _, remainder = location.rpartition("://")
        if scheme in ("", "file"):
            return cls("file", remainder)
        bucket, _, path = remainder.partition("/")
        return cls(f"{scheme}://{bucket}", path.strip("/"))

    @property
    def uri(self) -> str:
        """The URI of the dataset's Airflow Asset."""
        if self.namespace == "file":
            return f"file://{self.name}"
        if self.namespace.startswith("postgres://"):
            # Airflow's PostgreSQL provider rejects any form but /database/schema/table.
            return f"{self.namespace}/{self.name.replace('.', '/', 2)}"
        return f"{self.namespace}/{self.name}"


class Destination(ABC):
    """Where an operator delivers. Subclass it to deliver to a sink of your own."""

    template_fields: Sequence[str] = ()

    @abstractmethod
    def open(self, hook: PaimonHook, source: Table) -> AbstractContextManager[Sink]:
        """Open the sink for one task.

        :param hook: The hook of the task's ``paimon`` connection.
        :param source: The table that the stream reads.
        :return: A context manager that yields the sink.
        """

    def address(self, hook: PaimonHook, source: Table) -> Address | None:
        """Identify the dataset for lineage and asset aliases. Called after the sink has been used.

        :param hook: The hook of the task's ``paimon`` connection.
        :param source: The table that the stream reads.
        :return: The address, or None to report no output dataset.
        """
        return None

    def describe(self, source_name: str) -> str:
        """Name the destination for display, without opening a connection.

        :param source_name: The source table, as ``db.table``.
        :return: A short description with no secret.
        """
        return _format_stable_repr(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form that a run stores in the cursor, for `restore_destination`.

        :return: The class name and its arguments. A description replaces the arguments of another
            class than this module's, and arguments that contain a secret or are not JSON.
        """
        stored: dict[str, Any] = {"type": type(self).__name__}
        if type(self) in _BUILT_IN_TYPES.values():
            arguments = {name: getattr(self, name) for name in self.template_fields}
            arguments |= arguments.pop("options", {})
            with suppress(TypeError, ValueError):
                arguments = json.loads(json.dumps(arguments, default=_to_json, allow_nan=False))
                if not find_secrets(arguments):
                    return stored | {"arguments": arguments}
        return stored | {"description": _format_stable_repr(self)}

    def __repr__(self) -> str:
        # Airflow serializes the repr, so a memory address in it would create new Dag versions.
        arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.template_fields)
        return redact(f"{type(self).__name__}({arguments})")


class ToClickHouse(Destination):
    """A ClickHouse table.

    :param table: ``table`` or ``database.table``. By default, the source table's name.
    :param clickhouse_conn_id: A ``clickhouse`` connection.
    :param options: Other arguments of `ClickHouseSink`.
    """

    template_fields = ("table", "clickhouse_conn_id", "options")

    def __init__(
        self,
        table: str | None = None,
        *,
        clickhouse_conn_id: str = "clickhouse_default",
        **options: Any,
    ) -> None:
        self.table = table
        self.clickhouse_conn_id = clickhouse_conn_id
        self.options = options

    def open(self, hook: PaimonHook, source: Table) -> AbstractContextManager[Sink]:
        from paimon_sync.sinks import ClickHouseSink

        arguments = to_clickhouse_arguments(hook.get_connection(self.clickhouse_conn_id))
        # Sinks with the same URL share one client.
        client: Any = to_clickhouse_url(arguments)
        if client is None:
            with require_extra("clickhouse"):
                from clickhouse_connect import get_client
            client = partial(get_client, **arguments)
        table = format_clickhouse_table(self.table, source.name) if self.table else source.name
        return closing(ClickHouseSink(client, table, **self.options))

    def address(self, hook: PaimonHook, source: Table) -> Address:
        server = to_clickhouse_arguments(hook.get_connection(self.clickhouse_conn_id))
        port = server.get("port", 8443 if server.get("secure") else 8123)
        name = self._get_name(source.name)
        return Address(
            f"clickhouse://{server['host']}:{port}" if "host" in server else "clickhouse://chdb",
            name if "." in name else f"{server.get('database', 'default')}.{name}",
        )

    def describe(self, source_name: str) -> str:
        return f"ClickHouse {self._get_name(source_name)} ({self.clickhouse_conn_id})"

    def _get_name(self, source_name: str) -> str:
        return expand_placeholders(self.table, source_name) if self.table else source_name


class ToParquet(Destination):
    """A directory of Parquet files.

    :param location: The directory's path or URL.
    :param storage_conn_id: The connection with its credentials. By default, the Paimon connection.
    :param options: Other arguments of `ParquetSink`.
    """

    template_fields = ("location", "storage_conn_id", "options")

    def __init__(
        self, location: str, *, storage_conn_id: str | None = None, **options: Any
    ) -> None:
        self.location = location
        self.storage_conn_id = storage_conn_id
        self.options = options

    @contextmanager
    def open(self, hook: PaimonHook, source: Table) -> Iterator[Sink]:
        from paimon_sync.sinks import ParquetSink

        storage_options = hook.get_storage_options(self.storage_conn_id)
        location = expand_placeholders(os.fspath(self.location), source.name)
        yield ParquetSink(location, storage_options=storage_options, **self.options)

    def address(self, hook: PaimonHook, source: Table) -> Address:
        from paimon_sync.storage import Storage

        options = hook.get_storage_options(self.storage_conn_id)
        location = expand_placeholders(os.fspath(self.location), source.name)
        return Address.from_location(Storage.open(location, options)[1])

    def describe(self, source_name: str) -> str:
        return redact(f"Parquet {expand_placeholders(os.fspath(self.location), source_name)}")


class ToPaimon(Destination):
    """A Paimon table.

    :param table: ``db.table``. It is created if it is missing.
    :param paimon_conn_id: The connection of its catalog. By default, that of the source.
    :param options: Other arguments of `PaimonSink`.
    """

    template_fields = ("table", "paimon_conn_id", "options")

    def __init__(self, table: str, *, paimon_conn_id: str | None = None, **options: Any) -> None:
        self.table = table
        self.paimon_conn_id = paimon_conn_id
        self.options = options

    @contextmanager
    def open(self, hook: PaimonHook, source: Table) -> Iterator[Sink]:
        table = format_paimon_table(self.table, source.name)
        yield self._get_target_hook(hook).get_sink(table, **self.options)

    def address(self, hook: PaimonHook, source: Table) -> Address:
        table = format_paimon_table(self.table, source.name)
        return Address.from_location(self._get_target_hook(hook).get_table(table).location)

    def describe(self, source_name: str) -> str:
        description = f"Paimon {expand_placeholders(self.table, source_name)}"
        return f"{description} ({self.paimon_conn_id})" if self.paimon_conn_id else description

    def _get_target_hook(self, source_hook: PaimonHook) -> PaimonHook:
        return source_hook._get_other_hook(self.paimon_conn_id or source_hook.paimon_conn_id)


class ToPostgres(Destination):
    """A PostgreSQL table.

    :param table: ``table`` or ``schema.table``. By default, the source's ``database.table``.
    :param postgres_conn_id: A ``postgres`` connection.
    :param options: Other arguments of `PostgresSink`.
    """

    template_fields = ("table", "postgres_conn_id", "options")

    def __init__(
        self,
        table: str | None = None,
        *,
        postgres_conn_id: str = "postgres_default",
        **options: Any,
    ) -> None:
        self.table = table
        self.postgres_conn_id = postgres_conn_id
        self.options = options

    def open(self, hook: PaimonHook, source: Table) -> AbstractContextManager[Sink]:
        from paimon_sync.sinks import PostgresSink

        connection = hook.get_connection(self.postgres_conn_id)
        if connection.conn_type not in ("postgres", "postgresql"):
            raise InvalidArgument(
                f"The connection {self.postgres_conn_id!r} has the type {connection.conn_type!r}, "
                "expected 'postgres'"
            )
        url = mask_secrets(to_store_url(connection))
        return closing(PostgresSink(url, str(_get_sql_table(self.table, source)), **self.options))

    def address(self, hook: PaimonHook, source: Table) -> Address:
        connection = hook.get_connection(self.postgres_conn_id)
        schema, table = _get_sql_table(self.table, source)
        return Address(
            f"postgres://{connection.host or 'localhost'}:{connection.port or 5432}",
            f"{connection.schema or connection.login}.{schema or 'public'}.{table}",
        )

    def describe(self, source_name: str) -> str:
        table = expand_placeholders(self.table or source_name, source_name)
        return f"PostgreSQL {table} ({self.postgres_conn_id})"


class ToDuckDB(Destination):
    """A table in a DuckDB file.

    :param path: The file. Every worker that runs the task must have it at this path.
    :param table: ``table`` or ``schema.table``. By default, the source's ``database.table``.
    :param options: Other arguments of `DuckDBSink`.
    """

    template_fields = ("path", "table", "options")

    def __init__(self, path: str, table: str | None = None, **options: Any) -> None:
        self.path = path
        self.table = table
        self.options = options

    def open(self, hook: PaimonHook, source: Table) -> AbstractContextManager[Sink]:
        from paimon_sync.sinks import DuckDBSink

        table = str(_get_sql_table(self.table, source))
        return closing(DuckDBSink(self._get_path(source.name), table, **self.options))

    def address(self, hook: PaimonHook, source: Table) -> Address:
        schema, table = _get_sql_table(self.table, source)
        path = os.path.abspath(os.path.expanduser(self._get_path(source.name)))
        return Address(f"duckdb://{path}", f"{schema or 'main'}.{table}")

    def describe(self, source_name: str) -> str:
        table = expand_placeholders(self.table or source_name, source_name)
        return redact(f"DuckDB {table} ({self._get_path(source_name)})")

    def _get_path(self, source_name: str) -> str:
        return expand_placeholders(os.fspath(self.path), source_name)


class ToSink(Destination):
    """A sink of any type that `open_sink` knows, such as a plugin's.

    :param spec: The sink's URL, or a mapping with ``type`` and its keys. Keep secrets out of it.
    :param conn_id: A connection with more keys: its extras, and those of ``host``, ``port``,
        ``database``, ``user`` and ``password`` that are set.
    :param options: More keys.
    """

    template_fields = ("spec", "conn_id", "options")

    def __init__(
        self, spec: str | Mapping[str, Any], *, conn_id: str | None = None, **options: Any
    ) -> None:
        self.spec = spec
        self.conn_id = conn_id
        self.options = options

    def open(self, hook: PaimonHook, source: Table) -> AbstractContextManager[Sink]:
        from paimon_sync.sinks.registry import merge_sink_specs, open_sink

        keys = to_sink_keys(hook.get_connection(self.conn_id)) if self.conn_id else {}
        spec = merge_sink_specs(self.spec, mask_secrets(keys) | self.options)
        return closing(open_sink(spec, source.name))


_BUILT_IN_TYPES: Mapping[str, type[Destination]] = {
    destination_type.__name__: destination_type
    for destination_type in (ToClickHouse, ToParquet, ToPaimon, ToPostgres, ToDuckDB, ToSink)
}


def restore_destination(stored: Mapping[str, Any]) -> Destination | None:
    """Rebuild a destination from its stored form. No code that the cursor names is imported.

    :param stored: The result of `Destination.to_dict`.
    :return: The destination, or None if only its description was stored.
    """
    if "arguments" not in stored or stored["type"] not in _BUILT_IN_TYPES:
        return None
    return _BUILT_IN_TYPES[stored["type"]](**stored["arguments"])


def _format_stable_repr(destination: Destination) -> str:
    """Omit secrets, and memory addresses, which differ between the tasks that compare it."""
    return redact(re.sub(r" at 0x[0-9a-f]+", "", repr(destination)))


def _to_json(value: Any) -> Any:
    """Convert a duration or a path. Raise TypeError for any other value."""
    return value.total_seconds() if isinstance(value, timedelta) else os.fspath(value)


def _get_sql_table(name: str | None, source: Table) -> TableName:
    from paimon_sync.sinks.sql.names import TableName

    if not name:
        return TableName(*split_database(source.name))
    return TableName.parse(format_sql_table(name, source.name))
