"""Values as people type them, errors that name their flag, and the output for cron."""

import json
import re
from datetime import UTC, datetime

import pytest

from paimon_sync import Catalog, Stream
from paimon_sync.errors import InvalidArgument, NotFound, SnapshotsExpired
from tests.cli.support import CONFIG, corrupt_snapshot, expire_snapshots, run_cli
from tests.support.source_table import SourceTable

TIMESTAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ"


def count_delivered_rows(table, **arguments):
    stream = Stream(table.open(), name="test", store="cursors.db", **arguments)
    return stream.sync(lambda batch: None).rows


def count_rows(table, snapshot_id=None):
    return len(table.open().scan(snapshot=snapshot_id).to_arrow())


def set_commit_days(table):
    """Commit snapshot N on 2020-01-0N."""
    for path in (table.path / "snapshot").glob("snapshot-*"):
        snapshot = json.loads(path.read_text())
        millis = int(datetime(2020, 1, snapshot["id"], tzinfo=UTC).timestamp() * 1000)
        path.write_text(json.dumps(snapshot | {"timeMillis": millis}))


@pytest.mark.parametrize(
    ("start", "after"),
    [
        ("Earliest", 0),
        ("FULL", 0),
        ("LATEST", 3),
        ("2019-12-31", 0),
        ("2020-01-02 10:00", 2),
        ("2020-01-02T00:30+01:00", 1),
        (datetime(2020, 1, 1, tzinfo=UTC), 1),
    ],
)
def test_start_keyword_or_time_delivers_later_commits(shop, start, after):
    set_commit_days(shop.views)
    expected = count_rows(shop.views) - (after and count_rows(shop.views, after))
    assert count_delivered_rows(shop.views, start=start) == expected


@pytest.mark.parametrize("name", ["earliest", "2020-01-02", "Latest"])
def test_start_existing_tag_wins(shop, name):
    set_commit_days(shop.views)
    (shop.views.path / "tag").mkdir(exist_ok=True)
    (shop.views.path / "snapshot" / "snapshot-2").copy(shop.views.path / "tag" / f"tag-{name}")
    stream = Stream(shop.views.open(), name="test", store="cursors.db", start=name)
    summary = stream.sync(lambda batch: None, max_batches=1)
    assert (summary.cursor, summary.rows) == (2, count_rows(shop.views, 2))


@pytest.mark.parametrize(
    ("start", "other_tag"),
    [("2020-01-02", "2020-01-01"), ("2020-01-02 10", "2020-01-01 23"), ("2020-01-02", None)],
)
def test_start_missing_date_tag_is_not_read_as_time(start, other_tag, tmp_path):
    options = {} if other_tag else {"tag.automatic-creation": "watermark"}
    table = SourceTable(tmp_path, options=options)
    for row_id in range(3):
        table.write((row_id, "a", 0))
    set_commit_days(table)
    if other_tag:
        table.tag(other_tag, 1)
    with pytest.raises(NotFound, match="names its tags by date"):
        table.stream(start=start).next_batch()
    assert table.stream(start="2020-01-02 10:00").sync(lambda batch: None).rows == 1


@pytest.mark.parametrize("mode", ["Mirror", "CHANGELOG"])
def test_start_earliest_after_expiry_delivers_what_is_retained(shop, mode):
    expired_row_count = count_rows(shop.views, 1) if mode == "CHANGELOG" else 0
    expire_snapshots(shop.views, 1)
    expected = count_rows(shop.views) - expired_row_count
    assert count_delivered_rows(shop.views, start="earliest", mode=mode) == expected


def test_start_earliest_after_expiry_reads_primary_key_changelog(shop):
    expire_snapshots(shop.orders, 1)
    assert count_delivered_rows(shop.orders, start="earliest", mode="changelog")


@pytest.mark.parametrize(
    ("start", "error_type", "message"),
    [
        ("yesterday", NotFound, "no tag of that name. Expected full, latest, earliest"),
        ("01/02/2020", InvalidArgument, "a time such as"),
        ("9999-01-01", InvalidArgument, "in the future"),
        ("2019-01-01", SnapshotsExpired, "have expired"),
    ],
)
def test_start_unusable_value_raises_error_with_cause(shop, start, error_type, message):
    set_commit_days(shop.views)
    expire_snapshots(shop.views, 1)
    with pytest.raises(error_type, match=message):
        count_delivered_rows(shop.views, start=start)


def test_run_accepts_typed_forms(shop):
    flags = "--max-rows=1,000,000", "--max-batches=1,000", "--time-limit=PT10M", "--mode=Mirror"
    assert shop.run_cli("run", *flags, "--on-dropped-table=Retire").exit_code == 0
    assert shop.count_delivered_rows("page_views") == count_rows(shop.views)


