"""Conversions of flat arrays between Arrow and NumPy.

pyarrow's own conversions import pandas, which is slow.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

type ArrowColumn = pa.Array | pa.ChunkedArray


def to_contiguous(column: ArrowColumn) -> pa.Array:
    """Return `column` as one array, copying only if it has several chunks."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return pa.concat_arrays(column.chunks) if column.num_chunks > 1 else _get_only_chunk(column)


def _get_only_chunk(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks else pa.nulls(0, column.type)


def to_integers(column: ArrowColumn) -> npt.NDArray[Any]:
    """View fixed-width values as signed integers. The value at a null is undefined."""
    array = to_contiguous(column)
    width = array.type.byte_width
    if not len(array):
        return np.empty(0, f"i{width}")
    return np.frombuffer(array.buffers()[1], f"i{width}", len(array), array.offset * width)


def to_mask(column: ArrowColumn) -> npt.NDArray[np.bool_]:
    """Convert a boolean column without nulls to a NumPy mask."""
    return to_integers(column.cast(pa.int8())).view(np.bool_)


def is_in_set(column: ArrowColumn, values: Collection[Any]) -> npt.NDArray[np.bool_]:
    """Return a mask of the elements of `column` that are in `values`. `column` has no nulls."""
    encoded = to_contiguous(column).dictionary_encode()
    value_set = set(values)
    is_member = np.array([value in value_set for value in encoded.dictionary.to_pylist()], np.bool_)
    mask: npt.NDArray[np.bool_] = is_member.take(to_integers(encoded.indices))
    return mask


def to_arrow(
    values: npt.NDArray[Any],
    arrow_type: pa.DataType | None = None,
    valid: npt.NDArray[np.bool_] | None = None,
) -> pa.Array:
    """Wrap the bits of `values` in an Arrow array, with nulls where `valid` is False."""
    data = to_bitmap(values) if values.dtype == np.bool_ else pa.py_buffer(values.ravel())
    arrow_type = arrow_type or pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(arrow_type, len(values), [to_bitmap(valid), data])


def to_string_array(strings: Sequence[str]) -> pa.Array:
    """Convert a few `strings` to an Arrow array."""
    encoded = [string.encode() for string in strings]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(
        len(encoded), *map(pa.py_buffer, (offsets, b"".join(encoded)))
    )


def to_bitmap(mask: npt.NDArray[np.bool_] | None) -> pa.Buffer | None:
    """Pack `mask` into an Arrow bitmap."""
    return None if mask is None else pa.py_buffer(np.packbits(mask, bitorder="little"))


def get_struct_children(array: pa.Array) -> dict[str, pa.Array]:
    """Return a struct array's children by name. They are null wherever the struct is null."""
    return dict(zip((field.name for field in array.type), array.flatten(), strict=True))
