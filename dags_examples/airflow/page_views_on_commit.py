"""Load `shop.page_views` into ClickHouse soon after each commit, and never while it is idle."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_paimon.assets import paimon_asset
from airflow_paimon.operators import PaimonToClickHouseOperator

page_views = paimon_asset(
    "shop.page_views", stream="views-to-clickhouse", min_interval=timedelta(seconds=30)
)

with DAG("page_views_on_commit", schedule=[page_views], max_active_runs=1, tags=["paimon"]) as dag:
    PaimonToClickHouseOperator(
        task_id="load",
        table="shop.page_views",
        stream="views-to-clickhouse",
        consumer_id="views-to-clickhouse",
        retries=3,
    )
