"""Sink types that other packages register in the entry-point group `paimon_sync.sinks`.

A plugin is imported only when a sink of its type is opened, so a broken one affects no other sink.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from inspect import Parameter
from typing import TYPE_CHECKING, Any

from paimon_sync import sinks
from paimon_sync.config.callables import get_signature
from paimon_sync.config.placeholders import expand_placeholders
from paimon_sync.config.urls import escape_user_info
from paimon_sync.config.values import parse_boolean
from paimon_sync.errors import InvalidArgument, PaimonError, build_unknown_name_error
from paimon_sync.redaction import find_secrets, redact

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from paimon_sync.stream.sink import Sink

ENTRY_POINT_GROUP = "paimon_sync.sinks"


@dataclass(frozen=True)
class SinkPlugin:
    """A `Sink` subclass, or a function that returns a sink. Its parameters are the sink's keys."""

    sink_type: str
    factory: Callable[..., object]
    parameters: Mapping[str, Parameter]
    accepts_any_key: bool

    @property
    def address_key(self) -> str:
        """The parameter that takes the address of a URL."""
        return next(iter(self.parameters), "url")

    def create_sink(self, provided: Mapping[str, Any], table_name: str) -> Sink:
        """Call the factory, for the source table `table_name`."""
        arguments = dict(provided)
        for name, parameter in self.parameters.items():
            if name not in arguments and parameter.default is Parameter.empty:
                if name != "table":
                    raise InvalidArgument(f"A {self.sink_type} sink needs {name!r}")
                arguments[name] = "{database}.{table}"
        arguments = {
            name: self._parse_value(name, arguments[name], table_name) for name in arguments
        }
        try:
            sink = self.factory(**arguments)
        except PaimonError:
            raise
        except Exception as error:
            cause = redact(f"{type(error).__name__}: {error}", find_secrets(arguments))
            raise InvalidArgument(f"Cannot create a {self.sink_type} sink: {cause}") from None
        if not isinstance(sink, sinks.Sink):
            raise InvalidArgument(
                f"The plugin for the sink type {self.sink_type!r} returned "
                f"{type(sink).__name__}, expected a paimon_sync.sinks.Sink"
            )
        return sink

    def _parse_value(self, name: str, value: Any, table_name: str) -> Any:
        """Convert to the parameter's type: a URL has only strings, and YAML infers numbers."""
        parameter = self.parameters.get(name)
        if parameter is None and not self.accepts_any_key:
            raise build_unknown_name_error(f"{self.sink_type} sink key", name, self.parameters)
        value_type = parameter and _get_value_type(parameter)
        if value_type == "bool":
            return parse_boolean(name, value)
        if value_type == "str" and type(value) in (int, float):
            return str(value)
        if not isinstance(value, str):
            return value
        if name == "url":
            value = escape_user_info(value)
        if value_type not in ("int", "float"):
            return expand_placeholders(value, table_name, keeps_unknown=True)
        try:
            return int(value) if value_type == "int" else float(value)
        except ValueError:
            raise InvalidArgument(
                f"The sink's {name!r} must be of type {value_type}, not {value!r}"
            ) from None


def list_plugin_types() -> list[str]:
    """List the registered names, without importing any plugin."""
    return sorted(_find_entry_points())


@cache
def load_plugin(sink_type: str) -> SinkPlugin:
    """Import the plugin for one of `list_plugin_types`, or raise InvalidArgument."""
    entry_points = _find_entry_points()[sink_type]
    origins = sorted({_describe_entry_point(entry_point) for entry_point in entry_points})
    if len({entry_point.value for entry_point in entry_points}) > 1:
        raise InvalidArgument(
            f"The sink type {sink_type!r} has several plugins: {', '.join(origins)}",
            remedy="Uninstall all of those packages but one.",
        )
    try:
        factory = entry_points[0].load()
        parameters = get_signature(factory).parameters.values()
    except (Exception, SystemExit) as error:
        raise InvalidArgument(
            f"Cannot load {origins[0]}, the plugin for the sink type {sink_type!r}: "
            f"{type(error).__name__}: {error}",
            remedy="Install that package's dependencies, or another version of it.",
        ) from error
    keyword_kinds = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    return SinkPlugin(
        sink_type,
        factory,
        {parameter.name: parameter for parameter in parameters if parameter.kind in keyword_kinds},
        accepts_any_key=any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters),
    )


@cache
def _find_entry_points() -> dict[str, list[EntryPoint]]:
    """Read the metadata of every installed package, which is too slow to do for built-in types."""
    from importlib.metadata import entry_points

    entry_points_by_type: dict[str, list[EntryPoint]] = {}
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        entry_points_by_type.setdefault(entry_point.name.lower(), []).append(entry_point)
    return entry_points_by_type


def _describe_entry_point(entry_point: EntryPoint) -> str:
    return f"{entry_point.value} of the package {entry_point.dist and entry_point.dist.name}"


def _get_value_type(parameter: Parameter) -> str:
    """Return the name of the parameter's annotation without `| None`, or of its default's type."""
    annotation = parameter.annotation
    if annotation is Parameter.empty:
        annotation = type(parameter.default)
    name = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    return name.removesuffix(" | None")
