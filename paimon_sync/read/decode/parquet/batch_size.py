"""The number of rows in each batch of a Parquet file, from estimates of their decoded size.

The stored size says little: dictionary, prefix and run-length encodings store a long value once,
however often it is repeated.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from paimon_sync.read.decode.base import MAX_BUFFERED_BYTES, FileReadRequest, get_batch_bytes
from paimon_sync.read.decode.parquet.file import OpenParquetFile, sample_value_lengths

# A file is not examined if it cannot exceed this many batches, even if every value is the longest.
_MAX_UNEXAMINED_BATCHES = 4
# In a row group of more batches than this, the long rows may be too concentrated for an average.
_MAX_AVERAGED_BATCHES = 8
_MAX_ROWS_OF_UNKNOWN_SIZE = 4096
# Assuming that every value is the longest would make batches tiny because of one outlier.
_MAX_LENGTH_UNDERESTIMATE = 16
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}
_DEFAULT_VALUE_BYTES = 8
# Writers end a page, also a dictionary page, at this size by default.
_PAGE_BYTES = 1 << 20
# An open column keeps its largest page compressed, decompressed and, if a dictionary, decoded.
_PAGE_COPY_COUNT = 3


class SizeProfile(NamedTuple):
    """The decoded bytes before each of some ascending row indices, from 0 to the row count.

    Rows between two indices are assumed to be of equal size.
    """

    row_indices: npt.NDArray[np.float64]
    cumulative_bytes: npt.NDArray[np.float64]

    @classmethod
    def from_sizes(cls, row_indices: Sequence[float], sizes: Sequence[float]) -> SizeProfile:
        return cls(np.array(row_indices, np.float64), np.cumsum([0.0, *sizes]))

    def count_bytes_before(self, row_indices: npt.ArrayLike) -> npt.NDArray[np.float64]:
        return np.interp(row_indices, self.row_indices, self.cumulative_bytes)  # type: ignore[arg-type]


class BatchSizer(NamedTuple):
    """Limits the batches of consecutive row groups to `max_rows`, and to `max_bytes` if needed."""

    max_rows: int
    max_bytes: int = 0
    profile: SizeProfile | None = None

    def count_batch_rows(self, start: int) -> int:
        """Return the most rows that the batch that starts at row `start` may have."""
        if self.profile is None:
            return self.max_rows
        end_bytes = self.profile.count_bytes_before(start) + self.max_bytes
        end = np.interp(end_bytes, self.profile.cumulative_bytes, self.profile.row_indices)
        return min(max(int(end) - start, 1), self.max_rows)

    def count_densest_batch_rows(self) -> int:
        """Return a row count that is within the limits wherever the batch starts."""
        if self.profile is None:
            return self.max_rows
        row_bytes = np.diff(self.profile.cumulative_bytes) / np.diff(self.profile.row_indices)
        return min(max(int(self.max_bytes / row_bytes.max()), 1), self.max_rows)


class _VariableLeaf(NamedTuple):
    """A leaf column whose size differs between rows. `value_bytes` excludes a string's content."""

    leaf_index: int
    value_bytes: int
    is_byte_array: bool


