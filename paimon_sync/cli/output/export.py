"""Export of a result as a terminal table, or as Parquet, CSV or JSON Lines in bounded memory."""

import io
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import IO, TYPE_CHECKING, Any

import pyarrow as pa

from paimon_sync.cli.output import formatting
from paimon_sync.cli.output.console import (
    CliOutput,
    StyledText,
    escape_control_characters,
    format_count,
)
from paimon_sync.errors import InvalidArgument, StorageError, build_unknown_name_error
from paimon_sync.format.arrays import to_contiguous
from paimon_sync.storage import Storage

if TYPE_CHECKING:
    from paimon_sync.read.result import Result

PREVIEW_ROW_COUNT = 50
_MAX_CELL_LENGTH = 500
_TEXT_CHUNK_BYTES = 8 << 20
_ROW_GROUP_BYTES = 64 << 20
_FORMATS = ("table", "csv", "jsonl", "parquet")
_FORMATS_BY_SUFFIX = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
_DESCRIPTOR_PATH_PATTERN = re.compile(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+")
_ROW_KIND_STYLES = {"+I": "green", "+U": "yellow", "-U": "dim yellow", "-D": "red"}

RecordBatches = Iterable[pa.RecordBatch]


def resolve_format(requested_format: str | None, output_path: str | None, is_json: bool) -> str:
    """Determine the output format from `--format`, `--output`, `--json` and stdout."""
    if requested_format is not None:
        if (output_format := requested_format.lower()) not in _FORMATS:
            raise build_unknown_name_error("--format", requested_format, _FORMATS)
    elif output_path:
        output_format = _FORMATS_BY_SUFFIX.get(os.path.splitext(output_path)[1].lower(), "")
    else:
        output_format = "jsonl" if is_json else "table" if sys.stdout.isatty() else "csv"
    if output_path and output_format in ("", "table"):
        raise InvalidArgument(
            "--output requires --format csv, jsonl or parquet, or no --format and a file name "
            f"that ends in one of {', '.join(_FORMATS_BY_SUFFIX)}"
        )
    if not output_path and is_json and output_format != "jsonl":
        raise InvalidArgument(
            f"--json prints JSON Lines, so --format {output_format} requires --output"
        )
    if not output_path and output_format == "parquet" and sys.stdout.isatty():
        raise InvalidArgument(
            "--format parquet is binary, and stdout is a terminal", remedy="Pass --output FILE."
        )
    return output_format


def print_arrow_table(table: pa.Table, output: CliOutput) -> None:
    columns = [formatting.to_strings(to_contiguous(column)).to_pylist() for column in table.columns]
    rows = [
        [_format_cell(name, value) for name, value in zip(table.column_names, row, strict=True)]
        for row in zip(*columns, strict=True)
    ]
    output.print_table(table.column_names, rows)


def print_rows(result: Result, output_format: str, output: CliOutput) -> None:
    """Stream `result` to stdout."""
    # The next program in a pipe may print to the terminal, so only a file gets a progress bar.
    is_file = sys.stdout.seekable() and not sys.stdout.isatty()
    file = sys.stdout.buffer
    # With PYTHONUNBUFFERED the file is raw, and a write may be partial.
    if isinstance(file, io.RawIOBase):
        file = open(file.fileno(), "wb", closefd=False)  # noqa: SIM115
    with suppress(BrokenPipeError), _translate_write_errors("stdout"):
        try:
            _write_result(result, output_format, file, output if is_file else None)
            file.flush()
        except OSError:
            # Otherwise Python fails again when it flushes stdout at exit, and exits with 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def save_rows(
    result: Result,
    output_format: str,
    output_path: str,
    storage_options: Mapping[str, Any],
    output: CliOutput,
) -> None:
    """Stream `result` to a local file or a URL, and report the row count."""
    storage, path = Storage.open(output_path, storage_options)
    with _open_output_file(storage, path, output_path) as file:
        row_count = _write_result(result, output_format, file, output)
    output.print_json({"output": path, "format": output_format, "rows": row_count})
    output.print_note(f"Wrote {format_count(row_count, 'row')} to {path}")


