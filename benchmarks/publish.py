"""Print saved results as Markdown tables without their targets, and write an SVG chart."""

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from html import escape
from itertools import starmap
from pathlib import Path
from typing import Any

from benchmarks.targets import (
    WorkloadResult,
    compute_growth,
    format_growth,
    format_metric,
    format_milliseconds,
    format_speedup,
)
from benchmarks.workloads import WORKLOAD_GROUPS, select_workloads
from benchmarks.workloads.workload import BASELINE, INTERFACES, PAIMON_SYNC, PEERS, RUST

_OTHER_COLUMNS = (*INTERFACES, *PEERS, BASELINE)
_ROW_HEIGHT = 22
_AXIS_X = 500
_PIXELS_PER_DOUBLING = 48
_CHART_WIDTH = 900


def render_markdown(setup: dict[str, Any], results: Sequence[WorkloadResult]) -> Iterator[str]:
    """Yield the lines of one table per workload group, without its empty columns."""
    yield "; ".join(f"{name} {value}" for name, value in setup.items()) + ". Times are in ms."
    for group in WORKLOAD_GROUPS:
        if not (group_results := [result for result in results if result.workload.group == group]):
            continue
        rows = [_format_row(result, results) for result in group_results]
        headers = [header for header in rows[0] if any(row[header] for row in rows)]
        body = ([row[header] for header in headers] for row in rows)
        yield f"\n### {group}\n"
        for cells in (headers, ["---"] * len(headers), *body):
            yield f"| {' | '.join(cells)} |"


def _format_row(result: WorkloadResult, results: Sequence[WorkloadResult]) -> dict[str, str]:
    measurement = result.measurements[PAIMON_SYNC]
    growth = compute_growth(result, results)
    other_metrics = (name for name in result.workload.limits if name != "seconds")
    return {
        "Workload": result.workload.description,
        PAIMON_SYNC: format_milliseconds(measurement["seconds"]),
        "with cached metadata": format_milliseconds(measurement.get("cached")),
        **{name: format_milliseconds(result.durations.get(name)) for name in _OTHER_COLUMNS},
        "Speedup": "; ".join(starmap(format_speedup, result.speedups.items())),
        "Our peak MB": str(measurement["peak_mb"]),
        "Growth": "; ".join(starmap(format_growth, growth.items())),
        "Other": "; ".join(format_metric(name, measurement[name]) for name in other_metrics),
    }


def render_svg(results: Sequence[WorkloadResult]) -> Iterator[str]:
    """Yield a logarithmic bar chart: speedups above 1 extend right, and the others left."""
    bars = [
        (result.workload.description, result.speedups[RUST])
        for result in results
        if RUST in result.speedups
    ]
    height = _ROW_HEIGHT * (len(bars) + 2)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_CHART_WIDTH} {height}" role="img"'
        ' font-family="sans-serif" font-size="12">'
    )
    title = f"How many times faster than {RUST} (logarithmic)"
    yield f'<title>{title}</title><rect width="100%" height="100%" fill="white"/>'
    yield f'<text x="8" y="18" font-weight="bold">{title}</text>'
    logarithms = [math.log2(speedup) for _, speedup in bars]
    scale = min(_PIXELS_PER_DOUBLING, 330 / max([*logarithms, 1]), -100 / min([*logarithms, -1]))
    for index, (description, speedup) in enumerate(bars):
        y = _ROW_HEIGHT * index + 32
        length = math.log2(speedup) * scale
        color = "#1b7f5c" if speedup >= 1 else "#c4452d"
        yield f'<text x="8" y="{y + 12}">{escape(description)}</text>'
        yield (
            f'<rect x="{_AXIS_X + min(length, 0):.0f}" y="{y}" width="{abs(length):.0f}"'
            f' height="16" fill="{color}"/>'
        )
        yield f'<text x="{_AXIS_X + max(length, 0) + 6:.0f}" y="{y + 12}">{speedup:.2f}x</text>'
    yield f'<path d="M{_AXIS_X} 28V{height - 10}" stroke="#555"/></svg>'


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="from --json; later results override")
    parser.add_argument("--svg", type=Path, help="output path of the chart")
    parser.add_argument("--chart", nargs="+", default=["read", "s3", "job"], metavar="GROUP")
    arguments = parser.parse_args()
    runs = [json.loads(file.read_text()) for file in arguments.files]
    setup = runs[0]["setup"]
    for file, run in zip(arguments.files, runs, strict=True):
        if run["setup"] != setup:
            parser.error(f"{file} has the setup {run['setup']}, expected {setup}")
    results_by_name = {
        document["name"]: WorkloadResult.from_dict(document)
        for run in runs
        for document in run["results"]
    }
    if failed_names := [name for name, result in results_by_name.items() if result.failures]:
        parser.error(f"these workloads failed or differed from a peer: {', '.join(failed_names)}")

    def select_results(names: Sequence[str]) -> list[WorkloadResult]:
        return [
            results_by_name[workload.name]
            for workload in select_workloads(names)
            if workload.name in results_by_name
        ]

    print(*render_markdown(setup, select_results([*WORKLOAD_GROUPS])), sep="\n")
    if arguments.svg:
        arguments.svg.write_text("\n".join(render_svg(select_results(arguments.chart))) + "\n")


if __name__ == "__main__":
    main()
