"""Selection of streams from the configuration file, the cursor store or flags."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from paimon_sync.cli.config_file import ConfigSection, build_flag_section
from paimon_sync.cli.environment import LIMIT_KEYS, CliEnvironment
from paimon_sync.cli.options import SelectionFlags
from paimon_sync.cli.output.console import CliOutput
from paimon_sync.cli.stream_definition import (
    DEFAULTS_KEYS,
    StreamTemplate,
    normalize_branch,
    resolve_table_and_branch,
)
from paimon_sync.cli.stream_handle import StreamHandle, StreamIdentity
from paimon_sync.config.identifier import split_database
from paimon_sync.config.table_patterns import matches_glob
from paimon_sync.config.values import is_glob_pattern
from paimon_sync.config.variables import expand_variables, resolve_relative_path
from paimon_sync.errors import InvalidArgument, NotFound, PaimonError
from paimon_sync.pipeline import Pipeline
from paimon_sync.pipeline.discovery import CatalogListing
from paimon_sync.pipeline.inspection import inspect_members
from paimon_sync.pipeline.member import Membership
from paimon_sync.pipeline.pipeline import parse_limits
from paimon_sync.pipeline.scheduler import PipelineLimits
from paimon_sync.storage import Storage
from paimon_sync.stream.stores import StreamKey

_MAX_NAMES_IN_ERROR = 30

type _StreamSource = Callable[[list[Exception]], list[StreamHandle]]
"""Returns streams, and appends to its argument the errors that may hide others."""


class StreamSelector:
    """Resolves TABLE, `--name` and `--branch` to stream handles.

    `stream_arguments`, `sink_url` and `limits` come from flags, and override the file.
    """

    def __init__(
        self,
        selection: SelectionFlags,
        output: CliOutput,
        stream_arguments: Mapping[str, Any] | None = None,
        sink_url: str | None = None,
        limits: Mapping[str, Any] | None = None,
    ) -> None:
        self.environment = CliEnvironment(selection, selection.store)
        self._output = output
        self._sink_url = sink_url
        self._flags = build_flag_section(stream_arguments or {})
        self._limit_flags = build_flag_section(limits or {})
        self._name = selection.name
        self._table, self._branch = resolve_table_and_branch(
            selection.table or "", selection.branch
        )
        defaults = self.environment.config.get_section("defaults")
        self._defaults = defaults.normalize_keys(DEFAULTS_KEYS)
        self._templates = self._read_templates()

    @property
    def has_selection(self) -> bool:
        """Whether the configuration file or the flags name any stream."""
        return bool(self._templates or self._name or self._table)

    def create_pipeline(self) -> Pipeline:
        """Return the runnable streams as one pipeline, so that they share its limits."""
        return Pipeline._from_discovery(self._name or "*", self._discover_members, self._limits)

    def inspect_streams[Result](
        self, handles: Sequence[StreamHandle], inspect: Callable[[StreamHandle], Result]
    ) -> Iterator[tuple[StreamHandle, Result | Exception]]:
        """Call `inspect` on all streams concurrently, and yield each result or error in order."""
        return inspect_members(handles, inspect, self._limits)

    def select_existing(self) -> list[StreamHandle]:
        """Return the matching streams of the configuration file, or else those of the store."""
        handles = self._select_first(self._select_from_config, lambda _: self._select_from_store())
        if handles:
            return handles
        if (self._name or self._table) and not self._output.exit_code:
            raise self._build_no_match_error()
        return []

    def select_runnable(self) -> list[StreamHandle]:
        """Return the matching streams of the configuration file, or else those of the flags."""
        return self._select_first(self._select_from_config, self._create_from_flags)

    def select_adoptable(self) -> list[StreamHandle]:
        """Return the matching streams of the configuration file, the store or the flags.

        A stream whose cursor was lost is not in the store, so flags may define it again.
        """
        return self._select_first(
            self._select_from_config,
            lambda _: [] if self._flags.values else self._select_from_store(),
            self._create_from_flags,
        )

    @cached_property
    def _limits(self) -> PipelineLimits:
        section = self.environment.config | self._limit_flags
        values = {key: section.get_string(key) for key in LIMIT_KEYS}
        for key, value in values.items():
            with section.add_config_location(key):
                parse_limits(**{key: value})
        return parse_limits(**values)

    def _select_first(self, *sources: _StreamSource) -> list[StreamHandle]:
        """As `_query_sources`, and report the errors."""
        handles, errors = _query_sources(*sources)
        for error in errors:
            self._output.report_error(error)
        return handles

    def _discover_members(self) -> Membership:
        handles, errors = _query_sources(self._select_from_config, self._create_from_flags)
        return Membership(handles, {str(error): error for error in errors})

    def _select_from_config(self, errors: list[Exception]) -> list[StreamHandle]:
        """Return the file's matching streams. A failing item or pattern is added to `errors`."""
        selected: dict[StreamIdentity, StreamHandle] = {}
        listing = self._create_listing()
        for template in self._templates:
            handles: dict[StreamIdentity, StreamHandle] = {}
            try:
                name = str(template.section.get_string("name"))
                if self._name is None or matches_glob(name, self._name):
                    handles = {
                        handle.identity: handle
                        for handle in self._create_handles(template, listing, name, errors)
                        if self._is_table_selected(expand_variables(handle.table), handle.branch)
                    }
            except PaimonError as error:
                errors.append(error)
            for handle in handles.values():
                if selected.setdefault(handle.identity, handle) is not handle:
                    with template.section.add_config_location():
                        raise InvalidArgument(f"{handle.label} has two streams named {handle.name}")
        errors += listing.errors.values()
        return self._filter_by_exact_name(selected.values())

    def _select_from_store(self) -> list[StreamHandle]:
        if self._templates and not self._name:
            return []
        return self._filter_by_exact_name(
            StreamHandle(
                self.environment,
                self._resolve_stored_table(key),
                key.name,
                normalize_branch(key.branch),
                sink_url=self._sink_url,
                key=key,
            )
            for key in self.environment.store.streams()
            if (self._name is None or matches_glob(key.name, self._name))
            and self._is_table_selected(key.table, key.branch, key.location)
            and not self._is_outside_catalog(key)
        )

    def _is_outside_catalog(self, key: StreamKey) -> bool:
        """Whether TABLE names tables of the catalog, and `key` is of another warehouse's table."""
        if not self._table or self.environment.is_location(expand_variables(self._table)):
            return False
        database, _ = split_database(key.table)
        return not database or not (
            self._resolve_location(key.table) == key.location
            or self.environment.catalog._is_former_location(key.table, key.location)
        )

    def _filter_by_exact_name(self, candidates: Iterable[StreamHandle]) -> list[StreamHandle]:
        """Keep only the streams that are named exactly `--name`, if any: it is then no pattern."""
        handles = list(candidates)
        return [handle for handle in handles if handle.name == self._name] or handles

    def _create_from_flags(self, errors: list[Exception]) -> list[StreamHandle]:
        if not (self._table and self._name and self._sink_url):
            if self._templates:
                raise self._build_no_match_error()
            raise InvalidArgument(
                "TABLE, --name and --sink are required, unless --config defines 'streams'"
            )
        if is_glob_pattern(self._name):
            raise InvalidArgument(
                f"--name {self._name!r} matches no stream, and a pattern cannot name a new one"
            )
        listing = self._create_listing()
        handles = self._create_handles(self._flag_template, listing, self._name, errors)
        errors += listing.errors.values()
        return handles

    @cached_property
    def _flag_template(self) -> StreamTemplate:
        return StreamTemplate(self._defaults, self._flags, [self._table], self._branch)

    def _create_listing(self) -> CatalogListing:
        environment = self.environment
        return CatalogListing(lambda: environment.catalog, lambda: environment.store)

    def _create_handles(
        self, template: StreamTemplate, listing: CatalogListing, name: str, errors: list[Exception]
    ) -> list[StreamHandle]:
        return [
            StreamHandle(
                self.environment,
                selected.table,
                name,
                selected.branch,
                selected.section,
                self._sink_url,
                match=selected.match,
            )
            for selected in template.select_tables(self.environment, listing, name, errors)
        ]

    def _build_no_match_error(self) -> NotFound:
        source = "The configuration"
        names = [template.section.get_string("name") for template in self._templates]
        if not names:
            source = self.environment.store.url
            names = [key.name for key in self.environment.store.streams()]
        available = ", ".join([*map(str, dict.fromkeys(names))][:_MAX_NAMES_IN_ERROR]) or "none"
        return NotFound(
            f"{source} has no stream that matches TABLE, --name and --branch. "
            f"Its streams: {available}"
        )

    def _read_templates(self) -> list[StreamTemplate]:
        config = self.environment.config
        directory = self.environment.config_directory
        items = config.get("streams", list) or ()
        if not all(isinstance(item, ConfigSection) for item in items):
            with config.add_config_location("streams"):
                raise InvalidArgument(
                    "Each item of 'streams' must be a mapping with 'name' and 'table'"
                )
        return [
            StreamTemplate.from_config(item, self._defaults, self._flags, directory)
            for item in items
        ]

    def _is_table_selected(
        self, table: str, branch: str | None, location: str | None = None
    ) -> bool:
        """Match TABLE and `--branch`. A single TABLE with no branch selects its main branch."""
        is_single_table = self._table and ("/" in self._table or not is_glob_pattern(self._table))
        if (self._branch or is_single_table) and normalize_branch(branch) != self._branch:
            return False
        if not self._table or matches_glob(table, requested := expand_variables(self._table)):
            return True
        if not self.environment.is_location(requested):
            return False
        return self._resolve_location(requested) == (location or self._resolve_location(table))

    def _resolve_location(self, table: str) -> str | None:
        """Return None for a name that the catalog does not have."""
        environment = self.environment
        if environment.is_location(table):
            _, location = Storage.open(table, environment.storage_options)
            return location
        if fixed_location := environment.catalog._get_fixed_location(table):
            return fixed_location
        found_table = environment.catalog._find_table(table)
        return found_table.location if found_table else None

    def _resolve_stored_table(self, key: StreamKey) -> str:
        """Return the name or location with which to open the table of a stored stream.

        TABLE and the catalog take precedence over `key.location`: either may supply credentials.
        """
        if self._table and "/" in expand_variables(self._table):
            return resolve_relative_path(self._table)
        try:
            if self.environment.has_catalog and self._resolve_location(key.table) == key.location:
                return key.table
        except NotFound, InvalidArgument:
            pass
        return key.location.replace("${", "$${")


def _query_sources(*sources: _StreamSource) -> tuple[list[StreamHandle], list[Exception]]:
    """Return the streams and errors of the first source that has either.

    After an error, the next source would select streams other than those that the user meant.
    """
    errors: list[Exception] = []
    for source in sources:
        if (handles := source(errors)) or errors:
            return handles, errors
    return [], []
