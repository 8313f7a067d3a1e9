"""A plugin's sink as the destination of an asset."""

from dagster_paimon import build_paimon_sync_asset
from tests.sinks.plugin_support import install_sqlite_plugin, list_document_ids
from tests.support.source_table import SourceTable


def test_asset_delivers_to_plugin_url(deployment, tmp_path):
    SourceTable(deployment.warehouse, "events", keyed=True).commit_ids(1, 2)
    sink = f"sqlite:{tmp_path}/{{table}}.db?timeout=10"
    with install_sqlite_plugin(tmp_path):
        deployment.materialize_assets(
            build_paimon_sync_asset(table="shop.events", stream="s", sink=sink)
        )
    assert list_document_ids(tmp_path / "events.db") == [1, 2]
