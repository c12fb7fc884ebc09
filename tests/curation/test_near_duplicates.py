import random
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from corpusmill.curation import near_duplicates
from corpusmill.curation.minhash import SketchPage, sketch
from corpusmill.curation.near_duplicates import WorkShape, find_near_duplicates
from corpusmill.errors import DataError


@pytest.fixture(params=["in memory", "on disk"])
def find(request, tmp_path, monkeypatch):
    """Sketches to {dropped: match}. On disk, every way of cutting up the work is met by a few documents."""
    if request.param == "on disk":
        monkeypatch.setattr(near_duplicates, "HEAD_RECORDS", 1)
        monkeypatch.setattr(near_duplicates, "RUN_RECORDS", 70)
        shape = WorkShape(number_bits=21, piece_bits=3, portion=900, window=50)
        monkeypatch.setattr(near_duplicates, "choose_shape", lambda *_: shape)

    def find(sketches, similarity=0.8, *, cuts=(), mask=None, protected=()):
        sketches, folder = np.asarray(sketches, np.uint8), Path(tempfile.mkdtemp(dir=tmp_path))
        mask = np.ones(len(sketches), bool) if mask is None else np.asarray(mask, bool)
        path = folder / "sketches"
        path.write_bytes(b"ids" + sketches.tobytes())
        pages = [
            SketchPage(path, 3 + 256 * start, stop - start, mask[start:stop].copy, number in protected)
            for number, (start, stop) in enumerate(pairwise([0, *cuts, len(sketches)]))
        ]
        with ThreadPoolExecutor(2) as pool:
            copies = find_near_duplicates(pages, similarity, folder / "scratch", pool.map)
        assert not list((folder / "scratch").iterdir())
        agreed = (sketches[copies.dropped] == sketches[copies.match]).sum(axis=1)
        assert copies.similarity == pytest.approx((agreed - 1) / 255)
        assert (copies.similarity >= np.float32(similarity)).all()
        assert not np.isin(copies.match, copies.dropped).any()
        return dict(zip(copies.dropped.tolist(), copies.match.tolist(), strict=True))

    return find


def distinct(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, 256), np.uint8)


def changed(row, bins):
    row = row.copy()
    row[bins] += 1
    return row


def test_a_copy_of_a_dropped_copy_stays(find):
    other, a = distinct(2)
    b, c = changed(a, slice(40)), changed(a, slice(80))
    assert find([other, a, b, c, c]) == {2: 1, 4: 3}


def test_the_match_is_the_best_ranked_and_not_the_most_similar(find):
    other, a = distinct(2)
    assert find([other, a, changed(a, slice(60)), changed(a, slice(50))]) == {3: 1}


@pytest.mark.parametrize(("similarity", "allowed"), [(0.5, 127), (0.6, 102), (0.7, 76), (0.8, 51), (1, 0)])
def test_the_threshold_decides_and_not_the_bands(find, similarity, allowed):
    other, a = distinct(2)
    assert find([other, a, changed(a, slice(allowed)), changed(a, slice(allowed + 1))], similarity) == {2: 1}


@pytest.mark.parametrize("similarity", [0.5, 0.6, 0.7, 0.8, 0.95])
def test_bands_find_copies_just_above_any_threshold(find, similarity):
    originals, rng = distinct(300), np.random.default_rng(1)
    copies = [changed(row, rng.permutation(256)[: int(250 * (1 - similarity))]) for row in originals]
    assert len(find([*originals, *copies], similarity)) >= 290


def test_masked_records_neither_go_nor_cause_others_to(find):
    assert find([distinct(1)[0]] * 5, cuts=[0, 2, 2], mask=[0, 0, 1, 0, 1]) == {4: 2}
    assert find([distinct(1)[0]] * 5, mask=[0] * 5) == find(distinct(0)) == {}


def test_protected_documents_stay_and_their_copies_go(find):
    other, a, b = distinct(3)
    assert find([other, a, a, a, b, b, b], cuts=[3, 5, 6], protected=[0, 2]) == {3: 1, 6: 4}


def test_short_documents(find, fold):
    tiny = [f"{number:024}" for number in range(3000)]
    texts = ["", "", "under a shingle", "under a shingle", *tiny, "0000 0000 0000 0000 0000 0007\n"]
    assert find(sketch(fold(*texts))) == {3004: 11}


