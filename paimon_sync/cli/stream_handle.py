"""A lazily opened stream, defined by the configuration file or flags, or found in the store."""

import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from paimon_sync.catalog.options import is_rest_catalog
from paimon_sync.cli.config_file import ConfigSection
from paimon_sync.cli.environment import CliEnvironment
from paimon_sync.cli.flag_errors import attribute_errors_to_flag
from paimon_sync.cli.options import parse_column_list
from paimon_sync.cli.process import enable_exit_gc
from paimon_sync.config.identifier import append_branch
from paimon_sync.config.stream_options import STREAM_ARGUMENTS, StreamOptions
from paimon_sync.config.values import parse_size
from paimon_sync.config.variables import (
    expand_variables,
    replace_secrets_with_variables,
    resolve_relative_path,
)
from paimon_sync.errors import InvalidArgument, NotFound, add_error_context
from paimon_sync.format.table_directory import MAIN_BRANCH
from paimon_sync.pipeline.discovery import MatchedTable, bind_missing_table, open_matched_stream
from paimon_sync.pipeline.dropped_tables import TableMissing, validate_dropped_table_policy
from paimon_sync.pipeline.member import PipelineMember
from paimon_sync.redaction import RedactedRepr, redact_value
from paimon_sync.sinks.registry import BUILT_IN_TYPES, get_sink_type, merge_sink_specs, open_sink
from paimon_sync.storage import Storage
from paimon_sync.stream import Sink, Status, Stream
from paimon_sync.stream.remedies import format_sink_options
from paimon_sync.stream.stores import StreamKey
from paimon_sync.table import Table


class StreamIdentity(NamedTuple):
    """What distinguishes two handles, without opening their tables."""

    table: str
    branch: str | None
    name: str


