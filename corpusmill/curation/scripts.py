"""The code points of the scripts that `--keep-script` can name."""

from functools import cache

import numpy as np
import pyarrow as pa

from corpusmill.errors import SettingsError
from corpusmill.text import Ranges

_OWN: dict[str, Ranges] = {"hangul": ((0xAC00, 0xD7A3),), "ascii": ((0x41, 0x5A), (0x61, 0x7A))}
_PLANES = 4 << 16  # No script lies beyond the fourth plane.


@cache
def script_ranges(name: str) -> Ranges:
    """Hangul syllables, ASCII letters, or a Unicode script as Arrow's regular expressions know it."""
    if name in _OWN:
        return _OWN[name]
    import pyarrow.compute as pc

    unknown = SettingsError(
        f"--keep-script {name}: there is no such script. Use hangul, ascii, "
        "or a Unicode script such as latin, han, hiragana, cyrillic or arabic."
    )
    if len(name) < 2 or not name.replace("_", "").isalpha():
        raise unknown
    characters = pa.array([chr(point) if point >> 11 != 0x1B else "" for point in range(_PLANES)])
    try:
        member = pc.match_substring_regex(characters, rf"\p{{{name.title()}}}").to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        raise unknown from None
    edges = np.flatnonzero(np.diff(member, prepend=False, append=False)).tolist()
    return tuple((first, stop - 1) for first, stop in zip(edges[::2], edges[1::2], strict=True))
