"""A PostgreSQL transaction, and the queries of its catalog."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import pyarrow as pa
from psycopg.types.numeric import Int4BinaryLoader, Int8BinaryLoader
from psycopg.types.string import TextBinaryLoader

from paimon_sync.errors import DestinationRefused, build_unreadable_error
from paimon_sync.sinks.sql.commit_log import COMMIT_LOG
from paimon_sync.sinks.sql.dialect import Session, StagingArea, TableColumn, TableInfo
from paimon_sync.sinks.sql.names import quote_name, quote_value
from paimon_sync.sinks.sql.postgres import types
from paimon_sync.sinks.sql.postgres.connection import Connection

STALL_TIMEOUT_SECONDS = 15.0
"""The server ends a transaction whose client is silent for this long, which frees its locks."""
LOCK_TIMEOUT_SECONDS = 30.0
_READ_BACK_TIMEOUT = "5min"
_FETCH_BYTES = 8 << 20
_MAX_FETCH_ROWS = 20_000

_COLUMNS_QUERY = """
SELECT a.attname,
    format_type(a.atttypid, a.atttypmod) || CASE
        WHEN a.attgenerated <> '' OR a.attidentity = 'a' THEN ' GENERATED ALWAYS'
        WHEN NOT c.collisdeterministic THEN ' COLLATE ' || c.collname ELSE '' END,
    NOT a.attnotnull,
    a.atthasdef OR a.attidentity <> '',
    ARRAY(
        SELECT DISTINCT r.ev_class::regclass::text
        FROM pg_depend d JOIN pg_rewrite r ON r.oid = d.objid
        WHERE d.classid = 'pg_rewrite'::regclass AND d.refclassid = 'pg_class'::regclass
            AND d.refobjid = a.attrelid AND d.refobjsubid = a.attnum
    ),
    ARRAY(
        SELECT i.indexrelid FROM pg_index i
        WHERE i.indrelid = a.attrelid AND i.indisunique AND i.indisvalid AND i.indimmediate
            AND i.indpred IS NULL AND i.indexprs IS NULL
            AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])
    )