def test_copies_are_found_in_a_crowd_that_shares_boilerplate(find):
    crowd, rng = distinct(600), np.random.default_rng(1)
    crowd[:, :160] = crowd[0, :160]
    copies = [changed(row, rng.permutation(256)[:16]) for row in crowd[300:]]
    assert find([*crowd, *copies]) == {600 + k: 300 + k for k in range(300)}


def test_dropped_documents_do_not_crowd_out_one_that_stays(find):
    other, a = distinct(2)
    near, far = changed(a, slice(51)), changed(a, slice(52))
    assert find([other, a, *[near] * 200, far, far]) == {**dict.fromkeys(range(2, 202), 1), 203: 202}


def test_drifting_versions_are_decided_by_the_rule_whatever_follows(find):
    rng, versions = np.random.default_rng(2), list(distinct(30))
    for _ in range(700):
        versions.append(
            changed(versions[-rng.integers(1, 31)], slice(start := rng.integers(240), start + 16))
        )
    versions[0] = distinct(1, seed=3)[0]
    versions, buckets, expected = np.array(versions), defaultdict(list), {}
    for number, row in enumerate(versions):
        own = [buckets[band] for band in enumerate(row.view(np.uint64).tolist())]
        remembered = {other for bucket in own for other in bucket[:4]}
        if similar := [other for other in remembered if (versions[other] != row).sum() <= 51]:
            expected[number] = min(similar)
        else:
            for bucket in own:
                bucket.append(number)
    assert 300 < len(expected) < 630
    assert find(versions) == find(versions, cuts=[7, 300, 301]) == expected
    assert find(versions[:333]) == {number: match for number, match in expected.items() if number < 333}


def test_more_documents_than_one_run_or_window_holds(tmp_path):
    originals = distinct(20_000)
    (tmp_path / "part").write_bytes(originals.tobytes())
    masks = np.ones(20_000, bool), np.arange(20_000) % 50 == 0, np.ones(20_000, bool)
    pages = [SketchPage(tmp_path / "part", 0, 20_000, mask.copy) for mask in masks]
    copies = find_near_duplicates(pages, 0.8, tmp_path, map)
    assert copies.dropped.tolist() == [*range(20_000, 40_000, 50), *range(40_000, 60_000)]
    assert np.array_equal(copies.match, copies.dropped % 20_000)


def test_what_cannot_be_searched_is_refused(tmp_path):
    (tmp_path / "part").write_bytes(bytes(300))
    with pytest.raises(OSError, match="part: this file ends before its sketches"):
        find_near_duplicates([SketchPage(tmp_path / "part", 0, 2, np.ones(2, bool).copy)], 0.8, tmp_path, map)
    with pytest.raises(DataError, match="4,294,967,295 records at most"):
        find_near_duplicates([SketchPage(tmp_path / "part", 0, 2**32, None)], 0.8, tmp_path, map)


def edited(text, rng):
    """A copy with other spacing and case, and with up to a tenth of its words replaced."""
    rate = rng.choice([0.002, 0.005, 0.01, 0.03, 0.1])
    words = [word[::-1] + "x" if rng.random() < rate else word for word in text.split()]
    return "".join(word.upper() + rng.choice(["", " ", " ", "\n", "\t "]) for word in words)


@pytest.mark.parametrize("find", ["on disk"], indirect=True)
def test_against_true_similarity_on_real_articles(find, fold, articles, true_shingles):
    rng = random.Random(0)
    originals = [text[: rng.choice([150, 600, 1500])] for text in articles]
    texts = originals + [edited(text, rng) for text in originals * 3]
    sets = [set(true_shingles(text)) for text in texts]

    def jaccard(one, other):
        common = len(sets[one] & sets[other])
        return common / (len(sets[one]) + len(sets[other]) - common)

    found = find(sketch(fold(*texts)))
    planted = {n: jaccard(n, n % len(originals)) for n in range(len(originals), len(texts))}
    close = [number for number, similarity in planted.items() if similarity >= 0.9]
    assert len(close) > 200
    assert sum(similarity < 0.6 for similarity in planted.values()) > 40
    assert sum(number in found for number in close) >= 0.99 * len(close)
    assert min(jaccard(number, match) for number, match in found.items()) >= 0.6
