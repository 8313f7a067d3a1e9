"""Workloads that are measured at two sizes, for how their time or memory grows."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from benchmarks.workloads.workload import RUST, Workload


def _build_scaled_workloads(
    name: str,
    description: str,
    table: str,
    action: str,
    max_growth: Mapping[str, float],
    **overrides: Any,
) -> Iterator[Workload]:
    overrides = {"peers": [RUST], "is_single_round": True, **overrides}
    small = Workload(f"{name}_1x", description, f"{table}_1x", action, **overrides)
    yield small
    large = replace(
        small, name=f"{name}_10x", description=f"{description}, at 10x", table=f"{table}_10x"
    )
    yield replace(large, base_workload=small.name, max_growth=max_growth)


def _build_commit_workloads(
    name: str, description: str, table: str, action: str, **overrides: Any
) -> Iterator[Workload]:
    max_growth = overrides.pop("max_growth", {})
    arguments = {"snapshot": overrides.pop("snapshot", 11)}
    return _build_scaled_workloads(
        name, description, table, action, max_growth, arguments=arguments, **overrides
    )


def build_memory_workloads(
    name: str, description: str, table: str, action: str, **overrides: Any
) -> Iterator[Workload]:
    overrides |= {"max_peak_mb": 600, "compared_columns": ("id", "qty")}
    return _build_scaled_workloads(name, description, table, action, {"peak_mb": 1.25}, **overrides)


_WITHOUT_PEERS: dict[str, Any] = {"peers": (), "reference_action": "batches"}
GROWTH_WORKLOADS = [
    *_build_commit_workloads(
        "mirror",
        "Mirror 1,000 scattered keys of 5M rows",
        "dedup",
        "mirror",
        max_growth={"seconds": 2},
    ),
    *_build_commit_workloads(
        "diff", "Diff 1,000 scattered keys of 5M rows", "dedup", "diff", target_speedups={RUST: 1.5}
    ),
    *_build_commit_workloads(
        "agg",
        "Mirror 1,000 scattered keys of 2M aggregated rows",
        "agg",
        "mirror",
        target_speedups={RUST: 1.5},
    ),
    *_build_commit_workloads(
        "agg_near",
        "Mirror 1,000 adjacent keys of 2M aggregated rows",
        "agg",
        "mirror",
        snapshot=12,
        max_growth={"seconds": 2},
    ),
    *_build_scaled_workloads(
        "changelog_commits",
        "Changelog mode: 20 uncompacted commits of 1,000 updates",
        "commits",
        "catch_up",
        {"seconds": 15},
        arguments={"mode": "changelog", "start": 1},
        peers=(),
        reference_action="all_changes",
    ),
    *_build_scaled_workloads(
        "small_batches",
        "First load of 500 partitions, 25 in each batch",
        "partitions",
        "catch_up",
        {"seconds": 12},
        arguments={"max_rows": 50},
        **_WITHOUT_PEERS,
    ),
    *build_memory_workloads("stream_pk", "to_batches of 5M keyed rows", "dedup", "batches"),
    *build_memory_workloads("stream_append", "to_batches of 2M appended rows", "append", "batches"),
    *build_memory_workloads(
        "one_bucket", "to_batches of 2M rows in one bucket", "bucket", "batches"
    ),
    *build_memory_workloads(
        "slow_sink",
        "2M rows in one bucket into a slow sink",
        "bucket",
        "slow_sink",
        **_WITHOUT_PEERS,
    ),
]
