"""Consistent reads from replicated tables, behind a load balancer.

An HTTP session exists on one server only, and with `session_check` every other server rejects a
request before it runs. Resending such a request pins an operation to one replica. Once that replica
is synchronized, the operation reads all earlier writes and its own, as on a single server.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Buffer, Callable, Iterable, Sequence
from io import IOBase
from typing import TYPE_CHECKING, Any

from paimon_sync.errors import PaimonError, StorageError
from paimon_sync.sinks.clickhouse.connection import ClickHouseConnection, parse_error_code
from paimon_sync.sinks.clickhouse.sql import (
    parse_quoted,
    quote_identifier,
    quote_string,
    split_call,
)

if TYPE_CHECKING:
    from clickhouse_connect.driver import Client

    from paimon_sync.sinks.clickhouse.introspection import TableInfo

logger = logging.getLogger(__name__)

SYNC_TIMEOUT_SECONDS = 20
SESSION_TIMEOUT_SECONDS = 60
"""Also bounds the age of what a stalled runner's statement can read on a lagging replica."""
MAX_ROUTING_ATTEMPTS = 100
INSERT_QUORUM = 2

# SESSION_NOT_FOUND and SESSION_IS_LOCKED.
_ROUTING_ERROR_CODES = (372, 373)
_SYNC_TIMEOUT_CODE = 159
_TOO_FEW_REPLICAS_CODE = 285


class SessionLost(StorageError):
    """No request reaches the session: it has expired, or its replica is out of service."""


class ReplicaConnection(ClickHouseConnection):
    """One operation's view of a connection. Until `pin_replica` it changes nothing."""

    __slots__ = ("_connection", "_expiry_time", "_lock", "_session_id")

    def __init__(self, connection: ClickHouseConnection) -> None:
        # The two share every cached value. Only the slots are private.
        self.__dict__ = vars(connection)
        self._connection = connection
        self._session_id: str | None = None
        self._expiry_time = 0.0
        # A session runs one statement at a time. A request may first query the version.
        self._lock = threading.RLock()

    @property
    def client(self) -> Client:
        return self._connection.client

    @property
    def is_pinned(self) -> bool:
        return self._session_id is not None

    def pin_replica(self) -> None:
        """Send all further requests to the replica that the next one reaches."""
        session_id = os.urandom(12).hex()
        super().execute_statement(
            "SELECT 1", session_id=session_id, session_timeout=SESSION_TIMEOUT_SECONDS
        )
        self._session_id = session_id
        self._expiry_time = time.monotonic() + SESSION_TIMEOUT_SECONDS

    def sync_database(self) -> None:
        """Wait until the pinned replica has run the database's DDL statements."""
        if self.database_engine == "Replicated":
            database = quote_identifier(self.database)
            self._run_sync(f"SYSTEM SYNC DATABASE REPLICA {database}", f"database {self.database}")

    def sync_table(self, name: str, *, include_mutations: bool = False) -> None:
        """Wait until the pinned replica has the parts that were inserted on any replica."""
        mode = "" if include_mutations else " LIGHTWEIGHT"
        self._run_sync(f"SYSTEM SYNC REPLICA {self.qualify_table(name)}{mode}", f"table {name}")

    def insert_with_quorum(self, run_insert: Callable[..., None]) -> None:
        """Call `run_insert` with settings that wait for a second replica, if one is active."""
        try:
            run_insert(
                insert_quorum=INSERT_QUORUM,
                insert_quorum_parallel=1,
                insert_quorum_timeout=SYNC_TIMEOUT_SECONDS * 1000,
            )
        except StorageError as error:
            if parse_error_code(error) != _TOO_FEW_REPLICAS_CODE:
                raise
            run_insert()

    def execute_statement(self, statement: str, **settings: Any) -> None:
        execute_statement = super().execute_statement
        self._route_request(lambda session: execute_statement(statement, **settings, **session))

    def fetch_rows(self, query: str, **settings: Any) -> list[list[Any]]:
        fetch_rows = super().fetch_rows
        return self._route_request(lambda session: fetch_rows(query, **settings, **session))

    def open_response(self, query: str, output_format: str, **settings: Any) -> IOBase:
        open_response = super().open_response
        return self._route_request(
            lambda session: open_response(query, output_format, **settings, **session)
        )

    def insert_data(
        self,
        table: str,
        columns: Sequence[str],
        chunks: Iterable[Buffer],
        input_format: str,
        **settings: Any,
    ) -> None:
        insert_data = super().insert_data
        chunks = list(chunks) if self.is_pinned else chunks
        self._route_request(
            lambda session: insert_data(
                table, columns, iter(chunks), input_format, **settings, **session
            )
        )

    def _route_request[T](self, send_request: Callable[[dict[str, Any]], T]) -> T:
        if not self.is_pinned:
            return send_request({})
        session = {
            "session_id": self._session_id,
            "session_check": 1,
            "session_timeout": SESSION_TIMEOUT_SECONDS,
        }
        with self._lock:
            has_expired = time.monotonic() > self._expiry_time
            for attempt_index in range(0 if has_expired else MAX_ROUTING_ATTEMPTS):
                try:
                    # A TCP load balancer chooses again only for a new connection.
                    return send_request(session | {"close_connection": attempt_index % 2 == 1})
                except PaimonError as error:
                    # The server may unlock a session just after it has sent the previous response.
                    if parse_error_code(error) not in _ROUTING_ERROR_CODES:
                        raise
                finally:
                    self._expiry_time = time.monotonic() + SESSION_TIMEOUT_SECONDS
        raise SessionLost(
            "The session on the ClickHouse replica that this attempt started on has expired, or"
            f" none of {MAX_ROUTING_ATTEMPTS} requests reached that replica",
            remedy="Run again: the next attempt uses any replica that is in service.",
        )

    def _run_sync(self, statement: str, subject: str) -> None:
        try:
            self.execute_statement(statement, receive_timeout=SYNC_TIMEOUT_SECONDS)
        except StorageError as error:
            if parse_error_code(error) != _SYNC_TIMEOUT_CODE:
                raise
            raise StorageError(
                f"A ClickHouse replica of {subject} is still behind the others after"
                f" {SYNC_TIMEOUT_SECONDS} seconds",
                remedy="Run again. If it persists, see system.replication_queue on each replica.",
            ) from None


