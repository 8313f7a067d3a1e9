import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import dagster as dg
import jsonschema
import pytest
import yaml

from dagster_paimon import PaimonSyncComponent, build_paimon_table_specs
from paimon_sync.errors import InvalidArgument
from tests.dagster_integration.support import (
    QUIET_RUN_CONFIG,
    count_rows,
    create_project,
    load_component,
)
from tests.docs.manual import REPOSITORY, get_example_path, snippet
from tests.sinks.plugin_support import add_import_path

EXAMPLE = "dags_examples/dagster/shop_to_clickhouse/defs.yaml"
DBT_EXAMPLE = "dags_examples/dagster/shop_for_dbt/defs.yaml"


@pytest.fixture
def shop_tables(deployment, clickhouse, monkeypatch):
    user_info = f"loader:{clickhouse.password.replace('@', '%40').replace('/', '%2F')}"
    monkeypatch.setenv("CLICKHOUSE_URL", clickhouse.url.replace("default", user_info))
    return {name: deployment.add_table(name) for name in ("orders", "page_views")}


def read_attributes(example=EXAMPLE):
    return yaml.safe_load(get_example_path(example).read_text())["attributes"]


def load_example_component(example=EXAMPLE, **attributes):
    return load_component(read_attributes(example) | attributes)


def get_parent_keys(definitions):
    graph = definitions.get_repository_def().asset_graph
    return {
        node.key.to_user_string(): [key.to_user_string() for key in node.parent_keys]
        for node in graph.asset_nodes
    }


def list_schema_errors(**attributes):
    """Validate as `dg check yaml` does."""
    validator = jsonschema.Draft202012Validator(PaimonSyncComponent.model().model_json_schema())
    return [error.message for error in validator.iter_errors(read_attributes() | attributes)]


@pytest.mark.manual(EXAMPLE)
def test_component_example_syncs_and_checks_database(
    deployment, shop_tables, clickhouse, clickhouse_database
):
    sink = read_attributes()["sink"]
    definitions = load_example_component(sink=sink | {"table": f"{clickhouse_database}.{{table}}"})
    sensor = definitions.resolve_sensor_def("shop_to_clickhouse_lag_sensor")

    [request] = deployment.evaluate_tick(sensor, definitions).run_requests
    definitions.resolve_job_def("shop_to_clickhouse_sync").execute_in_process(
        QUIET_RUN_CONFIG, instance=deployment.instance, asset_selection=request.asset_selection
    )
    checks = definitions.resolve_job_def("shop_to_clickhouse_checks").execute_in_process(
        QUIET_RUN_CONFIG
    )

    for table, name in ("orders", "orders_current"), ("page_views", "page_views"):
        rows = clickhouse.client().command(f"SELECT count() FROM {clickhouse_database}.{name}")
        assert rows == count_rows(shop_tables[table])
    assert [evaluation.passed for evaluation in checks.get_asset_check_evaluations()] == [True] * 8
    assert deployment.evaluate_tick(sensor, definitions).run_requests == []
    assert shop_tables["orders"].open()._directory.list_consumer_names() == ["shop-to-clickhouse"]


def test_component_repository_snapshot_has_no_secret(shop_tables):
    from dagster._core.remote_representation.external_data import RepositorySnap

    definitions = load_example_component(
        storage_options={"s3.secret-key": "hunter2", "s3.access-key": "me"}
    )

    serialized = dg.serialize_value(RepositorySnap.from_def(definitions.get_repository_def()))
    assert "shop.orders" in serialized
    assert not [secret for secret in ("hunter2", "dummy-p", "cursors.db") if secret in serialized]


def test_component_two_pipelines_share_tables(shop_tables):
    second = load_example_component(
        stream="archive", sink="parquet:out/{table}", table_assets=False, exclude="*ers"
    )

    graph = dg.Definitions.merge(load_example_component(), second).get_repository_def().asset_graph

    children = graph.get(dg.AssetKey(["shop", "page_views"])).child_keys
    assert {key.path[0] for key in children} == {"archive", "shop_to_clickhouse"}
    assert not graph.has(dg.AssetKey(["archive", "shop", "orders"]))


@pytest.mark.parametrize(
    ("attributes", "mirror_key", "table_key"),
    [
        ({}, "shop_to_clickhouse/shop/orders", "shop/orders"),
        ({"key_prefix": ["ch", "eu"]}, "ch/eu/shop/orders", "shop/orders"),
        ({"key_prefix": [], "table_key_prefix": "lake"}, "shop/orders", "lake/shop/orders"),
        ({"translation": {"key": "{{ table }}_{{ database }}"}}, "orders_shop", "shop/orders"),
    ],
)
def test_component_key_attributes_name_mirror_and_table(
    shop_tables, attributes, mirror_key, table_key
):
    definitions = load_example_component(tables="shop.orders", **attributes)

    assert get_parent_keys(definitions) == {mirror_key: [table_key], table_key: []}


