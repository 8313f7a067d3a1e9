"""The construction of a sink from a URL or a mapping, as flags and configuration give them."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urlencode

from paimon_sync import sinks
from paimon_sync.config.callables import get_signature
from paimon_sync.config.placeholders import expand_placeholders, has_placeholder
from paimon_sync.config.urls import escape_user_info, parse_query
from paimon_sync.config.values import parse_boolean
from paimon_sync.errors import InvalidArgument, build_unknown_name_error
from paimon_sync.redaction import redact
from paimon_sync.sinks.plugins import list_plugin_types, load_plugin
from paimon_sync.sinks.table_names import (
    format_clickhouse_table,
    format_paimon_table,
    format_sql_table,
)

if TYPE_CHECKING:
    from paimon_sync.stream.sink import Sink

_CLICKHOUSE_SCHEMES = {
    "http": "http",
    "https": "https",
    "clickhouse": "http",
    "clickhouses": "https",
    "chdb": "chdb",
}
_POSTGRES_SCHEMES = ("postgres", "postgresql")
_CLASS_NAMES = {
    "clickhouse": "ClickHouseSink",
    "parquet": "ParquetSink",
    "paimon": "PaimonSink",
    "postgres": "PostgresSink",
    "duckdb": "DuckDBSink",
}
BUILT_IN_TYPES = tuple(_CLASS_NAMES)
# The keys that locate the destination. The first is required. Any other key is a keyword argument.
_ADDRESS_KEYS = {
    "clickhouse": ("url", "user", "password", "table"),
    "parquet": ("location",),
    "paimon": ("catalog", "table"),
    "postgres": ("url", "user", "password", "table"),
    "duckdb": ("path", "table"),
}
# `//user:password` that a ? has cut off, unlike `//host:port`.
_TRUNCATED_USER_INFO = re.compile(r"//[^/:@\[]*:(?!\d+(?:[/,]|$))[^@]*")


class _SinkArguments(NamedTuple):
    address: dict[str, Any]
    """The values of `_ADDRESS_KEYS`."""
    keywords: dict[str, Any]


def open_sink(spec: str | Mapping[str, Any], table_name: str) -> Sink:
    """Create the sink that a URL or a mapping describes. Nothing connects until it is used.

    Args:
        spec: A URL, or a mapping with `type` and that sink's arguments. `{database}` and `{table}`
            in the destination's name are replaced by the source's.
        table_name: The source table, as `database.table`.

    Returns:
        The sink.

    Raises:
        InvalidArgument: The sink type, a key, a placeholder or a value is invalid, or the type's
            plugin cannot be loaded.
    """
    sink_type, provided = _parse_spec(spec)
    if sink_type not in _CLASS_NAMES:
        return load_plugin(sink_type).create_sink(provided, table_name)
    arguments = _parse_arguments(sink_type, provided)
    builders = {
        "clickhouse": _build_clickhouse_sink,
        "parquet": _build_parquet_sink,
        "paimon": _build_paimon_sink,
        "postgres": _build_postgres_sink,
        "duckdb": _build_duckdb_sink,
    }
    return builders[sink_type](arguments.address, arguments.keywords, table_name)


def list_sink_types() -> list[str]:
    """List the values that a sink's `type` can have. No plugin is imported.

    Returns:
        The built-in types, then those of the installed plugins.
    """
    return list(dict.fromkeys([*_CLASS_NAMES, *map(_normalize_sink_type, list_plugin_types())]))


def get_sink_type(spec: str | Mapping[str, Any]) -> str:
    """Find the type of the sink that a URL or a mapping describes.

    Args:
        spec: A URL or a mapping, as for `open_sink`.

    Returns:
        One of `list_sink_types`.

    Raises:
        InvalidArgument: The type is missing or unknown.
    """
    return _parse_spec(spec)[0]


def merge_sink_specs(
    base: str | Mapping[str, Any], override: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Add the keys of `override` to a sink's URL or mapping, unless it names another `type`."""
    keys = _parse_url(base.strip()) if isinstance(base, str) else base
    base_type = _normalize_sink_type(keys.get("type"))
    if _normalize_sink_type(override.get("type") or base_type) != base_type:
        return override
    return {**keys, **override, "type": keys.get("type")}


