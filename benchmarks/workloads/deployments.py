"""Workloads that run whole processes: each interface, pipelines and verification."""

from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.workloads.workload import RUST, Workload

_KEYED_TABLES = {"small": ("commits_1x", "40,000 records"), "large": ("deletes", "2M records")}
_APPEND_TABLES = {"small": ("tiny", "100 rows"), "large": ("append", "10M rows")}
_DESTINATION_NAMES = {"clickhouse": "ClickHouse", "postgres": "PostgreSQL", "duckdb": "DuckDB"}


def _build_interface_workloads(
    name: str,
    description: str,
    action: str,
    tables: Mapping[str, tuple[str, str]],
    **arguments: Any,
) -> Iterator[Workload]:
    for size, (table, rows) in tables.items():
        yield Workload(
            f"{name}_{size}", description.format(rows), table, action, arguments, peers=()
        )


INTERFACE_WORKLOADS = [
    *_build_interface_workloads(
        "load_append", "Load {} into ClickHouse", "load", _APPEND_TABLES, destination="clickhouse"
    ),
    *_build_interface_workloads(
        "load_filtered",
        "Mirror {} in ClickHouse, with a filter",
        "load",
        _KEYED_TABLES,
        destination="clickhouse",
        where="qty < 100",
    ),
    *(
        workload
        for destination, name in _DESTINATION_NAMES.items()
        for action, verb in (("load", "Mirror"), ("verify", "Verify"))
        for workload in _build_interface_workloads(
            f"{action}_{destination}",
            f"{verb} {{}} in {name}",
            action,
            _KEYED_TABLES,
            destination=destination,
        )
    ),
]


def _build_pipeline_workload(
    name: str, description: str, action: str, **overrides: Any
) -> Workload:
    return Workload(name, description, "", action, **{"peers": (), **overrides})


PIPELINE_WORKLOADS = [
    *(
        _build_pipeline_workload(
            f"{name}{suffix}",
            f"A round over 100 tables, {description}{seed_description}",
            action,
            arguments={"seed_offset": seed_offset},
            peers=[RUST],
            target_speedups={RUST: speedup},
        )
        for name, description, action, speedup in (
            ("round", "as a new process", "round", 0.5),
            ("round_follow", "in follow_tables", "follow", 1),
        )
        for seed_offset, suffix, seed_description in ((0, "", ""), (1, "_seed2", ", next seed"))
    ),
    _build_pipeline_workload(
        "round_idle",
        "An idle round over 100 tables, as a new process",
        "idle",
        limits={"seconds": 1.5, "reads_per_table": 4},
    ),
    _build_pipeline_workload(
        "round_airflow",
        "A round over 100 tables in an Airflow task, against the command line plus a no-op task",
        "airflow",
        target_speedups={"cli + no-op": 1},
    ),
    _build_pipeline_workload(
        "round_dagster",
        "A round over 100 tables in a Dagster run, against the command line",
        "dagster",
    ),
    _build_pipeline_workload(
        "round_10x",
        "A round over 1,000 tables, as a new process",
        "round",
        arguments={"table_factor": 10},
        base_workload="round",
        max_growth={"seconds": 11},
    ),
    _build_pipeline_workload(
        "first_loads",
        "Twenty first loads of 2M rows, with max_memory of 1 GB",
        "first_loads",
        max_peak_mb=1024,
    ),
    _build_pipeline_workload(
        "latency",
        "Median from commit to ClickHouse: 100 tables, 1 s interval, 10 commits a second",
        "latency",
        limits={"seconds": 2},
    ),
    _build_pipeline_workload(
        "soak", "10,000 batches in follow_tables", "soak", limits={"memory_growth": 1.1}
    ),
]

VERIFY_WORKLOADS = [
    Workload(
        "verify_1x",
        "Verify a ClickHouse mirror of 5M records, then repair 5 keys",
        "dedup_1x",
        limits={"cpu_per_scan": 4, "rows_written_by_repair": 5},
    ),
    Workload(
        "verify_10x",
        "Verify a ClickHouse mirror of 50M records",
        "dedup_10x",
        base_workload="verify_1x",
        max_growth={"peak_mb": 1.5},
    ),
    Workload(
        "verify_append",
        "Verify a ClickHouse mirror of an append table of 2M rows",
        "append_1x",
        limits={"cpu_per_scan": 4},
    ),
]
