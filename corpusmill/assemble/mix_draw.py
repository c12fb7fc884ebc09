"""Which documents a mix draws and in which order, and writing them.

Each source is an endless stream: its documents in a seeded order, then again in another, and so on.
Sources are interleaved by weighted fair queuing, where a document's virtual time is the tokens that its source
has given, plus one, over the source's share. Neither depends on the budget, so a larger mix extends a smaller one.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill.arrow import bounds_of
from corpusmill.assemble.mix_plan import longest_conversation
from corpusmill.assemble.order import Integers, Layout, Numbers, Order, compact_arange, downcast, int_type_for
from corpusmill.assemble.packing import lay_out
from corpusmill.assemble.token_files import SourceFile, TokenFiles
from corpusmill.assemble.write import Reordered, Target, read_segment, write
from corpusmill.errors import SettingsError
from corpusmill.native.jit import kernel
from corpusmill.settings.model import Packing
from corpusmill.store.manifest import Accounts, Manifest, SplitRecord
from corpusmill.store.mixes import MixPosition, MixRecord, MixShare
from corpusmill.store.tables import PADDING
from corpusmill.workers.threads import Workers

_SAMPLES = 64  # Segments of each file that are read back and compared with their source.


def write_mix(
    folder: Path, datasets: list[Manifest], plan: MixRecord, draft: Manifest, staged: Path, workers: Workers
) -> tuple[Manifest, list[str]]:
    """Mix the datasets in `folder`, which are in the order of the plan's rows.

    Returns the draft, completed, and what is wrong with a sample of the written documents.
    """
    packing, sides, files, faults = Packing(draft.pack, draft.seq_len), {}, {}, list[str]()

    def write_split(split_name: str, source: TokenFiles, layout: Layout) -> None:
        target = Target.of(draft, split_name, staged / f"{plan.name}_{split_name}.bin")
        written = write(Reordered(source, {split_name: layout}), target, workers)
        sides.update(written.sides)
        files.update(written.files)
        faults.extend(_sample_faults(staged, draft, written.sides[split_name], source, layout))

    source, longest = TokenFiles(folder, datasets, "train", workers), longest_conversation(packing)
    order, drawn = _draw_training(source, plan, longest, workers)
    truncated, layout = int(np.count_nonzero(order.is_truncated)), lay_out(order, packing, plan.seed)
    del order
    write_split("train", source, layout)
    if (source := TokenFiles(folder, datasets, "val", workers)).files:
        layout = lay_out(_take_validation(source, longest), packing, None)
        write_split("val", source, layout)
    manifest = draft.model_copy(update={"sides": sides, "files": files, "mix": drawn})
    return manifest.model_copy(update={"counts": _accounts(manifest, plan, drawn, truncated)}), faults


def _accounts(manifest: Manifest, plan: MixRecord, drawn: MixRecord, truncated: int) -> Accounts:
    """The training tokens are counted as they were drawn, so validation finds any that were not written."""
    documents = sum(split.documents for split in manifest.sides.values())
    too_long = sum(row.too_long for row in plan.sources)
    whole = sum(
        drawn.positions[row.source].tokens - plan.positions[row.source].tokens for row in plan.sources
    )
    held_out = val.tokens - val.padding if (val := manifest.sides.get("val")) else 0
    return Accounts(
        records=documents + too_long,
        dropped={"too_long": too_long} if too_long else {},
        documents=documents,
        truncated=truncated,
        truncated_tokens=whole - drawn.tokens,
        text_tokens=whole + held_out - documents * manifest.specials.per_document,
    )


def _sample_faults(
    staged: Path, manifest: Manifest, split: SplitRecord, source: TokenFiles, layout: Layout
) -> Iterator[str]:
    for at in range(0, split.segments, split.segments // _SAMPLES + 1):
        if layout.numbers[at] != PADDING:
            for array, (file, _) in manifest.arrays(split).items():
                (expected,) = source.locate([layout.take(slice(at, at + 1))])(array)
                if not np.array_equal(read_segment(staged, manifest, split, at, array), expected):
                    yield f"document {layout.numbers[at]} of {file} differs from its source."


def _draw_training(
    source: TokenFiles, plan: MixRecord, longest: int | None, workers: Workers
) -> tuple[Order, MixRecord]:
    """The training documents, and the plan with what each source really gave and where it then stands."""
    positions = dict(plan.positions)

    def draw_source(at: int) -> Order:
        row = plan.sources[at]
        order, positions[row.source] = _draw_source(source.files[at], row, plan, longest)
        return order

    orders = workers.gather(draw_source, range(len(plan.sources)))
    drawn = plan.with_taken([int(its.lengths.sum()) for its in orders])
    if not drawn.tokens:
        raise SettingsError("--mix-tokens: the budget is too small for one whole conversation. Raise it.")
    order = _join(orders, source.first_documents, [row.share for row in plan.sources])
    return order, drawn.model_copy(update={"positions": positions})


def _take_validation(source: TokenFiles, longest: int | None) -> Order:
    """Every document, source by source, but for conversations over `longest`."""
    lengths = np.concatenate([np.diff(file.bounds) for file in source.files])
    too_long = np.concatenate([_too_long(file, longest) for file in source.files])
    return Order.of(np.flatnonzero(~too_long), lengths)


def _too_long(file: SourceFile, longest: int | None) -> NDArray[np.bool_]:
    if longest and file.manifest.has_mask:
        return np.diff(file.bounds) > longest
    return np.zeros(file.split.documents, np.bool_)


def _draw_source(
    file: SourceFile, row: MixShare, plan: MixRecord, longest: int | None
) -> tuple[Order, MixPosition]:
    before, delimiters = plan.positions[row.source], file.manifest.specials.per_document
    whole = downcast(np.diff(file.bounds))
    whole[_too_long(file, longest)] = 0  # They keep their places in the stream, and are skipped.
    order = draw(
        whole, row.taken, source=row.source, seed=plan.seed, after=before.documents, delimiters=delimiters
    )
    passed = len(order.documents)
    if file.manifest.has_mask:  # A conversation is never truncated. The next phase begins with it.
        passed -= int(np.count_nonzero(order.is_truncated))
        order = order.take(~order.is_truncated & (order.lengths > 0))
    short = order.take(order.is_truncated)  # These count whole.
    tokens = int(order.lengths.sum() - short.lengths.sum() + whole[short.documents].sum())
    reached = {"documents": before.documents + passed, "tokens": before.tokens + tokens}
    return order, before.model_copy(update=reached)


def draw(whole: Integers, tokens: int, *, source: str, seed: int, after: int, delimiters: int) -> Order:
    """Exactly so many tokens of a source's stream, past its first `after` documents. `whole` has their lengths."""
    count, left = len(whole), tokens
    epochs = [compact_arange(0)]
    while left > 0:
        (epoch, first), order = divmod(after, count), compact_arange(count)
        key = np.uint64(xxhash.xxh64_intdigest(f"{seed} {epoch} {source}".encode()))
        stop, left = _shuffle_until(order, key, whole, first, left)
        epochs.append(order[first:stop])
        after += stop - first
    documents = np.concatenate(epochs)
    lengths, is_truncated = whole[documents], np.zeros(len(documents), np.bool_)
    if left:
        lengths[-1] += left
        is_truncated[-1] = True
        if lengths[-1] < delimiters:  # One token cannot hold BOS and EOS, so the document before gives one.
            lengths[-2:] += (-1, 1)
            is_truncated[-2] = True
    return Order(documents, lengths, is_truncated)


