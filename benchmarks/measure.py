"""Times one implementation on one workload, in a dedicated process.

The argument is a JSON request, and the last line of the output is the measurement as JSON.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from importlib import import_module
from typing import Any

from benchmarks.digest import RowDigest

# The module in `benchmarks.implementations`, and the class in it.
IMPLEMENTATION_CLASSES = {
    "paimon-sync": "product:PaimonSyncImplementation",
    "pypaimon-rust": "rust:RustImplementation",
    "pypaimon": "peers:PyPaimonImplementation",
    "clickhouse": "peers:ClickHouseImplementation",
    "daft": "peers:DaftImplementation",
    "floor": "baseline:BaselineImplementation",
}
MIN_REPEATS = 3
MAX_REPEATS = 20
REPEAT_DURATION_SECONDS = 0.7
MAX_REPEATABLE_SECONDS = 10
_MAX_SHORT_RUN_SECONDS = 2


def import_implementation(name: str) -> Any:
    module_name, class_name = IMPLEMENTATION_CLASSES[name].split(":")
    return getattr(import_module(f"benchmarks.implementations.{module_name}"), class_name)


def measure_workload(request: dict[str, Any]) -> dict[str, Any]:
    """Run the requested action repeatedly, and return the measurement.

    `seconds` is the best time without cached metadata, and `cached` the best time with it.
    `first` is the process's first run, which includes lazy imports.
    """
    implementation_class = import_implementation(request["implementation"])
    for module_name in implementation_class.preloaded_modules:
        import_module(module_name)
    measurement = _measure_run(implementation_class, request, verify=request["verify"])
    measurement["first"] = measurement["seconds"]
    if not request["repeat"] or measurement["first"] > MAX_REPEATABLE_SECONDS:
        return measurement
    start_time = time.monotonic()
    for repeat_count in range(1, MAX_REPEATS + 1):
        seconds = _measure_run(implementation_class, request)["seconds"]
        measurement["seconds"] = min(measurement["seconds"], seconds)
        if request["measure_cached"]:
            seconds = _measure_run(implementation_class, request, clear_cache=False)["seconds"]
            measurement["cached"] = min(measurement.get("cached", seconds), seconds)
        # Memory that a virtual machine touches for the first time slows the first runs.
        min_repeats = MIN_REPEATS if seconds < _MAX_SHORT_RUN_SECONDS else 1
        if repeat_count >= min_repeats and time.monotonic() - start_time > REPEAT_DURATION_SECONDS:
            break
    return measurement


def _measure_run(
    implementation_class: Any,
    request: dict[str, Any],
    *,
    verify: bool = False,
    clear_cache: bool = True,
) -> dict[str, Any]:
    work_directory = tempfile.mkdtemp(dir=request["temporary_directory"])
    implementation = implementation_class(request, work_directory)
    try:
        prepare_action = getattr(implementation, f"prepare_{request['action']}")
        timed_function = prepare_action(**request["arguments"])
        if clear_cache:
            implementation.clear_cache()
        initial_request_count = _count_s3_requests(request)
        start_time = time.monotonic()
        result = timed_function()
        end_time = time.monotonic()
        # The monotonic clock is system-wide, so its values are comparable between processes.
        seconds = end_time - (request["spawn_time"] if request["is_cold_start"] else start_time)
        measurement = {"seconds": seconds, "peak_mb": read_peak_mb()}
        if "request_counter_path" in request:
            measurement["requests"] = _count_s3_requests(request) - initial_request_count
        if verify:
            return measurement | {"digest": _compute_checksums(result, implementation)}
        return measurement
    finally:
        implementation.close()
        shutil.rmtree(work_directory)


def _compute_checksums(result: Any, implementation: Any) -> dict[str, Any]:
    result = result() if callable(result) else result
    if isinstance(result, int):
        return {"value": result}
    if isinstance(result, RowDigest):
        return result.checksums
    return implementation.compute_digest(result.to_batches(1 << 16)).checksums


def _count_s3_requests(request: dict[str, Any]) -> int:
    counter_path = request.get("request_counter_path")
    return os.path.getsize(counter_path) if counter_path else 0


def read_peak_mb() -> int:
    # RUSAGE_SELF is unsuitable: a process inherits its initial ru_maxrss from its parent.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 1024


if __name__ == "__main__":
    print(json.dumps(measure_workload(json.loads(sys.argv[1]))))
