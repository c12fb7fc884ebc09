"""The small compiled kernels, each against a plain statement of what it does."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.arrow import string_buffers
from corpusmill.assemble.packing import best_fit
from corpusmill.curation.rules import script_ranges
from corpusmill.native.characters import count_characters
from corpusmill.native.slices import copy_runs, hash_slices


def test_hashes_are_xxh64_at_every_length():
    data = np.random.default_rng(0).integers(0, 256, 20_000, np.uint8)
    bounds = np.cumsum([0, *range(150), 5_000])
    expected = [xxhash.xxh64_intdigest(data[a:b].tobytes()) for a, b in pairwise(bounds)]
    assert hash_slices(data, bounds).tolist() == expected


def counted(texts, scripts):
    return count_characters(*string_buffers(pa.array(texts, pa.large_string())), scripts).tolist()


def test_scripts_by_name():
    scripts = [script_ranges(name) for name in ("hangul", "ascii", "cyrillic", "han", "latin")]
    assert counted(["가힣ㄱ Az1é да 漢𠀀"], scripts) == [[14, 2, 2, 2, 2, 3]]


@given(
    st.lists(
        st.text(
            st.sampled_from("@AZ[`az{\x7f\x80\uabff가힣\ud7a4\0") | st.characters(codec="utf-8"), max_size=150
        )
    )
)
def test_script_counts(texts):
    scripts = [script_ranges("hangul"), script_ranges("ascii"), ((0x7F, 0x800), (0xFFFF, 0x10FFFF))]
    expected = [
        [len(text), *(sum(a <= ord(c) <= b for c in text for a, b in ranges) for ranges in scripts)]
        for text in texts
    ]
    assert counted(texts, scripts) == expected


def test_best_fit_fills_the_tightest_block():
    assert best_fit(np.array([8, 6, 6, 4, 3]), seq_len=8).tolist() == [0, 1, 2, 3, 3]
    assert best_fit(np.array([1, 7, 5, 4]), seq_len=10).tolist() == [1, 0, 1, 1]


@pytest.mark.parametrize("seq_len", [2, 63, 64, 65, 4095, 4096, 70_000])
def test_best_fit_leaves_the_same_room_as_the_textbook(seq_len):
    lengths = np.random.default_rng(seq_len).integers(1, seq_len + 1, 300)
    rooms = []
    for length in sorted(lengths.tolist(), reverse=True):
        if fitting := [room for room in rooms if room >= length]:
            rooms[rooms.index(min(fitting))] -= length
        else:
            rooms.append(seq_len - length)
    assert sorted(seq_len - np.bincount(best_fit(lengths, seq_len=seq_len), lengths)) == sorted(rooms)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
def test_runs_are_copied_and_nothing_beside_them(dtype):
    source, lengths = np.arange(1, 500, dtype=dtype), np.arange(100)
    target = np.zeros(lengths.sum() + 100, dtype)
    copy_runs(target, np.cumsum(lengths + 1) - lengths, source, lengths * 2, lengths)
    assert (
        target.tolist()
        == [token for n in range(100) for token in (0, *range(2 * n + 1, 3 * n + 1))][: len(target)]
    )
    with pytest.raises(IndexError):
        copy_runs(target, np.array([0]), source, np.array([495]), np.array([5]))
