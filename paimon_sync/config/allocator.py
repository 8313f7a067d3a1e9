"""Settings of Arrow's allocator, for a process that runs nothing but a pipeline."""

import os


def disable_huge_pages() -> None:
    """Keep Arrow's allocator from giving each worker thread huge pages, which it barely fills.

    It takes effect only before Arrow is imported.
    """
    os.environ.setdefault("MIMALLOC_ALLOW_THP", "0")
