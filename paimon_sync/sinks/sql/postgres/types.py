"""PostgreSQL's types, and the conversion of values to and from them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from paimon_sync.errors import UnsupportedValue
from paimon_sync.format.types import MAX_DECIMAL_PRECISION
from paimon_sync.sinks.sql.arrow_types import (
    build_decimal_type,
    get_ticks,
    is_list,
    iter_leaf_arrays,
    map_leaf_types,
)
from paimon_sync.sinks.sql.postgres.json_values import decode_json, encode_json

JSON = pa.json_(pa.large_string())
INSTANT_ARRAY = pa.list_(pa.timestamp("us", "UTC"))
_EPOCH_DAYS = 10_957
"""The days from 1970-01-01 to 2000-01-01, from which PostgreSQL counts."""
_MICROSECONDS_PER_DAY = 86_400_000_000
_MIN_DAY = -2_440_588
_MAX_DAY = 2_145_042_905
_MAX_MICROSECONDS = 2**63 - 1

_SQL_TYPES = {
    pa.bool_(): "boolean",
    pa.int16(): "smallint",
    pa.int32(): "integer",
    pa.int64(): "bigint",
    pa.float32(): "real",
    pa.float64(): "double precision",
    pa.large_string(): "text",
    pa.large_binary(): "bytea",
    pa.date32(): "date",
    pa.time64("us"): "time without time zone",
    pa.timestamp("us"): "timestamp without time zone",
    pa.timestamp("us", "UTC"): "timestamp with time zone",
}
_STORAGE_TYPES = {
    **{sql_type: storage_type for storage_type, sql_type in _SQL_TYPES.items()},
    "json": JSON,
    "character varying": pa.large_string(),
    "numeric": pa.decimal256(MAX_DECIMAL_PRECISION, 38),
    "time(6) without time zone": pa.time64("us"),
    "timestamp(6) without time zone": pa.timestamp("us"),
    "timestamp(6) with time zone": pa.timestamp("us", "UTC"),
    "timestamp(3) without time zone": pa.timestamp("ms"),
    "timestamp(3) with time zone": pa.timestamp("ms", "UTC"),
}
_NUMERIC = re.compile(r"numeric\((\d+),(\d+)\)")
_VARCHAR = re.compile(r"character varying\((\d+)\)")


def to_storage_type(data_type: pa.DataType) -> pa.DataType:
    """A list of scalars is an array. PostgreSQL has no counterpart for other nested types."""
    if is_list(data_type) and not pa.types.is_nested(data_type.value_type):
        return pa.list_(to_storage_type(data_type.value_type))
    if pa.types.is_nested(data_type):
        return JSON
    if pa.types.is_timestamp(data_type):
        return pa.timestamp("us", data_type.tz)
    return pa.int16() if data_type == pa.int8() else data_type


def format_type(storage_type: pa.DataType) -> str:
    if is_list(storage_type):
        return f"{format_type(storage_type.value_type)}[]"
    if pa.types.is_decimal(storage_type):
        return f"numeric({storage_type.precision},{storage_type.scale})"
    return "json" if storage_type == JSON else _SQL_TYPES[storage_type]


def parse_type(sql_type: str) -> pa.DataType | None:
    """Return the storage type of a type in the catalog's notation, or None if it has none."""
    if sql_type.endswith("[]"):
        element_type = None if _VARCHAR.match(sql_type) else parse_type(sql_type[:-2])
        return None if element_type is None else pa.list_(element_type)
    if numeric := _NUMERIC.fullmatch(sql_type):
        precision, scale = map(int, numeric.groups())
        is_supported = scale <= precision <= MAX_DECIMAL_PRECISION
        return build_decimal_type(precision, scale) if is_supported else None
    return pa.large_string() if _VARCHAR.fullmatch(sql_type) else _STORAGE_TYPES.get(sql_type)


def parse_max_length(sql_type: str) -> int | None:
    return int(varchar[1]) if (varchar := _VARCHAR.fullmatch(sql_type)) else None


def to_staged_type(storage_type: pa.DataType) -> pa.DataType:
    """pgpq encodes no decimal of more than 38 digits, and no array of zoned timestamps."""
    if storage_type == INSTANT_ARRAY:
        return pa.list_(pa.timestamp("us"))
    return map_leaf_types(
        storage_type, lambda leaf: pa.large_string() if pa.types.is_decimal256(leaf) else leaf
    )


def encode_values(values: pa.Array) -> pa.Array:
    """Convert `values` to their staged type. Raise UnsupportedValue if one would change."""
    storage_type = to_storage_type(values.type)
    if storage_type == JSON:
        return JSON.wrap_array(encode_json(values))
    for leaf in iter_leaf_arrays(values):
        _validate_values(leaf)
    return values.cast(to_staged_type(storage_type))


def _validate_values(values: pa.Array) -> None:
    data_type = values.type
    if data_type == pa.large_string():
        # Searching the buffer is much faster, but it may have bytes that belong to no value.
        data = values.buffers()[2]
        if data and b"\0" in data.to_pybytes() and pc.match_substring(values, "\0").true_count:
            raise UnsupportedValue("text with a NUL character")
    elif pa.types.is_timestamp(data_type) and data_type.unit == "ns":
        try:
            values.cast(pa.timestamp("us", data_type.tz))
        except pa.ArrowInvalid:
            raise UnsupportedValue("a timestamp with digits below a microsecond") from None
    elif pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        is_date = pa.types.is_date(data_type)
        minimum = _MIN_DAY if is_date else _MIN_DAY * _MICROSECONDS_PER_DAY
        maximum = _MAX_DAY if is_date else _MAX_MICROSECONDS
        bounds = pc.min_max(get_ticks(values)).as_py()
        if not minimum <= (bounds["min"] or 0) <= (bounds["max"] or 0) <= maximum:
            raise UnsupportedValue("a date outside the years 4713 BC to 5874897")


def decode_values(values: Sequence[Any], data_type: pa.DataType) -> pa.Array:
    """Convert fetched values. One that `data_type` cannot represent becomes null.

    Dates and timestamps arrive as days and microseconds since 2000, and JSON as text.
    """

    def convert(items: Sequence[Any]) -> pa.Array:
        if to_storage_type(data_type) == JSON:
            return decode_json(items, data_type)
        return _shift_to_unix_epoch(pa.array(items, data_type))

    conversion_errors = (pa.ArrowException, ValueError, TypeError, ArithmeticError)
    with suppress(*conversion_errors):
        return convert(values)
    if len(values) == 1:
        return pa.nulls(1, data_type)
    middle = len(values) // 2
    halves = (values[:middle], values[middle:])
    return pa.concat_arrays([decode_values(half, data_type) for half in halves])


def _shift_to_unix_epoch(values: pa.Array) -> pa.Array:
    """Raise ArrowInvalid if a date or a timestamp overflows, as `infinity` does."""
    data_type = values.type
    if is_list(data_type):
        items = [_shift_to_unix_epoch(values.values)]
        own_buffers = values.buffers()[: data_type.num_buffers]
        return pa.Array.from_buffers(data_type, len(values), own_buffers, children=items)
    if not (pa.types.is_date(data_type) or pa.types.is_timestamp(data_type)):
        return values
    ticks = get_ticks(values)
    ticks_per_day = 1 if pa.types.is_date(data_type) else _MICROSECONDS_PER_DAY
    return pc.add_checked(ticks, pa.scalar(_EPOCH_DAYS * ticks_per_day, ticks.type)).view(data_type)
