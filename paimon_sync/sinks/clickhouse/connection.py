"""The connection to one ClickHouse database."""

import json
import os
import re
from collections.abc import Buffer, Callable, Generator, Iterable, Sequence
from functools import cached_property
from io import IOBase
from itertools import chain
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import quote, unquote, urlsplit

from paimon_sync.config.urls import escape_user_info
from paimon_sync.errors import DestinationRefused, InvalidArgument, StorageError
from paimon_sync.sinks.clickhouse.query_settings import (
    MIN_SERVER_VERSION,
    ServerVersion,
    build_insert_settings,
    build_statement_settings,
    compute_max_query_size,
)
from paimon_sync.sinks.clickhouse.server_errors import (
    ACCESS_DENIED_CODE,
    DUPLICATE_QUERY_ID_CODE,
    MISSING_TABLE_CODES,
    Rejected,
    parse_error_code,
    translate_errors,
)
from paimon_sync.sinks.clickhouse.shared_client import get_shared_client
from paimon_sync.sinks.clickhouse.sql import quote_identifier, quote_identifiers, quote_string

if TYPE_CHECKING:
    from clickhouse_connect.driver import Client

__all__ = [
    "ACCESS_DENIED_CODE",
    "DUPLICATE_QUERY_ID_CODE",
    "MISSING_TABLE_CODES",
    "ClickHouseConnection",
    "ClientSource",
    "QueryResults",
    "Rejected",
    "build_insert_settings",
    "compute_max_query_size",
    "parse_error_code",
]

type ClientSource = Client | Callable[[], Client] | str
type QueryResults = dict[str, list[list[Any]]]

_VERSION_QUERY = "SELECT version()"
# The HTTP client copies each chunk. At this size, the copies reuse memory that is in the cache.
_SEND_CHUNK_BYTES = 96 << 10
# Proxies commonly accept a request line of 8 KiB, of which the settings take up to 2 KiB.
_MAX_URL_STATEMENT_LENGTH = 6000


