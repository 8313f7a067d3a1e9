"""Parquet files that ClickHouse gets without decoding: joined, one at a time, or corrupt."""

import re
import uuid

import pytest

from paimon_sync import Stream
from paimon_sync.errors import SnapshotUnreadable
from paimon_sync.sinks import ClickHouseSink
from paimon_sync.sinks.clickhouse import pass_through
from tests.support.corpus import load_java_table

# In Thrift's compact encoding: a page header up to its checksum, the writer, and a leaf's type.
PAGE_CHECKSUM = rb"\APAR1(?:\x15[\x80-\xff]*[\x00-\x7f]){3}\x15(.)"
WRITER_NAME = rb"parquet-(m)r version"
INT64_CHUNK_TYPE = rb"\x1c\x15(\x04)\x19.{2,5}\x19\x18\x09viewed_at"


@pytest.fixture
def sync_modified_table(tmp_path, monkeypatch):
    monkeypatch.setattr(pass_through, "MIN_PASS_THROUGH_FILE_BYTES", 0)

    def sync_table(server, pattern):
        java_table = load_java_table("page_views")
        location = java_table.copy(tmp_path)
        table = java_table.open(location)
        path = next(location.rglob(table.scan().plan()[0].files[0].name))
        content = bytearray(path.read_bytes())
        if pattern:
            content[re.search(pattern, content, re.DOTALL).start(1)] ^= 2
        path.write_bytes(content)
        sink = ClickHouseSink(server.url, f"db_{uuid.uuid4().hex}.t")
        stream = Stream(table, name="s", store=tmp_path / "cursors.db")
        stream.sync(sink)
        return stream, sink

    return sync_table


@pytest.mark.parametrize(
    ("max_bytes", "pattern", "is_joined"),
    [(1 << 20, None, True), (0, None, False), (1 << 20, WRITER_NAME, False)],
    ids=["small files", "large files", "two writers"],
)
def test_sync_joins_small_files_of_one_writer(
    max_bytes, pattern, is_joined, clickhouse, sync_modified_table, monkeypatch
):
    monkeypatch.setattr(pass_through, "_MAX_CONCATENATED_BYTES", max_bytes)
    inserts = []
    insert_chunks = pass_through.ParquetPassThrough._insert_chunks
    monkeypatch.setattr(
        pass_through.ParquetPassThrough,
        "_insert_chunks",
        lambda *arguments: inserts.append(insert_chunks(*arguments)),
    )
    stream, sink = sync_modified_table(clickhouse, pattern)
    file_count = sum(len(split.files) for split in stream.table.scan().plan())
    assert file_count > 1
    assert len(inserts) == (1 if is_joined else file_count)
    assert stream.verify_destination(sink).is_equal


@pytest.mark.parametrize("max_bytes", [1 << 20, 0], ids=["small files", "large files"])
def test_sync_missing_file_is_error_of_source(max_bytes, clickhouse, tmp_path, monkeypatch):
    monkeypatch.setattr(pass_through, "MIN_PASS_THROUGH_FILE_BYTES", 0)
    monkeypatch.setattr(pass_through, "_MAX_CONCATENATED_BYTES", max_bytes)
    java_table = load_java_table("page_views")
    location = java_table.copy(tmp_path)
    table = java_table.open(location)
    next(location.rglob(table.scan().plan()[0].files[0].name)).unlink()
    sink = ClickHouseSink(clickhouse.url, f"db_{uuid.uuid4().hex}.t")
    with pytest.raises(SnapshotUnreadable, match="missing") as raised:
        Stream(table, name="s", store=tmp_path / "cursors.db").sync(sink)
    assert raised.value.origin == "source"


def test_sync_page_with_wrong_checksum_is_unreadable(clickhouse, sync_modified_table):
    with pytest.raises(SnapshotUnreadable, match="checksum"):
        sync_modified_table(clickhouse, PAGE_CHECKSUM)


def test_sync_page_with_wrong_checksum_on_lts_server_is_unreadable(
    clickhouse_lts, sync_modified_table
):
    with pytest.raises(SnapshotUnreadable, match="checksum"):
        sync_modified_table(clickhouse_lts, PAGE_CHECKSUM)


def test_sync_footer_that_aborts_pyarrow_is_unreadable(clickhouse, sync_modified_table):
    with pytest.raises(SnapshotUnreadable, match="type does not match"):
        sync_modified_table(clickhouse, INT64_CHUNK_TYPE)