FROM pg_attribute a LEFT JOIN pg_collation c ON c.oid = a.attcollation
WHERE a.attrelid = {table_oid} AND a.attnum > 0 AND NOT a.attisdropped
"""


class PostgresSession(Session):
    """Statements have no parameters, so the driver never interprets a `%` in a name."""

    def __init__(self, connection: Connection, schema: str | None) -> None:
        self.connection = connection
        settings = {
            "idle_in_transaction_session_timeout": quote_value(f"{STALL_TIMEOUT_SECONDS}s"),
            "lock_timeout": quote_value(f"{LOCK_TIMEOUT_SECONDS}s"),
            "standard_conforming_strings": "'on'",
            "extra_float_digits": "'3'",
            "jit": "'off'",
            # A statement then fails, where a policy would silently hide rows from it.
            "row_security": "'off'",
            # The cursor advances after the commit, so the commit must survive a server crash.
            "synchronous_commit": "replace(current_setting('synchronous_commit'), 'off', 'local')",
        }
        calls = ", ".join(
            f"set_config('{name}', {value}, true)" for name, value in settings.items()
        )
        default_schema = self.fetch_rows(f"SELECT current_schema(), {calls}")[0][0]
        self.schema: str = schema or default_schema or "public"

    def qualify_name(self, table: str) -> str:
        return f"{quote_name(self.schema)}.{quote_name(table)}"

    def execute(self, statement: str) -> int:
        return self.connection.execute(statement.encode()).rowcount

    def fetch_rows(self, query: str) -> list[tuple[Any, ...]]:
        return self.connection.execute(query.encode()).fetchall()

    def acquire_lock(self, table: str = "") -> None:
        """Lock the name of `table`, or else the schema's, until the transaction ends."""
        digest = sha256(f"paimon-sync\0{self.schema}\0{table}".encode()).digest()
        self.execute(f"SELECT pg_advisory_xact_lock({int.from_bytes(digest[:7])})")

    def read_batches(self, query: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        self.execute(f"SET LOCAL idle_in_transaction_session_timeout = '{_READ_BACK_TIMEOUT}'")
        self.execute("SET LOCAL cursor_tuple_fraction = 1")
        with self.connection.cursor("paimon_sync_rows", binary=True) as cursor:
            # Python's dates cover fewer years than Arrow's and PostgreSQL's, and are slower.
            cursor.adapters.register_loader("date", Int4BinaryLoader)
            cursor.adapters.register_loader("timestamp", Int8BinaryLoader)
            cursor.adapters.register_loader("timestamptz", Int8BinaryLoader)
            cursor.adapters.register_loader("json", TextBinaryLoader)
            cursor.execute(query.encode())
            fetch_size = 16
            while rows := cursor.fetchmany(fetch_size):
                columns = zip(*rows, strict=True)
                arrays = list(map(types.decode_values, columns, schema.types, strict=True))
                batch = pa.record_batch(arrays, schema=schema)
                yield batch
                fitting_count = _FETCH_BYTES * len(batch) // max(batch.nbytes, 1)
                fetch_size = max(min(fitting_count, 8 * fetch_size, _MAX_FETCH_ROWS), 1)

    def has_table(self, table: str) -> bool:
        return bool(self.fetch_rows(self._build_table_query("oid", table)))

    def describe_table(self, table: str) -> TableInfo | None:
        # A restored database has new ids for all tables, and a commit log that matches them. Every
        # cluster counts ids from the same start, so the scope names the cluster too.
        scope_expression = (
            "(SELECT system_identifier FROM pg_control_system())"
            f" || ':' || ({self._build_table_query('oid', COMMIT_LOG)})"
        )
        # A partitioned table's triggers may be on its partitions.
        expressions = (
            f"oid, relkind, relpersistence, {scope_expression},"
            " relhastriggers OR relhasrules OR relhassubclass"
        )
        tables = self.fetch_rows(self._build_table_query(expressions, table))
        if not tables:
            return None
        table_oid, relation_kind, persistence, scope, may_skip_rows = tables[0]
        if relation_kind not in "rp" or persistence != "p":
            raise DestinationRefused(
                f"{self.qualify_name(table)} is a view, an unlogged table or another kind of "
                "relation, expected a regular or a partitioned table"
            )
        columns = {}
        unique_keys: dict[int, set[str]] = {}
        for row in self.fetch_rows(_COLUMNS_QUERY.format(table_oid=table_oid)):
            name, sql_type, is_nullable, has_default, views, index_oids = row
            columns[name] = TableColumn(
                name=name,
                sql_type=sql_type,
                storage_type=types.parse_type(sql_type),
                is_nullable=is_nullable,
                has_default=has_default,
                max_length=types.parse_max_length(sql_type),
                dependent_views=views,
            )
            for index_oid in index_oids:
                unique_keys.setdefault(index_oid, set()).add(name)
        identity = (str(scope), str(table_oid))
        key_names = list(map(frozenset, unique_keys.values()))
        return TableInfo(columns, identity, key_names, may_skip_rows)

    def create_schema(self) -> None:
        self.acquire_lock()
        # IF NOT EXISTS needs the privilege to create a schema, even if it exists.
        if not self.fetch_rows(self._build_schema_query()):
            self.execute(f"CREATE SCHEMA {quote_name(self.schema)}")

    def open_staged_part(self, area: StagingArea, name: str, row_count: int) -> str:
        relation = self.qualify_name(name)
        if not self.has_table(name):
            raise build_unreadable_error(relation, "it is missing")
        if (actual_count := self.count_rows(name)) != row_count:
            raise build_unreadable_error(
                relation, f"it has {actual_count} rows, expected {row_count}"
            )
        return relation

    def check_privileges(self, table: str) -> None:
        for privilege in ("SELECT", "INSERT", "UPDATE", "DELETE"):
            query = self._build_table_query(f"has_table_privilege(oid, '{privilege}')", table)
            if self.fetch_rows(query) == [(False,)]:
                raise DestinationRefused(
                    f"The role lacks the {privilege} privilege on {self.qualify_name(table)}",
                    remedy=f"GRANT {privilege} on that table to the role.",
                )

    def prefer_hash_joins(self) -> None:
        # With missing statistics, the planner may scan the staged rows once for each row.
        self.execute("SET LOCAL enable_nestloop = off")

    def list_tables(self, prefix: str) -> list[str]:
        rows = self.fetch_rows(
            f"SELECT relname FROM pg_class WHERE relnamespace = ({self._build_schema_query()})"
            f" AND relkind = 'r' AND relname > {quote_value(prefix)}"
            f" AND relname < {quote_value(prefix + '~')}"
        )
        return [name for (name,) in rows]

    def _build_schema_query(self) -> str:
        return f"SELECT oid FROM pg_namespace WHERE nspname = {quote_value(self.schema)}"

    def _build_table_query(self, expressions: str, table: str) -> str:
        return (
            f"SELECT {expressions} FROM pg_class WHERE relname = {quote_value(table)}"
            f" AND relnamespace = ({self._build_schema_query()})"
        )