def can_exchange_table(connection: ReplicaConnection, table: TableInfo) -> bool:
    """Return whether a copy of `table` can be created and exchanged with it on every replica."""
    if table.is_replicated:
        return connection.is_database_replicated and "{uuid}" in table.definition
    return not connection.cluster


def create_replicated_copy(connection: ReplicaConnection, table: TableInfo, name: str) -> None:
    """Create this server's replica of the table `name`, which has the structure of `table`."""
    engine_name, arguments, clauses = split_call(table.definition)
    engine_name = re.sub("^(Replicated|Shared)", "", engine_name)
    engine = f"{engine_name}({', '.join(arguments[2:])})"
    connection.execute_statement(
        f"CREATE TABLE IF NOT EXISTS {connection.qualify_table(name)}"
        f" AS {connection.qualify_table(table.name)}"
        f" ENGINE = {build_replicated_engine(connection, table, name, engine)} {clauses}"
    )


def build_replicated_engine(
    connection: ReplicaConnection, destination: TableInfo, name: str, engine: str
) -> str:
    """Return the replicated form of `engine` for the table `name`, with `destination`'s replicas.

    Outside a database that replicates DDL, every replica computes the same Keeper path: the
    destination's, without the components that identify that table.
    """
    engine_name, arguments, _ = split_call(engine)
    if not connection.is_database_replicated:
        path, replica_name = split_call(destination.definition).arguments[:2]
        table_pattern = (
            rf"\{{uuid\}}|\{{table\}}|(?<![^\W_]){re.escape(destination.name)}(?![^\W_])"
        )
        components = parse_quoted(path).split("/")
        kept = [component for component in components if not re.search(table_pattern, component)]
        database = connection.database.encode().hex()
        arguments = [
            quote_string("/".join([*kept, f"{name}_{database}"])),
            replica_name,
            *arguments,
        ]
    return f"Replicated{engine_name}({', '.join(arguments)})"
