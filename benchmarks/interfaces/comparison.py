"""Runs a load or a verification through each interface, each time in a new process.

The library's and the command line's times are those of the whole process. Airflow's is that of the
task, and Dagster's that of the run.
"""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.environment import BenchmarkEnvironment
from benchmarks.processes import (
    ProcessFailed,
    measure_module,
    measure_reported_duration,
    select_fastest,
)
from benchmarks.targets import Measurement, WorkloadResult
from benchmarks.workloads.workload import AIRFLOW, CLI, DAGSTER, INTERFACES, PAIMON_SYNC, Workload
from paimon_sync import Catalog, Stream
from paimon_sync.sinks import open_sink

type Job = dict[str, Any]


def compare_interfaces(
    environment: BenchmarkEnvironment, workload: Workload, rounds: int
) -> WorkloadResult:
    """Return each interface's best measurement. A destination that differs is a failure."""
    runs: dict[str, list[Measurement]] = {name: [] for name in (PAIMON_SYNC, *INTERFACES)}
    try:
        for interface in [*runs] * rounds:
            with _create_job(environment, workload) as job:
                runs[interface].append(_measure_job(environment, job, interface, workload.action))
    except ProcessFailed as error:
        return WorkloadResult(workload, {PAIMON_SYNC: {"error": str(error)}}, [str(error)])
    return WorkloadResult(workload, {name: select_fastest(runs[name]) for name in runs})


@contextmanager
def _create_job(environment: BenchmarkEnvironment, workload: Workload) -> Iterator[Job]:
    with TemporaryDirectory(dir=environment.temporary_directory) as directory:
        Path(directory, "dagster.yaml").write_text("telemetry: {enabled: false}")
        environment.link_table(workload.table, Path(directory, "warehouse", "bench.db"))
        with _create_destination(environment, workload.arguments["destination"], directory) as url:
            yield {
                "directory": directory,
                "warehouse": f"{directory}/warehouse",
                "table": f"bench.{workload.table}",
                "where": workload.arguments.get("where"),
                "store": f"sqlite:///{directory}/cursors.db",
                "sink": url,
            }


@contextmanager
def _create_destination(
    environment: BenchmarkEnvironment, sink_type: str, directory: str
) -> Iterator[str]:
    """Yield the URL of an empty database. A server would keep working on one that is left."""
    if sink_type == "duckdb":
        yield f"duckdb:{directory}/mart.duckdb"
    elif sink_type == "postgres":
        database = environment.postgres.create_database()
        yield environment.postgres.url(database)
        environment.postgres.execute(f"DROP DATABASE {database}")
    else:
        server = environment.ensure_clickhouse(None)
        yield server.url
        server.client().command("DROP DATABASE bench SYNC")


def _measure_job(
    environment: BenchmarkEnvironment, job: Job, interface: str, action: str
) -> Measurement:
    connection = {"conn_type": "paimon", "host": job["warehouse"], "extra": {"store": job["store"]}}
    airflow_home = environment.temporary_directory / "airflow"
    variables = environment.variables | {
        "BENCH_JOB": json.dumps(job),
        "AIRFLOW_HOME": str(airflow_home),
        "AIRFLOW__CORE__DAGS_FOLDER": str(Path(__file__).with_name("airflow_dag.py")),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW_CONN_PAIMON_DEFAULT": json.dumps(connection),
        "DAGSTER_HOME": job["directory"],
    }
    if interface == AIRFLOW and not airflow_home.exists():
        measure_module(["airflow", "db", "migrate"], variables)
        measure_module(["airflow", "dags", "reserialize"], variables)
    if action == "verify":
        measure_module(_build_command(job, PAIMON_SYNC, "load"), variables)
    measure = measure_reported_duration if interface in (AIRFLOW, DAGSTER) else measure_module
    measurement = measure(_build_command(job, interface, action), variables)
    if action == "load":
        _verify_destination(job, interface)
    return measurement


def _build_command(job: Job, interface: str, action: str) -> list[str]:
    flags = [f"--{name}={job[name]}" for name in ("warehouse", "store", "sink")]
    flags += [f"--where={job['where']}"] if job["where"] else []
    subcommand = "run" if action == "load" else action
    return {
        PAIMON_SYNC: ["benchmarks.interfaces.script", action],
        CLI: ["paimon_sync.cli", subcommand, job["table"], "--name=bench", *flags],
        AIRFLOW: ["airflow", "tasks", "test", "bench", action],
        DAGSTER: ["benchmarks.interfaces.dagster_run", action],
    }[interface]


def _verify_destination(job: Job, interface: str) -> None:
    table = Catalog.open({"warehouse": job["warehouse"]}).table(job["table"])
    stream = Stream.attach(table, name="bench", store=job["store"])
    with closing(open_sink(job["sink"], job["table"])) as sink:
        report = stream.verify_destination(sink)
    expected_count = table.scan(where=job["where"]).count_rows()
    if not report.is_equal or report.destination_row_count != expected_count:
        raise ProcessFailed(f"The load through {interface} differs from its {expected_count} rows")
