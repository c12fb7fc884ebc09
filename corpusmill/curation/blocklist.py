"""Blocklists: a value a line, held as sorted 64-bit hashes.

An address is compared without its scheme, user, port, fragment, last slash and percent escapes, and with its host in
lower-case ASCII. A listed host also covers every URL on it and on its subdomains.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.curation.named_files import NamedFile, find_sorted, hash_keys
from corpusmill.errors import DataError
from corpusmill.settings.model import ReadOptions
from corpusmill.sources import names

_ADDRESS = (
    r"^(?:(?:[A-Za-z][\w+.-]*:)?//(?:[^/?#@]*@)?|\*?\.)?(?P<host>(?:[^\s/:?#@.]+\.)+[^\s/:?#@.]+)\.?(?::\d+)?"
    r"(?P<rest>[/?][^#]*)?(?:#.*)?$"
)
_BARE_HOST = r"^[a-z0-9-]+(\.[a-z0-9-]+)*$"
_REWRITES = {
    r"^#.*|^(.*\w\.\w\S*)\s+#.*": r"\1",  # A comment, on its own line or after an address.
    r"""^["']([^"']*)["'],?$|^\|\|(\S*)\^$|^(\S*)/\*$""": r"\1\2\3",  # As in code, in ad blockers, and as a glob.
}
_HOSTS_LINE = r"^(0\.0\.0\.0|127\.0\.0\.1|::1?)\s"
_NOTHING = pa.scalar("", pa.large_string())


def read_blocklist(file: NamedFile) -> NDArray[np.uint64]:
    for path in (its.path for its in file.listing.files):
        if names.FORMATS.get(names.suffix(path), "text") != "text":
            raise DataError(f"{path} is named as a table. Save its values as a .txt file, with one a line.")
    batches = file.batches(ReadOptions(format="text", text_unit="line"))
    hashes = (hash_keys(values) for batch in batches for values in _entries(batch.texts))
    return np.sort(np.concatenate([np.zeros(0, np.uint64), *hashes]))


def _entries(lines: pa.Array) -> Iterator[pa.Array]:
    is_bare = pc.match_substring_regex(lines, _BARE_HOST)  # Most are, and need no parsing.
    yield lines.filter(is_bare)
    others = pc.utf8_trim(lines.filter(pc.invert(is_bare)), " \t\r\ufeff\xa0")
    for pattern, replacement in _REWRITES.items():
        others = pc.replace_substring_regex(others, pattern, replacement)
    are_hosts = pc.match_substring_regex(others, _HOSTS_LINE)
    hosts = pc.list_slice(pc.ascii_split_whitespace(others.filter(are_hosts)), 1).flatten()
    for values in (hosts, others.filter(pc.invert(are_hosts))):
        yield _normalized(values.filter(pc.not_equal(values, "")))[0]


def are_listed(listed: NDArray[np.uint64], values: pa.Array) -> NDArray[np.bool_]:
    """A list, as DuckDB spells it, is listed if one of its items is."""
    found = _are_listed(listed, values)
    if len(lists := np.flatnonzero(pc.starts_with(values, "[").fill_null(False))):
        items = pc.split_pattern(values.take(lists), ", ")
        is_listed = _are_listed(listed, pc.utf8_trim(items.flatten(), "[]'\""))
        found[lists[np.asarray(items.value_parent_indices())[is_listed]]] = True
    return found


def _are_listed(listed: NDArray[np.uint64], values: pa.Array) -> NDArray[np.bool_]:
    is_url = pc.match_substring(values, "/")
    values, hosts = _normalized(pc.utf8_trim_whitespace(values))
    found = find_sorted(listed, hash_keys(values)) >= 0
    while hosts.null_count < len(hosts):
        # A name such as kim.lee may be no host, so only a URL is covered by a top-level domain.
        is_host = np.asarray(pc.or_(is_url, pc.match_substring(hosts, ".")).fill_null(False))
        found |= is_host & (find_sorted(listed, hash_keys(hosts)) >= 0)
        hosts = pc.struct_field(pc.extract_regex(hosts, r"\.(?P<parent>.*\D)$"), "parent")
    return found


def _normalized(values: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The values as they are compared, and the host of each that has one."""
    parts = pc.extract_regex(values, _ADDRESS)
    hosts = _converted(pc.utf8_lower(pc.struct_field(parts, "host")), r"[^ -~]", _as_ascii)
    rests = pc.utf8_rtrim(_converted(pc.struct_field(parts, "rest"), "%", unquote), "/")
    return pc.coalesce(pc.binary_join_element_wise(hosts, rests, _NOTHING), values), hosts


def _converted(values: pa.Array, having: str, convert: Callable[[str], str]) -> pa.Array:
    chosen = pc.match_substring_regex(values, having).fill_null(False)
    converted = pa.array(map(convert, values.filter(chosen).to_pylist()), values.type)
    return pc.replace_with_mask(values, chosen, converted)


def _as_ascii(host: str) -> str:
    with suppress(UnicodeError):
        return host.encode("idna").decode()
    return host
