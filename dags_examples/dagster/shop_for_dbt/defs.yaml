type: dagster_paimon.PaimonSyncComponent
attributes:
  warehouse: "{{ env.PAIMON_WAREHOUSE }}"
  store: "{{ env.PAIMON_SYNC_STORE }}"
  tables: shop.*
  stream: shop-for-dbt
  consumer_id: shop-for-dbt
  default_status: RUNNING
  values_schedule: "0 3 * * *"
  sink:
    type: clickhouse
    url: "{{ env.CLICKHOUSE_URL }}"
  table_key_prefix: paimon
  translation:
    key: "{{ destination.database or database }}/{{ destination.relation or table }}"
