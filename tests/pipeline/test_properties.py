"""What holds for any corpus in any mode."""

import gzip
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpusmill.assemble import reorder
from corpusmill.curation import duplicates
from corpusmill.store import parts
from support.building import BOS, EOS, built, contents, pairs, segments, verify_folder, write_jsonl

TEXTS = st.lists(
    st.none() | st.sampled_from(["same", "twin text"]) | st.text("ab 가\n", max_size=70), max_size=25
)
OPTIONS = st.fixed_dictionaries(
    {
        "bos": st.booleans(),
        "eos": st.booleans(),
        "dedup": st.booleans(),
        "shuffle": st.booleans(),
        "min_doc_tokens": st.integers(1, 3),
        "max_doc_tokens": st.none() | st.integers(3, 30),
        "val_fraction": st.sampled_from([0, 0.3]),
        "split": st.sampled_from(["hash", "random"]),
        "seed": st.integers(0, 9),
        "pack": st.sampled_from(["stream", "blocks", "best-fit"]),
        "seq_len": st.integers(2, 20),
    }
).map(lambda options: options | {"seq_len": None} if options["pack"] == "stream" else options)


def write_corpus(folder, plain, zipped, table):
    """Returns each record's text by file and row, in reading order."""
    files = {
        "a.jsonl": ["one that is always kept", *plain],
        "b.jsonl.gz": ["first", *zipped],
        "c.parquet": table,
    }
    write_jsonl(folder / "a.jsonl", files["a.jsonl"])
    zipped_file = write_jsonl(folder / "b.jsonl.gz", files["b.jsonl.gz"])
    zipped_file.write_bytes(gzip.compress(zipped_file.read_bytes()))
    pq.write_table(pa.table({"text": pa.array(table, pa.string())}), folder / "c.parquet", row_group_size=4)
    return {(name, row): text for name, texts in files.items() for row, text in enumerate(texts)}


def expectation(records, options):
    kept, dropped, seen = {}, Counter(), set()
    for place, text in records.items():
        if not text:
            dropped["empty"] += 1
        elif len(pairs(text)) < options["min_doc_tokens"]:
            dropped["too_short"] += 1
        elif options["dedup"] and text in seen:
            dropped["duplicate"] += 1
        else:
            kept[place] = (
                [BOS] * options["bos"] + pairs(text)[: options["max_doc_tokens"]] + [EOS] * options["eos"]
            )
        seen.add(text)
    return kept, dropped


def read_side(file, options):
    """A side's documents by place, and its padding and cuts, checking the blocks on the way."""
    found, numbers, blocks, padding, seq_len = {}, {}, {}, 0, options["seq_len"]
    rows = segments(file)
    for row in rows:
        end = row["start"] + row["length"]
        if row["doc"] == -1:
            assert end % seq_len == 0 and row["length"] < seq_len and set(row["tokens"]) == {EOS}
            assert options["pack"] == "best-fit" or row is rows[-1]
            padding += row["length"]
            continue
        place = row["file"], row["row"]
        assert row["doc"] == numbers.setdefault(place, len(numbers))
        found.setdefault(place, []).extend(row["tokens"])
        if seq_len:
            blocks.setdefault(place, set()).update([row["start"] // seq_len, (end - 1) // seq_len])
    if seq_len:
        assert sum(row["length"] for row in rows) % seq_len == 0
    if options["pack"] == "best-fit":
        assert all(len(blocks[place]) == -(-len(tokens) // seq_len) for place, tokens in found.items())
    elif not options["shuffle"]:
        assert list(found) == sorted(found)
    return found, padding, sum(len(touched) > 1 for touched in blocks.values())


@pytest.mark.integration
@settings(max_examples=120)
@given(TEXTS, TEXTS, TEXTS, OPTIONS, st.sampled_from([0.00005, 0.0003]), st.integers(2, 5))
def test_every_kept_token_is_written_once_however_the_work_is_divided(
    plain, zipped, table, options, chunk_mb, workers
):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        records = write_corpus(folder / "in/s", plain, zipped, table)
        kept, dropped = expectation(records, options)
        outcome = built(folder, workers=1, **options)

        assert (outcome.records, outcome.documents, outcome.dropped) == (len(records), len(kept), dropped)
        sides = [read_side(file, options) for file in (folder / "out").glob("*.bin")]
        written = [document for found, _, _ in sides for document in found.items()]
        assert sorted(written) == sorted(kept.items())  # So no document lies on both sides.
        assert outcome.padding_tokens == sum(padding for _, padding, _ in sides)
        assert outcome.documents_cut == sum(cut for _, _, cut in sides)

        with (
            mock.patch.object(reorder, "BUCKET_TOKENS", (30, 30)),
            mock.patch.object(duplicates, "BUCKET_ENTRIES", 4),
            mock.patch.object(parts, "PAGE_ROWS", 1),
        ):
            built(folder, output=folder / "other", workers=workers, chunk_mb=chunk_mb, **options)
        assert contents(folder / "other") == contents(folder / "out")
        assert list(verify_folder(folder / "other")) == [("s", [])]
