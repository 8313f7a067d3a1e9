"""The URLs and mappings of built-in sinks. No test connects."""

import pytest

from paimon_sync.errors import InvalidArgument
from paimon_sync.sinks import open_sink
from paimon_sync.sinks.registry import merge_sink_specs
from paimon_sync.stream.stores.url import StoreUrl


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://127.0.0.1:1/mart?user=me@corp",
        "postgresql://me@corp@127.0.0.1:1/mart",
        "postgresql://me:a/b@c@127.0.0.1:1/mart?application_name=sync@worker",
    ],
)
def test_open_sink_password_key_keeps_host_of_url_with_at_sign(url):
    sink = open_sink({"type": "postgres", "url": url, "password": "hunter2"}, "shop.orders")
    assert sink.get_address() == "postgresql://127.0.0.1:1/mart shop.orders"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("paimon:/lake?primary_key=a&primary_key=b", "two values for 'primary_key'"),
        ("http://127.0.0.1:1?table=a&table=b", "two values for 'table'"),
        ("parquet:/a?location=/b", "two values for 'location'"),
        ("parquet:/a?type=duckdb", "two values for 'type'"),
        ("http://127.0.0.1:1?TABLE=a", "Unknown clickhouse sink key 'TABLE'"),
        ("http://me:pa?table=hunter2@127.0.0.1:1", r"has \? in its password"),
    ],
)
def test_open_sink_ambiguous_query_is_rejected(url, message):
    with pytest.raises(InvalidArgument, match=message) as raised:
        open_sink(url, "shop.orders")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://127.0.0.1:1/mart?sslpassword=a%40b",
        "postgresql:///mart?host=127.0.0.1%3A1&host=127.0.0.1%3A2",
        "postgresql://me@127.0.0.1:1,127.0.0.1:2/mart?application_name=a%40b",
    ],
)
def test_client_settings_stay_in_url(url):
    keys = merge_sink_specs(f"{url}&password=a@b", {})
    assert keys == {"type": "postgres", "url": url, "password": "a@b"}


@pytest.mark.parametrize(
    ("source_name", "expected"), [("`a.b`.c", ("a.b", "c")), ("a.b.c", ("a", "b.c"))]
)
def test_paimon_sink_keeps_dot_in_its_part_of_source_name(source_name, expected, tmp_path):
    assert open_sink(f"paimon:{tmp_path}", source_name).describe_destination()[:2] == expected


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1:1/{database}", "postgresql://127.0.0.1:1/{table}", "paimon:/{table}"]
)
def test_open_sink_placeholder_in_server_address_is_rejected(url):
    with pytest.raises(InvalidArgument, match="is not replaced there"):
        open_sink(url, "shop.orders")


@pytest.mark.parametrize(
    ("remainder", "password"),
    [
        ("me:secret@127.0.0.1:1/mart?application_name=sync@worker&sslcert=/a/b", "secret"),
        ("me:a@b/c?d=e@127.0.0.1:1/mart", "a@b/c?d=e"),
    ],
)
def test_server_url_with_at_sign_in_query_keeps_host(remainder, password):
    url = StoreUrl.parse("postgresql", remainder)
    assert (url.password, url.hosts, url.path) == (password, "127.0.0.1:1", "mart")
