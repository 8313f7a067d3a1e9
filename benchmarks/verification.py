"""The cost of verifying a ClickHouse mirror, and of repairing five of its keys.

`python -m benchmarks.verification ACTION TABLE STORE URL DATABASE` measures one action.
"""

import json
import os
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from benchmarks.environment import REPOSITORY_ROOT, BenchmarkEnvironment
from benchmarks.measure import read_peak_mb
from benchmarks.targets import Measurement, WorkloadResult
from benchmarks.workloads.workload import BASELINE, PAIMON_SYNC, Workload
from paimon_sync import Stream, Table
from paimon_sync.sinks import ClickHouseSink

DAMAGED_KEY_COUNT = 5


def run_verification_workload(
    environment: BenchmarkEnvironment, workload: Workload
) -> WorkloadResult:
    """Mirror the table, and verify it. The baseline is a scan of the table."""
    server = environment.ensure_clickhouse(None)
    client = server.client()
    directory = mkdtemp(dir=environment.temporary_directory)
    linked_table = environment.link_table(workload.table, Path(directory))
    arguments = [str(linked_table), f"{directory}/cursors.db", server.url, workload.name]

    def measure_action(action: str) -> Measurement:
        server_seconds = _read_cpu_seconds(server.process.pid)
        output = subprocess.check_output(
            [sys.executable, "-m", __name__, action, *arguments],
            cwd=REPOSITORY_ROOT,
            env=environment.variables,
        )
        measurement: Measurement = json.loads(output.splitlines()[-1])
        if action != "scan":
            measurement["cpu_seconds"] += _read_cpu_seconds(server.process.pid) - server_seconds
        return measurement

    table = f"{workload.name}.t"
    measure_action("sync")
    # Merges that the load has started would count as the verification's CPU time.
    client.command(f"SYSTEM STOP MERGES {table}")
    scan = measure_action("scan")
    verification = measure_action("verify")
    client.command(f"SYSTEM START MERGES {table}")
    verification["cpu_per_scan"] = verification["cpu_seconds"] / scan["cpu_seconds"]
    failures = []
    if not verification["is_equal"] or verification["rows"] != scan["rows"]:
        failures.append(f"verification found {verification}, expected {scan['rows']} equal rows")
    if "rows_written_by_repair" in workload.limits:
        _damage_keys(client, table)
        repair = measure_action("repair")
        verification["rows_written_by_repair"] = repair["rows"]
        if repair["keys"] != {"missing": 1, "extra": 1, "changed": DAMAGED_KEY_COUNT - 2}:
            failures.append(f"repair found {repair['keys']}, expected {DAMAGED_KEY_COUNT} keys")
    client.command(f"DROP DATABASE {workload.name} SYNC")
    return WorkloadResult(workload, {PAIMON_SYNC: verification, BASELINE: scan}, failures)


def _damage_keys(client: Any, table: str) -> None:
    """Delete one key, add one, and flip the last bit of a DOUBLE in the others."""
    query = f"SELECT id FROM {table} FINAL WHERE amount > 0 LIMIT {DAMAGED_KEY_COUNT - 1}"
    deleted_id, *changed_ids = client.query(query).result_columns[0]
    next_amount = "reinterpretAsFloat64(bitXor(reinterpretAsUInt64(amount), 1))"
    for statement in (
        f"DELETE FROM {table} WHERE id = {deleted_id}",
        f"ALTER TABLE {table} UPDATE amount = {next_amount} WHERE id IN {changed_ids}",
        f"INSERT INTO {table} (id) VALUES (-1)",
    ):
        client.command(statement, settings={"mutations_sync": 1})


def _read_cpu_seconds(process_id: int) -> float:
    fields = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _run_action(action: str, stream: Stream, sink: ClickHouseSink) -> dict[str, Any]:
    match action:
        case "sync":
            return {"rows": stream.sync(sink).rows}
        case "scan":
            return {"rows": sum(batch.num_rows for batch in stream.table.scan().to_batches())}
        case "verify":
            report = stream.verify_destination(sink)
            return {"rows": report.source_row_count, "is_equal": report.is_equal}
    plan = stream.repair_destination(sink, reason="benchmark")
    return {"rows": stream.status().recent_batches[-1]["rows"], "keys": plan.details["keys"]}


def main(action: str, location: str, store: str, url: str, database: str) -> None:
    stream = Stream(Table.open(location), name="verified", store=store)
    sink = ClickHouseSink(url, f"{database}.t")
    # Like the other workloads, this one does not measure imports.
    import_module("clickhouse_connect")
    start_time = time.monotonic()
    start_cpu_seconds = time.process_time()
    measurement = _run_action(action, stream, sink)
    measurement["seconds"] = time.monotonic() - start_time
    measurement["cpu_seconds"] = time.process_time() - start_cpu_seconds
    print(json.dumps(measurement | {"peak_mb": read_peak_mb()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
