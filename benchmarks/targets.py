"""A workload's result, and its comparison with the workload's targets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.workloads.workload import BASELINE, INTERFACES, PAIMON_SYNC, Workload

_GROWTH_LABELS = {"seconds": "time", "peak_mb": "memory"}

Measurement = dict[str, Any]
"""The output of `benchmarks.measure`, or a single `error` entry if that process failed."""


@dataclass(frozen=True)
class WorkloadResult:
    workload: Workload
    measurements: Mapping[str, Measurement]
    """By implementation name."""
    failures: Sequence[str] = ()
    """Errors and digest mismatches. Any of them invalidates the measurements."""

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> WorkloadResult:
        return cls(Workload.from_dict(document), document["figures"], document["faults"])

    def to_dict(self) -> dict[str, Any]:
        return self.workload.to_dict() | {"figures": self.measurements, "faults": self.failures}

    @property
    def durations(self) -> dict[str, float]:
        """The best time in seconds of each implementation that succeeded."""
        return {
            name: measurement["seconds"]
            for name, measurement in self.measurements.items()
            if "error" not in measurement
        }

    @property
    def speedups(self) -> dict[str, float]:
        """Each peer's time divided by paimon-sync's. Empty unless the result was verified."""
        durations = {} if self.failures else self.durations
        return {
            name: seconds / durations[PAIMON_SYNC]
            for name, seconds in durations.items()
            if name not in (PAIMON_SYNC, BASELINE, *INTERFACES)
        }


class TargetCheck(NamedTuple):
    """A formatted measurement, with its target if it has one."""

    actual: str
    target: str | None = None
    is_met: bool = True

    def __str__(self) -> str:
        outcome = "met" if self.is_met else "MISSED"
        return f"{self.actual} (target {self.target}: {outcome})" if self.target else self.actual


def check_targets(
    result: WorkloadResult, results: Sequence[WorkloadResult]
) -> Iterator[TargetCheck]:
    """Yield the speedup, memory and growth checks of `result`, which is one of `results`."""
    if result.failures:
        return
    workload = result.workload
    for peer, speedup in result.speedups.items():
        target = workload.target_speedups.get(peer)
        is_met = speedup >= (target or 0)
        yield TargetCheck(format_speedup(peer, speedup), f"{target:g}x" if target else None, is_met)
    measurement = result.measurements[PAIMON_SYNC]
    if max_peak_mb := workload.max_peak_mb:
        peak_mb = measurement["peak_mb"]
        yield TargetCheck(f"{peak_mb} MB", f"under {max_peak_mb}", peak_mb < max_peak_mb)
    for metric, limit in workload.limits.items():
        value = measurement[metric]
        yield TargetCheck(format_metric(metric, value), f"at most {limit:g}", value <= limit)
    for metric, growth in compute_growth(result, results).items():
        actual = format_growth(metric, growth)
        if max_growth := workload.max_growth.get(metric):
            yield TargetCheck(actual, f"under {max_growth:g}x", growth < max_growth)
        else:
            yield TargetCheck(actual)


def compute_growth(result: WorkloadResult, results: Sequence[WorkloadResult]) -> dict[str, float]:
    """Return each metric's ratio to that of the base workload, if `results` has that."""
    return {
        metric: result.measurements[PAIMON_SYNC][metric] / base.measurements[PAIMON_SYNC][metric]
        for base in results
        if base.workload.name == result.workload.base_workload and not base.failures
        for metric in _GROWTH_LABELS
    }


def format_speedup(peer: str, speedup: float) -> str:
    return f"{speedup:.2f}x {peer}"


def format_growth(metric: str, growth: float) -> str:
    return f"{_GROWTH_LABELS[metric]} grows {growth:.2f}x"


def format_metric(metric: str, value: float) -> str:
    return f"{value:.2f} {metric.replace('_', ' ')}"


def format_milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1000:,.{0 if seconds >= 0.01 else 1 if seconds >= 0.001 else 2}f}"
