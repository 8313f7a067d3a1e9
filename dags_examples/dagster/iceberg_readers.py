"""Start a Trino or Snowflake job only once Iceberg readers see the table's commits."""

import dagster as dg

import dagster_paimon as dp

[orders] = dp.build_paimon_table_specs("shop.orders")


@dg.asset(deps=[orders])
def revenue_report(context):
    context.log.info("Query the table through its Iceberg metadata here.")


defs = dg.Definitions(
    assets=[orders, revenue_report],
    asset_checks=[dp.build_paimon_iceberg_check(orders, timeout="20 min")],
    jobs=[
        dg.define_asset_job(
            "report",
            dg.AssetSelection.assets(revenue_report)
            | dg.AssetSelection.checks_for_assets(orders.key),
        )
    ],
    resources={"paimon": dp.PaimonResource(warehouse=dg.EnvVar("PAIMON_WAREHOUSE"))},
)
