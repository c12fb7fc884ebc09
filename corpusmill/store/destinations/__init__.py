"""Where sets are published: a folder, or a URL. Runs reach their output only through a `Destination`."""

from pathlib import Path

from corpusmill.sources.locations import absolute, is_url
from corpusmill.store.destinations.base import Destination
from corpusmill.store.destinations.folder import FolderDestination
from corpusmill.store.destinations.url import UrlDestination

__all__ = ["Destination", "open_destination"]


def open_destination(output: Path | str, cache: Path | None = None) -> Destination:
    """Nothing is read or written yet. Writing to a URL needs the `cache`."""
    if isinstance(output, str) and is_url(output):
        output = absolute(output)  # It makes a path of file://.
        if is_url(output):
            return UrlDestination(output, cache)
    return FolderDestination(Path(output))
