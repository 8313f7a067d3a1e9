"""Benchmark paimon-sync and its peers in alternation, and fail if their results differ."""

import argparse
import json
import os
import platform
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytest

from benchmarks import terminal
from benchmarks.comparison import compare_implementations
from benchmarks.environment import REPOSITORY_ROOT, BenchmarkEnvironment
from benchmarks.interfaces.comparison import compare_interfaces
from benchmarks.pipeline.orchestrators import OrchestratorScenario
from benchmarks.pipeline.scenarios import run_pipeline_workload
from benchmarks.verification import run_verification_workload
from benchmarks.workloads import (
    INTERFACE_GROUP,
    PIPELINE_GROUP,
    VERIFY_GROUP,
    WORKLOAD_GROUPS,
    select_workloads,
)
from benchmarks.workloads.workload import AIRFLOW, CLICKHOUSE, DAGSTER, PEERS, RUST


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    default_cache = REPOSITORY_ROOT / ".bench"
    add("--only", nargs="+", default=[*WORKLOAD_GROUPS], metavar="NAME", help="groups or workloads")
    add("--list", action="store_true", help="list the workloads without running them")
    add("--build", action="store_true", help="write the workloads' tables without running them")
    add("--peers", nargs="+", choices=PEERS, default=[RUST, CLICKHOUSE])
    add("--scale", type=float, default=1.0, help="multiplies table sizes, or the table count")
    add("--seed", type=int, default=7)
    add(
        "--rounds",
        type=int,
        default=2,
        help="rounds per implementation in read, s3, job, interface and pipeline",
    )
    add("--tables", type=Path, metavar="DIR", help="an existing warehouse to read tables from")
    add("--cache", type=Path, default=default_cache, metavar="DIR", help="for tables and peers")
    add("--json", type=Path, metavar="FILE", help="save results, for benchmarks.publish")
    arguments = parser.parse_args(argv)
    if arguments.tables and not (arguments.tables / "bench.db").is_dir():
        parser.error(f"--tables {arguments.tables} must contain the directory bench.db")
    return arguments


def describe_setup(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings and versions that must be equal for two runs to be comparable."""
    packages = ("paimon-sync", "pypaimon-rust", "chdb-core", "pyarrow")
    return {
        "Scale": arguments.scale,
        "seed": arguments.seed,
        "machine": f"{platform.machine()} with {os.cpu_count()} cores",
        "Python": platform.python_version(),
        **{package: version(package) for package in packages},
    }


def run_workloads(arguments: argparse.Namespace, environment: BenchmarkEnvironment) -> int:
    """Run the selected workloads, print their results and return the exit code."""
    workloads = select_workloads(arguments.only)
    for workload in workloads:
        if workload.group != PIPELINE_GROUP:
            environment.ensure_table(workload.table)
    if arguments.build:
        return 0
    print(terminal.LEGEND)
    results = []
    for workload in workloads:
        if workload.action in (AIRFLOW, DAGSTER):
            result = OrchestratorScenario(environment, workload, arguments.rounds).run_workload()
        elif workload.group == PIPELINE_GROUP:
            result = run_pipeline_workload(environment, workload, arguments.rounds)
        elif workload.group == INTERFACE_GROUP:
            result = compare_interfaces(environment, workload, arguments.rounds)
        elif workload.group == VERIFY_GROUP:
            result = run_verification_workload(environment, workload)
        else:
            result = compare_implementations(
                environment, workload, arguments.peers, arguments.rounds
            )
        results.append(result)
        print(*terminal.format_result(result, results), sep="\n", flush=True)
        if arguments.json:
            report = {
                "setup": describe_setup(arguments),
                "results": [result.to_dict() for result in results],
            }
            arguments.json.write_text(json.dumps(report, indent=1))
    print(*terminal.format_summary(results), sep="\n")
    return int(any(result.failures for result in results))


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    if arguments.list:
        for workload in select_workloads(arguments.only):
            print(f"{workload.group:10}{workload.name:26}{workload.description}")
        return 0
    try:
        with BenchmarkEnvironment(
            arguments.cache, arguments.seed, arguments.scale, arguments.tables
        ) as environment:
            return run_workloads(arguments, environment)
    except pytest.skip.Exception as missing_server:
        raise SystemExit(missing_server.msg) from None


if __name__ == "__main__":
    # Unwinding the stack stops the servers, which run in separate process groups.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
