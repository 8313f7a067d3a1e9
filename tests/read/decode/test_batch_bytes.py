"""Batches are limited by their decoded size, which the stored size does not show."""

import gzip
from dataclasses import replace

import pyarrow as pa
import pytest

from paimon_sync.read import file_groups
from paimon_sync.read.decode import base, read_data_file
from paimon_sync.read.decode.parquet import reader
from paimon_sync.read.merge import window
from paimon_sync.read.splits import raw, row_diff
from tests.read.decode.support import make_request, rewrite_row_groups, serialize_table, with_filter
from tests.support.writing import WrittenTable

BATCH_BYTES = 64 << 10
ROW_COUNT = 1000
LONG = "x" * 2000
STRINGS = {"type": "ARRAY", "element": "STRING"}
COLUMNS = {
    "repeated": ("STRING", [LONG] * ROW_COUNT),
    "distinct": ("STRING", [f"{LONG}{i}" for i in range(ROW_COUNT)]),
    "nested": (STRINGS, [None, [], *[[LONG[:100]] * 20] * (ROW_COUNT - 2)]),
    "run length": ({"type": "ARRAY", "element": "BIGINT"}, [[0] * 250] * ROW_COUNT),
}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(base, "MAX_BATCH_BYTES", BATCH_BYTES)
    monkeypatch.setattr(raw, "MAX_BATCH_BYTES", BATCH_BYTES)
    monkeypatch.setattr(row_diff, "MAX_BATCH_BYTES", BATCH_BYTES)
    monkeypatch.setattr(window, "MAX_BUFFERED_BYTES", 3 * BATCH_BYTES)


def make_table(values):
    return pa.table({"id": range(len(values)), "c": values})


def build_request(table, suffix, type_spec, content):
    types = {"id": "BIGINT", "c": type_spec}
    return make_request(content, suffix, types, len(table), batch_rows=131_072)


def check_batches(request, expected):
    """Assert that the batches are neither much larger nor mostly much smaller than the limit."""
    positions, batches = zip(*read_data_file(request), strict=True)
    assert list(positions) == [batch["id"][0].as_py() for batch in batches]
    assert pa.Table.from_batches(batches) == expected.cast(batches[0].schema)
    # The buffers of a slice would still have the size of the batch that was decoded.
    assert max(batch.get_total_buffer_size() for batch in batches) < 2 * BATCH_BYTES
    return len(batches)


def remove_size_statistics(row_group):
    """Remove what writers before parquet-java 1.14 do not write."""
    for chunk in row_group.columns:
        chunk.meta_data.size_statistics = None


@pytest.mark.parametrize("has_size_statistics", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"row_group_size": 10},
        {"use_dictionary": False},
        {"use_dictionary": False, "column_encoding": {"c": "DELTA_BYTE_ARRAY"}},
    ],
    ids=["dictionary", "small row groups", "plain", "prefix"],
)
@pytest.mark.parametrize("column", COLUMNS)
def test_parquet_batches_are_limited(column, options, has_size_statistics):
    type_spec, values = COLUMNS[column]
    table = make_table(values)
    content = serialize_table(table, "parquet", **options)
    content = (
        content if has_size_statistics else rewrite_row_groups(content, remove_size_statistics)
    )
    assert check_batches(build_request(table, "parquet", type_spec, content), table) < 50


def test_row_group_smaller_than_decoder_is_decoded_once_and_sliced():
    table = make_table([f"value {index}" for index in range(ROW_COUNT)])
    request = build_request(table, "parquet", "STRING", serialize_table(table, "parquet"))
    batches = [batch for _, batch in read_data_file(replace(request, batch_rows=100))]
    assert [batch["c"].offset for batch in batches] == list(range(0, ROW_COUNT, 100))
    assert pa.Table.from_batches(batches) == table


def test_page_pruned_parquet_batches_are_limited(monkeypatch):
    monkeypatch.setattr(reader, "LARGE_GROUP_ROWS", 1)
    table = make_table([LONG] * ROW_COUNT)
    content = serialize_table(table, "parquet", write_page_index=True, max_rows_per_page=100)
    request = build_request(table, "parquet", "STRING", content)
    check_batches(with_filter(request, "id >= 500"), table[500:])


@pytest.mark.parametrize("dictionary_threshold", [0, 1])
@pytest.mark.parametrize("column", COLUMNS)
def test_orc_batches_are_limited(column, dictionary_threshold):
    type_spec, values = COLUMNS[column]
    table = make_table(values)
    content = serialize_table(table, "orc", dictionary_key_size_threshold=dictionary_threshold)
    assert check_batches(build_request(table, "orc", type_spec, content), table) < 50


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("parquet", {"write_page_index": True, "max_rows_per_page": 500}),
        ("orc", {"row_index_stride": 500, "compression": "zstd"}),
    ],
)
def test_long_rows_after_short_ones_are_limited(suffix, options):
    table = make_table(["x"] * 5000 + [LONG] * 500)
    content = serialize_table(table, suffix, **options)
    check_batches(build_request(table, suffix, "STRING", content), table)


@pytest.mark.parametrize("suffix", ["avro", "csv.gz", "json.gz"])
def test_row_format_batches_are_limited(suffix):
    table = make_table([LONG] * ROW_COUNT)
    content = serialize_table(table, suffix.removesuffix(".gz"), codec="deflate")
    content = gzip.compress(content, 1) if suffix.endswith(".gz") else content
    assert check_batches(build_request(table, suffix, "STRING", content), table) < 50


@pytest.mark.parametrize("suffix", ["parquet", "orc"])
def test_row_larger_than_the_limit_is_read_alone(suffix):
    table = make_table(["x" * 2 * BATCH_BYTES] * 5)
    request = build_request(table, suffix, "STRING", serialize_table(table, suffix))
    assert [len(batch) for _, batch in read_data_file(request)] == [1] * 5


@pytest.mark.parametrize("key", ["", ", PRIMARY KEY (id)"], ids=["append", "merge"])
def test_scan_of_many_files_is_limited(key, tmp_path, monkeypatch):
    monkeypatch.setattr(file_groups, "MIN_GROUP_FILES", 2)
    source = WrittenTable(tmp_path, f"id BIGINT, c STRING{key}", **({"bucket": 1} if key else {}))
    # Files overlap in pairs, and no pair overlaps another.
    for start in (0, 1, 600, 601):
        source.commit(id=range(start, start + 600, 2), c=[LONG] * 300)
    batches = list(source.open().scan().to_batches())
    assert sorted(pa.Table.from_batches(batches)["id"].to_pylist()) == list(range(1200))
    assert max(batch.get_total_buffer_size() for batch in batches) < 5 * BATCH_BYTES


def test_difference_of_rewritten_files_is_computed_in_shards(tmp_path):
    source = WrittenTable(tmp_path, "id BIGINT, c STRING")
    source.commit(id=range(400), c=[LONG] * 400)
    source.commit(id=range(200, 600), c=[LONG] * 400, overwrite=True)
    batches = list(source.open().changes(after=1).to_batches())
    assert sorted(pa.Table.from_batches(batches)["id"].to_pylist()) == [
        *range(200),
        *range(400, 600),
    ]
    assert max(batch.nbytes for batch in batches) < 3 * BATCH_BYTES
