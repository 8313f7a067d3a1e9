"""A filter on the keys that a commit changed, with which a read skips the rest of the table."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from paimon_sync.format.arrays import ArrowColumn, to_arrow, to_contiguous, to_integers
from paimon_sync.format.data_file import DataFile
from paimon_sync.format.types import FLOAT_ROOTS, Field
from paimon_sync.read.file_reader import FileReader
from paimon_sync.read.merge.engine import Indices, Mask
from paimon_sync.read.merge.keys import to_comparable, to_key_value
from paimon_sync.read.merge.window import KeyRange
from paimon_sync.read.scan_context import ScanContext
from paimon_sync.read.statistics import ColumnStatistics

# Above this number of keys, the lookups cost more than the filter saves.
_MAX_KEYS = 200_000
# A value set is tested if it has at most this many values, or enough rows per value to test.
_SMALL_VALUE_SET_SIZE = 1024
_MIN_ROWS_PER_VALUE = 8


class ChangedKeyFilter:
    """Tests each key column independently, so it can have false positives."""

    def __init__(self, fields: Sequence[Field], keys: pa.Table) -> None:
        self.key_count = keys.num_rows
        self._fields = fields
        self._values_by_field_id = {
            field.id: to_comparable(to_contiguous(keys[field.name]))
            .unique()
            .sort(null_placement="at_start")
            for field in fields
        }

    @classmethod
    def from_files(cls, context: ScanContext, files: Sequence[DataFile]) -> ChangedKeyFilter | None:
        """Read the keys of `files`. Return None if there may be more than `_MAX_KEYS`."""
        if sum(map(_get_max_row_count, files)) > _MAX_KEYS:
            return None
        fields = context.schema.key_fields
        reader = FileReader(context, fields)
        reader.prefetch_files(files)
        batches = [batch for file in files for batch in reader.read_batches(file)]
        return cls(fields, pa.Table.from_batches(batches, reader.schema))

    def might_overlap(self, key_range: KeyRange[Any]) -> bool:
        """Return whether a changed key may be in `key_range`, by the first key column."""
        return not key_range.min_key or self._has_value_between(
            self._fields[0], key_range.min_key[0], key_range.max_key[0]
        )

    def is_exhausted_by(self, batch: pa.RecordBatch) -> bool:
        """Return whether no changed key can follow `batch` in a file that is sorted by key."""
        first_field = self._fields[0]
        values = self._values_by_field_id[first_field.id]
        last_value = to_comparable(batch[first_field.name].slice(batch.num_rows - 1))[0]
        return not len(values) or bool(to_key_value(values[-1]) < to_key_value(last_value))

    def matches(self, columns: Mapping[int, ArrowColumn]) -> ArrowColumn:
        masks = (
            _match_value_set(to_comparable(to_contiguous(columns[field_id])), values)
            for field_id, values in self._values_by_field_id.items()
        )
        return reduce(pc.and_, masks)

    def might_match(
        self, get_statistics: Callable[[int], ColumnStatistics | None], count: int
    ) -> Mask:
        mask = np.ones(count, np.bool_)
        # Statistics of floats order NaN and -0.0 differently from keys, so they are not used.
        for field in (field for field in self._fields if field.type.root not in FLOAT_ROOTS):
            if statistics := get_statistics(field.id):
                minimums = to_comparable(statistics.minimum).to_pylist()
                maximums = to_comparable(statistics.maximum).to_pylist()
                has_null = self._values_by_field_id[field.id].null_count > 0
                null_counts = statistics.null_count.to_pylist()
                mask &= [
                    minimum is None
                    or maximum is None
                    or (has_null and null_count != 0)
                    or self._has_value_between(field, minimum, maximum)
                    for minimum, maximum, null_count in zip(
                        minimums, maximums, null_counts, strict=True
                    )
                ]
        return mask

    def _has_value_between(self, field: Field, minimum: Any, maximum: Any) -> bool:
        values = self._values_by_field_id[field.id]
        index = bisect_left(values, minimum, key=to_key_value)
        return index < len(values) and bool(to_key_value(values[index]) <= maximum)


def _match_value_set(column: pa.Array, values: pa.Array) -> pa.Array:
    """Return a mask of the rows of `column` that may be in the sorted, distinct `values`.

    Where the lookups would cost more than they save, all rows match.
    """
    max_lookup_count = max(len(column) // _MIN_ROWS_PER_VALUE, _SMALL_VALUE_SET_SIZE)
    if not values.null_count and _is_searchable(column):
        start = pc.search_sorted(values, column[0]).as_py()
        values = values[start : pc.search_sorted(values, column[-1], "right").as_py()]
        if min(len(values), len(column)) <= max_lookup_count:
            return to_arrow(_match_sorted_column(column, values))
    elif len(values) > max_lookup_count and column.null_count < len(column):
        minimum, maximum = pc.min_max(column).as_py().values()
        start = 0 if column.null_count else bisect_left(values, minimum, key=to_key_value)
        values = values[start : bisect_right(values, maximum, key=to_key_value)]
    if len(values) > max_lookup_count:
        return to_arrow(np.ones(len(column), np.bool_))
    return pc.is_in(column, value_set=values)


def _is_searchable(column: pa.Array) -> bool:
    """Return whether `column` has at least two integers or strings, sorted and without nulls."""
    if column.null_count or not (pa.types.is_integer(column.type) or column.type == pa.binary()):
        return False
    return bool(pc.all(pc.less_equal(column[:-1], column[1:])).as_py())


def _match_sorted_column(column: pa.Array, values: pa.Array) -> Mask:
    """Search the longer of two sorted arrays for the shorter, which is faster than hashing."""
    if len(values) > len(column):
        starts, stops = _find_equal_ranges(values, column)
        return starts < stops
    bounds = np.column_stack(_find_equal_ranges(column, values)).ravel()
    run_lengths = np.diff(bounds, prepend=0, append=len(column))
    return np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths)


def _find_equal_ranges(sorted_values: pa.Array, needles: pa.Array) -> list[Indices]:
    """Return the start and the stop of each needle's occurrences in `sorted_values`."""
    sides = ("left", "right")
    return [to_integers(pc.search_sorted(sorted_values, needles, side)) for side in sides]


def _get_max_row_count(file: DataFile) -> int:
    return (file.selection_vector and file.selection_vector.cardinality) or file.row_count
