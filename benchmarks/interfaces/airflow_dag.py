"""The job in BENCH_JOB, as Airflow tasks. Each writes its own duration to BENCH_DURATION."""

import json
import time
from os import environ
from pathlib import Path

from airflow.sdk import DAG

from airflow_paimon.destinations import ToSink
from airflow_paimon.operators import PaimonSyncOperator, PaimonVerifyOperator

job = json.loads(environ["BENCH_JOB"])
start_times = []


def write_duration(*_):
    Path(environ["BENCH_DURATION"]).write_text(str(time.monotonic() - start_times[0]))


arguments = {
    "table": job["table"],
    "stream": "bench",
    "destination": ToSink(job["sink"]),
    "pre_execute": lambda _: start_times.append(time.monotonic()),
    "post_execute": write_duration,
}
with DAG("bench"):
    PaimonSyncOperator(task_id="load", where=job["where"], **arguments)
    PaimonVerifyOperator(task_id="verify", **arguments)
