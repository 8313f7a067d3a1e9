"""The handle of a process that runs `benchmarks.pipeline.follower`."""

import json
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any, Self

from benchmarks.environment import REPOSITORY_ROOT
from benchmarks.processes import ProcessFailed, read_memory_mb

_EVENT_TIMEOUT_SECONDS = 300


class Follower:
    """A process that runs `follow_tables`, for a `with` block."""

    def __init__(self, request: Mapping[str, Any], variables: Mapping[str, str]) -> None:
        command = [sys.executable, "-m", "benchmarks.pipeline.follower", json.dumps(request)]
        self._process = subprocess.Popen(
            command, cwd=REPOSITORY_ROOT, env=variables, stdout=subprocess.PIPE
        )
        self._events: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._read_events, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def wait_for_batch(self) -> dict[str, Any]:
        """Return the next batch's `table`, `through` and `timestamp`."""
        try:
            event = self._events.get(timeout=_EVENT_TIMEOUT_SECONDS)
        except queue.Empty:
            event = {"error": f"no batch arrived in {_EVENT_TIMEOUT_SECONDS} s"}
        if "error" in event:
            raise ProcessFailed(f"follow_tables failed: {event['error']}")
        return event

    def wait_for_snapshot(self, table_count: int, snapshot_id: int) -> list[dict[str, Any]]:
        """Return the batches that arrive until `table_count` tables are at `snapshot_id`."""
        batches = []
        while table_count:
            batches.append(self.wait_for_batch())
            table_count -= batches[-1]["through"] == snapshot_id
        return batches

    def pause_process(self) -> None:
        self._process.send_signal(signal.SIGSTOP)

    def resume_process(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def read_memory_mb(self, field: str = "VmHWM") -> int:
        return read_memory_mb(self._process.pid, field)

    def _read_events(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                self._events.put(json.loads(line))
        self._events.put({"error": "its process has exited"})