class ClickHouseConnection:
    """A thread-safe connection that is opened on first use, and again after a fork."""

    _database_engine = ""

    def __init__(self, source: ClientSource, database: str | None, cluster: str | None) -> None:
        if isinstance(source, str):
            source = escape_user_info(source.strip())
            url_database = _parse_url_database(source)
            database = database or url_database
        elif not callable(source) and not hasattr(source, "raw_insert"):
            raise InvalidArgument(
                f"`client` has type {type(source).__name__}, expected a clickhouse-connect client,"
                " a function that returns one, or a URL"
            )
        self._source = source
        self._database = database
        self.cluster = cluster
        self._shared_client = (
            get_shared_client(source) if isinstance(source, str) or callable(source) else None
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if self._shared_client is None:
            raise InvalidArgument(
                "`client` is an open ClickHouse client, which cannot be sent to another process",
                remedy="Pass a URL, or a module-level function that returns the client.",
            )
        return ClickHouseConnection, (self._source, self._database, self.cluster)

    @property
    def client(self) -> Client:
        if self._shared_client is None:
            return cast("Client", self._source)
        with translate_errors():
            return self._shared_client.acquire_client(self)

    @property
    def configured_database(self) -> str | None:
        """The database in the table's name or the URL, which is known without connecting."""
        return self._database

    @cached_property
    def database(self) -> str:
        shared_client = self._shared_client
        database = self._database or self.client.database
        database = database or (shared_client.default_database if shared_client else None)
        if not database:
            database = self.fetch_value("SELECT currentDatabase()")
            if shared_client:
                shared_client.default_database = database
        return database

    @property
    def database_engine(self) -> str:
        """The engine of the database, or an empty string while it does not exist."""
        if not self._database_engine:
            rows = self.fetch_rows(
                f"SELECT engine FROM system.databases WHERE name = {quote_string(self.database)}"
            )
            self._database_engine = rows[0][0] if rows else ""
        return self._database_engine

    @property
    def is_database_replicated(self) -> bool:
        """Whether the database itself sends DDL to all replicas. Shared is ClickHouse Cloud's."""
        return self.database_engine in ("Replicated", "Shared")

    @property
    def on_cluster(self) -> str:
        """The ON CLUSTER clause with a leading space. A replicated database rejects one."""
        if not self.cluster or self.is_database_replicated:
            return ""
        return f" ON CLUSTER {quote_identifier(self.cluster)}"

    def get_server_version(self) -> ServerVersion:
        """Return the server's year and month. It costs no request after a `run_queries`.

        Raises:
            DestinationRefused: The server is older than `MIN_SERVER_VERSION`.
        """
        client = self.client
        version = client.server_version = client.server_version or self.fetch_value(_VERSION_QUERY)
        year, month = map(int, re.findall(r"\d+", version)[:2])
        if (year, month) < MIN_SERVER_VERSION:
            client.server_version = None  # So that a running process notices the upgrade.
            min_version = ".".join(map(str, MIN_SERVER_VERSION))
            raise DestinationRefused(
                f"The ClickHouse server has version {version}, expected {min_version} or later",
                remedy="Upgrade the server.",
            )
        return year, month

    def get_address(self) -> str:
        """Return the server and database, with no credentials and without connecting."""
        source = self._source
        url = source if isinstance(source, str) else getattr(source, "url", None)
        if not isinstance(url, str):
            return f"clickhouse:/{self._database or ''}"
        parts = urlsplit(url)
        server = parts.netloc.rpartition("@")[2] + (parts.path if parts.scheme == "chdb" else "")
        database = self._database or getattr(source, "database", None) or ""
        return f"{parts.scheme}://{server}/{database}"

    def qualify_table(self, table: str) -> str:
        """Return the quoted `database.table`."""
        return f"{quote_identifier(self.database)}.{quote_identifier(table)}"

    def execute_statement(
        self, statement: str, *, close_connection: bool = False, **settings: Any
    ) -> None:
        """Run `statement`. With `close_connection`, its TCP connection is not reused."""
        # Otherwise an error after a distributed statement's first result row has status 200.
        settings = self._build_settings(statement, {"wait_end_of_query": 1} | settings)
        with translate_errors(settings):
            self.client.command(
                statement, settings=settings, transport_settings=_build_headers(close_connection)
            )

    def fetch_rows(
        self, query: str, *, close_connection: bool = False, **settings: Any
    ) -> list[list[Any]]:
        settings["output_format_json_quote_64bit_integers"] = 0
        settings["additional_result_filter"] = ""
        settings = self._build_settings(query, settings)
        with translate_errors(settings):
            response = self.client.raw_query(
                query,
                settings=settings,
                fmt="JSONCompactEachRow",
                transport_settings=_build_headers(close_connection),
            )
        try:
            return [json.loads(line) for line in response.splitlines()]
        except ValueError:
            raise StorageError(
                f"ClickHouse's response starts with {response[:200]!r}, expected rows of JSON",
                remedy="Run again. If the error persists, check that the URL and any proxy lead"
                " to ClickHouse's HTTP port.",
            ) from None

    def open_response(
        self, query: str, output_format: str, *, close_connection: bool = False, **settings: Any
    ) -> IOBase:
        """Start `query`, and return its unread response body, which the caller must close."""
        settings = self._build_settings(query, settings | {"additional_result_filter": ""})
        with translate_errors(settings):
            response = self.client.raw_stream(
                query,
                settings=settings,
                fmt=output_format,
                transport_settings=_build_headers(close_connection),
            )
        return cast("IOBase", response)

    def fetch_value(self, query: str) -> Any:
        return self.fetch_rows(query)[0][0]

    def run_queries(self, queries: dict[str, str]) -> QueryResults:
        """Run several SELECTs in one request, and return each one's rows under its name."""
        client = self.client
        if not client.server_version:
            queries = queries | {_VERSION_QUERY: _VERSION_QUERY}
        statement = " UNION ALL ".join(
            f"SELECT {quote_string(name)}, formatRowNoNewline('JSONCompactEachRow', *)"
            f" FROM ({query})"
            for name, query in queries.items()
        )
        results: QueryResults = {name: [] for name in queries}
        for name, row in self.fetch_rows(statement):
            results[name].append(json.loads(row))
        if version_rows := results.pop(_VERSION_QUERY, None):
            client.server_version = version_rows[0][0]
        self.get_server_version()
        return results

    def has_rows(self, table: str, condition: str = "1") -> bool:
        """Return whether any row of `table` matches `condition`."""
        query = f"SELECT 1 FROM {self.qualify_table(table)} WHERE {condition} LIMIT 1"
        return bool(self.fetch_rows(query))

    def insert_data(
        self,
        table: str,
        columns: Sequence[str],
        chunks: Iterable[Buffer],
        input_format: str,
        *,
        close_connection: bool = False,
        **settings: Any,
    ) -> None:
        """Insert `chunks`. The client would resend a `bytes` body after a connection reset."""
        destination = f"{self.qualify_table(table)} ({quote_identifiers(columns)})"
        statement = f"INSERT INTO {destination} FORMAT {input_format}\n"
        settings = self._build_settings(statement, build_insert_settings() | settings)
        client = self.client
        # The client puts the statement in the URL. The embedded engine has none.
        is_in_body = hasattr(client, "url") and len(quote(statement)) > _MAX_URL_STATEMENT_LENGTH
        prefix = [statement.encode()] if is_in_body else []
        with translate_errors(settings):
            client.raw_insert(
                "" if is_in_body else destination,
                insert_block=_split_chunks(chain(prefix, chunks)),
                settings=settings,
                fmt=input_format,
                transport_settings=_build_headers(close_connection),
            )

    def close(self) -> None:
        """Close the client, unless the caller passed it in or another sink still uses it."""
        if self._shared_client:
            self._shared_client.release_client(self)

    def _build_settings(self, statement: str, overrides: dict[str, Any]) -> dict[str, Any]:
        client = self.client
        settings = {
            name: value
            for name, value in build_statement_settings(statement, self.get_server_version).items()
            if client.get_client_setting(name) != str(value)
        }
        if client.get_client_setting("session_id") and "session_id" not in overrides:
            # A session runs one statement at a time.
            settings |= {"session_id": os.urandom(12).hex(), "session_timeout": 1}
        return settings | overrides


def _build_headers(close_connection: bool) -> dict[str, str] | None:
    return {"Connection": "close"} if close_connection else None


def _parse_url_database(url: str) -> str | None:
    """Validate `url` and return its database. The error omits the URL, which may have a secret."""
    try:
        parts = urlsplit(url)
        if parts.scheme == "chdb":
            return None
        has_valid_authority = (
            parts.hostname and parts.port != 0 and "@" not in url.partition(parts.netloc)[2]
        )
        if parts.scheme in ("http", "https") and has_valid_authority:
            return unquote(parts.path.strip("/")) or None
    except ValueError:
        pass
    raise InvalidArgument(
        "Invalid ClickHouse URL: expected http(s)://user:password@host:port/database or"
        " chdb:///directory",
        remedy="Percent-encode any of / ? # @ in the password.",
    )


def _split_chunks(chunks: Iterable[Buffer]) -> Generator[bytes]:
    for chunk in chunks:
        view = memoryview(chunk)
        for offset in range(0, len(view), _SEND_CHUNK_BYTES):
            yield view[offset : offset + _SEND_CHUNK_BYTES].tobytes()
