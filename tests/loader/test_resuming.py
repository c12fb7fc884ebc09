"""Passes, changes of the mix, and finding a step again after both."""

import json
import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpusmill.errors import OutputError, SettingsError
from corpusmill.loader import TokenLoader
from support.token_sets import make_set, numbered_documents

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Files of 50, 25 and 10 windows of 4, whose ids start at 1000, 2000 and 3000."""
    folder = tmp_path_factory.mktemp("resuming")
    return [
        make_set(folder, name, numbered_documents([4 * windows + 1], first))
        for name, windows, first in [("a", 50, 1000), ("b", 25, 2000), ("c", 10, 3000)]
    ]


def firsts(loader, steps=None):
    """The first id of each row, which tells its file and window."""
    return [first for batch in islice(loader, steps) for first in batch["input_ids"][:, 0].tolist()]


def located(loader, steps):
    rows = [row for step in steps for row in loader.locate(step)]
    return [1000 * (1 + "abc".index(row.path.name[0])) + row.start for row in rows]


def of_file(seen, number):
    return [first for first in seen if first // 1000 == number + 1]


def resumed(earlier, files, batch_size=5, remix=True, **options):
    loader = TokenLoader(files, 4, batch_size, **options)
    loader.load_state_dict(json.loads(json.dumps(earlier.state_dict())), remix=remix)
    return loader


def test_set_epoch_rewinds_and_gives_each_pass_its_own_order(files):
    loader, passes = TokenLoader(files, 4, 5, epochs=1), []
    for epoch in (0, 1, 2, 0):
        firsts(loader, 2)
        loader.set_epoch(epoch)
        passes += firsts(loader)
    assert passes == firsts(TokenLoader(files, 4, 5, epochs=3)) + passes[:85]
    assert passes[:85] != passes[85:170]


def test_a_state_at_the_end_of_a_pass_belongs_to_that_pass(files):
    first = TokenLoader(files, 4, 5, epochs=1)
    first.set_epoch(1)
    state = first.state_dict(batches=17)
    loader, lengths = TokenLoader(files, 4, 5, epochs=1), []
    loader.load_state_dict(state)
    for epoch in range(state["epoch"], 3):
        loader.set_epoch(epoch)
        lengths.append(len(firsts(loader)))
    assert lengths == [0, 85]


def test_what_set_epoch_refuses(files):
    with pytest.raises(SettingsError, match=r"endless.*epochs=1"):
        TokenLoader(files, 4, 5).set_epoch(1)
    loader = TokenLoader(files, 4, 5, epochs=1)
    with pytest.raises(SettingsError, match="epoch is -1"):
        loader.set_epoch(-1)
    loader.set_epoch(1)
    with pytest.raises(SettingsError, match=r"only 17\. Count the batches used since set_epoch"):
        loader.state_dict(batches=20)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("set_epoch", [False, True])
@pytest.mark.parametrize("stop", [3, 7, 9])
def test_locate_agrees_with_what_was_read_across_passes_and_a_resume(files, set_epoch, stop):
    def read(loader, epochs):
        for epoch in epochs:
            if set_epoch:
                loader.set_epoch(epoch)
            yield from loader

    options = {"epochs": 1, "rank": 1, "world_size": 2}  # A pass has 7 steps, and drops one sample.
    expected = firsts(read(TokenLoader(files, 4, 6, **options), range(3)))
    first = TokenLoader(files, 4, 6, **options)
    seen = firsts(read(first, range(3)), stop)
    loader = resumed(first, files, 6, remix=False, **options)
    assert located(loader, range(21)) == expected
    assert seen + firsts(read(loader, range(first.state_dict()["epoch"], 3))) == expected
    assert located(loader, range(21)) == expected


def test_a_remix_by_eye(files):
    a, b, c = files
    first = TokenLoader({a: 4, b: 1}, 4, 5, shuffle=False)
    assert sorted(firsts(first, 1)) == [1000, 1004, 1008, 1012, 2000]
    with pytest.raises(OutputError, match=r"a_train\.bin, c_train\.bin.*remix=True"):
        resumed(first, {b: 2, c: 3}, shuffle=False, remix=False)
    loader = resumed(first, {b: 2, c: 3}, shuffle=False)
    assert sorted(firsts(loader, 1)) == [2004, 2008, 3000, 3004, 3008]
    assert loader.usage() == {b: {"samples": 3, "epochs": 0.12}, c: {"samples": 3, "epochs": 0.3}}
    with pytest.raises(SettingsError, match=r"Step 0 read a_train\.bin, which a remix has removed"):
        loader.locate(0)
    with pytest.raises(SettingsError, match="saved with seed=0"):
        resumed(first, files, seed=1)


WEIGHTS = st.lists(st.integers(0, 5), min_size=3, max_size=3).filter(any)


@settings(max_examples=15, deadline=None)
@given(st.lists(st.tuples(WEIGHTS, st.integers(1, 7), st.integers(0, 9)), max_size=4))
def test_each_file_keeps_its_own_order_through_any_remixes(files, runs):
    loader = TokenLoader(files, 4, 5)
    unchanged = firsts(TokenLoader(files, 4, 85), 30)
    seen, steps = [], 0
    for weights, batch_size, count in [*runs, ([1, 1, 1], 3, 2)]:
        loader = resumed(loader, dict(zip(files, weights, strict=True)), batch_size)
        seen += (new := firsts(loader, count))
        steps += count
        for number, weight in enumerate(weights):
            assert abs(len(of_file(new, number)) - len(new) * weight / sum(weights)) < 2
    for number, path in enumerate(files):
        own = of_file(seen, number)
        assert own == of_file(unchanged, number)[: len(own)]
        assert loader.usage()[path]["samples"] == len(own)
    assert located(loader, range(steps)) == seen


def test_resuming_unchanged_neither_moves_the_order_nor_grows_the_state(files):
    loader, seen = TokenLoader(files, 4, 5), []
    for _ in range(5):
        seen += firsts(loader, 3)
        loader = resumed(loader, files)
    whole = TokenLoader(files, 4, 5)
    assert seen == firsts(whole, 15)
    assert loader.state_dict() == whole.state_dict()


def test_a_remix_within_a_pass_counts_what_the_remaining_files_gave(files):
    a, b, c = files
    first = TokenLoader([a, b], 4, 5, epochs=1)
    seen = firsts(first, 9)
    assert len(resumed(first, {a: 1, b: 9}, epochs=1)) == 6
    assert len(resumed(first, [a, b, c], epochs=1)) == 8
    loader = resumed(first, b, epochs=1)
    assert sorted(of_file(seen, 1) + firsts(loader)) == list(range(2000, 2100, 4))
    loader.set_epoch(1)
    assert sorted(firsts(loader)) == list(range(2000, 2100, 4))


def test_a_pass_that_a_remix_has_ended_is_followed_by_unread_samples(files):
    a, _, c = files
    first = TokenLoader({a: 1, c: 3}, 4, 4, epochs=1, shuffle=False)
    assert of_file(firsts(first, 4), 2)[-1] == 3004
    loader = resumed(first, c, epochs=1, shuffle=False)
    assert len(loader) == 0
    loader.set_epoch(1)
    assert firsts(loader, 1) == [3008, 3012, 3016, 3020, 3024]


def test_a_remix_tells_copies_apart_and_warns_of_a_rebuilt_file(tmp_path):
    one, two = (make_set(tmp_path, name, numbered_documents([41])) for name in ("one", "two"))
    first = TokenLoader({one: 1, two: 4}, 4, 5)
    firsts(first, 1)
    usage = resumed(first, {one: 4, two: 2}).usage()
    assert (usage[one]["samples"], usage[two]["samples"]) == (1, 4)
    make_set(tmp_path, "two", numbered_documents([45]))
    with pytest.warns(UserWarning, match=r"two_train\.bin has changed.*read anew"):
        assert resumed(first, [one, two]).usage()[two]["samples"] == 0


@pytest.mark.parametrize("case", json.loads((HERE / "states-0.1.0.json").read_text()))
def test_states_that_the_first_release_saved(tmp_path, case):
    """Each case has a state from that release, and the second id of each row that it gave next."""
    shutil.copytree(HERE.parent / "fixtures/format-1/out", tmp_path, dirs_exist_ok=True)
    np.arange(1000, 1801, dtype="<u4").tofile(tmp_path / "a.bin")
    np.arange(2000, 2300, dtype="<u4").tofile(tmp_path / "b.bin")

    def make(names):
        paths = [tmp_path / name for name in names]
        paths = dict(zip(paths, names.values(), strict=True)) if isinstance(names, dict) else paths
        return TokenLoader(paths, 16, 3, dtype="uint32", **case["options"])

    loader, whole = make(case["files"]), make(case["files"])
    loader.load_state_dict(case["state"])
    assert [batch["input_ids"][:, 1].tolist() for batch in islice(loader, 12)] == case["next"]
    assert loader.locate(case["steps"]) == whole.locate(case["steps"])

    read = Counter(row.path for step in range(case["steps"]) for row in whole.locate(step))
    remixed = make({"a.bin": 1, "b.bin": 9})
    remixed.load_state_dict(case["state"], remix=True)
    assert {path: used["samples"] for path, used in remixed.usage().items()} == {
        tmp_path / name: read[tmp_path / name] for name in ("a.bin", "b.bin")
    }
