"""Summarise each partition of one Paimon table into another, as its commits arrive."""

import dagster as dg
import pyarrow as pa

import dagster_paimon as dp

paimon = dp.PaimonResource(warehouse=dg.EnvVar("PAIMON_WAREHOUSE"))
days = dg.DynamicPartitionsDefinition(name="days")
tables = dp.build_paimon_table_specs("shop.page_views", partitions_def=days, io_manager_key="lake")


@dg.asset(
    key=["reports", "daily_views"],
    ins={"views": dg.AssetIn(["shop", "page_views"], metadata={"columns": ["day", "path"]})},
    partitions_def=days,
    io_manager_key="lake",
    automation_condition=dg.AutomationCondition.eager(),
)
def daily_views(views: pa.Table) -> pa.Table:
    return views.group_by(["day", "path"]).aggregate([([], "count_all")])


defs = dg.Definitions(
    assets=[*tables, daily_views],
    sensors=[dp.build_paimon_snapshot_sensor(tables)],
    resources={"paimon": paimon, "lake": dp.PaimonIOManager(paimon=paimon)},
)
