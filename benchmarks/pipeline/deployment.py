"""One pipeline workload's source, cursor store and ClickHouse server."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Self

from benchmarks.environment import BenchmarkEnvironment
from benchmarks.pipeline.database import DatabaseSpec, SourceDatabase, is_keyed
from benchmarks.pipeline.follower_process import Follower
from benchmarks.processes import measure_module
from benchmarks.proxy import DISCOVERY_MARK, READ_MARK, WRITE_MARK
from benchmarks.targets import Measurement
from benchmarks.workloads.workload import RUST
from tests.services.clickhouse import ClickHouse

_CLICKHOUSE_DELAY_SECONDS = 0.005
_OWN_DATABASE = "mirror"
_PEER_DATABASE = "peer"
_CHECKSUM_QUERY = (
    "SELECT count(), sum(cityHash64(toString((id, version, amount, qty, status, "
    "toUnixTimestamp64Micro(ts), note)))) FROM {}"
)


class Deployment:
    """With `is_remote`, the tables are on MinIO behind a 20 ms proxy. ClickHouse has a 5 ms one."""

    def __init__(
        self, environment: BenchmarkEnvironment, spec: DatabaseSpec, seed: int, *, is_remote: bool
    ) -> None:
        self._environment = environment
        self._directory = Path(mkdtemp(dir=environment.temporary_directory))
        self._catalog_options = {"warehouse": str(self._directory / "warehouse")}
        self._counter_path = None
        if minio := environment.minio if is_remote else None:
            proxy = environment.ensure_proxy(minio.port)
            self._catalog_options = minio.storage_options(proxy) | {
                "warehouse": minio.create_directory(),
                "s3.path-style-access": "true",
            }
            self._counter_path = proxy.counter_path
        warehouse = self._catalog_options["warehouse"]
        self.source = SourceDatabase(spec, seed, environment.cache_directory, warehouse, minio)
        self._server = ClickHouse(self._directory / "clickhouse")

    def __enter__(self) -> Self:
        server = self._server.__enter__()
        endpoint = self._environment.ensure_proxy(server.port, _CLICKHOUSE_DELAY_SECONDS).endpoint
        self._clickhouse_url = endpoint.replace("://", "://default@")
        self._client = server.client()
        for database in (_OWN_DATABASE, _PEER_DATABASE):
            self._client.command(f"CREATE DATABASE {database}")
        return self

    def __exit__(self, *_: object) -> None:
        # The server would merge parts while the next workload is timed. Dropping tables is slower.
        self._server.kill()

    def write_config(self, **settings: Any) -> Path:
        """Write the configuration file of `paimon-sync run`. JSON is a subset of YAML."""
        stream = self._build_arguments()
        config = {"catalog": self._catalog_options, "store": stream.pop("store"), **settings}
        stream["table"] = stream.pop("tables")
        config["streams"] = [stream]
        path = self._directory / "sync.yaml"
        path.write_text(json.dumps(config))
        return path

    def run_command_line(self, **settings: Any) -> Measurement:
        config_path = self.write_config(**settings)
        return self._measure_module(["paimon_sync.cli", "run", "--config", str(config_path)])

    def run_script(self, commit_count: int = 0, tables: Sequence[str] = ()) -> Measurement:
        """Run the peer on the last `commit_count` commits or, by default, on whole tables."""
        request = {
            "catalog_options": self._catalog_options,
            "clickhouse_url": self._clickhouse_url,
            "database": _PEER_DATABASE,
            "tables": tables or self.source.table_names,
            "commit_count": commit_count,
        }
        return self._measure_module(["benchmarks.pipeline.script", json.dumps(request)])

    def start_follower(self, interval_seconds: float, **arguments: Any) -> Follower:
        request = {
            "catalog_options": self._catalog_options,
            "interval": interval_seconds,
            "arguments": self._build_arguments() | arguments,
        }
        return Follower(request, self._environment.variables)

    def find_differences(self) -> list[str]:
        """Compare each table with the peer's copy of it or, if there is none, of its template."""
        source = self.source
        peer_tables = self._client.query(f"SHOW TABLES FROM {_PEER_DATABASE}").result_columns
        if not peer_tables:
            self.run_script(tables=source.template_names)
        expected = {
            name: self._compute_checksum(f"{_PEER_DATABASE}.{name}{' FINAL' * is_keyed(name)}")
            for name in (peer_tables[0] if peer_tables else source.template_names)
        }
        differing_names = [
            name
            for name in source.table_names
            if self._compute_checksum(f"{_OWN_DATABASE}.{name}{'_current' * is_keyed(name)}")
            != expected.get(name, expected[source.get_template_name(name)])
        ]
        message = f"The result differs from {RUST}'s in: {', '.join(differing_names[:10])}"
        return [message] if differing_names else []

    def _compute_checksum(self, table: str) -> Any:
        return self._client.query(_CHECKSUM_QUERY.format(table)).first_row

    def _build_arguments(self) -> dict[str, Any]:
        table = f"{_OWN_DATABASE}.{{table}}"
        return {
            "name": "mirror",
            "tables": "bench.*",
            "consumer_id": "mirror",
            "store": str(self._directory / "cursors.db"),
            "sink": {"type": "clickhouse", "url": self._clickhouse_url, "table": table},
        }

    def _measure_module(self, arguments: Sequence[str]) -> Measurement:
        if self._counter_path is None:
            return measure_module(arguments, self._environment.variables)
        offset = self._counter_path.stat().st_size
        measurement = measure_module(arguments, self._environment.variables)
        marks = self._counter_path.read_bytes()[offset:]
        return measurement | {
            "requests": len(marks),
            "reads_per_table": marks.count(READ_MARK) / len(self.source.table_names),
            "writes": marks.count(WRITE_MARK),
            "listings": marks.count(DISCOVERY_MARK),
        }
