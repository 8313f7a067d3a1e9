"""The destinations' stored form, and the generic one."""

import json
from datetime import timedelta
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from airflow_paimon.destinations import (
    ToClickHouse,
    ToDuckDB,
    ToPaimon,
    ToParquet,
    ToPostgres,
    ToSink,
    restore_destination,
)
from airflow_paimon.hooks import PaimonHook
from airflow_paimon.operators import PaimonSyncOperator
from paimon_sync.errors import InvalidArgument
from tests.airflow_provider.support import count_java_rows, run_operator


@pytest.mark.parametrize(
    ("destination", "description"),
    [
        (ToClickHouse(order_by=["day"]), "ClickHouse shop.orders (clickhouse_default)"),
        (ToClickHouse("a_{database}.b", clickhouse_conn_id="c"), "ClickHouse a_shop.b (c)"),
        (ToParquet("s3://lake/{table}", storage_conn_id="c"), "Parquet s3://lake/orders"),
        (ToPaimon("copy.{table}", paimon_conn_id="c"), "Paimon copy.orders (c)"),
        (ToPostgres(keep_history=True), "PostgreSQL shop.orders (postgres_default)"),
        (ToDuckDB("/data/{database}.duckdb", "t"), "DuckDB t (/data/shop.duckdb)"),
        (ToSink("queue:q", conn_id="c"), "ToSink(spec='queue:q', conn_id='c', options={})"),
    ],
)
def test_stored_destination_is_restored(destination, description):
    restored = restore_destination(json.loads(json.dumps(destination.to_dict())))
    assert (vars(restored), restored.describe("shop.orders")) == (vars(destination), description)


def test_duration_and_path_are_stored_as_json(tmp_path):
    stored = ToPaimon("a.b", compaction_interval=timedelta(minutes=2)).to_dict()
    assert restore_destination(stored).options == {"compaction_interval": 120}
    assert restore_destination(ToParquet(tmp_path).to_dict()).location == str(tmp_path)


class CustomDestination(ToParquet):
    pass


@pytest.mark.parametrize(
    "destination",
    [
        ToSink("postgresql://me:hunter2@db/mart"),
        ToSink({"type": "queue", "api_key": "hunter2"}),
        ToParquet("/data", hook=object()),
        CustomDestination("/data"),
    ],
)
def test_secret_or_code_is_described_but_not_stored(destination):
    stored = destination.to_dict()
    assert restore_destination(stored) is None
    assert stored["description"].startswith(type(destination).__name__)
    assert not any(text in json.dumps(stored) for text in ("hunter2", " at 0x"))


def test_to_sink_adds_keys_of_connection(warehouse, tmp_path, monkeypatch):
    connection = {"conn_type": "generic", "extra": {"compression": "gzip"}}
    monkeypatch.setenv("AIRFLOW_CONN_ARCHIVE", json.dumps(connection))
    views = warehouse.page_views.advance()
    destination = ToSink(
        {"type": "parquet", "location": f"{tmp_path}/{{table}}"}, conn_id="archive"
    )
    run_operator(PaimonSyncOperator, table="shop.page_views", stream="s", destination=destination)
    (file,) = (tmp_path / "page_views").glob("[!_.]*/*.parquet")
    metadata = pq.read_metadata(file)
    assert metadata.num_rows == count_java_rows(views)
    assert metadata.row_group(0).column(0).compression == "GZIP"


@pytest.mark.parametrize(
    ("destination", "expected"),
    [
        (ToClickHouse("{table}", clickhouse_conn_id="server"), (None, "orders.v2")),
        (ToDuckDB("mart.duckdb", "{table}"), (None, "orders.v2")),
        (ToDuckDB("mart.duckdb", "{database}.{table}"), ("eu.shop", "orders.v2")),
        (ToPaimon("{database}.{table}"), ("eu.shop", "orders.v2")),
    ],
)
def test_placeholder_with_dot_stays_one_name(destination, expected, warehouse, monkeypatch):
    connection = {"conn_type": "clickhouse", "host": "127.0.0.1", "port": 1}
    monkeypatch.setenv("AIRFLOW_CONN_SERVER", json.dumps(connection))
    with destination.open(PaimonHook(), SimpleNamespace(name="`eu.shop`.orders.v2")) as sink:
        assert sink.describe_destination()[:2] == expected


def test_unknown_placeholder_is_rejected():
    with pytest.raises(InvalidArgument, match="Unknown placeholder 'table_name'"):
        ToDuckDB("{table_name}.duckdb").open(None, SimpleNamespace(name="shop.orders"))