@pytest.mark.manual(DBT_EXAMPLE, "docs/dagster-dbt.md#the-dbt-project")
def test_component_dbt_recipe_binds_each_source_to_its_mirror(shop_tables):
    [source] = yaml.safe_load(snippet("docs/dagster-dbt.md#the-dbt-project"))["sources"]
    definitions = load_example_component(DBT_EXAMPLE)

    # dagster-dbt gives a source's table the key `<source name>/<table name>`.
    specs = [
        definitions.resolve_asset_graph().get(dg.AssetKey([source["name"], table["name"]]))
        for table in source["tables"]
    ]

    assert [spec.is_materializable for spec in specs] == [True, True]
    orders, views = (spec.metadata for spec in specs)
    assert (
        orders["dagster/table_name"] == orders["paimon/destination_view"] == "shop.orders_current"
    )
    assert orders["paimon/destination_table"] == "shop.orders"
    assert views["dagster/table_name"] == "shop.page_views"
    assert "paimon/destination_view" not in views


@pytest.mark.parametrize("sink", ["duckdb:mart.duckdb?table={table}", "parquet:out/{table}"])
def test_component_dbt_recipe_without_destination_database_uses_source_name(deployment, sink):
    deployment.add_table("orders")
    definitions = load_example_component(DBT_EXAMPLE, sink=sink)
    assert get_parent_keys(definitions)["shop/orders"] == ["paimon/shop/orders"]

    translation = {"key": "{{ destination.database }}/{{ table }}"}
    with pytest.raises(InvalidArgument, match="asset key None/orders"):
        load_example_component(DBT_EXAMPLE, sink=sink, translation=translation)


@pytest.mark.manual("docs/dagster-dbt.md#keeping-existing-asset-keys")
def test_component_default_key_equals_documented_dbt_asset_key(shop_tables):
    [source] = yaml.safe_load(snippet("docs/dagster-dbt.md#keeping-existing-asset-keys"))["sources"]
    [table] = source["tables"]

    key = dg.AssetKey(table["config"]["meta"]["dagster"]["asset_key"])

    node = load_example_component().resolve_asset_graph().get(key)
    assert node.metadata["dagster/table_name"] == f"{source['name']}.{table['name']}"


def test_component_translation_keeps_dependency_and_sets_attributes(shop_tables):
    translation = {"group_name": "raw", "deps": ["other"], "metadata": {"team": "{{ table }}"}}
    definitions = load_example_component(tables="shop.orders", translation=translation)

    node = definitions.resolve_asset_graph().get(
        dg.AssetKey(["shop_to_clickhouse", "shop", "orders"])
    )

    assert (node.group_name, node.metadata["team"]) == ("raw", "orders")
    assert (node.kinds, node.description) == ({"clickhouse"}, "Synced from `shop.orders`.")
    assert {key.to_user_string() for key in node.parent_keys} == {"other", "shop/orders"}


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"key_prefix": []}, "so has the Paimon table shop.orders"),
        ({"translation": {"key": "same"}}, "so has the destination of shop.orders"),
        ({"exclude": "sh*"}, "which is ambiguous"),
        ({"exclude": "*"}, "leaves no table"),
        ({"overrides": {"orders": {"were": "1"}}}, "Did you mean 'where'"),
        ({"sink": "{{ 'nowhere:x' }}"}, "no valid sink type"),
        ({"time_limit": "{{ 'soon' }}"}, "time_limit must be seconds or a duration"),
        ({"max_memory": "lots"}, "max_memory must be a positive size"),
    ],
)
def test_component_invalid_attribute_rejected_at_load_time(shop_tables, attributes, message):
    with pytest.raises(InvalidArgument, match=message):
        load_example_component(**attributes)


def test_exclusion_without_database_applies_to_component_and_table_specs(deployment, shop_tables):
    definitions = load_example_component(exclude="orders")
    specs = build_paimon_table_specs("shop.*", paimon=deployment.paimon, exclude="orders")

    assert set(get_parent_keys(definitions)) == {
        "shop/page_views",
        "shop_to_clickhouse/shop/page_views",
    }
    assert [spec.key.path for spec in specs] == [["shop", "page_views"]]


def test_table_specs_exclusion_that_matches_database_is_rejected_with_both_spellings():
    tables = ["staging_eu.orders", "shop.staging_orders"]

    with pytest.raises(InvalidArgument, match="is ambiguous") as error:
        build_paimon_table_specs(tables, exclude="staging*")

    assert "'staging*.*'" in error.value.remedy
    assert "'*.staging*'" in error.value.remedy


