"""Process-wide settings: garbage collection at start-up and at exit."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_gc() -> Iterator[None]:
    """Skip collections while modules are imported, which creates many objects and no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def disable_exit_gc() -> None:
    """Skip the garbage collection at exit, which takes 0.1 s with our dependencies loaded.

    Commands close what they open, so they do not depend on it.
    """
    atexit.register(gc.freeze)


def enable_exit_gc() -> None:
    """Restore the garbage collection at exit. User code may need it to flush an unclosed file."""
    atexit.unregister(gc.freeze)
