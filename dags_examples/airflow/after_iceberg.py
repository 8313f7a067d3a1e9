"""Start a job that reads `shop.payments` as Iceberg only once it would see every row."""

from datetime import timedelta

from airflow.sdk import DAG, task

from airflow_paimon.sensors import PaimonIcebergSensor

with DAG("after_iceberg", schedule="@daily", tags=["paimon"]) as dag:
    visible = PaimonIcebergSensor(
        task_id="wait_for_iceberg",
        table="shop.payments",
        deferrable=True,
        timeout=timedelta(hours=2),
    )

    @task
    def report(facts):
        print(f"Trino or Snowflake can now read snapshot {facts['snapshot']}")

    report(visible.output)
