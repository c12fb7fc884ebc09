"""A mix of a billion tokens in ten million documents, against copying as many bytes to the same disk.

The sources are random ids, published as a run leaves them, and the mix takes nearly all of each. Its time is
the whole command's, with the index, the sync and the validation.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.harness import CORPUSMILL, Bench, Figure, Usage, peak, seconds
from corpusmill.store.destinations import open_destination
from corpusmill.store.manifest import Manifest, TokenizerRecord, manifest_path
from corpusmill.store.publish import staging
from corpusmill.store.tables import INDEX_SCHEMA
from corpusmill.store.writer import TokenFileWriter

WEIGHTS = {"korean": 35, "english": 35, "wiki": 10, "code": 15, "books": 5}
MEAN_LENGTH, VOCABULARY, EOS = 100, 64_000, 2
_FILE_DOCUMENTS = 50_000


def figures(bench: Bench, tokens: int = 10**9) -> Iterator[Figure]:
    sources, plain = bench.scratch / f"to-mix-{tokens}", bench.scratch / f"to-copy-{tokens}"
    for name, weight in WEIGHTS.items():
        if not manifest_path(sources, name).exists():
            _publish_source(sources, name, tokens * weight // 100)

    def mix() -> Usage:
        shutil.rmtree(sources / "mixes", ignore_errors=True)
        weights = (f"--mix={name}={weight}" for name, weight in WEIGHTS.items())
        return bench.fresh(*CORPUSMILL, "mix", sources, *weights, "--mix-tokens", tokens)

    def copy() -> Usage:
        script = 'cp --reflink=never "$1/tokens.bin" "$2/copy.bin" && sync "$2/copy.bin"'
        return bench.fresh("sh", "-c", f'mkdir "$2" && {script}', "sh", plain, bench.out)

    mix()  # Compiles the kernel, and gives the file to copy.
    documents = (sources / "mixes/mix_train.offsets").stat().st_size // 8 - 1
    plain.mkdir(exist_ok=True)
    (sources / "mixes/mix_train.bin").replace(plain / "tokens.bin")
    ours, theirs = bench.alternate({"mix": mix, "copy": copy}).values()
    yield Figure(
        f"A mix of {tokens:,} tokens against cp and sync",
        seconds(ours) / seconds(theirs),
        "times as long",
        f"{seconds(ours):.1f} against {seconds(theirs):.1f} s",
        at_most=3,
    )
    yield Figure(f"Peak memory of a mix of {documents:,} documents", peak(ours), "MB", at_most=1000)


def _publish_source(folder: Path, name: str, tokens: int) -> None:
    """At least so many tokens, in documents whose lengths have a long tail."""
    rng, path = np.random.default_rng(list(name.encode())), Path(f"{name}_train.bin")
    with staging(folder, name) as staged, TokenFileWriter(staged / path, np.dtype("<u2"), None) as writer:
        while writer.tokens < tokens:
            lengths = 2 + rng.geometric(1 / (MEAN_LENGTH - 2), _FILE_DOCUMENTS)
            ids, rows = rng.integers(3, VOCABULARY, lengths.sum(), np.uint16), np.arange(len(lengths))
            ids[np.cumsum(lengths) - 1] = EOS
            names = (pa.repeat(text, len(rows)) for text in (name, f"train-{writer.documents:09}.parquet"))
            hashes = rng.integers(2**64, size=len(rows), dtype=np.uint64)
            columns = [lengths, writer.documents + rows, *names, rows, hashes, 4 * lengths]
            index = pa.table(columns, schema=INDEX_SCHEMA)
            writer.write_final(writer.add_segments(index), ids)
        side, files = writer.finish()
        manifest = Manifest(
            name=name,
            source=name,
            dtype="uint16",
            tokenizer=TokenizerRecord(name="random", fingerprint="0" * 64, vocab_size=VOCABULARY),
            eos_id=EOS,
            settings={"split": "hash", "val_fraction": 0, "seed": 0, "dedup": False},
            sides={"train": side},
            files=files,
        )
        open_destination(folder).publish(staged, manifest, lambda: None, force=False)
