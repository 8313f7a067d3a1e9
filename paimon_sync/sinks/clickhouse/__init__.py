"""ClickHouse as a stream's destination."""

from paimon_sync.sinks.clickhouse.sink import ClickHouseSink

__all__ = ["ClickHouseSink"]
