"""A round as a task, and a task that does nothing. Each writes its duration to BENCH_DURATION."""

import time
from os import environ
from pathlib import Path

from airflow.sdk import DAG, BaseOperator

from airflow_paimon.destinations import ToClickHouse
from airflow_paimon.operators import PaimonPipelineOperator


class NoOpOperator(BaseOperator):
    """Unlike an EmptyOperator, Airflow runs it."""

    def execute(self, context):
        pass


def write_duration(_):
    """Airflow has stored the task's events by now, and the operator has acknowledged them."""
    Path(environ["BENCH_DURATION"]).write_text(str(time.monotonic() - start_times[0]))


start_times = []
timers = {
    "pre_execute": lambda _: start_times.append(time.monotonic()),
    "on_success_callback": write_duration,
}
with DAG("round"):
    PaimonPipelineOperator(
        task_id="mirror",
        tables=environ["BENCH_TABLES"],
        stream=environ["BENCH_STREAM"],
        consumer_id=environ["BENCH_STREAM"],
        destination=ToClickHouse(environ["BENCH_DESTINATION"]),
        **timers,
    )

with DAG("no_op"):
    NoOpOperator(task_id="no_op", **timers)
