"""Reading the files of a primary-key table in windows of keys, optionally only changed keys."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from paimon_sync.format.arrays import to_arrow
from paimon_sync.format.data_file import DataFile
from paimon_sync.format.types import Field
from paimon_sync.read.columns import union_fields
from paimon_sync.read.file_reader import FileReader, RowFilter
from paimon_sync.read.merge.key_filter import ChangedKeyFilter
from paimon_sync.read.merge.key_hashes import group_sorted_runs
from paimon_sync.read.merge.merger import BucketMerger, FileBatch
from paimon_sync.read.merge.window import (
    KeyWindowReader,
    ReadBudget,
    decode_keys,
    get_key_ranges,
    is_sorted_by_key,
)
from paimon_sync.read.scan_context import ScanContext


def iter_windows(
    context: ScanContext,
    merger: BucketMerger,
    files: Sequence[DataFile],
    changed_files: Sequence[DataFile] | None = None,
    start_key: bytes | None = None,
    stop_key: bytes | None = None,
    key_filter: ChangedKeyFilter | None = None,
    batches_per_window: int = 2,
) -> Iterator[list[FileBatch]]:
    """Yield windows over all keys of `files`, or only over the keys of `changed_files`.

    `key_filter` replaces `changed_files` if the keys are known. It may have false positives.
    """
    # The order of the batches breaks ties in sequence numbers, so it depends only on the files: key
    # range, then name. Java's order is a side effect of its merge tree, and varies by read.
    key_ranges = get_key_ranges(context, sorted(files, key=lambda file: file.identity))
    changed_set = set(files if changed_files is None else changed_files)
    has_unchanged_files = len(changed_set) < len(files)
    changed_keys = (
        ChangedKeyFilter.from_files(context, list(changed_set))
        if has_unchanged_files
        else key_filter
    )
    if changed_keys:
        key_ranges = [
            key_range for key_range in key_ranges if changed_keys.might_overlap(key_range)
        ]
    # Only a filter on keys may skip records. One on values could resurrect a superseded row.
    key_predicate = context.pruner.key_predicate
    filters: list[RowFilter] = [
        row_filter for row_filter in (key_predicate, changed_keys) if row_filter
    ]
    filter_fields = (
        [context.schema.fields_by_id[field_id] for field_id in key_predicate.field_ids]
        if key_predicate
        else []
    )
    input_fields = union_fields(merger.input_fields, filter_fields)
    reader = FileReader(context, input_fields, filters)
    reader.prefetch_files([key_range.member for key_range in key_ranges])
    key_fields = context.schema.key_fields

    def read_file(file: DataFile, budget: ReadBudget) -> Iterator[pa.RecordBatch]:
        if changed_keys and changed_keys.key_count <= budget.batch_rows:
            # Only the matching rows are buffered, so the open files need not share a window's rows.
            budget = budget._replace(batch_rows=context.compute_batch_rows([file]))
        for batch in reader.read_batches(file, budget):
            is_last = (
                changed_keys and is_sorted_by_key(context) and changed_keys.is_exhausted_by(batch)
            )
            for row_filter in filters:
                matches = row_filter.matches(_index_columns_by_id(batch, input_fields))
                batch = batch if pc.all(matches).as_py() else batch.filter(matches)
            yield batch
            if is_last:
                return

    key_names = [field.name for field in key_fields]
    first_key, last_key = (
        None if key is None else decode_keys(context, [key])[0] for key in (start_key, stop_key)
    )
    window_rows = context.compute_batch_rows(files) * batches_per_window
    sort_names = key_names if is_sorted_by_key(context) else []
    is_large = sum(key_range.member.row_count for key_range in key_ranges) > window_rows
    with _open_parallel_map(context) as parallel_map:
        window_reader = KeyWindowReader(
            read_file,
            sort_names,
            window_rows,
            first_key,
            last_key,
            parallel_map if is_large else map,
        )
        for file_batches in window_reader.iter_windows(key_ranges):
            if (
                selected_batches := _filter_to_changed_keys(file_batches, changed_set, key_names)
                if has_unchanged_files
                else file_batches
            ):
                yield selected_batches


@contextmanager
def _open_parallel_map(context: ScanContext) -> Iterator[Callable[..., Iterable[object]]]:
    """Provide a `map` that uses threads while the read has fewer active merges than cores.

    Each thread retains tens of megabytes of freed memory, so none is started only to wait.
    """
    thread_count = context.cpu_thread_count
    with ThreadPoolExecutor(thread_count, "paimon-merge") as pool:
        context.active_merges.add(pool)
        try:
            yield lambda *arguments: (
                pool.map if len(context.active_merges) < thread_count else map
            )(*arguments)
        finally:
            context.active_merges.discard(pool)


def _index_columns_by_id(batch: pa.RecordBatch, fields: Sequence[Field]) -> dict[int, pa.Array]:
    return {field.id: column for field, column in zip(fields, batch.columns, strict=True)}


def _filter_to_changed_keys(
    file_batches: Sequence[FileBatch], changed_set: Collection[DataFile], key_names: Sequence[str]
) -> list[FileBatch]:
    """Keep only the records whose key occurs in a file of `changed_set`."""
    lengths = [batch.num_rows for _, batch in file_batches]
    keys = pa.Table.from_batches(batch for _, batch in file_batches).select(key_names)
    groups = group_sorted_runs(keys.columns)
    is_in_changed_file = np.repeat([file in changed_set for file, _ in file_batches], lengths)
    is_changed_key = np.logical_or.reduceat(is_in_changed_file[groups.order], groups.starts)
    is_selected = np.empty(len(is_in_changed_file), np.bool_)
    is_selected[groups.order] = np.repeat(is_changed_key, groups.ends - groups.starts)
    masks = np.split(is_selected, np.cumsum(lengths)[:-1])
    return [
        (file, batch if mask.all() else batch.filter(to_arrow(mask)))
        for (file, batch), mask in zip(file_batches, masks, strict=True)
        if mask.any()
    ]
