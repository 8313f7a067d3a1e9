"""The job in BENCH_JOB, as a Dagster run, which writes its duration to BENCH_DURATION."""

import json
import sys
import time
from os import environ
from pathlib import Path

import dagster as dg

from dagster_paimon import PaimonResource, build_paimon_sync_asset, build_paimon_values_checks

job = json.loads(environ["BENCH_JOB"])
asset = build_paimon_sync_asset(
    table=job["table"], stream="bench", sink=job["sink"], where=job["where"]
)
definitions = dg.Definitions(
    assets=[asset],
    asset_checks=build_paimon_values_checks([asset]),
    resources={"paimon": PaimonResource(warehouse=job["warehouse"], store=job["store"])},
    jobs=[
        dg.define_asset_job("load", dg.AssetSelection.assets(asset).without_checks()),
        dg.define_asset_job("verify", dg.AssetSelection.all_asset_checks()),
    ],
)
dagster_job = definitions.resolve_job_def(sys.argv[1])
with dg.DagsterInstance.get() as instance:
    start_time = time.monotonic()
    result = dagster_job.execute_in_process(instance=instance)
    Path(environ["BENCH_DURATION"]).write_text(str(time.monotonic() - start_time))
if not all(evaluation.passed for evaluation in result.get_asset_check_evaluations()):
    sys.exit("The destination differs from the table")
