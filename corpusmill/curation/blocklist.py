"""Blocklists: a value a line, held as sorted 64-bit hashes.

An address is compared without its scheme, user, port, fragment and last slash, and with its host in lower-case
ASCII. A listed host also covers every URL on it and on its subdomains. Other values are compared as they are.
"""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.curation.named_files import NamedFile, find_sorted, hash_strings
from corpusmill.settings.model import ReadOptions

_ADDRESS = (
    r"^(?:[A-Za-z][\w+.-]*://(?:[^/@]*@)?|\*?\.)?(?P<host>(?:[^\s/:?#@.]+\.)+[^\s/:?#@.]+)\.?(?::\d+)?"
    r"(?P<rest>[/?][^#]*)?(?:#.*)?$"
)
_BARE_HOST = r"^[a-z0-9-]+(\.[a-z0-9-]+)*$"
_AROUND_A_VALUE = r"^(#.*|(0\.0\.0\.0|127\.0\.0\.1)\s+)|\s+#.*"  # A comment, or the address in a hosts file.
_NOTHING = pa.scalar("", pa.large_string())


def read_blocklist(file: NamedFile) -> NDArray[np.uint64]:
    hashes = [np.zeros(0, np.uint64)]
    for batch in file.batches(ReadOptions(format="text", text_unit="line")):
        is_bare = pc.match_substring_regex(batch.texts, _BARE_HOST)  # Most are, and need no parsing.
        others = pc.utf8_trim(batch.texts.filter(pc.invert(is_bare)), " \t\r\ufeff\xa0")
        others = _normalized(pc.replace_substring_regex(others, _AROUND_A_VALUE, ""))[0]
        hashes += map(hash_strings, (batch.texts.filter(is_bare), others.filter(pc.not_equal(others, ""))))
    return np.sort(np.concatenate(hashes))


def are_listed(listed: NDArray[np.uint64], values: pa.Array) -> NDArray[np.bool_]:
    values, hosts = _normalized(pc.utf8_trim_whitespace(values))
    found = find_sorted(listed, hash_strings(values)) >= 0
    while hosts.null_count < len(hosts):
        found |= find_sorted(listed, hash_strings(hosts)) >= 0
        hosts = pc.struct_field(pc.extract_regex(hosts, r"\.(?P<parent>.*\D)$"), "parent")
    return found


def _normalized(values: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The values as they are compared, and the host of each that has one."""
    parts = pc.extract_regex(values, _ADDRESS)
    hosts, rests = pc.utf8_lower(pc.struct_field(parts, "host")), pc.struct_field(parts, "rest")
    if pc.any(is_foreign := pc.invert(pc.string_is_ascii(hosts).fill_null(True))).as_py():
        encoded = pa.array(map(_as_ascii, hosts.filter(is_foreign).to_pylist()), hosts.type)
        hosts = pc.replace_with_mask(hosts, is_foreign, encoded)
    return pc.coalesce(pc.binary_join_element_wise(hosts, pc.utf8_rtrim(rests, "/"), _NOTHING), values), hosts


def _as_ascii(host: str) -> str:
    with suppress(UnicodeError):
        return host.encode("idna").decode()
    return host
