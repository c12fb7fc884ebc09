"""Checking for room before a large write."""

import shutil
from pathlib import Path

from corpusmill.errors import OutputError
from corpusmill.text import format_bytes

BYTES_PER_SEGMENT = 24  # In the offsets and the index, roughly.


def require_space(folder: Path, needed_bytes: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed_bytes > free:
        raise OutputError(
            f"{folder}: the disk is too full: writing needs {format_bytes(needed_bytes)} and "
            f"{format_bytes(free)} is free. Free some space, or move --output or --cache-dir."
        )
