"""Workloads that read a table, locally or on S3, or load it into ClickHouse."""

from dataclasses import replace
from typing import Any

from benchmarks.workloads.workload import CLICKHOUSE, DAFT, PEERS, PYPAIMON, RUST, Workload


def _build_read_workload(
    name: str, description: str, table: str, rust_speedup: float, **overrides: Any
) -> Workload:
    target_speedups = {RUST: rust_speedup, **overrides.pop("target_speedups", {})}
    return Workload(
        name,
        description,
        table,
        target_speedups=target_speedups,
        **{"has_baseline": True, **overrides},
    )


_ALL_COMMITS = {"action": "incremental", "arguments": {"last_only": False}}
_LAST_COMMIT = {"action": "incremental", "arguments": {"last_only": True}}
READ_WORKLOADS = [
    _build_read_workload("pk_merge", "Merge 5M rows by an integer key", "pk_merge", 2),
    _build_read_workload("pk_merge_str", "Merge 5M rows by two string keys", "pk_merge_str", 1.6),
    _build_read_workload("pk_partial", "Partial update, 2M rows", "pk_partial", 3),
    _build_read_workload("pk_agg", "Aggregation, 2M rows", "pk_agg", 3),
    _build_read_workload(
        "incr_all", "Catch up on 1,000 commits", "many_commits", 2.5, **_ALL_COMMITS
    ),
    _build_read_workload(
        "incr_last",
        "The last commit",
        "many_commits",
        8,
        target_speedups={PYPAIMON: 2},
        **_LAST_COMMIT,
    ),
    _build_read_workload(
        "append_scan", "Scan 10M rows", "append", 1.4, peers=PEERS, target_speedups={DAFT: 1}
    ),
    _build_read_workload(
        "append_filter", "Filter 10M rows", "append", 1.5, action="filter", peers=PEERS
    ),
    _build_read_workload(
        "plan_large", "Plan 20,000 files", "plan_large", 1, action="plan", has_baseline=False
    ),
    _build_read_workload("avro_scan", "Scan 500k rows of Avro", "avro_data", 2, has_baseline=False),
    _build_read_workload(
        "cold", "100 rows in a new process", "tiny", 1 / 2.5, peers=PEERS[:3], is_cold_start=True
    ),
]

S3_WORKLOADS = [
    replace(
        workload, name=f"s3_{workload.name}", description=f"S3: {workload.description}", server="s3"
    )
    for workload in (
        _build_read_workload(
            "incr_all", "catch up on 1,000 commits", "many_commits", 15, **_ALL_COMMITS
        ),
        _build_read_workload(
            "incr_last", "the last commit", "many_commits", 2, has_baseline=False, **_LAST_COMMIT
        ),
        _build_read_workload("append_scan", "scan 10M rows", "append", 1.3, peers=PEERS[:3]),
        _build_read_workload("poll", "an idle poll", "many_commits", 3, action="poll"),
    )
]

CLICKHOUSE_LOAD: dict[str, Any] = {
    "action": "to_clickhouse",
    "server": "clickhouse",
    "peers": [RUST],
    "max_peak_mb": 600,
}
JOB_WORKLOADS = [
    Workload(
        "job_append",
        "10M appended rows into ClickHouse",
        "append",
        target_speedups={RUST: 3, CLICKHOUSE: 1},
        **CLICKHOUSE_LOAD | {"peers": [RUST, CLICKHOUSE]},
    ),
    Workload(
        "job_pk",
        "First load of 5M keyed rows",
        "pk_merge",
        target_speedups={RUST: 3},
        **CLICKHOUSE_LOAD,
    ),
]
