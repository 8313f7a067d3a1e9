"""The placeholders `{database}` and `{table}`, which stand for the source table's names."""

import re

from paimon_sync.config.identifier import split_database
from paimon_sync.errors import build_unknown_name_error

_PLACEHOLDER = re.compile(r"\{(\w*)\}")


def expand_placeholders(pattern: str, source_name: str, *, keeps_unknown: bool = False) -> str:
    """Replace the placeholders. An unknown one raises InvalidArgument, unless `keeps_unknown`."""
    database, table = split_database(source_name)
    names = {"database": database or "default", "table": table}

    def replace_placeholder(match: re.Match[str]) -> str:
        if match[1] not in names and not keeps_unknown:
            raise build_unknown_name_error("placeholder", match[1], names)
        return names.get(match[1], match[0])

    return _PLACEHOLDER.sub(replace_placeholder, pattern)


def has_placeholder(text: str) -> bool:
    """Return whether `text` contains `{database}` or `{table}`."""
    return "{database}" in text or "{table}" in text
