"""Which streams a command selects in a store that two warehouses share, and how it names them."""

import shutil

import pytest

from tests.cli.support import run_cli

DELETE = ("delete", "--name", "log", "--reason", "test", "--yes")


@pytest.fixture
def staging(shop, tmp_path):
    """A copy of the warehouse. In the default store, both have the stream `log` of shop.orders."""
    warehouse = shutil.copytree(shop.warehouse, tmp_path / "staging")
    for index, location in enumerate((shop.warehouse, warehouse)):
        flags = ("--warehouse", location, "--name", "log", "--sink", f"parquet:out{index}")
        assert run_cli("run", "shop.orders", *flags).exit_code == 0
    return warehouse


def list_stream_locations():
    return [status["location"] for status in run_cli("status", "--json").records]


def test_delete_with_failing_config_item_does_not_select_from_store(shop, staging):
    shop.config.write_text("catalog: {warehouse: lake}\nstreams: [{name: log, table: 'shpo.*'}]")

    result = shop.run_cli(*DELETE)

    assert result.exit_code == 1
    assert "There is no database 'shpo'" in result.stderr
    assert len(list_stream_locations()) == 2


@pytest.mark.parametrize(("table", "is_dropped"), [("shop.orders", False), ("shop.*", True)])
def test_delete_by_table_name_keeps_stream_of_other_warehouse(shop, staging, table, is_dropped):
    if is_dropped:
        shutil.rmtree(staging / "shop.db/orders")

    assert run_cli(*DELETE, table, "--warehouse", staging).exit_code == 0
    repeated = run_cli(*DELETE, table, "--warehouse", staging)

    assert repeated.exit_code == 1
    assert "has no stream that matches" in repeated.stderr
    assert list_stream_locations() == [str(shop.orders.path)]


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((*DELETE, ""), "TABLE"),
        ((*DELETE, "--branch", ""), "--branch"),
        ((*DELETE, "--config", ""), "--config"),
        ((*DELETE, "--warehouse", " "), "--warehouse"),
        (("status", "--name", ""), "--name"),
        (("run", "--sink", ""), "--sink"),
        (("read", "table", "--output", ""), "--output"),
    ],
)
def test_empty_argument_is_rejected(arguments, name):
    result = run_cli(*arguments, "--json")

    assert result.exit_code == 2
    assert name in result.errors[0]["message"]
    assert "it is empty" in result.errors[0]["message"]


def test_empty_config_variable_is_unset(monkeypatch):
    monkeypatch.setenv("PAIMON_SYNC_CONFIG", "")

    assert run_cli("status", "--json").records == []


def test_plan_status_and_history_distinguish_tables_of_equal_name(shop, staging):
    locations = [str(shop.orders.path), str(staging / "shop.db/orders")]

    plans = run_cli("pause", "--name", "log", "--reason", "test", "--yes").stdout
    status = run_cli("status").stdout
    history = run_cli("history").stdout
    events = run_cli("history", "--json").records

    for location in locations:
        assert f"log shop.orders at {location}\n" in plans
        assert f"log {location}\nPaused by" in status
        assert location in history
    assert {(event["location"], event["branch"]) for event in events} == {
        (location, "main") for location in locations
    }