@dataclass(repr=False)
class StreamHandle(RedactedRepr, PipelineMember):
    """A selected stream. Its table, cursor store and sink are opened on first use."""

    environment: CliEnvironment
    table: str
    """A catalog name or a location, with its variable references unexpanded."""
    name: str
    branch: str | None = None
    definition: ConfigSection | None = None
    """None for a stream that continues with the arguments stored in its cursor."""
    sink_url: str | None = field(default=None, repr=False)
    key: StreamKey | None = None
    """Set for a stream that was found in the store."""
    match: MatchedTable | None = None
    """Set for a table that a pattern selected."""
    sink_options: Mapping[str, str] = field(default_factory=dict)
    """Keys that override those of `sink_url`."""

    @property
    def identity(self) -> StreamIdentity:
        return StreamIdentity(self.table, self.branch, self.name)

    @property
    def label(self) -> str:
        """The table and branch for display, without secrets."""
        return append_branch(replace_secrets_with_variables("table", self.table), self.branch)

    @cached_property
    def table_name(self) -> str:
        return self.environment.get_table_name(expand_variables(self.table))

    @property
    def is_unlisted(self) -> bool:
        return bool(self.match and self.match.is_unlisted)

    @property
    def stream_name(self) -> str:
        return self.name

    @property
    def has_consumer(self) -> bool:
        return bool(self.definition and self.definition.values.get("consumer_id"))

    @property
    def retires_dropped_table(self) -> bool:
        policy = self.definition and self.definition.get_string("on_dropped_table")
        return policy is not None and validate_dropped_table_policy(policy) == "retire"

    @property
    def stream(self) -> Stream:
        """The stream. Raises NotFound if its table was dropped."""
        if isinstance(opened := self._opened_stream, TableMissing):
            raise opened.to_error()
        return opened

    @property
    def stream_without_table(self) -> Stream:
        """The stream, for the actions that also apply if its table was dropped."""
        opened = self._opened_stream
        return opened.stream if isinstance(opened, TableMissing) else opened

    def get_labels(self) -> dict[str, str]:
        """Return the JSON keys that identify the stream. They are public."""
        table = self.stream_without_table.table
        return {
            "table": table.name,
            "stream": self.name,
            "branch": self.branch or MAIN_BRANCH,
            "location": redact_value(table.location),
        }

    def is_paused_without_table(self) -> bool:
        """A dropped table is an error until its stream is paused or retired."""
        opened = self._opened_stream
        return isinstance(opened, TableMissing) and opened.is_paused()

    def read_status(self) -> Status:
        if self.is_paused_without_table():
            return replace(self.stream_without_table.status(), blocked=None)
        return self.stream.status()

    def open_stream(self, *, is_lookup_required: bool = True) -> Stream | None:
        environment = self.environment
        table = expand_variables(self.table)
        if environment.is_location(table):
            return self._open_location(table)
        return open_matched_stream(
            environment.catalog,
            environment.store,
            self.match or MatchedTable(table, self.branch, is_required=True),
            self.name,
            self._create_stream,
            environment.read_options,
            is_lookup_required=is_lookup_required,
        )

    def create_sink(self) -> Sink:
        return self._create_sink(self.table_name)

    def open_sink(self) -> AbstractContextManager[Sink]:
        """Open the stream's sink, as a context manager that closes it."""
        return closing(self.create_sink())

    @contextmanager
    def add_error_context(self) -> Iterator[None]:
        """Add the table and the stream's name to errors that the block raises."""
        with add_error_context(table=self.label, stream=self.name):
            yield

    @cached_property
    def _opened_stream(self) -> Stream | TableMissing:
        try:
            if stream := self.open_stream():
                return stream
        except TableMissing as missing:
            return missing
        raise NotFound(f"There is no table {self.label!r}")

    def _open_location(self, location: str) -> Stream:
        environment = self.environment
        try:
            table = environment.open_table(location, self.branch, self._get_endpoint(self.key))
        except NotFound:
            _, root = Storage.open(location, environment.storage_options)
            identity = root, self.branch or MAIN_BRANCH, self.name
            for key in environment.store.streams():
                if (key.location, key.branch, key.name) == identity:
                    options = environment.get_location_options(location, self._get_endpoint(key))
                    stream = self._create_stream(bind_missing_table(key, options))
                    raise TableMissing(stream) from None
            raise
        return self._create_stream(table)

    def _get_endpoint(self, key: StreamKey | None) -> Mapping[str, str] | None:
        cursor = self.environment.store.load(key).document if key else None
        return (cursor or {}).get("endpoint")

    def _create_stream(self, table: Table) -> Stream:
        environment = self.environment
        if self.definition is None:
            stream = Stream.attach(table, name=self.name, store=environment.store)
        else:
            arguments = self._parse_arguments(self.definition)
            with self.definition.add_config_location("name"):
                stream = Stream(table, name=self.name, store=environment.store, **arguments)
        stream._context.remedies.set_arguments(
            replace_secrets_with_variables("table", self.table),
            environment.format_arguments(),
            self._format_sink_flags(),
        )
        return stream

    def _format_sink_flags(self) -> list[str] | None:
        """Return the flags that a remedy needs for the sink, or None if the sink is unknown."""
        if self.sink_url:
            url = resolve_relative_path(self.sink_url)
            options = {
                name: replace_secrets_with_variables(name, value)
                for name, value in self.sink_options.items()
            }
            sink_flags = ["--sink", replace_secrets_with_variables("sink", url)]
            return [*sink_flags, *format_sink_options(options)]
        return [] if self.definition and self.definition.values.get("sink") else None

    def _create_sink(self, table_name: str) -> Sink:
        if self.sink_url:
            with attribute_errors_to_flag("--sink"):
                options = {
                    name: expand_variables(value) for name, value in self.sink_options.items()
                }
                keys = merge_sink_specs(expand_variables(self.sink_url), options)
                return open_sink(keys, table_name)
        definition = self.definition
        if not (definition and (raw_spec := definition.get("sink", str, ConfigSection))):
            raise InvalidArgument(
                "The stream has no sink: --sink or the configuration key 'sink' is required",
                remedy="Pass --sink URL, or --config with a file that has a 'sink'.",
            )
        spec = definition.expand_value("sink")
        if base_url := definition.get_string("sink_base"):
            with definition.add_config_location("sink_base"):
                spec = merge_sink_specs(base_url, spec)
        with (
            raw_spec.add_config_location()
            if isinstance(raw_spec, ConfigSection)
            else definition.add_config_location("sink")
        ):
            keys = dict(merge_sink_specs(spec, {}))
            # A plugin's `location`, `catalog` or `warehouse` may be a name, such as a region's.
            paths = keys if get_sink_type(keys) in BUILT_IN_TYPES else {"path": keys.get("path")}
            keys |= _resolve_sink_paths(paths, self.environment.config_directory)
            return open_sink(keys, table_name)

    def _parse_arguments(self, definition: ConfigSection) -> dict[str, Any]:
        """Parse the arguments of `Stream` one at a time, so that an error can name its line."""
        arguments = {}
        for name in STREAM_ARGUMENTS:
            expected_types = (list, str) if name == "columns" else (str,)
            if definition.get(name, *expected_types) is not None:
                with definition.add_config_location(name):
                    arguments[name] = self._parse_argument(name, definition.expand_value(name))
                    StreamOptions(**{name: arguments[name]})
        return arguments

    def _parse_argument(self, name: str, value: Any) -> Any:
        if name == "columns" and isinstance(value, str):
            return parse_column_list(value)
        if name == "columns" and not all(isinstance(column, str) for column in value):
            raise InvalidArgument(
                "Each item of 'columns' must be a name",
                remedy="Put quotes around a name that is null or has ': ' in it.",
            )
        if name == "max_bytes":
            return parse_size(name, value)
        if name == "where":
            from paimon_sync.read.where.predicate import parse_where_syntax

            parse_where_syntax(value)
        if name == "transform":
            return _import_transform(value, self.environment.config_directory)
        return value


def _resolve_sink_paths(spec: Any, base_directory: str) -> Any:
    """Return the sink's URL or mapping, with relative paths resolved against `base_directory`."""
    if isinstance(spec, str):
        return resolve_relative_path(spec, base_directory)
    path_keys = ("location", "path", "catalog", "warehouse")
    locations = {key: spec[key] for key in path_keys if spec.get(key)}
    if isinstance(spec.get("url"), str) and spec["url"].startswith("chdb:"):
        locations["url"] = spec["url"]
    if is_rest_catalog(spec, spec.get):
        return spec
    return spec | {
        key: _resolve_sink_paths(location, base_directory)
        for key, location in locations.items()
        if isinstance(location, str | dict)
    }


def _import_transform(reference: str, config_directory: str) -> Any:
    """Import `module:function`. The module may be in the configuration file's directory."""
    enable_exit_gc()
    if config_directory not in sys.path:
        sys.path.append(config_directory)
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidArgument(f"transform must be module:function: {error}") from None
