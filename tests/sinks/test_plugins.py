"""Sink types from the entry-point group `paimon_sync.sinks`."""

import sys

import pytest

from paimon_sync import sinks
from paimon_sync.errors import InvalidArgument
from paimon_sync.sinks import ParquetSink, get_sink_type, list_sink_types, open_sink, plugins
from paimon_sync.sinks.registry import merge_sink_specs
from tests.cli.support import run_shell_command
from tests.sinks.plugin_support import add_import_path
from tests.support.source_table import SourceTable

MODULE = """
from paimon_sync.sinks import ParquetSink

class QueueSink(ParquetSink):
    def __init__(
        self, url, table: str, *, size: int | None = None, delay=0.5, durable=False, tags=()
    ):
        self.arguments = url, table, size, delay, durable, tags

def open_regional_sink(path, location):
    return ParquetSink(f"{path}/{location}")

def open_file_sink(path, **options):
    if "password" in options:
        raise ValueError(f"login failed with {options['password']}")
    return ParquetSink(path, **options) if path != "none" else None
"""
ENTRY_POINTS_BY_PACKAGE = {
    "first": """
        Queue = acme_sinks:QueueSink
        file = acme_sinks:open_file_sink
        regional = acme_sinks:open_regional_sink
        broken = acme_missing:Sink
        constant = acme_sinks:__name__
        parquet = acme_missing:Sink
        twice = acme_sinks:QueueSink
    """,
    "second": "twice = acme_sinks:open_file_sink",
}


@pytest.fixture(scope="module", autouse=True)
def installed_plugins(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugins")
    (directory / "acme_sinks.py").write_text(MODULE)
    for name, entry_points in ENTRY_POINTS_BY_PACKAGE.items():
        metadata_directory = directory / f"{name}-1.dist-info"
        metadata_directory.mkdir()
        (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (metadata_directory / "entry_points.txt").write_text(f"[paimon_sync.sinks]\n{entry_points}")
    with add_import_path(directory):
        yield


def test_list_sink_types_includes_plugins_without_importing_them():
    sys.modules.pop("acme_sinks", None)
    assert list_sink_types() == [
        *("clickhouse", "parquet", "paimon", "postgres", "duckdb"),
        *("broken", "constant", "file", "queue", "regional", "twice"),
    ]
    assert get_sink_type({"type": "Queue"}) == "queue"
    assert "acme_sinks" not in sys.modules


def test_open_sink_built_in_type_reads_no_package_metadata(tmp_path, monkeypatch):
    monkeypatch.delattr(plugins, "_find_entry_points")
    assert type(open_sink(f"parquet:{tmp_path}", "shop.orders")) is ParquetSink


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("queue://host/{database}", ("queue://host/shop", "shop.orders", None, 0.5, False, ())),
        ("QUEUE://h?size=3&delay=2&durable=true&table=t", ("QUEUE://h", "t", 3, 2.0, True, ())),
        (
            {"type": "queue", "url": "{x}", "table": "a_{table}", "size": 4, "tags": ["b"]},
            ("{x}", "a_orders", 4, 0.5, False, ["b"]),
        ),
        ("queue://me:a/b#c@d@h?table=t", ("queue://me:a%2Fb%23c%40d@h", "t", None, 0.5, False, ())),
        ({"type": "queue", "url": "h", "table": 2026}, ("h", "2026", None, 0.5, False, ())),
    ],
)
def test_open_sink_plugin_class_gets_parsed_arguments(spec, expected):
    assert open_sink(spec, "shop.orders").arguments == expected


def test_open_sink_plugin_function_gets_address_without_scheme(tmp_path):
    spec = merge_sink_specs(f"file:{tmp_path}/{{table}}", {"compression": "none"})
    assert open_sink(spec, "shop.orders").get_address() == f"{tmp_path}/orders"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("broken:x", "Cannot load acme_missing:Sink of the package first.*ModuleNotFoundError"),
        ("constant:x", "Cannot load acme_sinks:__name__ .*not a callable"),
        ("twice:x", "several plugins: .*package first, .*package second"),
        ("file:none", "returned NoneType, expected a paimon_sync.sinks.Sink"),
        ("file:", "A file sink needs 'path'"),
        ("file:x?password=hunter22", r"ValueError: login failed with \*\*\*$"),
        ("queue://h?sise=1", "Unknown queue sink key 'sise'. Did you mean 'size'"),
        ("queue://h?size=big", "'size' must be of type int, not 'big'"),
        ("queue://h?durable=2", "must be true or false"),
        ({"type": "queu"}, "Did you mean 'queue'"),
        ("queu://h", "Installed plugins: broken, constant, file, queue, regional, twice"),
    ],
)
def test_open_sink_invalid_plugin_or_key_names_cause(spec, message):
    with pytest.raises(InvalidArgument, match=message):
        open_sink(spec, "shop.orders")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://127.0.0.1:1/mart", ("shop", "orders", None)),
        ("duckdb:{directory}/mart.duckdb?table=t", (None, "t", None)),
        ("paimon:{directory}?table=copies.t", ("copies", "t", None)),
        ("parquet:{directory}", None),
    ],
)
def test_describe_destination_returns_names_without_connecting(url, expected, tmp_path):
    sink = open_sink(url.format(directory=tmp_path), "shop.orders")
    assert sink.describe_destination() == expected


def test_package_exports_every_listed_name():
    assert [getattr(sinks, name).__name__ for name in sinks.__all__] == sinks.__all__


@pytest.mark.parametrize(
    "sink", ["regional:out?location=EU", "{type: regional, path: out, location: EU}"]
)
def test_configuration_file_resolves_only_path_of_plugin(sink, tmp_path):
    SourceTable(tmp_path / "lake", "orders").commit_ids(1)
    config_path = tmp_path / "sync.yaml"
    config_path.write_text(
        "catalog: {warehouse: lake}\nstore: sqlite:///cursors.db\n"
        f"streams:\n  - name: s\n    table: shop.orders\n    sink: {sink}\n"
    )
    result = run_shell_command(f"paimon-sync run --config {config_path}", "")
    assert result.exit_code == 0, result.stderr
    assert list((tmp_path / "out" / "EU").glob("*/*.parquet"))
