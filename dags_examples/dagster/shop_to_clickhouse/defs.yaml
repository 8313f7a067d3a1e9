type: dagster_paimon.PaimonSyncComponent
attributes:
  warehouse: "{{ env.PAIMON_WAREHOUSE }}"
  store: "{{ env.PAIMON_SYNC_STORE }}"
  tables: shop.*
  stream: shop-to-clickhouse
  consumer_id: shop-to-clickhouse
  default_status: RUNNING
  sink:
    type: clickhouse
    url: "{{ env.CLICKHOUSE_URL }}"
