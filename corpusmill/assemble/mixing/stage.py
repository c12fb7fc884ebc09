"""Writing the token files of a mix, and validating them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from corpusmill.assemble.finish import read_segment
from corpusmill.assemble.mixing.draw import draw_training, take_validation
from corpusmill.assemble.mixing.plan import longest_conversation
from corpusmill.assemble.order import Layout
from corpusmill.assemble.packing import lay_out
from corpusmill.assemble.token_files import TokenFiles
from corpusmill.assemble.write import Reordered, Target, write
from corpusmill.settings.model import Packing
from corpusmill.store.manifest import Accounts, Manifest, TokenSet
from corpusmill.store.mixes import MixRecord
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

    def write_split(split: str, source: TokenFiles, layout: Layout) -> None:
        target = Target.of(draft, split, staged / f"{plan.name}_{split}.bin")
        written = write(Reordered(source, {split: layout}), target, workers)
        sides.update(written.sides)
        files.update(written.files)
        faults.extend(_sample_faults(staged, draft, written.sides[split], source, layout))

    source, longest = TokenFiles(folder, datasets, "train", workers), longest_conversation(packing)
    order, drawn = draw_training(source, plan, longest, workers)
    truncated, layout = int(np.count_nonzero(order.is_truncated)), lay_out(order, packing, plan.seed)
    del order
    write_split("train", source, layout)
    if (source := TokenFiles(folder, datasets, "val", workers)).files:
        layout = lay_out(take_validation(source, longest), packing, None)
        write_split("val", source, layout)
    manifest = draft.model_copy(update={"sides": sides, "files": files, "mix": drawn})
    return manifest.model_copy(update={"counts": _count(manifest, plan, drawn, truncated)}), faults


def _count(manifest: Manifest, plan: MixRecord, drawn: MixRecord, truncated: int) -> Accounts:
    """The training tokens are counted as they were drawn, so validation finds any that were not written."""
    documents = sum(side.documents for side in manifest.sides.values())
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
    staged: Path, manifest: Manifest, side: TokenSet, source: TokenFiles, layout: Layout
) -> Iterator[str]:
    for at in range(0, side.segments, side.segments // _SAMPLES + 1):
        if layout.numbers[at] != PADDING:
            (expected,) = source.read([layout.take(slice(at, at + 1))], "ids")
            if not np.array_equal(read_segment(staged, manifest, side, at, "ids"), expected):
                yield f"document {layout.numbers[at]} of {side.file} differs from its source."
