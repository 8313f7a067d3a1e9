"""Page pruning: reading only the pages of a row group that may match, by its page index.

pyarrow cannot skip a page, so the selected pages of each column are copied into a small in-memory
file of their own.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from paimon_sync.format.types import Field
from paimon_sync.read.decode.base import ByteRange, FileReadRequest, prefetch_ranges
from paimon_sync.read.decode.parquet.file import OpenParquetFile, open_parquet_file
from paimon_sync.read.decode.parquet.footer import MAGIC, assemble_file, decode_prefix
from paimon_sync.read.decode.parquet.page_index import (
    FilterColumn,
    RowRanges,
    find_matching_rows,
    find_overlapping,
    get_page_boundaries,
    read_page_locations,
    to_row_ranges,
)
from paimon_sync.read.decode.parquet.thrift import (
    DICTIONARY_ENCODINGS,
    REPEATED,
    ColumnChunk,
    ColumnMetaData,
    FileMetaDataPrefix,
    PageHeader,
    PageLocation,
    RowGroup,
    SchemaElement,
)
from paimon_sync.read.statistics import ColumnStatistics

# If a larger fraction of its rows may match, a row group is read whole.
_MAX_SELECTED_FRACTION = 0.75

type PrunedBatches = Iterable[tuple[int, pa.RecordBatch]]
"""Batches, each after the index of its first row in the row group."""


class _TopLevelColumn(NamedTuple):
    """A top-level column, with a schema of that column alone and its leaf indices in the file."""

    name: str
    prefix: FileMetaDataPrefix
    leaf_indices: range

    @property
    def is_repeated(self) -> bool:
        """Whether a page may contain more values than rows."""
        return any(element.repetition_type == REPEATED for element in self.prefix.schema[1:])


class _LeafSelection(NamedTuple):
    """The selected data pages of one leaf column, with the row count of each."""

    metadata: ColumnMetaData
    locations: list[PageLocation]
    row_counts: list[int]


class _ColumnSelection(NamedTuple):
    """Row ranges of a column, and for each of its leaves the pages with exactly those rows."""

    column: _TopLevelColumn
    row_ranges: RowRanges
    leaves: list[_LeafSelection]

    @property
    def page_bytes(self) -> int:
        """The size without dictionary pages, which a read of the whole row group also buffers."""
        return sum(page.compressed_page_size for leaf in self.leaves for page in leaf.locations)

    def iter_byte_ranges(self) -> Iterator[ByteRange]:
        """Yield the byte ranges of the dictionary pages and the selected data pages."""
        for leaf in self.leaves:
            offset = leaf.metadata.first_page_offset
            yield offset, leaf.metadata.data_page_offset - offset
            yield from ((page.offset, page.compressed_page_size) for page in leaf.locations)


class _BatchRange(NamedTuple):
    """The rows of one output batch, relative to the row group."""

    start: int
    length: int


def select_pages(
    request: FileReadRequest,
    source: pa.NativeFile,
    file: OpenParquetFile,
    group_indices: Sequence[int],
    filter_statistics: Mapping[Field, ColumnStatistics],
) -> dict[int, Callable[[int], PrunedBatches]]:
    """Return a function that reads the selected pages, for each row group that is worth pruning.

    That function takes the rows per batch. If the page index is inconsistent, it raises before it
    returns any row.
    """
    suffix = file.footer.layout
    row_groups = {index: suffix.row_groups[index] for index in group_indices}
    paths = file.reader.column_paths
    filter_columns = {
        paths.index([field.name]): FilterColumn(field, statistics)
        for field, statistics in filter_statistics.items()
    }
    selected_rows = {
        index: ranges
        for index, ranges in find_matching_rows(request, source, row_groups, filter_columns).items()
        if _count_rows(ranges) <= _MAX_SELECTED_FRACTION * row_groups[index].num_rows
    }
    if not (selected_rows and (prefix := decode_prefix(file.footer.encoded))):
        return {}
    columns = [c for c in _iter_columns(prefix.metadata) if c.name in request.requested_names]
    groups_to_read = {i: row_groups[i] for i, ranges in selected_rows.items() if len(ranges)}
    locations = read_page_locations(source, groups_to_read, file.leaf_indices)
    page_readers: dict[int, Callable[[int], PrunedBatches]] = {}
    for index, ranges in selected_rows.items():
        if not len(ranges):
            page_readers[index] = lambda _: ()
        elif index in locations:
            selections = [
                _select_column_pages(column, row_groups[index], locations[index], ranges)
                for column in columns
            ]
            if 2 * sum(item.page_bytes for item in selections) <= request.max_buffered_bytes:
                page_readers[index] = partial(
                    _read_selected_pages, source, suffix.created_by, selections, ranges
                )
    return page_readers


def _count_rows(ranges: RowRanges) -> int:
    return int((ranges[:, 1] - ranges[:, 0]).sum())


def _iter_columns(prefix: FileMetaDataPrefix) -> Iterator[_TopLevelColumn]:
    root, *elements = prefix.schema
    subtree: list[SchemaElement] = []
    pending_count = 1
    first_leaf_index = 0
    for element in elements:
        subtree.append(element)
        pending_count += (element.num_children or 0) - 1
        if not pending_count:
            leaf_count = sum(node.type is not None and not node.num_children for node in subtree)
            leaf_indices = range(first_leaf_index, first_leaf_index + leaf_count)
            column_prefix = prefix.copy_with(schema=[root.copy_with(num_children=1), *subtree])
            yield _TopLevelColumn(subtree[0].name.decode(), column_prefix, leaf_indices)
            subtree = []
            pending_count = 1
            first_leaf_index = leaf_indices.stop


def _select_column_pages(
    column: _TopLevelColumn,
    row_group: RowGroup,
    locations_by_leaf: dict[int, list[PageLocation]],
    requested_ranges: RowRanges,
) -> _ColumnSelection:
    boundaries_by_leaf = {
        index: get_page_boundaries(locations_by_leaf[index], row_group)
        for index in column.leaf_indices
    }
    # The leaves of a nested column are decoded together, so it is split only at shared boundaries.
    shared_boundaries = reduce(np.intersect1d, boundaries_by_leaf.values())
    ranges = to_row_ranges(shared_boundaries, find_overlapping(shared_boundaries, requested_ranges))
    leaves = []
    for leaf_index, boundaries in boundaries_by_leaf.items():
        locations = locations_by_leaf[leaf_index]
        row_counts = np.diff(boundaries).tolist()
        page_indices = np.flatnonzero(find_overlapping(boundaries, ranges)).tolist()
        metadata = row_group.columns[leaf_index].meta_data
        metadata = metadata.copy_with(
            dictionary_page_offset=metadata.first_page_offset, data_page_offset=locations[0].offset
        )
        leaves.append(
            _LeafSelection(
                metadata,
                [locations[index] for index in page_indices],
                [row_counts[index] for index in page_indices],
            )
        )
    return _ColumnSelection(column, ranges, leaves)


def _read_selected_pages(
    source: pa.NativeFile,
    created_by: bytes | None,
    selections: Sequence[_ColumnSelection],
    requested_ranges: RowRanges,
    batch_rows: int,
) -> PrunedBatches:
    prefetch_ranges(source, (item for s in selections for item in s.iter_byte_ranges()))
    batch_ranges = [
        _BatchRange(start, min(batch_rows, range_stop - start))
        for range_start, range_stop in requested_ranges.tolist()
        for start in range(range_start, range_stop, batch_rows)
    ]
    columns = [
        _slice_values(
            _decode_column(
                _build_column_file(source, created_by, selection), selection, batch_rows
            ),
            selection.row_ranges,
            batch_ranges,
        )
        for selection in selections
    ]
    names = [selection.column.name for selection in selections]
    return _combine_columns(names, columns, batch_ranges)


def _combine_columns(
    names: list[str],
    columns: Sequence[Iterator[pa.ChunkedArray]],
    batch_ranges: Sequence[_BatchRange],
) -> PrunedBatches:
    for batch_range, *arrays in zip(batch_ranges, *columns, strict=True):
        start = batch_range.start
        # This is one batch, unless a string column exceeds the capacity of an array.
        for batch in pa.Table.from_arrays(arrays, names).combine_chunks().to_batches():
            yield start, batch
            start += batch.num_rows


def _build_column_file(
    source: pa.NativeFile, created_by: bytes | None, selection: _ColumnSelection
) -> bytes:
    """Build a Parquet file that contains only the selected pages of one column."""
    all_pages = []
    chunks = []
    offset = len(MAGIC)
    is_repeated = selection.column.is_repeated
    for leaf in selection.leaves:
        pages = [source.read_at(page.compressed_page_size, page.offset) for page in leaf.locations]
        headers = [
            header.data_page_header or header.data_page_header_v2
            for header in map(PageHeader.decode, pages)
        ]
        value_counts = [header.num_values if header else -1 for header in headers]
        if -1 in value_counts or (not is_repeated and value_counts != leaf.row_counts):
            raise _build_mismatch_error(selection)
        # After a fallback to PLAIN, the dictionary page remains and is often the largest page.
        dictionary_page = b""
        if any(header and header.encoding in DICTIONARY_ENCODINGS for header in headers):
            start = leaf.metadata.first_page_offset
            dictionary_page = source.read_at(leaf.metadata.data_page_offset - start, start)
        size = len(dictionary_page) + sum(map(len, pages))
        metadata = leaf.metadata.copy_with(
            num_values=sum(value_counts),
            total_compressed_size=size,
            data_page_offset=offset + len(dictionary_page),
            dictionary_page_offset=offset if dictionary_page else None,
        )
        chunks.append(ColumnChunk(file_offset=0, meta_data=metadata))
        all_pages += [dictionary_page, *pages]
        offset += size
    # pyarrow stops at `num_rows`, so one more is declared to detect pages with surplus rows.
    num_rows = _count_rows(selection.row_ranges) + is_repeated
    row_group = RowGroup(columns=chunks, total_byte_size=offset, num_rows=num_rows)
    return assemble_file(selection.column.prefix, created_by, [row_group], all_pages)


def _decode_column(
    content: bytes, selection: _ColumnSelection, batch_rows: int
) -> Iterator[pa.Array]:
    def decode_arrays() -> Iterator[pa.Array]:
        reader = open_parquet_file(pa.BufferReader(content), [selection.column.name]).reader
        batches = reader.iter_batches(batch_rows, [0], use_threads=False)
        return (batch.column(0) for batch in batches)

    arrays = decode_arrays()
    if not selection.column.is_repeated:
        return arrays
    # The rows of repeated pages can only be counted by decoding, and a wrong count would misalign
    # the column.
    first_array = next(arrays)
    expected_row_count = _count_rows(selection.row_ranges)
    if len(first_array) + sum(map(len, arrays)) != expected_row_count:
        raise _build_mismatch_error(selection)
    return iter([first_array]) if len(first_array) == expected_row_count else decode_arrays()


def _build_mismatch_error(selection: _ColumnSelection) -> ValueError:
    name = selection.column.name
    return ValueError(f"the offset index of column {name!r} does not match its pages")


def _slice_values(
    arrays: Iterator[pa.Array], ranges: RowRanges, batch_ranges: Sequence[_BatchRange]
) -> Iterator[pa.ChunkedArray]:
    """Yield the values of each batch. `arrays` has the rows of `ranges`, which cover all those."""
    cumulative_counts = np.cumsum(ranges[:, 1] - ranges[:, 0])
    array = pa.nulls(0)
    array_start = 0
    for start, length in batch_ranges:
        range_index = int(ranges[:, 1].searchsorted(start, "right"))
        position = int(cumulative_counts[range_index] - (ranges[range_index, 1] - start))
        stop = position + length
        slices = []
        while position < stop:
            if position < array_start + len(array):
                slices.append(array.slice(position - array_start, stop - position))
                position += len(slices[-1])
            elif (next_array := next(arrays, None)) is not None:
                array_start += len(array)
                array = next_array
            else:
                raise ValueError(
                    f"the selected pages have {array_start + len(array)} rows, "
                    f"expected {cumulative_counts[-1]} from the offset index"
                )
        yield pa.chunked_array(slices)
