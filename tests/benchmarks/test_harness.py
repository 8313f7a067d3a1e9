"""The benchmark harness runs, and reports no speedup for an incorrect result."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pyarrow as pa
import pytest

from benchmarks import comparison
from benchmarks.__main__ import main
from benchmarks.digest import RowDigest, find_differences
from benchmarks.environment import REPOSITORY_ROOT
from benchmarks.measure import import_implementation
from benchmarks.pipeline.deployment import Deployment
from benchmarks.targets import WorkloadResult, check_targets
from benchmarks.workloads import (
    INTERFACE_GROUP,
    PIPELINE_GROUP,
    VERIFY_GROUP,
    WORKLOAD_GROUPS,
    select_workloads,
)
from benchmarks.workloads.workload import BASELINE, PAIMON_SYNC, RUST, Workload


def run_benchmarks(directory, *arguments):
    options = ["--scale", "0.001", "--rounds", "1", "--cache", directory]
    options += ["--json", directory / "results.json"]
    return main([*map(str, options), *map(str, arguments)])


def publish_results(directory):
    command = [sys.executable, "-m", "benchmarks.publish", directory / "results.json"]
    command += ["--svg", directory / "chart.svg"]
    return subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)


def test_run_with_equal_results_prints_target_and_publishes_only_speedup(tmp_path, capsys):
    assert run_benchmarks(tmp_path, "--only", "pk_merge") == 0
    measurements = json.loads((tmp_path / "results.json").read_text())["results"][0]["figures"]
    speedup = f"{measurements[RUST]['seconds'] / measurements[PAIMON_SYNC]['seconds']:.2f}x"
    assert f"{speedup} {RUST} (target 2x: " in capsys.readouterr().out
    published = publish_results(tmp_path).stdout
    assert f"| {speedup} {RUST} |" in published
    assert "target" not in published
    assert speedup in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


def test_run_with_different_results_fails_and_cannot_be_published(tmp_path, capsys, monkeypatch):
    original_measure = comparison._measure_in_subprocess

    def measure_with_different_seeds(environment, workload, implementation, **options):
        environment.seed = 1 if implementation == RUST else 7
        return original_measure(environment, workload, implementation, **options)

    monkeypatch.setattr(comparison, "_measure_in_subprocess", measure_with_different_seeds)
    assert run_benchmarks(tmp_path, "--only", "deletes") == 1
    output = capsys.readouterr().out
    assert f"differs from {RUST}" in output
    assert f"x {RUST}" not in output
    assert "differed from a peer: deletes" in publish_results(tmp_path).stderr


def test_workload_action_has_method_in_each_implementation_that_runs_it():
    groups = WORKLOAD_GROUPS.keys() - {INTERFACE_GROUP, PIPELINE_GROUP, VERIFY_GROUP}
    for workload in select_workloads([*groups]):
        for name in (PAIMON_SYNC, *workload.peers, *[BASELINE] * workload.has_baseline):
            assert hasattr(import_implementation(name), f"prepare_{workload.action}")
        reference_action = workload.reference_action or workload.action
        assert hasattr(import_implementation(RUST), f"prepare_{reference_action}")


@pytest.mark.parametrize(
    "values",
    [[1, 2, 3], [0.5, 1.5, 2.5], ["ab", "ac", None], [[1], [1, 2], []], [{"a": 1}, {}, {}]],
)
def test_digest_ignores_order_and_batching_but_detects_value_on_wrong_row(values):
    def compute_checksums(ids, values):
        batches = pa.table({"id": ids, "v": values}).to_batches(2)
        return RowDigest(None).add_batches(batches).checksums

    expected = compute_checksums([1, 2, 3], values)
    assert not find_differences(compute_checksums([3, 2, 1], values[::-1]), expected)
    assert find_differences(compute_checksums([2, 1, 3], values), expected)


def test_check_targets_with_base_workload_reports_memory_and_growth():
    def build_result(name, seconds, peak_mb, **targets):
        measurements = {PAIMON_SYNC: {"seconds": seconds, "peak_mb": peak_mb}}
        return WorkloadResult(Workload(name, "", "", **targets), measurements)

    limits = {"max_peak_mb": 600, "max_growth": {"seconds": 2, "peak_mb": 1.25}}
    large = build_result("large", 1.5, 650, base_workload="small", **limits)
    assert [*map(str, check_targets(large, [build_result("small", 1, 500), large]))] == [
        "650 MB (target under 600: MISSED)",
        "time grows 1.50x (target under 2x: met)",
        "memory grows 1.30x (target under 1.25x: MISSED)",
    ]


# The harness exits if a server is not installed, where these fixtures skip the test.
@pytest.mark.usefixtures("clickhouse", "minio")
def test_pipeline_round_counts_requests_and_detects_different_rows(tmp_path, capsys, monkeypatch):
    compare_tables = Deployment.find_differences

    def truncate_and_compare(deployment):
        assert compare_tables(deployment) == []
        deployment._client.command("TRUNCATE TABLE mirror.t0001")
        return compare_tables(deployment)

    monkeypatch.setattr(Deployment, "find_differences", truncate_and_compare)
    assert run_benchmarks(tmp_path, "--only", "round") == 1
    assert f"differs from {RUST}'s in: t0001\n" in capsys.readouterr().out
    measurements = json.loads((tmp_path / "results.json").read_text())["results"][0]["figures"]
    counts = [measurements[PAIMON_SYNC][name] for name in ("reads_per_table", "writes", "listings")]
    assert counts == [18, 2, 1]
