"""The loader, merge and the exports on what the pipeline really writes."""

import json
import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from corpusmill import Settings, build
from corpusmill.assemble.merge import merge
from corpusmill.encoders import load_encoder
from corpusmill.errors import SettingsError
from corpusmill.loader import TokenFile, TokenLoader
from support.building import verify_folder

BOS, EOS, SEQ_LEN = 65536, 65537, 16
RNG = random.Random(0)
TEXTS = {
    source: ["".join(RNG.choices("abcdefgh", k=RNG.choice([1, 7, 20, 28, 29, 60, 99]))) for _ in range(150)]
    for source in ("news", "wiki")
}


def built(folder, **options):
    for source, texts in TEXTS.items():
        if not (path := folder / "corpus" / source / "a.jsonl").exists():
            path.parent.mkdir(parents=True)
            path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    options = {"bos": True, "val_fraction": 0.2, "workers": 1} | options
    summary = build(
        Settings(input=folder / "corpus", tokenizer="binaryllm", output=folder / "out", **options)
    )
    assert [source.error for source in summary.sources] == [None, None]
    return folder / "out"


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("pack", ["stream", "blocks", "best-fit"])
def test_every_text_comes_back_as_a_document_and_as_targets(tmp_path, pack, shuffle):
    out = built(tmp_path, pack=pack, seq_len=None if pack == "stream" else SEQ_LEN, shuffle=shuffle)
    encoder, origins = load_encoder("binaryllm"), []
    for role in ("train", "val"):
        merge([out / f"{source}_{role}.bin" for source in TEXTS], out / f"all_{role}.bin")
        file = TokenFile(out / f"all_{role}.bin", tokenizer="binaryllm")
        for number in range(file.num_documents):
            source, _, row = file.origin(number)
            assert file.document(number).tolist() == [BOS, *encoder.encode([TEXTS[source][row]])[0], EOS]
            origins.append((source, row))

        # What an epoch must hold, worked out a token at a time.
        owners = [file.document_at(at) for at in range(len(file))]
        expected, position = Counter(), 0
        for at, (token, target) in enumerate(pairwise(file.tokens.tolist())):
            position = position + 1 if at % SEQ_LEN and owners[at] == owners[at - 1] else 0
            if pack == "stream" or ((at + 1) % SEQ_LEN and owners[at + 1] is not None):
                expected[token, target, position] += 1
        seen = Counter()
        for batch in TokenLoader(file, SEQ_LEN, 5, epochs=1, drop_last=False):
            counted = batch["targets"] != -100
            seen.update(zip(*(array[counted].tolist() for array in batch.values()), strict=True))
        assert seen == expected
    assert sorted(origins) == [(source, row) for source in TEXTS for row in range(150)]
    assert dict(verify_folder(out)) == {"all_train": [], "all_val": [], "news": [], "wiki": []}


def test_a_state_survives_a_rebuild_in_other_chunks(tmp_path):
    path = built(tmp_path) / "wiki_train.bin"
    loader = TokenLoader(path, SEQ_LEN, 4)
    built(tmp_path, chunk_mb=0.001, force=True)
    again = TokenLoader(path, SEQ_LEN, 4)
    again.load_state_dict(loader.state_dict(batches=3))
    assert np.array_equal(again[0]["input_ids"], loader[3]["input_ids"])


def test_exports_are_published_verified_and_withdrawn(tmp_path):
    out = built(tmp_path, export=["megatron", "datatrove", "olmo", "llmc"])
    file = TokenFile(out / "wiki_train.bin")
    assert (out / "datatrove/wiki_train.ds").samefile(file.path)
    assert np.array_equal(np.fromfile(out / "llmc/wiki_train_000000.bin", "<u4", offset=1024), file.tokens)
    lengths = np.fromfile(out / "wiki_train.idx", "<i4", file.num_documents, offset=34)
    assert lengths.tolist() == [len(file.document(n)) for n in range(file.num_documents)]
    assert dict(verify_folder(out)) == {"news": [], "wiki": []}
    built(tmp_path)
    assert not [*out.glob("*.idx"), *out.glob("*/wiki_*")]


def test_an_impossible_export_is_refused_before_any_work(tmp_path):
    with pytest.raises(SettingsError, match="uint16 only"):
        built(tmp_path, export="nanogpt")
    assert not list(tmp_path.glob("out/**/*.bin"))