def test_table_specs_key_prefix_precedes_database():
    [spec] = build_paimon_table_specs("shop.orders", key_prefix="paimon")

    assert (spec.key.path, spec.group_name) == (["paimon", "shop", "orders"], "shop")


def test_component_schema_describes_every_attribute():
    properties = PaimonSyncComponent.model().model_json_schema()["properties"]

    assert [name for name, schema in properties.items() if not schema.get("description")] == []


@pytest.mark.parametrize(
    ("attributes", "is_valid"),
    [
        ({"max_lag": "30 minutes", "time_limit": 90, "retry_after": "1.5h"}, True),
        ({"max_lag": "{{ env.MAX_LAG }}", "sink": "{{ env.SINK }}"}, True),
        ({"sink": {"type": "PostgreSQL"}, "overrides": {"t": {"sink": {"table": "u"}}}}, True),
        ({"sink": "https://loader:Secret@127.0.0.1:8443"}, True),
        ({"max_lag": "1h30m", "time_limit": "PT10M", "retry_after": "1 day, 0:00:30"}, True),
        ({"mode": "Mirror", "on_expired": "skip", "max_rows": "1,000"}, True),
        ({"on_expired": "ignore"}, False),
        ({"max_lag": "half an hour"}, False),
        ({"time_limit": -1}, False),
        ({"sink": {"type": "clickhose"}}, False),
        ({"sink": "parqet:Out"}, False),
        ({"overrides": {"t": {"sink": {"type": "clickhose"}}}}, False),
        ({"overrides": {"t": {"were": "1"}}}, False),
    ],
)
def test_component_schema_rejects_invalid_durations_and_sink_types(attributes, is_valid):
    assert (list_schema_errors(**attributes) == []) == is_valid


def test_component_plugin_sink_type_validates_and_delivers(deployment, shop_tables, tmp_path):
    (tmp_path / "archive_sink.py").write_text(
        "from paimon_sync.sinks import ParquetSink\n"
        "class ArchiveSink(ParquetSink):\n"
        "    def __init__(self, location):\n"
        "        super().__init__(location)\n"
    )
    metadata_directory = tmp_path / "archive-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: archive\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(
        "[paimon_sync.sinks]\narchive = archive_sink:ArchiveSink"
    )
    sink = {"type": "archive", "location": f"{tmp_path}/out/{{table}}"}

    with add_import_path(tmp_path):
        assert list_schema_errors(sink=sink) == []
        definitions = load_example_component(tables="shop.page_views", sink=sink)
        definitions.resolve_implicit_global_asset_job_def().execute_in_process(QUIET_RUN_CONFIG)

    assert list((tmp_path / "out" / "page_views").rglob("*.parquet"))


@pytest.mark.manual("docs/dagster-component.md#getting-started")
def test_dg_cli_scaffolds_lists_and_validates_component(shop_tables, tmp_path):
    project = tmp_path / "project"
    defs_directory = create_project(project)
    environment = os.environ | {"PYTHONPATH": f"{project}:{REPOSITORY}", "HOME": str(tmp_path)}
    environment["PAIMON_SYNC_SINK"] = f"parquet:{tmp_path}/out/{{table}}"
    environment["DAGSTER_DG_UPDATE_CHECK_ENABLED"] = "0"
    environment["DG_CLI_CONFIG"] = str(tmp_path / "dg.toml")
    (tmp_path / "dg.toml").write_text("[cli.telemetry]\nenabled = false")

    def run_dg(*arguments):
        command = [Path(sys.executable).with_name("dg"), *arguments]
        return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)

    scaffolded = run_dg(*shlex.split(snippet("docs/dagster-component.md#getting-started"))[1:])
    assert scaffolded.returncode == 0, scaffolded.stdout + scaffolded.stderr
    listed = run_dg("list", "defs", "--json")
    assert listed.returncode == 0, listed.stdout + listed.stderr
    listing = json.loads(listed.stdout[listed.stdout.index("{") :])
    keys = {asset["asset_key"] for asset in listing["assets"]}
    assert {"mirror/shop/orders", "paimon/shop/orders"} <= keys
    assert "mirror_resync" in [job["name"] for job in listing["jobs"]]

    file = defs_directory / "mirror" / "defs.yaml"
    content = yaml.safe_load(file.read_text())
    content["attributes"] |= {
        "consumer": "c",
        "sink": {"type": "klickhouse"},
        "max_lag": "5 minuts",
    }
    file.write_text(yaml.safe_dump(content))
    checked = run_dg("check", "yaml")
    assert checked.returncode == 1
    for message in "'consumer' was unexpected", "'klickhouse' is not one of", "'5 minuts' does not":
        assert message in checked.stdout
