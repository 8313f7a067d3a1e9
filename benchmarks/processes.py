"""Running and measuring whole processes."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile

from benchmarks.environment import REPOSITORY_ROOT
from benchmarks.targets import Measurement

_MEMORY_SAMPLE_SECONDS = 0.05


class ProcessFailed(Exception):
    """A measured process failed, which invalidates its workload."""


def read_memory_mb(pid: int, field: str) -> int:
    """Read VmRSS or VmHWM. A child's ru_maxrss is unsuitable: it starts at its parent's."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith(field):
                return int(line.split()[1]) // 1024
    return 0


def measure_module(arguments: Sequence[str], variables: Mapping[str, str]) -> Measurement:
    """Run `python -m *arguments`, and return its time, CPU time and peak memory."""
    peak_samples = [0]
    has_exited = threading.Event()

    def sample_memory() -> None:
        while not has_exited.wait(_MEMORY_SAMPLE_SECONDS):
            peak_samples.append(read_memory_mb(process.pid, "VmHWM"))

    with TemporaryFile() as log:
        start_time = time.monotonic()
        command = [sys.executable, "-m", *arguments]
        process = subprocess.Popen(
            command, cwd=REPOSITORY_ROOT, env=variables, stdout=log, stderr=log
        )
        threading.Thread(target=sample_memory, daemon=True).start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.monotonic() - start_time
        finally:
            has_exited.set()
            process.kill()
        if status:
            log.seek(0)
            raise ProcessFailed(f"{arguments[0]} failed: {log.read().decode()[-1500:]}")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "peak_mb": max(peak_samples)}


def measure_reported_duration(
    arguments: Sequence[str], variables: Mapping[str, str]
) -> Measurement:
    """As `measure_module`, with the seconds that the process writes to the file BENCH_DURATION.

    An orchestrator's own start-up varies by seconds, so only its task or run is timed.
    """
    with NamedTemporaryFile("r") as file:
        measurement = measure_module(arguments, {**variables, "BENCH_DURATION": file.name})
        # `airflow tasks test` exits with 0 even if its task fails.
        if not (duration := file.read()):
            raise ProcessFailed(f"{' '.join(arguments)} reported no duration: its task failed")
    return {"seconds": float(duration), "peak_mb": measurement["peak_mb"]}


def select_fastest(runs: Iterable[Measurement]) -> Measurement:
    return min(runs, key=lambda run: run["seconds"])
