"""Makes the sink plugins in a directory visible to this process."""

import sqlite3
import sys
from contextlib import closing, contextmanager

import pytest

from paimon_sync.sinks import plugins
from tests.docs.manual import snippet


@contextmanager
def add_import_path(directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        _clear_caches()
        yield
    _clear_caches()


@contextmanager
def install_sqlite_plugin(directory):
    """Register the manual's plugin as the sink type `sqlite`."""
    (directory / "manual_sink.py").write_text(snippet("docs/sink-plugins.md#the-sink"))
    metadata_directory = directory / "manual_sink-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: manual-sink\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(
        "[paimon_sync.sinks]\nsqlite = manual_sink:SqliteSink"
    )
    with add_import_path(directory):
        yield
    sys.modules.pop("manual_sink", None)


def list_document_ids(path):
    """Read a destination of the manual's plugin."""
    with closing(sqlite3.connect(path)) as connection:
        query = "SELECT json_extract(document, '$.id') FROM documents ORDER BY 1"
        return [row_id for (row_id,) in connection.execute(query)]


def _clear_caches():
    plugins.load_plugin.cache_clear()
    plugins._find_entry_points.cache_clear()
