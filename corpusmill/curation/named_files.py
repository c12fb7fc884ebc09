"""The files that cleaning options name: blocklists, fastText models and tables of scores."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import string_buffers
from corpusmill.errors import CorpusmillError, DataError, SettingsError, explain
from corpusmill.readers.columns import FieldPath
from corpusmill.readers.types import Status, TextBatch, is_repaired
from corpusmill.settings.model import ReadOptions
from corpusmill.sources.listing import list_files
from corpusmill.sources.locations import Storage, absolute, location_parts, public_location
from corpusmill.sources.types import InputFile, Listing, Source
from corpusmill.store.checksums import fingerprint
from corpusmill.text import storable

T = TypeVar("T")
_loading = threading.Lock()


@dataclass(frozen=True)
class NamedFile:
    """A file or a folder. It is small enough to travel to a cluster's workers, and each process loads it once."""

    flag: str  # Names it in messages.
    location: str  # Without credentials.
    key: str  # Of its files' sizes and times.
    listing: Listing = field(compare=False, repr=False)

    def load(self, read: Callable[..., T], *arguments: Any) -> T:
        """`read(self, *arguments)`, which all threads share. Raises `SettingsError`."""
        try:
            with _loading:
                return _loaded(read, self, *arguments)  # type: ignore[no-any-return]
        except (DataError, OSError) as error:
            raise SettingsError(f"{self.flag}: {explain(error, self.location)}") from None

    def batches(self, options: ReadOptions, columns: tuple[FieldPath, ...] = ()) -> Iterator[TextBatch]:
        """It must be read whole, so a faulty record is an error."""
        from corpusmill.readers.plan import plan_whole_records

        for span in plan_whole_records(self.listing, options):
            for batch in replace(span, layouts=(span.layouts[0]._replace(columns=columns),)).batches():
                if len(rows := batch.row[is_repaired(batch.status) | (batch.status == Status.MALFORMED)]):
                    raise DataError(
                        f"{batch.places[0]}: line {rows[0] + 1} is malformed or not UTF-8. "
                        "Mend it, or save the file as UTF-8."
                    )
                yield batch


@lru_cache(16)
def _loaded(read: Callable[..., Any], *arguments: Any) -> Any:
    return read(*arguments)


def find_named_file(flag: str, given: str) -> NamedFile:
    """Raises `SettingsError` if it is not there."""
    source = Source("", absolute(given))
    location = storable(public_location(source.location))
    try:
        if (entry := Storage(source.location).entry()) is None:
            raise SettingsError(f"{location}: there is no such file. Check the path.")
        if entry.kind == "file":
            file = InputFile(location_parts(source.location)[-1], entry.size, entry.version, entry.stamp)
            listing = Listing(source, [file], [], is_file=True)
        elif not (listing := list_files(source, ReadOptions(), ignore=(), every_split=True)).files:
            raise SettingsError(f"{location}: there are no data files here. Name the file itself.")
    except (CorpusmillError, OSError) as error:
        raise SettingsError(f"{flag}: {explain(error, location)}") from None
    key = fingerprint([(file.path, file.size, file.version or file.stamp) for file in listing.files])
    return NamedFile(flag, location, key, listing)


def hash_keys(strings: pa.Array) -> NDArray[np.uint64]:
    """Of a `large_string` array. Null hashes as the empty string, and 7.0 as 7, since pandas saves ids so."""
    import pyarrow.compute as pc

    from corpusmill.native.slices import hash_slices

    if pc.any(pc.ends_with(strings, ".0")).as_py():
        strings = pc.replace_substring_regex(strings, r"^(-?\d+)\.0$", r"\1")
    return hash_slices(*string_buffers(strings.fill_null("")))


def find_sorted(hashes: NDArray[np.uint64], wanted: NDArray[np.uint64]) -> NDArray[np.intp]:
    """The first place of each wanted hash, or -1."""
    if not len(hashes):
        return np.full(len(wanted), -1)
    places = hashes.searchsorted(wanted)
    return np.where(hashes.take(places, mode="clip") == wanted, places, -1)
