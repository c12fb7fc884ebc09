"""OLMo's format: bare tokens, a table of their documents, and for conversations a mask."""

import gzip
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from corpusmill.errors import OutputError
from corpusmill.exports.exporter import Exporter

# OLMo-core's padded and mixture datasets hold the start and the end of a document as uint32.
MAX_FILE_TOKENS = 2**32 - 1


def write_olmo(exporter: Exporter) -> None:
    side, masked = exporter.side, exporter.manifest.has_mask
    if masked and side.tokens:
        _check_eos(exporter)
    documents = exporter.segments("source", "file", "row")
    if side.tokens <= MAX_FILE_TOKENS:
        exporter.link_tokens(f"olmo/{side.stem}.npy")
        if masked:
            exporter.link(side.mask_file, f"olmo/{side.mask_file}")
        _write_table(exporter, f"olmo/{side.stem}", documents, 0)
        return
    bounds, width = _part_bounds(exporter), exporter.dtype.itemsize
    for part, pieces in groupby(_by_part(documents, bounds), itemgetter(0)):
        # The number comes first, so that a pattern such as *_train.npy still finds the tokens.
        name, (start, end) = f"olmo/part-{part:05}-{side.stem}", bounds[part : part + 2]
        exporter.copy(side.file, f"{name}.npy", start * width, end * width)
        if masked:
            exporter.copy(side.mask_file, f"{name}.mask", start, end)
        _write_table(exporter, name, (batch for _, batch in pieces), start)


def _offsets(exporter: Exporter) -> NDArray[np.int64]:
    """The bounds of the documents. This format takes only `--pack stream`, where each is one segment."""
    return np.memmap(exporter.folder / exporter.side.offsets_file, "<i8", "r")


def _check_eos(exporter: Exporter) -> None:
    """Refuse conversations unless one id ends each of them and stands nowhere else."""
    ends = _offsets(exporter)[1:]
    eos, start = next(exporter.tokens(int(ends[0]) - 1, int(ends[0])))[0], 0
    for ids in exporter.tokens(0, exporter.side.tokens):
        first, last = ends.searchsorted([start, start + len(ids)], "right")
        if len(wrong := np.setxor1d(np.flatnonzero(ids == eos) + start + 1, ends[first:last])):
            raise OutputError(
                f"{exporter.side.file}: --export olmo needs one id that ends every document and stands nowhere "
                f"else, since OLMo-core splits a file at EOS. The first document ends with {eos}, and document "
                f"{ends.searchsorted(wrong[0])} has that id inside or ends with another. Build the conversations "
                "with an --eos-token that ends no turn, and a --chat-template that writes it only at its end: "
                "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}. Give OLMo-core that token as "
                "its EOS. Or drop the export, and read the files with corpusmill's loaders."
            )
        start += len(ids)


def _part_bounds(exporter: Exporter) -> list[int]:
    """Where to cut the tokens, between documents, into the fewest files that OLMo-core can address."""
    offsets, bounds = _offsets(exporter), [0]
    while bounds[-1] < exporter.side.tokens:
        end = int(offsets[offsets.searchsorted(bounds[-1] + MAX_FILE_TOKENS, "right") - 1])
        if end == bounds[-1]:
            raise OutputError(
                f"{exporter.side.file}: a document of over {MAX_FILE_TOKENS:,} tokens is too long for OLMo-core. "
                "Cut it with --max-doc-tokens, or give merge the id that ends documents."
            )
        bounds.append(end)
    return bounds


def _by_part(documents: Iterable[pa.RecordBatch], bounds: list[int]) -> Iterator[tuple[int, pa.RecordBatch]]:
    for batch in documents:
        parts = np.searchsorted(bounds[:-1], batch["start"].to_numpy(), "right") - 1
        for part in np.unique(parts).tolist():
            yield part, batch.filter(parts == part)


def _write_table(exporter: Exporter, name: str, documents: Iterable[pa.RecordBatch], start: int) -> None:
    with (
        exporter.create(f"{name}.csv.gz") as file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as table,
    ):
        for batch in documents:
            columns = {
                "start": pc.subtract(batch["start"], start),
                "end": pc.subtract(batch["end"], start),
                "id": pc.binary_join_element_wise(exporter.side.stem, batch["doc"].cast(pa.string()), "-"),
                "path": pc.binary_join_element_wise(batch["source"], batch["file"], "/"),
                "line": pc.add(batch["row"], 1),
            }
            text = pa.BufferOutputStream()
            pyarrow.csv.write_csv(pa.table(columns), text, pyarrow.csv.WriteOptions(include_header=False))
            table.write(text.getvalue())
