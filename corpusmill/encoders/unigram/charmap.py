"""What a model's precompiled character map can touch.

The map is a darts-clone trie over UTF-8: a state's child by byte b is the unit at `state ^ b`, if
that unit's label is b.
"""

import numpy as np
from numpy.typing import NDArray

from corpusmill.encoders.compiled.stream import Bytes

Units = NDArray[np.uint32]
Numbers = NDArray[np.int64]


def split_map(blob: bytes) -> tuple[Units, Bytes]:
    """The trie, and the replacements with room to read past their end."""
    size = int.from_bytes(blob[:4], "little")
    return np.frombuffer(blob[4 : 4 + size], "<u4").copy(), np.frombuffer(
        blob[4 + size :] + bytes(8), "u1"
    ).copy()


def survey(rules: Units) -> tuple[Numbers, bool]:
    """The code points in which a rule ends, and whether any rule holds a space.

    Text without any of those code points matches no rule, so it is already normalised.
    """
    if not len(rules):
        return np.zeros(0, np.int64), False
    units = rules.astype(np.int64)
    positions = np.arange(len(units))
    labels, child = units & 0x800000FF, positions ^ ((units >> 10) << ((units & 0x200) >> 6))
    edges = positions[(labels > 0) & (labels < 256)]
    parents = edges ^ labels[edges]

    reached = np.zeros(len(units), np.bool_)
    reached[child[0]] = True
    while len(new := (found := child[edges[reached[parents]]])[~reached[found]]):
        reached[new] = True
    edges = edges[reached[parents]]
    has_space = bool((labels[edges] == 0x20).any())

    ends = []
    leads = edges[labels[edges] & 0xC0 != 0x80]
    missing = np.searchsorted([0xC0, 0xE0, 0xF0], labels[leads], side="right")  # Bytes of the character.
    points = labels[leads] & np.array([0x7F, 0x1F, 0x0F, 0x07])[missing]
    while len(leads):
        ends.append(points[(missing == 0) & (units[leads] & 0x100 != 0)])
        leads, points, missing = leads[missing > 0], points[missing > 0], missing[missing > 0]
        following = child[leads][:, None] ^ np.arange(0x80, 0xC0)
        which, bits = np.nonzero(labels[following] == np.arange(0x80, 0xC0))
        leads, points, missing = following[which, bits], points[which] << 6 | bits, missing[which] - 1
    return np.unique(np.concatenate(ends)), has_space
