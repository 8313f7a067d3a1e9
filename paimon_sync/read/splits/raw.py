"""Splits whose files are read sequentially, without merging."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from paimon_sync.format.arrays import to_integers
from paimon_sync.format.data_file import DataFile
from paimon_sync.format.types import Field
from paimon_sync.read.columns import VALUE_KIND, union_fields
from paimon_sync.read.decode.base import MAX_BATCH_BYTES
from paimon_sync.read.diff import with_row_kind
from paimon_sync.read.file_groups import group_by_stored_size
from paimon_sync.read.file_reader import FileReader
from paimon_sync.read.merge.engine import INSERT, is_retraction
from paimon_sync.read.merge.merger import RowsWithKinds
from paimon_sync.read.scan_context import ScanContext
from paimon_sync.read.splits.base import Projection, Split, filter_rows

# When decoded, this is about one thread's read-ahead buffer, so the thread rarely stalls.
_SUBSPLIT_BYTES = 8 << 20


@dataclass(frozen=True)
class FileSplit(Split):
    """Files whose records are table rows without merging. They are yielded as `row_kind`."""

    row_kind: int = INSERT

    @property
    def memory_weight(self) -> int:
        return max(file.size for file in self.files)

    def iter_subsplits(self) -> Iterator[Split]:
        groups = group_by_stored_size(self.files, _SUBSPLIT_BYTES)
        return (replace(self, files=files) for files in groups)

    def read_rows(self, context: ScanContext, fields: Sequence[Field]) -> Iterator[RowsWithKinds]:
        has_primary_key = bool(context.schema.primary_keys)
        reads_row_kinds = has_primary_key and any(file.may_have_retractions for file in self.files)
        for rows in _read_records(context, fields, self.files, reads_row_kinds):
            is_live = None if rows.row_kinds is None else ~is_retraction(rows.row_kinds)
            yield with_row_kind(filter_rows(rows, is_live).table, self.row_kind)


@dataclass(frozen=True)
class RecordSplit(Split):
    """Delta or changelog files, whose records are yielded with their stored row kinds."""

    def read_rows(self, context: ScanContext, fields: Sequence[Field]) -> Iterator[RowsWithKinds]:
        return _read_records(context, fields, self.files, bool(context.schema.primary_keys))


@dataclass(frozen=True)
class BranchSplit(Split):
    """A split of a fallback branch, which is read with that branch's schemas."""

    branch_context: ScanContext
    split: Split

    def read_rows(self, context: ScanContext, fields: Sequence[Field]) -> Iterator[RowsWithKinds]:
        branch_fields = self.branch_context.schema.fields_by_name
        return self.split.read_rows(
            self.branch_context, [branch_fields.get(field.name, field) for field in fields]
        )


def _read_records(
    context: ScanContext, fields: Sequence[Field], files: Sequence[DataFile], reads_row_kinds: bool
) -> Iterator[RowsWithKinds]:
    projection = Projection(context, fields)
    input_fields = union_fields(projection.input_fields, [VALUE_KIND] * reads_row_kinds)
    pruning_filters = [projection.predicate] if projection.predicate else []
    reader = FileReader(context, input_fields, pruning_filters)
    reader.prefetch_files(files)

    def combine_batches(batches: list[pa.RecordBatch]) -> RowsWithKinds:
        table = pa.Table.from_batches(batches)
        # Every later step has a per-batch overhead, and frequent commits produce tiny files.
        if len(batches) > 2:
            table = table.combine_chunks()
        return projection.project_rows(
            RowsWithKinds(table, to_integers(table[VALUE_KIND.name]) if reads_row_kinds else None)
        )

    buffered: list[pa.RecordBatch] = []
    buffered_rows = buffered_bytes = 0
    batch_rows = context.compute_batch_rows(files)
    for file in files:
        for batch in reader.read_batches(file):
            buffered.append(batch)
            buffered_rows += batch.num_rows
            buffered_bytes += batch.nbytes
            if buffered_rows * 4 >= batch_rows or buffered_bytes * 4 >= MAX_BATCH_BYTES:
                yield combine_batches(buffered)
                buffered = []
                buffered_rows = buffered_bytes = 0
    if buffered:
        yield combine_batches(buffered)