@pytest.mark.parametrize(
    ("command", "flag", "value"),
    [
        ("run", "--max-rows", "1.000"),
        ("run", "--mode", "copy"),
        ("run", "--where", ""),
        ("run", "--where", "a ="),
        ("run", "--max-memory", "much"),
        ("run", "--sink", "ftp:x"),
        ("run", "--store", "redis://x"),
        ("run", "--on-dropped-table", "x"),
        ("run", "--read-option", "read.batch-size=x"),
        ("read", "--where", "missing = 1"),
        ("read", "--columns", "missing"),
        ("read", "--limit", "ten"),
        ("read", "--as-of", "noon"),
    ],
)
def test_invalid_flag_value_error_names_flag(shop, command, flag, value):
    result = shop.run_cli(command, "shop.orders", flag, value, "--json")
    assert result.exit_code == 2
    assert re.match(f"{flag}[: ]", result.errors[0]["message"])


@pytest.mark.parametrize("value", ["", "''", "# later"])
def test_blank_where_in_file_is_rejected_with_line(shop, value):
    shop.config.write_text(f"{CONFIG}    where: {value}\n")
    result = shop.run_cli("run")
    assert "line 11: `where` is empty" in result.stderr
    assert (result.exit_code, shop.count_delivered_rows("page_views")) == (2, 0)


def test_no_break_space_after_key_is_rejected_with_line(shop):
    shop.config.write_text(CONFIG.replace("warehouse: ", "warehouse:\N{NO-BREAK SPACE}"))
    assert "line 2: replace its no-break space" in shop.run_cli("run").stderr


def test_quiet_prints_only_failures(shop):
    for command in ("check", "run", "verify"):
        result = shop.run_cli(command, "--quiet")
        assert (result.exit_code, result.stdout, result.stderr) == (0, "", "")
    corrupt_snapshot(shop.views.advance(), 6)
    result = shop.run_cli("run", "-q")
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.match(f"{TIMESTAMP} SnapshotUnreadable: .*\n.*stream views-log", result.stderr)
    assert shop.run_cli("check", "-q").stdout.startswith("FAILED")


def test_run_output_has_timestamps_except_at_terminal(shop):
    for command in ("run", "check", "status"):
        timestamps = [record["timestamp"] for record in shop.run_cli(command, "--json").records]
        assert re.fullmatch(f"({TIMESTAMP})+", "".join(timestamps))
    assert re.fullmatch(f"({TIMESTAMP} .*caught up.*\n){{2}}", shop.run_cli("run").stdout)
    assert not re.search(TIMESTAMP, shop.run_cli("run", is_terminal=True).stdout)


def test_prometheus_series_keep_labels_when_equally_named_table_fails(shop, tmp_path):
    other_path = tmp_path / "shop.db" / "page_views"
    other_path.parent.mkdir()
    shop.views.path.copy(other_path)
    for index, path in enumerate((shop.views.path, other_path)):
        assert run_cli("run", path, "-n", "n", "--sink", f"parquet:out{index}").exit_code == 0

    def read_up_samples():
        metrics = run_cli("status", "--prometheus").stdout
        return dict(re.findall(r"^paimon_sync_up(.*) (\d)$", metrics, re.MULTILINE))

    labels = read_up_samples().keys()
    other_path.rename(tmp_path / "moved")
    samples = read_up_samples()
    assert (samples.keys(), sorted(samples.values())) == (labels, ["0", "1"])


def test_table_reprs_list_columns_and_escape_text(shop):
    for path in (shop.orders.path / "schema").iterdir():
        schema = json.loads(path.read_text())
        schema["fields"][0]["description"] = schema["comment"] = "<b>&"
        schema["options"]["s3.secret-key"] = "hunter2"
        path.write_text(json.dumps(schema))
    table = Catalog.open(shop.warehouse).table("shop.orders")
    html = table._repr_html_()
    assert (html.count("&lt;b&gt;&amp;"), "<b>" in html) == (2, False)
    assert ">order_id<" in html
    assert re.search(r"order_id +BIGINT NOT NULL +primary key", repr(table.schema))
    assert "hunter2" not in html + repr(table.schema)


def test_resync_accepts_quoted_partition_value_and_reports_absent_one(shop):
    shop.config.write_text(CONFIG.replace("parquet:out/{table}", "duckdb:mart.duckdb"))
    assert shop.run_cli("run", "shop.orders").exit_code == 0
    day = shop.orders.open().scan().to_arrow()["day"][0]
    resync = "resync", "--name", "orders-log", "--reason", "test", "--dry-run", "--partition"
    assert (
        shop.run_cli(*resync, f"day='{day}'").stdout == shop.run_cli(*resync, f"day={day}").stdout
    )
    assert "has no rows in" not in shop.run_cli(*resync, f"day='{day}'").stdout
    assert "has no rows in" in shop.run_cli(*resync, "day=1999-01-01").stdout
    assert shop.run_cli("verify", "shop.orders", "--partition", "day=1999-01-01").exit_code == 2


@pytest.mark.parametrize("columns", ["[day, null]", "[day: string]"])
def test_column_that_is_no_string_is_rejected_with_line(shop, columns):
    shop.config.write_text(f"{shop.config.read_text()}    columns: {columns}\n")

    result = shop.run_cli("run", "--name", "views-log")

    assert result.exit_code == 2
    assert "line 11: Each item of 'columns' must be a name" in result.stderr
