"""The Parquet data files of a read that a sink can forward without decoding them."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from paimon_sync.errors import translate_decode_errors
from paimon_sync.format.arrays import to_integers
from paimon_sync.format.types import Field
from paimon_sync.read.merge.engine import INSERT
from paimon_sync.read.scan_context import ScanContext
from paimon_sync.read.splits import FileSplit, Split

_DECODED_ROOTS = ("BLOB", "VECTOR", "GEOMETRY", "GEOGRAPHY")


class RawFile(NamedTuple):
    """A Parquet data file whose schema has exactly the columns `fields`."""

    path: str
    size: int
    row_count: int
    fields: tuple[Field, ...]

    def read_temporal_bounds(self, source: pa.NativeFile) -> dict[str, list[int]] | None:
        """Return the raw minimum and maximum of each date and timestamp column in each row group.

        Return None if one is unknown, or if the footer has another row count or column type.
        """
        from paimon_sync.read.decode.parquet.file import open_parquet_file
        from paimon_sync.read.decode.parquet.statistics import read_row_group_statistics

        with translate_decode_errors(self.path):
            file = open_parquet_file(source, [field.name for field in self.fields])
            if file.reader.metadata.num_rows != self.row_count:
                return None
            stored_types = {field.name: field.type for field in file.reader.schema_arrow}
            if any(stored_types.get(f.name) != f.type.arrow_type for f in self.fields):
                return None
            bounds = {}
            for field in (f for f in self.fields if pa.types.is_temporal(f.type.arrow_type)):
                statistics = read_row_group_statistics(file, field)
                if statistics is None or statistics.minimum.null_count:
                    return None
                extremes = pa.concat_arrays([statistics.minimum, statistics.maximum])
                bounds[field.name] = to_integers(extremes).tolist()
            return bounds


def concatenate_raw_files(files: Sequence[RawFile], contents: Sequence[bytes]) -> bytes | None:
    """Return one file with the row groups of `files`, or None if their footers are incompatible."""
    from paimon_sync.read.decode.parquet.footer import concatenate_files

    with translate_decode_errors(files[0].path):
        return concatenate_files(contents, [file.row_count for file in files])


def list_raw_files(
    context: ScanContext, splits: Sequence[Split], fields: Sequence[Field]
) -> list[RawFile] | None:
    """Return files that contain exactly the rows of `splits`, or None if decoding is needed."""
    fields = tuple(fields)
    if context.predicate != context.pruner.partition_predicate or context.schema.primary_keys:
        return None
    if not all(type(split) is FileSplit and split.row_kind == INSERT for split in splits):
        return None
    files = [file for split in splits for file in split.files]
    if any(
        f.deletion_vector or f.selection_vector or f.column_groups or f.write_columns for f in files
    ):
        return None
    file_schemas = [*map(context.get_file_schema, {file.schema_id for file in files})]
    # A shredded map is stored as a struct.
    if any(name.endswith(".map.storage-layout") for s in file_schemas for name in s.options):
        return None
    if any(schema.fields != fields for schema in file_schemas):
        return None
    # These types are stored in another form than the one that is returned.
    if any(field.type.contains_root(root) for field in fields for root in _DECODED_ROOTS):
        return None
    # A file migrated from Hive keeps its original name, and has no partition columns.
    prefix = context.schema.options.get("data-file.prefix", "data-")
    if not all(f.name.startswith(prefix) and f.name.endswith(".parquet") for f in files):
        return None
    return [
        RawFile(context.path_factory.locate_data_file(file), file.size, file.row_count, fields)
        for file in files
    ]
