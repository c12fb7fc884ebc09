"""The outcome of a mix, with what to give a trainer."""

import json
import shlex
from collections.abc import Iterator
from typing import Literal

from corpusmill.exports import trainer_lines
from corpusmill.store.destinations import Destination
from corpusmill.store.manifest import Manifest
from corpusmill.store.mixes import MIXES_FOLDER, MixRecord, MixSummary
from corpusmill.text import storable


def summarize(
    output: Destination, sets: list[Manifest], manifest: Manifest, status: Literal["built", "cached"]
) -> MixSummary:
    """The outcome for a published mix of these sets."""
    mixes, plan, sides = (
        output.below(MIXES_FOLDER),
        manifest.mix or MixRecord(name=manifest.name),
        manifest.sides,
    )
    lines = [*trainer_lines(str(mixes), [manifest]), *_weight_lines(output, sets, plan)]
    return MixSummary(
        **dict(plan),
        status=status,
        partial=manifest.partial,
        file=storable(mixes.place(sides["train"].file)),
        val_tokens=sides["val"].tokens - sides["val"].padding if "val" in sides else 0,
        padding_tokens=sum(side.padding for side in sides.values()),
        trained_tokens=manifest.trained_tokens,
        warnings=manifest.findings.warnings,
        trainer_lines=list(map(storable, lines)),
    )


def _weight_lines(output: Destination, sets: list[Manifest], plan: MixRecord) -> Iterator[str]:
    """The same shares of the sources' own files."""
    weighted = [
        (its, float(f"{row.share:.6g}")) for its, row in zip(sets, plan.sources, strict=True) if row.share
    ]
    paths = (f"{share} {shlex.quote(output.place(its.sides['train'].stem))}" for its, share in weighted)
    needs = "" if all("megatron" in its.exports for its, _ in weighted) else " (build with --export megatron)"
    if not any(its.has_mask for its in sets):
        yield f"To mix while training, in Megatron{needs}: --data-path {' '.join(paths)}"
    files = {output.place(its.sides["train"].file): share for its, share in weighted}
    yield f"To mix while training, in Python: TokenLoader({json.dumps(files, ensure_ascii=False)}, seq_len, batch_size)"
