"""Load a primary-key table into PostgreSQL and DuckDB, beside dlt, and compare the results.

paimon-sync reads the Paimon table and keeps its cursor. dlt has no Paimon source, so it is given
the same rows in memory. Neither side's imports are timed.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import rows
from benchmarks.environment import REPOSITORY_ROOT, BenchmarkEnvironment
from benchmarks.tables import commit_with_rust, create_table
from paimon_sync import Stream, Table
from paimon_sync.sinks import open_sink
from tests.services.postgres import Postgres
from tests.support.source_table import SnapshotReplay

LOAD_ROW_COUNT = 2_000_000
CHANGE_ROW_COUNT = 20_000
DESTINATIONS = ("postgres", "duckdb")
STEPS = ("first load", "change")
DLT_REQUIREMENTS = ("dlt[postgres,duckdb,parquet]==1.34.*", "adbc-driver-postgresql")
CHECKSUM_QUERY = "SELECT count(*), sum(id), sum(user_id), sum(price), max(note) FROM bench.events"


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    """Of the client and the server."""


class SourcePath(NamedTuple):
    """What `SnapshotReplay` needs of a table."""

    name: str
    path: Path


def write_source(directory: Path, seed: int, scale: float) -> SourcePath:
    """Commit a load, then 80% updates, 10% deletes and 10% inserts. Export both for dlt."""
    rng = np.random.default_rng(seed)
    load_count = round(LOAD_ROW_COUNT * scale)
    tenth = min(CHANGE_ROW_COUNT, load_count) // 10
    [load] = rows.generate_events(rng, load_count, 1)
    [change] = rows.generate_events(rng, 10 * tenth, 1)
    changed_ids = rng.choice(load_count, 9 * tenth, replace=False)
    ids = np.concatenate([changed_ids, load_count + np.arange(tenth)])
    kinds = pa.array(np.where(np.arange(len(ids)) < tenth, rows.DELETE, rows.INSERT), pa.int8())
    change = change.set_column(0, "id", pa.array(ids))
    columns = rows.EVENT_COLUMNS.replace("id BIGINT", "id BIGINT NOT NULL", 1)
    options = {"bucket": "4", "write-only": "true"}
    create_table(directory, "events", f"{columns}, PRIMARY KEY (id)", options)
    catalog_options = {"warehouse": str(directory)}
    commit_with_rust(catalog_options, "bench.events", load)
    kind_field = pa.field("_VALUE_KIND", pa.int8(), False)
    commit_with_rust(catalog_options, "bench.events", change.append_column(kind_field, kinds))
    exports = (
        load.append_column("is_deleted", pa.repeat(False, len(load))),
        change.append_column("is_deleted", pc.equal(kinds, rows.DELETE)),
    )
    for step, batch in zip(STEPS, exports, strict=True):
        pq.write_table(pa.table(batch), directory / f"{step}.parquet")
    return SourcePath("events", directory / "bench.db" / "events")


def ensure_dlt(cache_directory: Path) -> Path:
    """Return the interpreter of an environment with dlt, which pins libraries of its own."""
    directory = cache_directory / "dlt"
    python = directory / "bin/python"
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "-p", sys.executable, directory], check=True)
    install = [*uv, "pip", "install", "--compile-bytecode", "-p", python]
    subprocess.run([*install, *DLT_REQUIREMENTS], check=True)
    return python


def read_server_cpu_seconds(server: Postgres) -> float:
    postmaster = psutil.Process(server.process.pid)
    backend_seconds = 0.0
    for backend in postmaster.children():
        try:
            backend_seconds += sum(backend.cpu_times()[:2])
        except psutil.NoSuchProcess:
            return read_server_cpu_seconds(server)
    return backend_seconds + sum(postmaster.cpu_times()[:4])


def measure_step(server: Postgres, run_client: Callable[[], Cost]) -> Cost:
    server.execute("CHECKPOINT")
    initial_seconds = read_server_cpu_seconds(server)
    cost = run_client()
    server_seconds = read_server_cpu_seconds(server) - initial_seconds
    return Cost(cost.seconds, cost.cpu_seconds + server_seconds)


def run_paimon_sync(server: Postgres, source: SourcePath, url: str, directory: Path) -> list[Cost]:
    replay = SnapshotReplay(source, directory)

    def sync_stream() -> Cost:
        start = Cost(time.monotonic(), time.process_time())
        stream = Stream(Table.open(replay.path), name="s", store=f"sqlite:///{directory}/c.db")
        stream.sync(sink)
        return Cost(time.monotonic() - start.seconds, time.process_time() - start.cpu_seconds)

    costs = []
    with closing(open_sink(url, "bench.events")) as sink:
        for snapshot_id in (1, 2):
            replay.advance(snapshot_id)
            costs.append(measure_step(server, sync_stream))
    return costs


def run_dlt(server: Postgres, python: Path, exports: Path, url: str, directory: Path) -> list[Cost]:
    script = Path(__file__).with_name("sql_dlt_peer.py")

    def load_file(step: str) -> Cost:
        command = [python, "-P", script, url, exports / f"{step}.parquet", directory]
        process = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=directory)
        return Cost(*json.loads(process.stdout.splitlines()[-1]))

    return [measure_step(server, lambda step=step: load_file(step)) for step in STEPS]


def read_checksum(server: Postgres, url: str) -> list[tuple[object, ...]]:
    if not url.startswith("duckdb:"):
        return server.execute(CHECKSUM_QUERY, url.rpartition("/")[2])
    with duckdb.connect(url.removeprefix("duckdb:")) as connection:
        return connection.sql(CHECKSUM_QUERY).fetchall()


def compare_loaders(
    environment: BenchmarkEnvironment, destinations: Sequence[str], round_count: int
) -> bool:
    """Print the best cost of each step. Return whether all destinations have the same rows."""
    python = ensure_dlt(environment.cache_directory)
    root = environment.temporary_directory
    source = write_source(root, environment.seed, environment.scale)
    server = environment.postgres
    loaders = {
        "paimon-sync": lambda url, directory: run_paimon_sync(server, source, url, directory),
        "dlt": lambda url, directory: run_dlt(server, python, root, url, directory),
    }
    checksums = set()
    for destination in destinations:
        costs: dict[str, list[list[Cost]]] = {name: [] for name in loaders}
        for round_index in range(round_count):
            for name, run_loader in loaders.items():
                directory = root / f"{destination}-{name}-{round_index}"
                directory.mkdir()
                url = f"duckdb:{directory}/mart.duckdb"
                if destination == "postgres":
                    url = server.url(server.create_database())
                costs[name].append(run_loader(url, directory))
                checksums.add(tuple(read_checksum(server, url)))
        for step_index, step in enumerate(STEPS):
            for measure in Cost._fields:
                product, peer = (
                    min(getattr(run[step_index], measure) for run in runs)
                    for runs in costs.values()
                )
                print(
                    f"{destination:10}{step:12}{measure:13}paimon-sync {product:6.2f}"
                    f"   dlt {peer:6.2f}   {peer / product:4.1f}x",
                    flush=True,
                )
    return len(checksums) == 1


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the load's size")
    parser.add_argument("--destinations", nargs="+", choices=DESTINATIONS, default=DESTINATIONS)
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cache", type=Path, default=REPOSITORY_ROOT / ".bench", metavar="DIR")
    arguments = parser.parse_args()
    with BenchmarkEnvironment(
        arguments.cache, arguments.seed, arguments.scale, None
    ) as environment:
        if not compare_loaders(environment, arguments.destinations, arguments.rounds):
            raise SystemExit("The destinations' checksums differ")


if __name__ == "__main__":
    main()
