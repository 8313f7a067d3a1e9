"""The tables, peer interpreters and servers that workloads need, each created on first use."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple

from benchmarks.tables import TABLES
from benchmarks.workloads.workload import DAFT, PYPAIMON, RUST, Workload
from tests.services.base import ServerProcess, wait_until
from tests.services.clickhouse import ClickHouse
from tests.services.minio import Minio
from tests.services.postgres import Postgres

REPOSITORY_ROOT = Path(__file__).parents[1]
# These peers pin old libraries, so they are installed in a separate virtual environment.
_ISOLATED_REQUIREMENTS = {
    PYPAIMON: ["pypaimon==2.1.0", "pypaimon-rust==0.4.0"],
    DAFT: ["pypaimon==2.1.0", "daft==0.7.26"],
}
_OVERRIDES_PATH = REPOSITORY_ROOT / ".ci/pypaimon-overrides.txt"
# No process may contact a cloud, its metadata service or a telemetry endpoint.
_OFFLINE_VARIABLES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_REGION": "us-east-1",
    "DAFT_ANALYTICS_ENABLED": "0",
    "DAFT_PROGRESS_BAR": "0",
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}


class DelayProxy(NamedTuple):
    endpoint: str
    counter_path: Path


class BenchmarkEnvironment(ExitStack):
    """Owns the resources of a run.

    A table is read from `existing_warehouse` if it exists there. That warehouse is never written.
    """

    def __init__(
        self, cache_directory: Path, seed: int, scale: float, existing_warehouse: Path | None
    ) -> None:
        super().__init__()
        self.cache_directory = cache_directory.resolve()
        self.seed = seed
        self.scale = scale
        self.existing_warehouse = existing_warehouse and existing_warehouse.resolve()
        self._uploaded_tables: dict[str, str] = {}
        self._clickhouse_servers: dict[Path | None, ClickHouse] = {}
        self._proxies: dict[int, DelayProxy] = {}
        os.environ.update(_OFFLINE_VARIABLES)
        # Without the bytecode cache, each process's time would include compiling its imports.
        self.variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}

    @cached_property
    def temporary_directory(self) -> Path:
        return Path(self.enter_context(TemporaryDirectory(prefix="paimon-sync-bench-")))

    def ensure_interpreter(self, implementation: str) -> str:
        """Return the Python executable for `implementation`, installing the peer if necessary."""
        if implementation not in _ISOLATED_REQUIREMENTS:
            return sys.executable
        requirements = _ISOLATED_REQUIREMENTS[implementation]
        directory = self.cache_directory / "peers"
        python = directory / "bin/python"
        marker_file = directory / " ".join(requirements)
        if not marker_file.exists():
            _print_progress(f"Installing {implementation} in {directory}")
            uv = [sys.executable, "-m", "uv", "--quiet"]
            subprocess.run(
                [*uv, "venv", "--allow-existing", "-p", sys.executable, directory], check=True
            )
            install = [*uv, "pip", "install", "--compile-bytecode", "-p", python]
            subprocess.run([*install, "--override", _OVERRIDES_PATH, *requirements], check=True)
            marker_file.touch()
        return str(python)

    def ensure_table(self, table: str) -> Path:
        """Return the warehouse that contains `table`, writing the table if necessary."""
        if self.existing_warehouse and (self.existing_warehouse / "bench.db" / table).is_dir():
            return self.existing_warehouse
        warehouse = self.cache_directory / f"seed-{self.seed}-scale-{self.scale:g}"
        if not (marker_file := warehouse / f".{table}.written").exists():
            python = self.ensure_interpreter(PYPAIMON if TABLES[table].uses_pypaimon else RUST)
            _print_progress(f"Writing {table}")
            shutil.rmtree(warehouse / "bench.db" / table, ignore_errors=True)
            warehouse.mkdir(parents=True, exist_ok=True)
            arguments = map(str, (warehouse, table, self.seed, self.scale))
            command = [python, "-m", "benchmarks.tables", *arguments]
            subprocess.run(command, cwd=REPOSITORY_ROOT, env=self.variables, check=True)
            marker_file.touch()
        return warehouse

    def link_table(self, table: str, directory: Path) -> Path:
        """Return a view of `table` in `directory`, where a consumer file can be written."""
        linked_table = directory / table
        linked_table.mkdir(parents=True)
        for entry in (self.ensure_table(table) / "bench.db" / table).iterdir():
            (linked_table / entry.name).symlink_to(entry)
        return linked_table

    def prepare_locations(self, workload: Workload) -> dict[str, Any]:
        """Start the server that `workload` needs, and return the request's paths and URLs."""
        warehouse = self.ensure_table(workload.table)
        locations = {
            "catalog_options": {"warehouse": str(warehouse)},
            "temporary_directory": str(self.temporary_directory),
        }
        if workload.server == "clickhouse":
            return locations | {"clickhouse_url": self.ensure_clickhouse(warehouse).url}
        return locations | (
            self._upload_table(warehouse, workload.table) if workload.server else {}
        )

    def ensure_clickhouse(self, warehouse: Path | None) -> ClickHouse:
        """Start one server per warehouse, because a server reads files under one directory only."""
        if warehouse not in self._clickhouse_servers:
            server = ClickHouse(mkdtemp(dir=self.temporary_directory), files=warehouse)
            self._clickhouse_servers[warehouse] = self.enter_context(server)
        return self._clickhouse_servers[warehouse]

    def _upload_table(self, warehouse: Path, table: str) -> dict[str, Any]:
        """Copy `table` to MinIO once, and return the request entries that point to the copy."""
        proxy = self.ensure_proxy(self.minio.port)
        options = {
            "warehouse": f"s3://{self.minio.bucket}/warehouse",
            "s3.endpoint": proxy.endpoint,
            "s3.path-style-access": "true",
        }
        if table not in self._uploaded_tables:
            prefix = f"bench.db/{table}"
            location = f"{options['warehouse']}/{prefix}"
            self._uploaded_tables[table] = self.minio.upload(warehouse / prefix, location)
        return {
            "catalog_options": self.minio.storage_options() | options,
            "request_counter_path": str(proxy.counter_path),
        }

    @cached_property
    def minio(self) -> Minio:
        return self.enter_context(Minio(self.temporary_directory / "minio"))

    @cached_property
    def postgres(self) -> Postgres:
        return self.enter_context(Postgres())

    def ensure_proxy(self, port: int, delay_seconds: float = 0.02) -> DelayProxy:
        """Start one proxy per server, in a process of its own."""
        if port not in self._proxies:
            directory = Path(mkdtemp(dir=self.temporary_directory))
            command = [sys.executable, "-m", "benchmarks.proxy", port, delay_seconds, directory]
            self.enter_context(ServerProcess(command, directory / "log", cwd=REPOSITORY_ROOT))
            endpoint = wait_until((directory / "endpoint").read_text, "the proxy")
            self._proxies[port] = DelayProxy(endpoint, directory / "counter")
        return self._proxies[port]


def _print_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