class SizeEstimator:
    """Estimates the decoded size of the requested columns of one file."""

    def __init__(
        self, request: FileReadRequest, source: pa.NativeFile, file: OpenParquetFile
    ) -> None:
        self._request = request
        self._source = source
        self._file = file
        self._metadata = file.reader.metadata
        self._fixed_row_bytes = 0
        self._leaves: list[_VariableLeaf] = []
        has_repeated_leaf = False
        for index in file.leaf_indices:
            column = self._metadata.schema.column(index)
            physical_type = column.physical_type
            value_bytes = _VALUE_BYTES.get(physical_type, max(column.length, _DEFAULT_VALUE_BYTES))
            has_repeated_leaf |= column.max_repetition_level > 0
            if physical_type == "BYTE_ARRAY" or column.max_repetition_level:
                self._leaves.append(
                    _VariableLeaf(index, value_bytes, physical_type == "BYTE_ARRAY")
                )
            else:
                self._fixed_row_bytes += value_bytes
        limit = _MAX_UNEXAMINED_BATCHES * request.batch_bytes
        self._is_small = not has_repeated_leaf and self._compute_max_flat_bytes() < limit

    def build_sizer(self, group_indices: Sequence[int]) -> BatchSizer:
        """Return the limits for reading the non-empty row groups `group_indices` in one pass."""
        max_rows = self._request.batch_rows
        if self._is_small:
            return BatchSizer(max_rows)
        max_bytes = self._request.batch_bytes
        row_indices = [0.0]
        sizes: list[float] = []
        for group_index in group_indices:
            row_count = self._metadata.row_group(group_index).num_rows
            leaf_sizes = [self._estimate_leaf_bytes(group_index, leaf) for leaf in self._leaves]
            averaged_bytes = sum(leaf_sizes)
            page_profiles = []
            if averaged_bytes > _MAX_AVERAGED_BATCHES * max_bytes:
                for leaf, size in zip(self._leaves, leaf_sizes, strict=True):
                    if size > max_bytes and (
                        profile := self._read_page_profile(group_index, leaf, row_count)
                    ):
                        page_profiles.append(profile)
                        averaged_bytes -= min(profile.cumulative_bytes[-1], size)
            if averaged_bytes > _MAX_AVERAGED_BATCHES * max_bytes:
                max_rows = min(max_rows, _MAX_ROWS_OF_UNKNOWN_SIZE)
            # The minimum of one byte per row keeps the cumulative sizes strictly ascending.
            averaged_bytes = max(averaged_bytes + self._fixed_row_bytes * row_count, row_count)
            first_row = row_indices[-1]
            if page_profiles:
                bounds = np.unique(np.concatenate([item.row_indices for item in page_profiles]))
                page_bytes = sum(item.count_bytes_before(bounds) for item in page_profiles)
                row_indices += (first_row + bounds[1:]).tolist()
                sizes += np.diff(page_bytes + bounds * averaged_bytes / row_count).tolist()
            else:
                row_indices.append(first_row + row_count)
                sizes.append(averaged_bytes)
        # Rows that are smaller than their decoder's state need no more memory when read at once.
        # Then dictionaries stay in the CPU's cache, and the next file reuses the buffers.
        decoder_bytes = self._estimate_decoder_bytes(group_indices[0])
        if sum(sizes) <= min(decoder_bytes, get_batch_bytes(MAX_BUFFERED_BYTES)):
            return BatchSizer(int(row_indices[-1]))
        if sum(sizes) <= max_bytes:
            return BatchSizer(max_rows)
        return BatchSizer(max_rows, max_bytes, SizeProfile.from_sizes(row_indices, sizes))

    def _estimate_decoder_bytes(self, group_index: int) -> int:
        """Estimate the memory that pyarrow keeps between two batches of a row group."""
        columns = self._file.footer.sizes.row_groups[group_index].columns
        chunk_sizes = (
            columns[index].meta_data.total_uncompressed_size for index in self._file.leaf_indices
        )
        return _PAGE_COPY_COUNT * sum(min(size, _PAGE_BYTES) for size in chunk_sizes)

    def _compute_max_flat_bytes(self) -> int:
        """Return the decoded size if no column is repeated, and each row is as long as possible."""
        max_size = self._fixed_row_bytes * self._request.row_count
        if self._leaves:
            for group in map(self._metadata.row_group, range(self._metadata.num_row_groups)):
                max_size += group.num_rows * max(group.total_byte_size, 1)
        return max_size

    def _estimate_leaf_bytes(self, group_index: int, leaf: _VariableLeaf) -> float:
        column = self._file.footer.sizes.row_groups[group_index].columns[leaf.leaf_index].meta_data
        content_bytes = 0.0
        if leaf.is_byte_array and column.size_statistics:
            content_bytes = column.size_statistics.unencoded_byte_array_data_bytes or 0
        if leaf.is_byte_array and not column.has_exact_size:
            estimated_bytes = self._estimate_content_bytes(group_index, leaf.leaf_index)
            content_bytes = max(content_bytes, estimated_bytes)
        return max(content_bytes + column.num_values * leaf.value_bytes, 0)

    def _estimate_content_bytes(self, group_index: int, leaf_index: int) -> float:
        """Estimate the total length of the strings of a chunk, without size statistics."""
        chunk = self._file.footer.get_column(group_index, leaf_index)
        stored_bytes = chunk.total_uncompressed_size
        if not chunk.can_repeat_bytes:
            return stored_bytes
        # Sampling is not worth its cost if even the worst case is a small part of a batch.
        if (max_bytes := stored_bytes * chunk.num_values) < self._request.batch_bytes // 64:
            return max_bytes
        lengths = sample_value_lengths(self._file, self._source, group_index, leaf_index)
        if not len(lengths):
            return stored_bytes
        length = max(lengths.mean(), lengths.max() / _MAX_LENGTH_UNDERESTIMATE)
        return max(stored_bytes, float(length * chunk.num_values))

    def _read_page_profile(
        self, group_index: int, leaf: _VariableLeaf, row_count: int
    ) -> SizeProfile | None:
        """Read the string bytes of each page from the offset index, if it has valid ones."""
        if not leaf.is_byte_array:
            return None
        from paimon_sync.read.decode.parquet.thrift import OffsetIndexWithSizes

        chunk = self._file.footer.sizes.row_groups[group_index].columns[leaf.leaf_index]
        offset = chunk.offset_index_offset or 0
        length = chunk.offset_index_length or 0
        if not 0 < offset < offset + length <= self._request.size:
            return None
        content = self._source.read_at(length, offset)
        # The index is optional and has no checksum, so a corrupt one is ignored.
        with suppress(Exception):
            index = OffsetIndexWithSizes.decode(content)
            bounds = [*(page.first_row_index for page in index.page_locations), row_count]
            sizes = index.unencoded_byte_array_data_bytes or []
            is_ascending = bounds[0] == 0 and (np.diff(bounds) > 0).all()
            if is_ascending and len(sizes) == len(bounds) - 1 and min(sizes) >= 0:
                return SizeProfile.from_sizes(bounds, sizes)
        return None
