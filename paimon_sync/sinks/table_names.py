"""A destination table's name, from a pattern with `{database}` and `{table}`.

Placeholders are replaced after the pattern is split, since a source's name may contain a dot.
"""

from paimon_sync.config.identifier import format_table_name, split_database
from paimon_sync.config.placeholders import expand_placeholders


def format_clickhouse_table(pattern: str, source_name: str) -> str:
    """Return the `table` of a `ClickHouseSink`."""
    from paimon_sync.sinks.clickhouse.sql import quote_identifier, split_table_name

    if "{" not in pattern or not (parts := split_table_name(pattern)):
        return pattern
    names = [expand_placeholders(part, source_name) for part in parts if part]
    return ".".join(name if name.isidentifier() else quote_identifier(name) for name in names)


def format_paimon_table(pattern: str, source_name: str) -> str:
    """Return the `table` of a `PaimonSink`."""
    database, table = split_database(pattern)
    if "{" not in pattern or database is None:
        return pattern
    return format_table_name(
        expand_placeholders(database, source_name), expand_placeholders(table, source_name)
    )


def format_sql_table(pattern: str, source_name: str) -> str:
    """Return the `table` of a `PostgresSink` or a `DuckDBSink`."""
    from paimon_sync.sinks.sql.names import TableName

    schema, table = TableName.parse(pattern)
    schema = schema and expand_placeholders(schema, source_name)
    return str(TableName(schema, expand_placeholders(table, source_name)))
