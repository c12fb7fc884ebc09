"""Building the double-array trie of pieces over symbols.

Over symbols, not bytes, a Hangul syllable is one step instead of three, and a 64k model's trie is
under 2 MB.
"""

import numpy as np
from numpy.typing import NDArray

from corpusmill.encoders.compiled.stream import Wide
from corpusmill.encoders.unigram.model import BASE_AT, EDGE, LINK, NO_EDGE, NO_NODE, NODE, SIEVE_BITS
from corpusmill.native.jit import kernel


def build_trie(symbols: Wide, lengths: Wide, alphabet: int) -> tuple[Wide, Wide]:
    """The nodes for these strings of symbols (end to end, each from 1 to `alphabet`), and each string's node.

    The nodes have no pieces yet.
    """
    starts = np.cumsum(lengths) - lengths
    node, count = symbols[starts], alphabet + 1
    edges = [np.zeros(0, np.int64)]  # parent * (alphabet + 1) + symbol, in the order of the children.
    longer = np.flatnonzero(lengths > 1)
    for depth in range(1, int(lengths.max())):
        longer = longer[lengths[longer] > depth]
        level, which = np.unique(
            node[longer] * (alphabet + 1) + symbols[starts[longer] + depth], return_inverse=True
        )
        node[longer] = count + which
        count += len(level)
        edges.append(level)
    parents, labels = np.divmod(np.concatenate(edges), alphabet + 1)
    children = np.bincount(parents, minlength=count)
    widest_first = np.argsort(-children, kind="stable")[: np.count_nonzero(children)]

    bases, size = np.zeros(count, np.int64), 2 * count + 4 * alphabet
    while not _place(
        widest_first, np.cumsum(children), children, labels, alphabet, np.zeros(size, np.bool_), bases
    ):
        size *= 2
    slots = np.concatenate([np.arange(alphabet + 1), bases[parents] + labels])
    links = bases << BASE_AT
    links[: alphabet + 1] |= NO_NODE << SIEVE_BITS
    links[alphabet + 1 :] |= slots[parents] << SIEVE_BITS
    np.bitwise_or.at(links, parents, 1 << labels % SIEVE_BITS)
    trie = np.empty((int(bases.max()) + alphabet + 1, NODE), np.int64)
    trie[:, LINK], trie[:, EDGE] = NO_NODE << SIEVE_BITS, NO_EDGE
    trie[slots, LINK] = links
    return trie, slots[node]


@kernel
def _place(
    nodes: Wide,
    ends: Wide,
    children: Wide,
    labels: Wide,
    alphabet: int,
    taken: NDArray[np.bool_],
    bases: Wide,
) -> bool:
    """Find each node a base at which its children's slots are free. False if `taken` is too short."""
    slot = width = 0
    for node in nodes:
        first, stop = ends[node] - children[node], ends[node]
        # Among nodes of one width the search goes on from the last fit, which keeps it linear.
        if children[node] != width:
            slot, width = alphabet + 1, children[node]
        while True:
            base = slot - labels[first]
            if slot + alphabet >= len(taken):
                return False
            k = first
            while k < stop and not taken[base + labels[k]]:
                k += 1
            if k == stop:
                break
            slot += 1
        bases[node] = base
        for k in range(first, stop):
            taken[base + labels[k]] = True
    return True