def _parse_spec(spec: object) -> tuple[str, dict[str, Any]]:
    """Return the sink's type, and its other keys that have a value."""
    if isinstance(spec, str):
        spec = _parse_url(spec.strip())
    if not isinstance(spec, Mapping):
        raise InvalidArgument(f"A sink must be a URL or a mapping, not {type(spec).__name__}")
    provided = {name: value for name, value in spec.items() if value is not None}
    if "type" not in provided:
        raise InvalidArgument(f"A sink needs a 'type': {', '.join(list_sink_types())}")
    sink_type = _normalize_sink_type(provided.pop("type"))
    if sink_type not in _CLASS_NAMES and sink_type not in list_plugin_types():
        raise build_unknown_name_error("sink type", sink_type, list_sink_types())
    return sink_type, provided


def _normalize_sink_type(value: object) -> str:
    name = str(value).strip().lower()
    return "postgres" if name in _POSTGRES_SCHEMES else name


def _parse_url(url: str) -> dict[str, Any]:
    address, _, query = url.partition("?")
    scheme, _, remainder = address.partition(":")
    scheme = scheme.lower()
    parameters = parse_query(query)
    if any("@" in name for name, _ in parameters) or (
        "@" in query and _TRUNCATED_USER_INFO.fullmatch(remainder)
    ):
        raise InvalidArgument("The sink's URL has ? in its password. Write that as %3F")
    if scheme in (*_CLICKHOUSE_SCHEMES, *_POSTGRES_SCHEMES):
        sink_type = "clickhouse" if scheme in _CLICKHOUSE_SCHEMES else "postgres"
        settings = [pair for pair in parameters if _is_client_setting(sink_type, pair[0])]
        client_url = f"{address}?{urlencode(settings, quote_via=quote)}".rstrip("?")
        sink_parameters = [pair for pair in parameters if pair not in settings]
        return _build_keys(sink_type, [("url", client_url), *sink_parameters])
    if scheme in _CLASS_NAMES and remainder:
        location = remainder.removeprefix("//")
        return _build_keys(scheme, [(_ADDRESS_KEYS[scheme][0], location), *parameters])
    plugin_types = [name for name in list_sink_types() if name not in _CLASS_NAMES]
    if scheme in plugin_types:
        address_key = load_plugin(scheme).address_key
        location = address if address_key == "url" else remainder.removeprefix("//")
        return _build_keys(
            scheme, [(address_key, location), *parameters] if location else parameters
        )
    raise InvalidArgument(
        "The sink's URL has no valid sink type as its scheme",
        remedy="Write http(s)://host:8123/database for ClickHouse, postgresql://host/database "
        "for PostgreSQL, duckdb:FILE for DuckDB, parquet:LOCATION for a "
        "directory of Parquet files, or paimon:WAREHOUSE?table=db.t for a Paimon table."
        + (f" Installed plugins: {', '.join(plugin_types)}." if plugin_types else ""),
    )


def _is_client_setting(sink_type: str, name: str) -> bool:
    """Return whether a query parameter is neither a sink key nor a likely typo of one."""
    # Of libpq's keywords, only `sslpassword` resembles a sink key.
    return name == "sslpassword" or not get_close_matches(
        name.lower(), _list_keys(sink_type), 1, 0.8
    )


def _build_keys(sink_type: str, parameters: list[tuple[str, str]]) -> dict[str, Any]:
    keys = {"type": sink_type}
    for name, value in parameters:
        if keys.setdefault(name, value) != value:
            raise InvalidArgument(f"The sink's URL has two values for {name!r}, expected one")
    return keys


@cache
def _get_defaults(sink_type: str) -> dict[str, Any]:
    parameters = get_signature(getattr(sinks, _CLASS_NAMES[sink_type])).parameters.values()
    return {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.kind is parameter.KEYWORD_ONLY
    }


def _list_keys(sink_type: str) -> list[str]:
    return [*_ADDRESS_KEYS[sink_type], *_get_defaults(sink_type)]


