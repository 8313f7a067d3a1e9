"""Workloads for other formats, types, histories and sinks, and for streaming from S3."""

from typing import Any

from benchmarks.workloads.growth import build_memory_workloads
from benchmarks.workloads.reads import CLICKHOUSE_LOAD
from benchmarks.workloads.workload import RUST, Workload


def _build_single_round_workload(
    name: str, description: str, table: str = "", action: str = "scan", **overrides: Any
) -> Workload:
    return Workload(
        name,
        description,
        table or name,
        action,
        **{"peers": [RUST], "is_single_round": True, **overrides},
    )


def _build_system_table_workload(
    name: str, description: str, table: str, *compared_columns: str
) -> Workload:
    arguments = {"name": name}
    return _build_single_round_workload(
        f"system_{name}",
        description,
        table,
        "system",
        arguments=arguments,
        compared_columns=compared_columns,
    )


def _build_streaming_workload(
    name: str, description: str, table: str, *compared_columns: str, **overrides: Any
) -> Workload:
    return _build_single_round_workload(
        name,
        description,
        table,
        "batches",
        compared_columns=compared_columns,
        max_peak_mb=600,
        **overrides,
    )


S3_STREAMING_WORKLOADS = [
    _build_streaming_workload(
        "s3_stream_append", "S3: to_batches of 10M rows", "append", "id", server="s3"
    ),
    *build_memory_workloads(
        "s3_stream_pk", "S3: to_batches of 5M keyed rows", "dedup", "batches", server="s3"
    ),
]

WIDE_WORKLOADS = [
    _build_single_round_workload(
        "lazy_filter",
        "Filter 10M rows through a Polars LazyFrame",
        "append",
        "lazy_filter",
        peers=(),
        reference_action="filter",
    ),
    _build_streaming_workload(
        "stream_str", "to_batches of 5M rows with two string keys", "pk_merge_str", "qty"
    ),
    _build_streaming_workload(
        "stream_columns", "to_batches of 50k rows of 500 columns", "columns", "id"
    ),
    _build_single_round_workload("orc", "Scan 2M rows of ORC"),
    _build_single_round_workload("vectors", "Scan 2M rows under deletion vectors"),
    _build_single_round_workload("deletes", "Merge 2M rows, a fifth of them deletes"),
    _build_single_round_workload("sequence", "Merge 2M rows by a sequence field"),
    _build_single_round_workload(
        "evolved", "Scan 2M rows with a column added, one renamed and one widened"
    ),
    _build_single_round_workload("columns", "Scan 50k rows of 500 columns"),
    _build_single_round_workload("nested", "Scan 2M rows of lists, structs and maps"),
    _build_single_round_workload("partitions", "Scan 10,000 partitions"),
    _build_single_round_workload(
        "history_poll", "100,000 snapshots: an idle poll", "history", "poll"
    ),
    _build_single_round_workload(
        "history_status",
        "100,000 snapshots: status of a stream far behind",
        "history",
        "status",
        peers=(),
        reference_action="poll",
    ),
    _build_single_round_workload(
        "history_travel", "100,000 snapshots: time travel", "history", "travel"
    ),
    _build_single_round_workload(
        "history_list",
        "100,000 snapshots: list them",
        "history",
        "system",
        arguments={"name": "snapshots"},
        compared_columns=["snapshot_id"],
        peers=(),
        reference_action="snapshot_ids",
    ),
    _build_system_table_workload(
        "files", "List 20,000 files", "plan_large", "record_count", "file_size_in_bytes"
    ),
    _build_system_table_workload(
        "partitions", "List 10,000 partitions", "partitions", "record_count", "file_count"
    ),
    _build_single_round_workload(
        "changelog",
        "Changelog mode: 500k upserts on 5M rows, with before-images",
        "pk_merge",
        "changelog",
        arguments={"snapshot": 10},
    ),
    _build_single_round_workload(
        "sink_clickhouse", "2M rows into ClickHouse", "append_1x", **CLICKHOUSE_LOAD
    ),
    _build_single_round_workload(
        "sink_parquet", "2M rows into Parquet", "append_1x", "to_parquet", max_peak_mb=600
    ),
    _build_single_round_workload(
        "sink_paimon", "2M rows into Paimon", "append_1x", "to_paimon", max_peak_mb=600
    ),
]
