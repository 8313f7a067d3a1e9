"""The definition of a workload, and the names of the implementations that run it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

PAIMON_SYNC = "paimon-sync"
BASELINE = "floor"
CLI, AIRFLOW, DAGSTER = INTERFACES = ("cli", "airflow", "dagster")
"""The interfaces other than the library, which is `PAIMON_SYNC`."""
RUST, PYPAIMON, CLICKHOUSE, DAFT = PEERS = ("pypaimon-rust", "pypaimon", "clickhouse", "daft")

# The key of each `Workload` field in the file that --json writes.
_JSON_KEYS = {
    "name": "name",
    "description": "about",
    "table": "table",
    "action": "action",
    "arguments": "arguments",
    "target_speedups": "targets",
    "peers": "peers",
    "has_baseline": "floor",
    "reference_action": "witness",
    "compared_columns": "compared",
    "server": "server",
    "is_cold_start": "new_process",
    "is_single_round": "once",
    "max_peak_mb": "most_mb",
    "base_workload": "smaller",
    "max_growth": "most_growth",
    "limits": "limits",
    "group": "group",
}


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    table: str
    action: str = "scan"
    """Selects each implementation's method `prepare_<action>`, which receives `arguments`.

    In the pipeline group it selects the method `run_<action>` of `PipelineScenario`.
    """
    arguments: Mapping[str, Any] = field(default_factory=dict)
    target_speedups: Mapping[str, float] = field(default_factory=dict)
    """The minimum speedup over each peer."""
    peers: Sequence[str] = (RUST, PYPAIMON)
    has_baseline: bool = False
    reference_action: str | None = None
    """If no peer implements `action`: the pypaimon-rust action that gives the expected result."""
    compared_columns: Sequence[str] | None = None
    """The columns whose checksums must be equal. None means all columns."""
    server: str | None = None
    is_cold_start: bool = False
    """Whether the time includes the start of the Python process."""
    is_single_round: bool = False
    max_peak_mb: int | None = None
    base_workload: str | None = None
    """The name of the same workload on a tenth of the rows."""
    max_growth: Mapping[str, float] = field(default_factory=dict)
    """The maximum ratio of `seconds` or `peak_mb` to that of `base_workload`."""
    limits: Mapping[str, float] = field(default_factory=dict)
    """The maximum of each of these entries of paimon-sync's measurement."""
    group: str = ""
    """The key in `WORKLOAD_GROUPS`, which `select_workloads` sets."""

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Workload:
        return cls(**{name: document[key] for name, key in _JSON_KEYS.items()})

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _JSON_KEYS.items()}