def _parse_arguments(sink_type: str, provided: dict[str, Any]) -> _SinkArguments:
    """Validate `provided`, and separate the destination's address from the keyword arguments."""
    defaults = _get_defaults(sink_type)
    valid_keys = _list_keys(sink_type)
    for name, value in provided.items():
        if name not in valid_keys:
            raise build_unknown_name_error(f"{sink_type} sink key", name, valid_keys)
        if isinstance(defaults.get(name), bool):
            provided[name] = parse_boolean(name, value)
        elif isinstance(defaults.get(name), str):
            provided[name] = _to_string(name, value)
    if (required_key := _ADDRESS_KEYS[sink_type][0]) not in provided:
        raise InvalidArgument(f"A {sink_type} sink needs {required_key!r}")
    if required_key in ("url", "catalog") and has_placeholder(redact(provided[required_key])):
        raise InvalidArgument(
            f"The sink's {required_key!r} has a placeholder, which is not replaced there",
            remedy="Put it in 'table', as in ?table={database}.{table}.",
        )
    address = {name: provided.pop(name) for name in _ADDRESS_KEYS[sink_type] if name in provided}
    return _SinkArguments(address, provided)


def _to_string(name: str, value: object) -> str:
    if isinstance(value, Mapping | list):
        raise InvalidArgument(f"The sink's {name!r} must be a string, not {type(value).__name__}")
    return str(value)


def _get_table_pattern(address: dict[str, Any], default: str = "{database}.{table}") -> str:
    return _to_string("table", address.get("table", default))


def _apply_credentials(location: str, address: dict[str, Any], default_user: str) -> str:
    """Put the keys `user` and `password` in the part of a URL that follows `://`."""
    if "user" not in address and "password" not in address:
        return location
    # An @ in the path or the query, as in `?user=me@corp`, does not end the user info.
    authority = re.split(r"[/?]", location, maxsplit=1)[0]
    user_info = authority.rpartition("@")[0]
    location = location[authority.rfind("@") + 1 :]
    user, _, password = user_info.partition(":")
    credentials = {"user": user or default_user, "password": password}
    credentials |= {
        name: quote(str(address[name]), safe="") for name in credentials if name in address
    }
    return f"{credentials['user']}:{credentials['password']}@{location}"


def _build_clickhouse_sink(
    address: dict[str, Any], arguments: dict[str, Any], table_name: str
) -> Sink:
    url = escape_user_info(_to_string("url", address["url"]).strip())
    scheme, _, remainder = url.partition("://")
    scheme = _CLICKHOUSE_SCHEMES.get(scheme.lower(), scheme)
    remainder = _apply_credentials(remainder, address, default_user="default")
    has_database = scheme != "chdb" and remainder.partition("?")[0].strip("/").count("/")
    pattern = _get_table_pattern(address, "{table}" if has_database else "{database}.{table}")
    table = format_clickhouse_table(pattern, table_name)
    if "view" in arguments:
        arguments["view"] = expand_placeholders(_to_string("view", arguments["view"]), table_name)
    return sinks.ClickHouseSink(f"{scheme}://{remainder}", table, **arguments)


def _build_parquet_sink(
    address: dict[str, Any], arguments: dict[str, Any], table_name: str
) -> Sink:
    location = expand_placeholders(_to_string("location", address["location"]), table_name)
    return sinks.ParquetSink(location, **arguments)


def _build_paimon_sink(address: dict[str, Any], arguments: dict[str, Any], table_name: str) -> Sink:
    from paimon_sync.catalog import Catalog

    catalog = Catalog.open(address["catalog"])
    table = format_paimon_table(_get_table_pattern(address), table_name)
    sink: Sink = sinks.PaimonSink(catalog, table, **arguments)
    return sink


def _build_postgres_sink(
    address: dict[str, Any], arguments: dict[str, Any], table_name: str
) -> Sink:
    url = escape_user_info(_to_string("url", address["url"]).strip())
    scheme, separator, remainder = url.partition("://")
    if separator:
        url = f"{scheme}://{_apply_credentials(remainder, address, default_user='')}"
    elif "user" in address or "password" in address:
        raise InvalidArgument("The sink's 'user' and 'password' need a 'url' with postgresql://")
    table = format_sql_table(_get_table_pattern(address), table_name)
    return sinks.PostgresSink(url, table, **arguments)


def _build_duckdb_sink(address: dict[str, Any], arguments: dict[str, Any], table_name: str) -> Sink:
    table = format_sql_table(_get_table_pattern(address), table_name)
    path = expand_placeholders(_to_string("path", address["path"]), table_name)
    return sinks.DuckDBSink(path, table, **arguments)
