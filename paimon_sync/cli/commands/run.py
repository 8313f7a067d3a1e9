"""The `run` command: sync the selected streams once, as under cron, or continuously."""

import signal
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from paimon_sync.cli.options import (
    LimitFlags,
    QuietOption,
    SelectionFlags,
    SinkOption,
    StreamFlags,
    define_option,
)
from paimon_sync.cli.output.console import CliOutput
from paimon_sync.cli.process import pause_gc
from paimon_sync.config.allocator import disable_huge_pages
from paimon_sync.config.signals import catch_stop_signals
from paimon_sync.config.values import parse_count, parse_seconds


def run_streams(
    output: CliOutput,
    selection: SelectionFlags,
    stream_flags: StreamFlags,
    limits: LimitFlags,
    sink_url: SinkOption = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep delivering until stopped.")
    ] = False,
    interval: Annotated[
        str, define_option("--interval", "TIME", "The poll interval of --follow. Default: 10 s.")
    ] = "10 s",
    time_limit: Annotated[
        str | None,
        define_option("--time-limit", "TIME", "Start no batch after this long, as '15 min'."),
    ] = None,
    max_batches: Annotated[
        str | None,
        define_option("--max-batches", "N", "Maximum batches per stream in one iteration."),
    ] = None,
    quiet: QuietOption = False,
) -> None:
    """Deliver each stream's unread snapshots to its sink.

    Streams run concurrently, and one that fails or hangs does not delay the others. SIGTERM or
    Ctrl-C stops after the current batches.
    """
    disable_huge_pages()
    output.is_quiet = quiet
    output.is_log = follow or not sys.stdout.isatty()
    with pause_gc():
        from paimon_sync.cli.output.run_report import RunReporter
        from paimon_sync.cli.stream_selector import StreamSelector
        from paimon_sync.pipeline.scheduler import RunOptions

    interval_seconds = parse_seconds("--interval", interval)
    options = RunOptions(
        interval=interval_seconds if follow else None,
        time_limit=None if time_limit is None else parse_seconds("--time-limit", time_limit),
        max_batches=None if max_batches is None else parse_count("--max-batches", max_batches),
    )
    selector = StreamSelector(selection, output, stream_flags.to_dict(), sink_url, asdict(limits))
    with (
        catch_stop_signals(signal.SIGTERM, signal.SIGINT) as is_interrupted,
        RunReporter(output, is_following=follow) as reporter,
    ):
        pipeline = selector.create_pipeline()
        pipeline._run_streams(options._replace(should_stop=is_interrupted), reporter)