@contextmanager
def _open_output_file(storage: Storage, path: str, raw_path: str) -> Iterator[IO[bytes]]:
    if os.path.isdir(raw_path) or raw_path.endswith("/"):
        raise InvalidArgument(f"--output must be a file, but {raw_path} is a directory")
    # A pipe, a device, or the file that the shell opened as /dev/stdout must not be replaced.
    is_special_file = os.path.exists(raw_path) and not os.path.isfile(raw_path)
    if is_special_file or _DESCRIPTOR_PATH_PATTERN.fullmatch(raw_path):
        with _translate_write_errors(raw_path), open(raw_path, "ab") as special_file:
            yield special_file
        return
    with storage.create_file(path) as file:
        # Replacing a private file must not make its rows readable by other users.
        if os.path.isfile(path):
            os.chmod(file.name, stat.S_IMODE(os.stat(path).st_mode) | stat.S_IWUSR)
        yield file


@contextmanager
def _translate_write_errors(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot write {name}: {error.strerror or error}") from None


def _write_result(
    result: Result, output_format: str, file: IO[bytes], output: CliOutput | None
) -> int:
    """Write `result` to `file`, with a progress bar on `output`. Return the row count."""
    row_count = 0

    def count_rows(
        batches: RecordBatches, advance: Callable[[int], None]
    ) -> Iterator[pa.RecordBatch]:
        nonlocal row_count
        for batch in batches:
            yield batch
            row_count += len(batch)
            advance(len(batch))

    estimated_rows = sum(split.row_count for split in result.plan())
    writers = {"csv": _write_csv, "jsonl": _write_json_lines, "parquet": _write_parquet}
    progress = (
        output.show_progress("Reading", estimated_rows) if output else nullcontext(lambda _: None)
    )
    with progress as advance, result.to_batches() as reader:
        writers[output_format](result.schema, count_rows(reader, advance), file)
    return row_count


def _write_parquet(schema: pa.Schema, batches: RecordBatches, file: IO[bytes]) -> None:
    import pyarrow.parquet as pq

    from paimon_sync.sinks.batching import group_by_size

    abortable_file = _AbortableFile(file)
    with pq.ParquetWriter(abortable_file, schema, compression="zstd") as writer:
        try:
            for group in group_by_size(batches, _ROW_GROUP_BYTES):
                writer.write_table(pa.Table.from_batches(group))
        except BaseException:
            # With a footer, the partial output would look complete to the reader of a pipe.
            abortable_file.is_aborted = True
            raise


class _AbortableFile:
    """A file wrapper that discards writes once `is_aborted` is set."""

    closed = False

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.is_aborted = False

    def write(self, data: bytes) -> None:
        if not self.is_aborted:
            self._file.write(data)


def _write_csv(schema: pa.Schema, batches: RecordBatches, file: IO[bytes]) -> None:
    def write_lines(columns: Iterable[pa.Array]) -> None:
        lines = formatting.join_strings(*map(formatting.to_csv_fields, columns), separator=",")
        if file.isatty():
            escaped_lines = map(escape_control_characters, lines.to_pylist())
            file.write("".join(f"{line}\n" for line in escaped_lines).encode())
        else:
            file.write(formatting.get_data_buffer(formatting.join_strings(lines, "\n")))

    write_lines(pa.repeat(formatting.to_string_scalar(name), 1) for name in schema.names)
    for batch in _split_batches(batches):
        write_lines(batch.columns)


def _write_json_lines(schema: pa.Schema, batches: RecordBatches, file: IO[bytes]) -> None:
    for batch in _split_batches(batches):
        lines = formatting.to_json_objects(schema.names, batch.columns)
        file.write(formatting.get_data_buffer(formatting.join_strings(lines, "\n")))


def _split_batches(batches: RecordBatches) -> Iterator[pa.RecordBatch]:
    """Yield small slices: formatted values are several times larger, and joining copies them."""
    for batch in filter(len, batches):
        step = max(len(batch) * _TEXT_CHUNK_BYTES // max(batch.nbytes, _TEXT_CHUNK_BYTES), 1)
        yield from (batch.slice(start, step) for start in range(0, len(batch), step))


def _format_cell(column_name: str, value: str | None) -> StyledText:
    if value is None:
        return "NULL", "dim"
    if column_name == "_row_kind":
        return value, _ROW_KIND_STYLES.get(value, "")
    return value if len(value) <= _MAX_CELL_LENGTH else f"{value[:_MAX_CELL_LENGTH]}…"
