"""What every mix promises, on sources of random lengths, with buckets so small that each case has many."""

import tempfile
from collections import Counter, defaultdict
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpusmill.assemble import reorder, token_files
from corpusmill.assemble.mix_draw import draw
from support.mixing import mix, mixed_documents
from support.token_sets import EOS, make_set, numbered_documents

BOS = 1
LENGTHS = st.lists(st.integers(2, 12) | st.just(70), min_size=1, max_size=12)
SOURCES = st.lists(st.tuples(LENGTHS, st.sampled_from([1, 2, 3, 0.35, 7, 50])), min_size=1, max_size=4)
BUDGET, SEED = st.integers(1, 400), st.integers(0, 2**63 - 1)


@contextmanager
def published(sources):
    """Gives the folder, the weights, and each source's documents by the row that the index has for them."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(reorder, "BUCKET_TOKENS", (40, 40)),
        mock.patch.object(token_files, "SEEK_BYTES", 30),
        mock.patch("os.fsync"),
    ):
        weights, texts = {}, {}
        for number, (lengths, weight) in enumerate(sources):
            name, its = f"s{number}", numbered_documents(lengths, first=1000 * (number + 1))
            make_set(Path(folder), name, its)
            weights[name], texts[name] = weight, {10 * at: ids for at, ids in enumerate(its)}
        yield Path(folder), weights, texts


def mixed(folder, weights, tokens, **options):
    outcome = mix(folder, mix=weights, mix_tokens=tokens, max_epochs=1000, **options)
    return mixed_documents(Path(outcome.file))


def stream(count, documents, source="wiki", seed=42):
    """The first documents that a source of `count` gives."""
    drawn = draw(np.ones(count, np.int32), documents, source=source, seed=seed, after=0, delimiters=0)
    return drawn.documents.tolist()


def of_source(found, name):
    return [document for document in found if document.source == name]


@settings(max_examples=30)
@given(SOURCES, BUDGET, SEED)
def test_shares_are_exact_and_nothing_repeats_before_its_source_is_used_up(sources, budget, seed):
    with published(sources) as (folder, weights, texts):
        found = mixed(folder, weights, budget, seed=seed)
    assert sum(len(document.ids) for document in found) == budget
    total = sum(Fraction(str(weight)) for weight in weights.values())
    for name, weight in weights.items():
        its, count = of_source(found, name), len(texts[name])
        assert abs(sum(len(document.ids) for document in its) - budget * Fraction(str(weight)) / total) < 1
        for first in range(0, len(its), count):
            assert max(Counter(document.row for document in its[first : first + count]).values()) == 1
        assert all(document.ids == texts[name][document.row] for document in its[:-1])
        for last in its[-1:]:
            assert last.ids == [*texts[name][last.row][: len(last.ids) - 1], EOS]


@settings(max_examples=30)
@given(SOURCES, BUDGET, st.integers(60, 300), SEED)
def test_a_larger_budget_continues_a_smaller_one(sources, budget, more, seed):
    with published(sources) as (folder, weights, texts):
        small = mixed(folder, weights, budget, seed=seed)
        large = mixed(
            folder, {name: 100 * Fraction(str(w)) for name, w in weights.items()}, budget + more, seed=seed
        )
    # Only a document that was cut to its EOS can be there by rounding, and so out of its turn.
    small = [document for document in small if len(document.ids) > 1]
    assert [document[:2] for document in small] == [document[:2] for document in large[: len(small)]]
    for before, after in zip(small, large, strict=False):
        assert before.ids == after.ids or before.ids != texts[before.source][before.row]


@settings(max_examples=20)
@given(SOURCES, st.tuples(BUDGET, BUDGET, BUDGET), SEED)
def test_each_phase_takes_up_where_the_earlier_ones_stopped(sources, budgets, seed):
    with published(sources) as (folder, weights, texts):
        phases = [
            mixed(folder, weights, budgets[0], seed=seed, mix_name="one"),
            mixed(folder, {"s0": 1}, budgets[1], seed=seed, mix_name="two", mix_after="one"),
            mixed(
                folder, dict.fromkeys(weights, 1), budgets[2], seed=seed, mix_name="three", mix_after="two"
            ),
        ]
        for name in weights:
            rows = [document.row for phase in phases for document in of_source(phase, name)]
            assert rows == [10 * at for at in stream(len(texts[name]), len(rows), name, seed)]


@settings(max_examples=20)
@given(SOURCES, BUDGET, st.sampled_from(["blocks", "best-fit"]), st.integers(2, 20))
def test_packing_keeps_the_same_documents(sources, budget, pack, seq_len):
    with published(sources) as (folder, weights, _):
        plain = mixed(folder, weights, budget)
        packed = mixed(folder, weights, budget, pack=pack, seq_len=seq_len)
        assert (folder / "mixes/mix_train.bin").stat().st_size % (2 * seq_len) == 0
    assert packed == plain if pack == "blocks" else sorted(packed) == sorted(plain)


def test_every_long_stretch_has_about_the_right_shares(tmp_path):
    rng, weights = np.random.default_rng(0), {"long": 0.2, "middle": 0.3, "short": 0.5}
    for name, most in {"long": 90, "middle": 30, "short": 6}.items():
        make_set(tmp_path, name, numbered_documents(rng.integers(2, most, 500)))
    for options, slack in (({}, 0.02), ({"pack": "best-fit", "seq_len": 96}, 0.1)):
        stretches, position = defaultdict(Counter), 0
        for document in mixed(tmp_path, weights, 60_000, **options):
            stretches[position // 10_000][document.source] += len(document.ids) / 10_000
            position += len(document.ids)
        assert list(stretches.values()) == [pytest.approx(weights, abs=slack)] * 6


def test_one_token_cannot_hold_bos_and_eos_so_the_document_before_gives_one(tmp_path):
    make_set(tmp_path, "a", [[BOS, 7, 8, EOS]], bos_id=BOS)
    assert [document.ids for document in mixed(tmp_path, {"a": 1}, 5)] == [[BOS, 7, EOS], [BOS, EOS]]
    with pytest.raises(ValueError, match="would give one token"):
        mixed(tmp_path, {"a": 1}, 1)


def test_without_eos_a_cut_document_just_ends(tmp_path):
    make_set(tmp_path, "a", [[7, 8, 9]], eos_id=None)
    assert [document.ids for document in mixed(tmp_path, {"a": 1}, 5)] == [[7, 8, 9], [7, 8]]


def test_the_order_never_changes_and_is_new_for_each_source_seed_and_epoch():
    assert stream(8, 16) == [0, 1, 7, 3, 2, 5, 4, 6, 0, 5, 3, 6, 2, 7, 1, 4]
    orders = [stream(50, 50), stream(50, 100)[50:], stream(50, 50, seed=43), stream(50, 50, source="web")]
    assert len(set(map(tuple, orders))) == 4