@kernel
def _shuffle_until(
    order: Integers, key: np.uint64, lengths: Integers, first: int, left: int
) -> tuple[int, int]:
    """A Fisher-Yates shuffle, until the documents from `first` on hold the tokens that are left.

    Returns where it stopped, and what is left then. The random numbers are SplitMix64's. `--mix-after`
    rests on this order, so it can never change.
    """
    for at in range(len(order)):
        z = key + np.uint64(at) * np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        other = at + np.int64((z ^ (z >> np.uint64(31))) % np.uint64(len(order) - at))
        order[at], order[other] = order[other], order[at]
        if at >= first:
            left -= lengths[order[at]]
            if left <= 0:
                return at + 1, left
    return len(order), left


def _join(drawn: list[Order], first_documents: Numbers, shares: Sequence[float]) -> Order:
    """All sources' documents, numbered through, and interleaved by these shares.

    Empties `drawn`, so that no more than one column is held twice.
    """
    bounds = bounds_of(np.array([len(its.documents) for its in drawn], np.int64))
    columns = [np.concatenate(column) for column in zip(*drawn, strict=True)]
    drawn.clear()
    columns[0] = columns[0].astype(int_type_for(int(first_documents[-1])), copy=False)
    for source, first in enumerate(first_documents[:-1].tolist()):
        columns[0][bounds[source] : bounds[source + 1]] += first
    order = _interleaved(columns[1], bounds, np.array(shares))
    for at in range(len(columns)):
        columns[at] = columns[at][order]
    return Order(*columns)


def _interleaved(lengths: Integers, bounds: Numbers, shares: NDArray[np.float64]) -> Integers:
    """The documents by virtual time. Those of each source lie between two of the bounds."""
    leaves = 1 << (len(shares) - 1).bit_length()
    virtual_time, has_documents = np.full(leaves, np.inf), np.flatnonzero(np.diff(bounds))
    virtual_time[has_documents] = 1 / shares[has_documents]
    earliest = np.arange(-leaves, leaves)
    for node in range(leaves - 1, 0, -1):
        earliest[node] = min(earliest[2 * node : 2 * node + 2], key=lambda source: virtual_time[source])
    order, given = np.empty(len(lengths), int_type_for(len(lengths))), np.zeros(len(shares), np.int64)
    _fair_queue(lengths, bounds[:-1].copy(), bounds[1:].copy(), shares, given, virtual_time, earliest, order)
    return order


@kernel
def _fair_queue(
    lengths: Integers,
    upcoming: Numbers,
    stops: Numbers,
    shares: NDArray[np.float64],
    given: Numbers,
    virtual_time: NDArray[np.float64],
    earliest: Numbers,
    order: Integers,
) -> None:
    """`earliest` is a tournament tree of the sources: node n has the winner of nodes 2n and 2n + 1."""
    for at in range(len(order)):
        source = earliest[1]
        order[at] = upcoming[source]
        given[source] += lengths[upcoming[source]]
        upcoming[source] += 1
        virtual_time[source] = (
            (given[source] + 1) / shares[source] if upcoming[source] < stops[source] else np.inf
        )
        node = (len(virtual_time) + source) >> 1
        while node:
            left, right = earliest[2 * node], earliest[2 * node + 1]
            earliest[node] = right if virtual_time[right] < virtual_time[left] else left
            node >>= 1
