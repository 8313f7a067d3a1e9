"""The benchmark workloads by group, and their performance targets."""

from collections.abc import Sequence
from dataclasses import replace

from benchmarks.workloads import deployments, growth, reads, shapes
from benchmarks.workloads.workload import Workload

INTERFACE_GROUP = "interface"
PIPELINE_GROUP = "pipeline"
VERIFY_GROUP = "verify"
WORKLOAD_GROUPS = {
    "read": reads.READ_WORKLOADS,
    "s3": [*reads.S3_WORKLOADS, *shapes.S3_STREAMING_WORKLOADS],
    "job": reads.JOB_WORKLOADS,
    "growth": growth.GROWTH_WORKLOADS,
    "wide": shapes.WIDE_WORKLOADS,
    INTERFACE_GROUP: deployments.INTERFACE_WORKLOADS,
    PIPELINE_GROUP: deployments.PIPELINE_WORKLOADS,
    VERIFY_GROUP: deployments.VERIFY_WORKLOADS,
}


def select_workloads(names: Sequence[str]) -> list[Workload]:
    """Return the workloads that `names` select by name or group, with their base workloads."""
    workloads = [
        replace(workload, group=group)
        for group, group_workloads in WORKLOAD_GROUPS.items()
        for workload in group_workloads
    ]
    if unknown_names := {*names} - {*WORKLOAD_GROUPS} - {workload.name for workload in workloads}:
        raise SystemExit(
            f"Unknown group or workload: {', '.join(sorted(unknown_names))}. "
            "Run `python -m benchmarks --list` for the valid names."
        )
    selected_names = {
        *names,
        *(workload.base_workload for workload in workloads if workload.name in names),
    }
    return [workload for workload in workloads if selected_names & {workload.group, workload.name}]
