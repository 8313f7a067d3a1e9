"""The status page's data and markup. test_services.py opens it in a browser."""

import json
import re
import time

import pytest

from airflow_paimon.destinations import ToParquet
from airflow_paimon.plugin.status_page import render_recovery_form, render_streams_page
from airflow_paimon.plugin.stream_reports import collect_reports
from paimon_sync.sinks import ParquetSink
from tests.airflow_provider.support import delete_data_files
from tests.support.source_table import SourceTable

MARKUP = '<img src="x">'


def get_reports(*conn_ids):
    return collect_reports(conn_ids or ["paimon_default"])["streams"]


def render_page(*conn_ids):
    return render_streams_page(collect_reports(conn_ids or ["paimon_default"])).body.decode()


def get_text(page):
    return " ".join(re.sub(r"<[^>]*>", " ", page.partition("<body>")[2]).split())


def discard_batch(batch):
    pass


@pytest.fixture
def events(warehouse):
    """A table with one commit, which the stream `s` has delivered."""
    table = SourceTable(warehouse.root)
    table.commit_ids(1)
    warehouse.create_stream(table).sync(discard_batch)
    return table


def test_missing_table_or_connection_hides_no_other_stream(warehouse):
    for replay in (warehouse.orders, warehouse.page_views):
        warehouse.create_stream(replay.advance(2)).sync(discard_batch)
    dropped_stream = warehouse.create_stream(warehouse.orders)
    warehouse.orders.path.rename(warehouse.root / "moved")
    warehouse.create_stream(warehouse.page_views.advance()).reset(4, reason="skip")

    missing, behind = get_reports("absent", "paimon_default")
    text = get_text(render_page("absent", "paimon_default"))

    assert (missing["state"], behind["state"]) == ("unreachable", "behind")
    assert missing["suggested_actions"] == [{"action": "retire"}, {"action": "delete"}]
    assert behind["suggested_actions"] == [{"action": "repair"}, {"action": "resync"}]
    for expected in ("Connection absent", "and diverged", "Snapshots abandoned: 3 to 4."):
        assert expected in text
    dropped_stream.retire()
    assert [report["state"] for report in get_reports()] == ["behind", "retired"]


def test_shared_store_reports_stream_once(warehouse, tmp_path, monkeypatch):
    other = {**warehouse.connection, "host": str(tmp_path / "elsewhere")}
    monkeypatch.setenv("AIRFLOW_CONN_OTHER", json.dumps(other))
    assert "No streams yet" in render_page("other")
    warehouse.create_stream(warehouse.orders.advance()).sync(discard_batch)
    (report,) = get_reports("other", "paimon_default")
    assert report["state"] == "caught up"
    # The name shop.orders means another table to that connection.
    assert report["recovery_params"]["table"] == str(warehouse.orders.path)


def test_changelog_only_consumer_retains_no_snapshots(warehouse, events):
    warehouse.create_stream(events, consumer_id="sync").sync(discard_batch)
    assert "Retained sync" in get_text(render_page())
    events.alter(options={"consumer.changelog-only": "true", "changelog.time-retained": "1 d"})
    assert "Not retained consumer" in get_text(render_page())


def test_stream_is_late_only_past_max_lag(events, monkeypatch):
    events.commit_ids(2)
    assert 'class="stream behind"' in render_page()
    events.edit_snapshot(2, timeMillis=int((time.time() - 3600) * 1000))
    assert 'class="stream late"' in render_page()
    monkeypatch.setenv("AIRFLOW__PAIMON__MAX_LAG", "2 h")
    assert not get_reports()[0]["is_late"]


@pytest.mark.parametrize("ids", [(), (7, 8)])
def test_recreated_table_shows_no_position_in_new_table(events, ids):
    assert "1 of 1" in get_text(render_page())
    events.create()
    events.commit_ids(*ids)
    assert "Blocked TableRewound 1 not in the table – –" in get_text(render_page())  # noqa: RUF001


def test_report_has_destination_history_verification_and_recovery_link(warehouse, tmp_path):
    views = warehouse.page_views.advance(2)
    stream = warehouse.create_stream(views)
    destination = ToParquet(f"{tmp_path}/{{table}}").to_dict()
    stream._annotate("airflow", {"dag_id": "d", "task_id": "t", "destination": destination})
    sink = ParquetSink(tmp_path / "page_views")
    stream.sync(sink)
    stream.verify_destination(sink)
    stream.resume(reason="see postgresql://me:hunter2@db", by="on-call")
    delete_data_files(views.advance(), 4)
    with pytest.raises(Exception, match="missing"):
        stream.sync(sink)

    (report,) = json.loads(json.dumps(get_reports()))
    page = render_page()

    assert report["destination"] == f"Parquet {tmp_path}/page_views"
    assert report["last_verification"]["is_equal"]
    assert report["suggested_actions"][0] == {"action": "drain_then_abandon", "snapshot": 4}
    for expected in (report["destination"], "0 differences from snapshot 2", "resume by on-call"):
        assert expected in get_text(page)
    assert "hunter2" not in f"{report}{page}"
    query = "table=shop.page_views&stream=s&paimon_conn_id=paimon_default"
    link = f"recover?{query}&action=drain_then_abandon&snapshot=4"
    assert link.replace("&", "&amp;") in page


def test_text_from_users_is_escaped(warehouse):
    stream = warehouse.create_stream(warehouse.orders.advance(1), MARKUP)
    destination = {"type": "Custom", "description": MARKUP}
    stream._annotate("airflow", {"dag_id": MARKUP, "task_id": MARKUP, "destination": destination})
    stream.sync(discard_batch)
    stream.pause(reason=MARKUP, by=MARKUP)
    form_values = dict.fromkeys(("table", "action", "snapshot", "partitions", "reason"), MARKUP)
    for page in (render_page(), render_recovery_form(form_values).body.decode()):
        assert "<img" not in page
        assert "&lt;img src=&#34;x&#34;&gt;" in page
