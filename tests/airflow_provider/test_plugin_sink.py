"""A plugin's sink as the destination of Airflow's operators."""

import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_paimon.operators import PaimonDrainThenAbandonOperator, PaimonSyncOperator
from tests.airflow_provider.support import run_operator
from tests.sinks.plugin_support import install_sqlite_plugin, list_document_ids
from tests.support.source_table import SourceTable


@pytest.mark.parametrize("uses_stored_destination", [True, False])
def test_plugin_url_delivers_and_recovers(uses_stored_destination, warehouse, tmp_path):
    source = SourceTable(warehouse.root, "events", keyed=True)
    source.commit_ids(1)
    stream = {"table": "shop.events", "stream": "s"}
    arguments = {**stream, "destination": f"sqlite:{tmp_path}/{{table}}.db?timeout=10"}
    with install_sqlite_plugin(tmp_path):
        run_operator(PaimonSyncOperator, **arguments)
        source.commit_ids(2, 3, 4)
        source.find_file(3).unlink()
        with pytest.raises(AirflowFailException, match="SnapshotUnreadable"):
            run_operator(PaimonSyncOperator, **arguments)
        recovery_arguments = stream if uses_stored_destination else arguments
        run_operator(PaimonDrainThenAbandonOperator, reason="lost", **recovery_arguments)
        run_operator(PaimonSyncOperator, **arguments)
    assert list_document_ids(tmp_path / "events.db") == [1, 2, 4]
