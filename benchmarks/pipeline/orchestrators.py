"""A round through Airflow or Dagster, compared with one on the command line."""

import json
import os
from pathlib import Path

from benchmarks.pipeline.database import DatabaseSpec
from benchmarks.pipeline.deployment import Deployment
from benchmarks.pipeline.scenarios import COMMITS_PER_ROUND, PipelineScenario
from benchmarks.processes import measure_module, measure_reported_duration, select_fastest
from benchmarks.targets import Measurement
from benchmarks.workloads.workload import CLI, PAIMON_SYNC


class OrchestratorScenario(PipelineScenario):
    """The orchestrator and the command line take turns on the same streams."""

    def run_airflow(self, deployment: Deployment, spec: DatabaseSpec) -> dict[str, Measurement]:
        """Time the task until Airflow has stored its events. The CLI gets a no-op task's time."""
        variables = self._environment.variables | _build_variables(deployment.write_config())

        def run_dag(dag_id: str) -> Measurement:
            return measure_reported_duration(["airflow", "dags", "test", dag_id], variables)

        measure_module(["airflow", "db", "migrate"], variables)
        deployment.source.publish_commits(1)
        # The initial load also creates the tables' assets.
        run_dag("round")
        own_runs = []
        command_line_runs = []
        no_op_runs = []
        for _ in range(self._rounds):
            deployment.source.publish_commits(COMMITS_PER_ROUND)
            command_line_runs.append(deployment.run_command_line())
            no_op_runs.append(run_dag("no_op"))
            deployment.source.publish_commits(COMMITS_PER_ROUND)
            own_runs.append(run_dag("round"))
        own, command_line, no_op = map(select_fastest, (own_runs, command_line_runs, no_op_runs))
        return {
            PAIMON_SYNC: own,
            "cli + no-op": command_line | {"seconds": command_line["seconds"] + no_op["seconds"]},
        }

    def run_dagster(self, deployment: Deployment, spec: DatabaseSpec) -> dict[str, Measurement]:
        """Time the run, with its checks and SQLite event log, but not loading the definitions."""
        config_path = deployment.write_config()
        config_path.with_name("dagster.yaml").write_text("telemetry: {enabled: false}")
        variables = self._environment.variables | {"DAGSTER_HOME": str(config_path.parent)}

        def run_dagster() -> Measurement:
            arguments = ["benchmarks.pipeline.dagster_run", str(config_path)]
            return measure_reported_duration(arguments, variables)

        deployment.source.publish_commits(1)
        run_dagster()
        runs: dict[str, list[Measurement]] = {PAIMON_SYNC: [], CLI: []}
        for _ in range(self._rounds):
            deployment.source.publish_commits(COMMITS_PER_ROUND)
            runs[CLI].append(deployment.run_command_line())
            deployment.source.publish_commits(COMMITS_PER_ROUND)
            runs[PAIMON_SYNC].append(run_dagster())
        return {name: select_fastest(runs[name]) for name in runs}

    def _build_spec(self) -> DatabaseSpec:
        return DatabaseSpec(self._table_count, 1 + 2 * COMMITS_PER_ROUND * self._rounds)


def _build_variables(config_path: Path) -> dict[str, str]:
    """Translate the command line's configuration to Airflow's connections."""
    config = json.loads(config_path.read_text())
    (stream,) = config["streams"]
    extra = config["catalog"] | {"store": config["store"]}
    return {
        "BENCH_TABLES": stream["table"],
        "BENCH_STREAM": stream["name"],
        "BENCH_DESTINATION": stream["sink"]["table"],
        "AIRFLOW_HOME": os.fspath(config_path.parent / "airflow"),
        "AIRFLOW__CORE__DAGS_FOLDER": os.fspath(Path(__file__).with_name("airflow_dag.py")),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__OPENLINEAGE__DISABLED": "true",
        "AIRFLOW_CONN_PAIMON_DEFAULT": json.dumps({"conn_type": "paimon", "extra": extra}),
        "AIRFLOW_CONN_CLICKHOUSE_DEFAULT": stream["sink"]["url"].replace("http", "clickhouse", 1),
    }
