"""Unknown characters are counted, not guessed."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from corpusmill import build
from corpusmill.arrow import string_buffers
from corpusmill.estimate.dry_run import estimate
from corpusmill.native.characters import CODE_POINTS, PLAIN, count_code_points
from corpusmill.store.manifest import read_manifest
from support.inspecting import jsonl, settings_for, write_files


@given(st.lists(st.tuples(st.text(), st.integers(1, 20), st.booleans())), st.booleans())
def test_the_kernel_counts_as_python_does(cases, plain):
    texts = pa.array([text * times for text, times, _ in cases], pa.large_string())
    chosen, counts = np.flatnonzero([wanted for *_, wanted in cases]), np.zeros(CODE_POINTS, np.uint32)
    count_code_points(*string_buffers(texts), chosen, counts, plain=plain)
    points = (ord(character) for at in chosen for character in texts[at].as_py())
    expected = Counter(point for point in points if plain or point not in PLAIN)
    assert {point: counts[point] for point in np.flatnonzero(counts > 0)} == expected


@pytest.mark.parametrize("chunk_mb", [32, 0.05])
def test_rare_characters_in_much_text_are_counted_exactly(tmp_path, chunk_mb):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a b"]), model_prefix=tmp_path / "ab", vocab_size=6, minloglevel=2
    )
    texts = ["a b " * 100] * 1000 + ["a 辭"] * 4 + ["b é é"] * 3 + ["🙂 z z"]
    random.Random(0).shuffle(texts)
    write_files(tmp_path / "in/s", {"a.jsonl": jsonl(*texts)})
    settings = settings_for(tmp_path, tokenizer=tmp_path / "ab.model", chunk_mb=chunk_mb)
    expected = [("é", 6), ("辭", 4), ("z", 2), ("🙂", 1)]
    assert estimate(settings).sources[0].unknown_characters == expected
    for seed in (1, 2):  # The second build has only the parts to go by.
        build(settings.model_copy(update={"seed": seed}))
        assert read_manifest(tmp_path / "out/s.manifest.json").findings.unknown_characters == expected
