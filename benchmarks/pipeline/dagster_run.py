"""One run of a component's sync job, defined by the configuration file of `paimon-sync run`.

The argument is that file. The run's duration is written to BENCH_DURATION.
"""

import json
import sys
import time
from os import environ
from pathlib import Path

import dagster as dg
from dagster.components.core.component_tree import ComponentTree

from dagster_paimon import PaimonSyncComponent

config = json.loads(Path(sys.argv[1]).read_text())
(stream,) = config["streams"]
component = PaimonSyncComponent(
    warehouse=config["catalog"].pop("warehouse"),
    options=config["catalog"],
    store=config["store"],
    tables=stream["table"],
    stream=stream["name"],
    consumer_id=stream["consumer_id"],
    sink=stream["sink"],
)
definitions = component.build_defs(ComponentTree.for_test().load_context)
job = definitions.resolve_job_def(f"{stream['name']}_sync")
with dg.DagsterInstance.get() as instance:
    start_time = time.monotonic()
    job.execute_in_process(instance=instance)
    Path(environ["BENCH_DURATION"]).write_text(str(time.monotonic() - start_time))
