"""Runs a workload's implementations in alternation, and checks that their results are equal."""

import json
import subprocess
import time
from collections.abc import Sequence
from dataclasses import asdict, replace

from benchmarks.digest import Checksums, find_differences
from benchmarks.environment import REPOSITORY_ROOT, BenchmarkEnvironment
from benchmarks.measure import MAX_REPEATABLE_SECONDS
from benchmarks.targets import Measurement, WorkloadResult
from benchmarks.workloads.workload import BASELINE, PAIMON_SYNC, RUST, Workload

MIN_COLD_START_ROUNDS = 5
# These measure memory, so a repeat in the same process adds no information.
_SINGLE_RUN_ACTIONS = ("batches", "slow_sink")


def compare_implementations(
    environment: BenchmarkEnvironment, workload: Workload, peers: Sequence[str], rounds: int
) -> WorkloadResult:
    """Return each implementation's best measurement, and any failures that invalidate them."""
    names = [
        PAIMON_SYNC,
        *(peer for peer in workload.peers if peer in peers),
        *[BASELINE] * workload.has_baseline,
    ]
    rounds = max(rounds, MIN_COLD_START_ROUNDS) if workload.is_cold_start else rounds
    measurements = {
        name: _measure_in_subprocess(environment, workload, name, verify=name != BASELINE)
        for name in names
    }
    for _ in range(0 if workload.is_single_round else rounds - 1):
        for name, best in measurements.items():
            if "error" not in best and best["seconds"] < MAX_REPEATABLE_SECONDS:
                latest = _measure_in_subprocess(environment, workload, name, verify=False)
                measurements[name] = _merge_measurements(best, latest)
    digests = {
        name: measurement.pop("digest")
        for name, measurement in measurements.items()
        if "digest" in measurement
    }
    if "error" in measurements[PAIMON_SYNC]:
        failures = [measurements[PAIMON_SYNC]["error"]]
    else:
        failures = _verify_digests(environment, workload, digests)
    return WorkloadResult(workload, measurements, failures)


def _verify_digests(
    environment: BenchmarkEnvironment, workload: Workload, digests: dict[str, Checksums]
) -> list[str]:
    """Return a failure for each peer whose digest differs from paimon-sync's.

    If no peer produced a digest, pypaimon-rust is run once as the reference.
    """
    actual = digests.pop(PAIMON_SYNC)
    if not digests:
        if workload.reference_action:
            workload = replace(workload, action=workload.reference_action, arguments={})
        reference = _measure_in_subprocess(environment, workload, RUST, verify=True, repeat=False)
        if "error" in reference:
            return [f"The result is unverified because {RUST} failed: {reference['error']}"]
        digests = {RUST: reference["digest"]}
    return [
        f"The result differs from {peer}'s in: {', '.join(checksum_names[:10])}"
        for peer, expected in digests.items()
        if (checksum_names := find_differences(actual, expected))
    ]


def _measure_in_subprocess(
    environment: BenchmarkEnvironment,
    workload: Workload,
    implementation: str,
    *,
    verify: bool,
    repeat: bool = True,
) -> Measurement:
    """Run `benchmarks.measure` for one implementation. With `verify`, it includes a digest."""
    is_single_run = workload.is_cold_start or workload.action in _SINGLE_RUN_ACTIONS
    measure_cached = (
        implementation == PAIMON_SYNC
        and not workload.is_single_round
        and workload.server != "clickhouse"
    )
    command = [environment.ensure_interpreter(implementation), "-m", "benchmarks.measure"]
    request = asdict(workload) | environment.prepare_locations(workload)
    request |= {
        "implementation": implementation,
        "verify": verify,
        "repeat": repeat and not is_single_run,
        "measure_cached": measure_cached,
    }
    command.append(json.dumps(request | {"spawn_time": time.monotonic()}))
    process = subprocess.run(
        command, cwd=REPOSITORY_ROOT, env=environment.variables, capture_output=True, text=True
    )
    if process.returncode:
        return {"error": process.stderr.strip()[-1500:] or f"Exit code {process.returncode}"}
    return json.loads(process.stdout.splitlines()[-1])


def _merge_measurements(first: Measurement, second: Measurement) -> Measurement:
    """Keep the minimum of each time and count, and the maximum of the peak memory."""
    extremes = {
        key: (max if key == "peak_mb" else min)(first[key], second[key])
        for key in first.keys() & second.keys()
    }
    return first | second | extremes
