"""The tables that Java wrote, mirrored commit by commit into ClickHouse."""

import json
import shutil
from contextlib import closing

import clickhouse_connect
import pytest

from paimon_sync import Stream
from paimon_sync.errors import DestinationRefused, StreamChanged, UnsupportedTable
from tests.services.clickhouse import ClickHouse
from tests.sinks.warehouse import ClickHouseFixture
from tests.stream.verification_support import assert_verifies
from tests.support.corpus import load_java_tables
from tests.support.sampling import sample_cases
from tests.support.source_table import SnapshotReplay


def map_to_message(message, table_names):
    return dict.fromkeys(table_names.split(), message)


# The test server is ClickHouse 26.7. The embedded 26.12 can store these dates.
EARLY_DATE_TABLES = "partition_date_time_cast partition_date_time_legacy types_far_dates_avro"
REJECTION_MESSAGES = {
    **map_to_message("cannot store 0001-01-01", EARLY_DATE_TABLES),
    **map_to_message("cannot store -0.0 as a key", "pk_key_double"),
    **map_to_message("function 'rbm64' of column 'b' is not supported", "agg_rbm64"),
    **map_to_message("fallback branch", "refs_fallback_branch_append refs_fallback_branch_pk"),
    **map_to_message(
        "outside the years 1677 to 2262", "types_far_dates_orc types_far_dates_parquet"
    ),
}
# These raise StreamChanged, and match after a resync.
RESYNC_MESSAGES = {
    **map_to_message("option changelog-producer changed", "changelog_producer_set_later"),
    **map_to_message("option ignore-delete changed", "pk_ignore_delete_set_later"),
    **map_to_message("ORDER BY must be the primary key", "evolve_renamed_key_pk_parquet"),
    **map_to_message(
        "Column 'r' changed",
        """evolve_nested_append_orc evolve_nested_append_parquet
        evolve_nested_pk_orc evolve_nested_pk_parquet""",
    ),
    **map_to_message(
        "altering old values",
        """evolve_cast_from_string_append_parquet evolve_cast_from_string_pk_orc
        evolve_cast_numeric_append_parquet evolve_cast_numeric_pk_orc
        evolve_cast_temporal_append_parquet evolve_cast_temporal_pk_orc
        evolve_cast_to_string_append_parquet evolve_cast_to_string_pk_orc
        evolve_two_step_cast_append_parquet
        evolve_widen_append_orc evolve_widen_append_parquet
        evolve_widen_pk_orc evolve_widen_pk_parquet""",
    ),
}


class SchemaEvolutionReplay(SnapshotReplay):
    """Adds each schema with the first snapshot that uses it, and unused ones at the end."""

    def commits(self):
        pending_schemas = {
            int(file.name.split("-")[1]): file for file in self.source.path.glob("schema/schema-*")
        }
        for file in (self.path / "schema").glob("schema-*"):
            file.unlink()
        for snapshot_id in self.ids:
            snapshot = json.loads(
                (self.source.path / f"snapshot/snapshot-{snapshot_id}").read_text()
            )
            for schema in [schema for schema in pending_schemas if schema <= snapshot["schemaId"]]:
                shutil.copy(pending_schemas.pop(schema), self.path / "schema")
            yield self.advance(snapshot_id).open()
        if pending_schemas:
            for file in pending_schemas.values():
                shutil.copy(file, self.path / "schema")
            yield self.open()


@pytest.fixture(scope="module")
def shanghai_client(tmp_path_factory):
    """Values must not depend on the server's zone."""
    zone = "<timezone>Asia/Shanghai</timezone>"
    with ClickHouse(tmp_path_factory.mktemp("zoned"), config=zone) as server:
        yield server.client()


def mirror_history(source, warehouse, directory):
    """Mirror each commit of `source`. Return the messages of the errors that required a resync."""
    messages = []
    for table in SchemaEvolutionReplay(source, directory).commits():
        store = f"sqlite:///{directory}/cursors.db"
        stream = Stream(table, name="mirror", store=store, on_removal="replace")
        try:
            stream.sync(warehouse.create_sink())
        except StreamChanged as error:
            messages.append(error.message)
            stream.resync(reason="required by StreamChanged")
            stream.sync(warehouse.create_sink())
    relation = "t_current" if "t_current" in warehouse.get_table_definitions() else "t"
    actual_rows = warehouse.read_arrow(relation, table.scan().schema)
    assert source.find_difference(source.find_scan_case(), actual_rows) is None
    assert_verifies(stream, warehouse.create_sink())
    return messages


def has_history(source):
    return "rows" in (source.find_scan_case() or ()) and (source.path / "snapshot").exists()


def list_history_names():
    """List a sample of the tables that mirror without an error, and all of the others."""
    names = [name for name, table in load_java_tables().items() if has_history(table)]
    return sorted({*sample_cases(names, 4), *REJECTION_MESSAGES, *RESYNC_MESSAGES} & {*names})


@pytest.mark.parametrize("name", list_history_names())
def test_mirror_java_history_matches_latest_scan(name, shanghai_client, tmp_path):
    source = load_java_tables()[name]
    warehouse = ClickHouseFixture(shanghai_client, "mirror")
    if name in REJECTION_MESSAGES:
        with pytest.raises((DestinationRefused, UnsupportedTable), match=REJECTION_MESSAGES[name]):
            mirror_history(source, warehouse, tmp_path)
    elif name in RESYNC_MESSAGES:
        assert RESYNC_MESSAGES[name] in mirror_history(source, warehouse, tmp_path)[0]
    else:
        assert mirror_history(source, warehouse, tmp_path) == []


@pytest.mark.parametrize("name", EARLY_DATE_TABLES.split())
def test_mirror_early_dates_on_newer_clickhouse_matches_latest_scan(name, tmp_path):
    with closing(clickhouse_connect.get_client(interface="chdb", path=f"{tmp_path}/db")) as client:
        assert (
            mirror_history(load_java_tables()[name], ClickHouseFixture(client, "mirror"), tmp_path)
            == []
        )


@pytest.mark.parametrize(
    ("name", "is_passed_through"),
    [
        ("append_odd_names_parquet", True),
        ("page_views", True),
        ("partition_floats_cast", True),
        ("partition_strings_cast", True),
        ("types_decimals_parquet", True),
        ("types_timestamps_parquet", False),
        ("types_variant_plain", False),
    ],
)
def test_stage_parquet_files_pass_through_only_if_values_are_preserved(
    name, is_passed_through, shanghai_client, tmp_path, monkeypatch
):
    monkeypatch.setattr("paimon_sync.sinks.clickhouse.pass_through.MIN_PASS_THROUGH_FILE_BYTES", 0)
    source = load_java_tables()[name]
    warehouse = ClickHouseFixture(shanghai_client, "mirror")
    inserts = []

    def record_insert(_, operation, arguments):
        if operation == "raw_insert":
            inserts.append(arguments[0])

    table = source.open()
    stream = Stream(table, name="files", store=f"sqlite:///{tmp_path}/c.db")
    stream.sync(warehouse.create_sink(event=record_insert))
    actual_rows = warehouse.read_arrow("t", table.scan().schema)
    assert source.find_difference(source.find_scan_case(), actual_rows) is None
    assert ("_paimon_sync_staging" not in inserts[-1]) == is_passed_through
