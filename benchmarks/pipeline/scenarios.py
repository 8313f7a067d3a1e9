"""The pipeline workloads' procedures. Each is the method `run_<action>`."""

import random
import statistics
import time

from benchmarks.environment import BenchmarkEnvironment
from benchmarks.pipeline.database import DatabaseSpec
from benchmarks.pipeline.deployment import Deployment
from benchmarks.processes import ProcessFailed, select_fastest
from benchmarks.targets import Measurement, WorkloadResult
from benchmarks.workloads.workload import PAIMON_SYNC, RUST, Workload

COMMITS_PER_ROUND = 3
_LATENCY_COMMITS_PER_SECOND = 10
_LARGE_TABLE_ROWS = 2_000_000


def run_pipeline_workload(
    environment: BenchmarkEnvironment, workload: Workload, rounds: int
) -> WorkloadResult:
    """Run `workload`, and compare the rows in ClickHouse with those of the peer."""
    return PipelineScenario(environment, workload, rounds).run_workload()


class PipelineScenario:
    """`--scale` multiplies the table count, or for first loads the size of each table."""

    def __init__(self, environment: BenchmarkEnvironment, workload: Workload, rounds: int) -> None:
        self._environment = environment
        self._workload = workload
        self._rounds = rounds
        self._seed = environment.seed + workload.arguments.get("seed_offset", 0)
        base_count = max(round(100 * environment.scale), 2)
        self._table_count = base_count * workload.arguments.get("table_factor", 1)

    def run_workload(self) -> WorkloadResult:
        action = self._workload.action
        is_remote = action not in ("first_loads", "soak")
        spec = self._build_spec()
        with Deployment(self._environment, spec, self._seed, is_remote=is_remote) as deployment:
            try:
                measurements = getattr(self, f"run_{action}")(deployment, spec)
                return WorkloadResult(self._workload, measurements, deployment.find_differences())
            except ProcessFailed as error:
                measurements = {PAIMON_SYNC: {"error": str(error)}}
                return WorkloadResult(self._workload, measurements, [str(error)])

    def run_round(self, deployment: Deployment, spec: DatabaseSpec) -> dict[str, Measurement]:
        deployment.source.publish_commits(1)
        deployment.run_command_line()
        if has_peer := RUST in self._workload.peers:
            deployment.run_script()
        own_runs = []
        peer_runs = []
        for _ in range(self._rounds):
            deployment.source.publish_commits(COMMITS_PER_ROUND)
            own_runs.append(deployment.run_command_line())
            if has_peer:
                peer_runs.append(deployment.run_script(COMMITS_PER_ROUND))
        runs = {PAIMON_SYNC: own_runs, RUST: peer_runs}
        return {name: select_fastest(runs[name]) for name in runs if runs[name]}

    def run_follow(self, deployment: Deployment, spec: DatabaseSpec) -> dict[str, Measurement]:
        """Pause the follower while a round's commits arrive, and time it from its resumption.

        The interval exceeds a round, so no table is being polled when it is paused.
        """
        interval_seconds = max(spec.table_count / 10, 1)
        deployment.source.publish_commits(1)
        deployment.run_script()
        deployment.run_command_line()
        own_runs = []
        peer_runs = []
        snapshot_id = deployment.source.publish_commits(COMMITS_PER_ROUND)
        deployment.run_script(COMMITS_PER_ROUND)
        with deployment.start_follower(interval_seconds) as follower:
            follower.wait_for_snapshot(spec.table_count, snapshot_id)
            for _ in range(self._rounds):
                # Each table's next poll is scheduled just after its batch is reported.
                time.sleep(interval_seconds / 10)
                follower.pause_process()
                due_time = time.monotonic() + interval_seconds
                snapshot_id = deployment.source.publish_commits(COMMITS_PER_ROUND)
                peer_runs.append(deployment.run_script(COMMITS_PER_ROUND))
                time.sleep(max(due_time - time.monotonic(), 0))
                start_time = time.monotonic()
                follower.resume_process()
                last_batch = follower.wait_for_snapshot(spec.table_count, snapshot_id)[-1]
                seconds = last_batch["timestamp"] - start_time
                own_runs.append({"seconds": seconds, "peak_mb": follower.read_memory_mb()})
        return {PAIMON_SYNC: select_fastest(own_runs), RUST: select_fastest(peer_runs)}

    def run_idle(self, deployment: Deployment, spec: DatabaseSpec) -> dict[str, Measurement]:
        for commit_count in (1, COMMITS_PER_ROUND):
            deployment.source.publish_commits(commit_count)
            deployment.run_command_line()
        runs = [deployment.run_command_line() for _ in range(self._rounds)]
        reads_per_table = max(run["reads_per_table"] for run in runs)
        return {PAIMON_SYNC: select_fastest(runs) | {"reads_per_table": reads_per_table}}

    def run_first_loads(self, deployment: Deployment, spec: DatabaseSpec) -> dict[str, Measurement]:
        deployment.source.publish_commits(spec.commit_count)
        max_memory = f"{self._workload.max_peak_mb} MB"
        return {PAIMON_SYNC: deployment.run_command_line(max_memory=max_memory)}

    def run_latency(self, deployment: Deployment, spec: DatabaseSpec) -> dict[str, Measurement]:
        """`seconds` is the median time from before a commit until its batch is reported."""
        source = deployment.source
        first_id = source.publish_commits(1)
        names = source.table_names * (spec.commit_count - first_id)
        random.Random(self._seed).shuffle(names)
        commit_times = {}
        with deployment.start_follower(1) as follower:
            follower.wait_for_snapshot(spec.table_count, first_id)
            start_time = time.monotonic()
            for index, name in enumerate(names):
                due_time = start_time + index / _LATENCY_COMMITS_PER_SECOND
                time.sleep(max(due_time - time.monotonic(), 0))
                commit_time = time.monotonic()
                commit_times[name, source.publish_commit(name)] = commit_time
            batches = follower.wait_for_snapshot(spec.table_count, spec.commit_count)
            peak_mb = follower.read_memory_mb()
        latencies = [
            min(b["timestamp"] for b in batches if b["table"] == name and b["through"] >= id_)
            - commit_time
            for (name, id_), commit_time in commit_times.items()
        ]
        median = statistics.median(latencies)
        return {PAIMON_SYNC: {"seconds": median, "max_seconds": max(latencies), "peak_mb": peak_mb}}

    def run_soak(self, deployment: Deployment, spec: DatabaseSpec) -> dict[str, Measurement]:
        """Compare the median memory of the last fifth of the batches with that of the second."""
        deployment.source.publish_commits(spec.commit_count)
        start_time = time.monotonic()
        samples = []
        with deployment.start_follower(1, start=0, max_snapshots=1) as follower:
            for _ in range(spec.table_count * spec.commit_count):
                follower.wait_for_batch()
                samples.append(follower.read_memory_mb("VmRSS"))
            peak_mb = follower.read_memory_mb()
        fifth = len(samples) // 5
        growth = statistics.median(samples[-fifth:]) / statistics.median(samples[fifth : 2 * fifth])
        seconds = time.monotonic() - start_time
        return {PAIMON_SYNC: {"seconds": seconds, "peak_mb": peak_mb, "memory_growth": growth}}

    def _build_spec(self) -> DatabaseSpec:
        match self._workload.action:
            case "first_loads":
                commit_rows = max(round(_LARGE_TABLE_ROWS * self._environment.scale) // 4, 100)
                return DatabaseSpec(20, 4, commit_rows, template_count=2, bucket_count=4)
            case "soak":
                return DatabaseSpec(self._table_count, 100, template_count=2)
            case "idle" | "latency":
                return DatabaseSpec(self._table_count, 1 + COMMITS_PER_ROUND)
        # The follower has one more round, to warm up.
        round_count = self._rounds + (self._workload.action == "follow")
        return DatabaseSpec(self._table_count, 1 + COMMITS_PER_ROUND * round_count)
