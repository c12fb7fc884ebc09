import json
import pickle
import shutil
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpusmill.errors import OutputError, SettingsError
from corpusmill.loader import TokenFile, TokenLoader
from support.token_sets import EOS, make_best_fit_set, make_set, numbered_documents

X = -100


def take(loader, count=None):
    return [{key: array.tolist() for key, array in batch.items()} for batch in islice(loader, count)]


def rows(batches, key="input_ids"):
    return [row for batch in batches for row in batch[key]]


@pytest.fixture(scope="module")
def mix(tmp_path_factory):
    """Two files of 50 and 25 windows of 4. The second one's ids start at 1000."""
    folder = tmp_path_factory.mktemp("mix")
    return {
        make_set(folder, "ko", numbered_documents([67] * 3)): 0.7,
        make_set(folder, "en", numbered_documents([50, 51], 1000)): 0.3,
    }


def test_a_stream_by_eye(tmp_path):
    path = make_set(tmp_path, "wiki", [[10, 11, 2], [12, 13, 14, 2], [15, 16, 17, 2]])
    assert take(TokenLoader(path, 4, 3, shuffle=False, epochs=1)) == [
        {
            "input_ids": [[10, 11, 2, 12], [13, 14, 2, 15], [16, 17, 2, 2]],
            "targets": [[11, 2, 12, 13], [14, 2, 15, 16], [17, 2, X, X]],
            "position_ids": [[0, 1, 2, 0], [0, 1, 2, 0], [0, 1, 2, 0]],
        }
    ]


def test_blocks_by_eye(tmp_path):
    path = make_best_fit_set(tmp_path)
    assert take(TokenLoader(path, 4, 3, shuffle=False, epochs=1)) == [
        {
            "input_ids": [[10, 11, 12, 13], [15, 16, 2, 0], [17, 2, 14, 2]],
            "targets": [[11, 12, 13, X], [16, 2, X, X], [2, 14, 2, X]],
            "position_ids": [[0, 1, 2, 3], [0, 1, 2, 0], [0, 1, 0, 1]],
        }
    ]
    shorter = take(TokenLoader(path, 3, 3, shuffle=False, epochs=1))
    assert rows(shorter, "targets") == [[11, 12, 13], [16, 2, X], [2, 14, 2]]
    with pytest.raises(SettingsError, match="packed in blocks of 4 tokens"):
        TokenLoader(path, 2, 1)


def test_extra_keys_by_eye(tmp_path):
    packed, stream = make_best_fit_set(tmp_path), make_set(tmp_path, "wiki", [[20, 2], [21, 22, 2]])
    options = {"shuffle": False, "epochs": 1, "drop_last": False, "extra": ["file", "cu_seqlens"]}
    first, second = TokenLoader(packed, 4, 2, **options)
    assert (first["file"].tolist(), first["cu_seqlens"].tolist()) == ([0, 0], [0, 4, 7, 8])
    assert (second["file"].tolist(), second["cu_seqlens"].tolist()) == ([0, -1], [0, 2, 4, 8])
    assert first["cu_seqlens"].dtype == np.int32

    loader = TokenLoader([packed, stream], 4, 4, **options)
    (batch,) = take(loader)
    assert [loader.files[index].path == stream for index in batch["file"]] == [
        row[0] == 20 for row in batch["input_ids"]
    ]
    assert batch["cu_seqlens"] == [*np.flatnonzero(np.ravel(batch["position_ids"]) == 0), 16]
    with pytest.raises(SettingsError, match="extra has 'origin'"):
        TokenLoader(packed, 4, 2, extra=["origin"])


def test_locate_by_eye(tmp_path):
    path = make_best_fit_set(tmp_path)
    loader = TokenLoader(path, 4, 2, shuffle=False, epochs=1, drop_last=False)
    assert loader.locate(0) == [(path, 0, [0]), (path, 4, [1])]
    assert loader.locate(1) == [(path, 8, [2, 0]), (None, None, [])]
    path = make_set(tmp_path, "wiki", [[10, 11, 2], [12, 13, 14, 2], [15, 2], [16, 2]])
    found = TokenLoader(path, 4, 3, shuffle=False).locate(10**12)
    assert [(row.start, row.documents) for row in found] == [(0, [0, 1]), (4, [1, 2]), (8, [2, 3])]
    with pytest.raises(SettingsError, match="step is -1"):
        loader.locate(-1)


def test_batches_are_fresh_contiguous_int64(mix):
    loader = iter(TokenLoader(mix, 4, 2))
    arrays = [*next(loader).values(), *next(loader).values()]
    assert all(a.dtype == np.int64 and a.flags.c_contiguous and a.flags.writeable for a in arrays)
    assert not any(np.shares_memory(a, b) for a in arrays for b in arrays if a is not b)


@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=15).filter(lambda each: sum(each) > 1),
    seq_len=st.integers(1, 12),
    batch_size=st.integers(1, 4),
    world_size=st.integers(1, 3),
    bare=st.booleans(),
)
def test_an_epoch_over_all_ranks_has_every_target_once(
    tmp_path_factory, lengths, seq_len, batch_size, world_size, bare
):
    documents = numbered_documents(lengths)
    file = make_set(tmp_path_factory.mktemp("epoch"), "wiki", documents)
    if bare:
        file = TokenFile(shutil.copy(file, file.with_name("bare.bin")), "uint16", eos_id=EOS)
    options = {"world_size": world_size, "epochs": 1, "drop_last": False}
    loaders = [TokenLoader(file, seq_len, batch_size, rank=rank, **options) for rank in range(world_size)]
    shares = [take(loader) for loader in loaders]
    assert {len(share) for share in shares} == {len(loader) for loader in loaders} == {len(shares[0])}
    batches = [batch for share in shares for batch in share]
    columns = (np.ravel(rows(batches, key)).tolist() for key in ("input_ids", "targets", "position_ids"))
    seen = [step for step in zip(*columns, strict=True) if step[1] != X]
    ids = [token for document in documents for token in document]
    places = [place for document in documents for place in range(len(document))]
    expected = [(ids[at], ids[at + 1], min(places[at], at % seq_len)) for at in range(len(ids) - 1)]
    assert sorted(seen) == sorted(expected)


def test_weights_are_met_exactly(mix):
    from_en = [max(row) >= 1000 for row in rows(take(TokenLoader(mix, 4, 10), 30))]
    assert np.reshape(from_en, (30, 10)).sum(axis=1).tolist() == [3] * 30


def test_without_weights_each_epoch_has_each_window_once(mix):
    seen = rows(take(TokenLoader(list(mix), 4, 5, epochs=2)))
    assert len(seen) == 150
    assert len({tuple(row) for row in seen[:75]}) == 75
    assert sorted(seen[:75]) == sorted(seen[75:])
    assert seen[:75] != seen[75:]


def test_the_seed_decides_and_the_listing_does_not(mix):
    batches = take(TokenLoader(mix, 4, 5), 5)
    assert take(TokenLoader({path: round(10 * mix[path]) for path in reversed(mix)}, 4, 5), 5) == batches
    assert take(TokenLoader(mix, 4, 5, seed=1), 5) != batches


def test_packed_and_stream_files_mix(tmp_path):
    files = [
        make_best_fit_set(tmp_path),
        make_set(tmp_path, "wiki", [[70000, 2], [70001, 8, 2]], dtype="uint32"),
    ]
    batch = take(TokenLoader(files, 4, 4, epochs=1))[0]
    assert sorted(zip(batch["targets"], batch["position_ids"], strict=True)) == [
        ([2, 14, 2, X], [0, 1, 0, 1]),
        ([2, 70001, 8, 2], [0, 1, 0, 1]),
        ([11, 12, 13, X], [0, 1, 2, 3]),
        ([16, 2, X, X], [0, 1, 2, 0]),
    ]


def test_iteration_goes_on_and_starts_over_after_the_end(mix):
    loader = TokenLoader(mix, 4, 10, epochs=1)
    whole = take(loader)
    assert len(whole) == len(loader) == 7
    assert take(loader, 2) + take(loader) == whole
    resumed = TokenLoader(mix, 4, 10, epochs=1)
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == []  # A finished run stays finished,
    longer = TokenLoader(mix, 4, 10, epochs=2)
    longer.load_state_dict(loader.state_dict())
    assert whole + take(longer) == take(TokenLoader(mix, 4, 10, epochs=2))  # unless it gets more epochs.


@pytest.mark.parametrize("stop", [0, 3, 400])
@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_resuming_with_any_world_size(mix, stop, world_size):
    whole = take(TokenLoader(mix, 4, 12), stop + 20)
    first = TokenLoader(mix, 4, 4, rank=2, world_size=3)
    take(first, stop)
    state = json.loads(json.dumps(first.state_dict()))
    shares = []
    for rank in range(world_size):
        loader = TokenLoader(mix, 4, 12 // world_size, rank=rank, world_size=world_size)
        loader.load_state_dict(state)
        shares.append(take(loader, 20))
    for expected, *parts in zip(whole[stop:], *shares, strict=True):
        assert {key: rows(parts, key) for key in expected} == expected


def test_resuming_does_not_replay(mix):
    far, further = TokenLoader(mix, 4, 8), TokenLoader(mix, 4, 8)
    far.load_state_dict(far.state_dict(batches=10**13))
    further.load_state_dict(further.state_dict(batches=10**13 + 1))
    assert take(far, 2)[1:] == take(further, 1)


def test_a_pickled_loader_goes_on(mix):
    loader = TokenLoader(mix, 4, 8)
    take(loader, 3)
    assert take(pickle.loads(pickle.dumps(loader)), 2) == take(loader, 2)


def test_a_state_follows_content_not_paths(tmp_path):
    path = make_set(tmp_path / "a", "wiki", [[10, 11, 12, 2]])
    state = TokenLoader(path, 2, 1).state_dict()
    TokenLoader(make_set(tmp_path / "b", "renamed", [[10, 11, 12, 2]]), 2, 1).load_state_dict(state)
    make_set(tmp_path / "a", "wiki", [[10, 99, 12, 2]])
    with pytest.raises(OutputError, match=r"files have changed.*wiki_train\.bin"):
        TokenLoader(path, 2, 1).load_state_dict(state)


def test_a_state_notices_one_changed_token_between_the_samples(tmp_path):
    ids = [10] * 6_400_000 + [2]  # 64 samples of 65,536 tokens leave gaps in so many.
    state = TokenLoader(make_set(tmp_path, "wiki", [ids]), 2, 1).state_dict()
    TokenLoader(make_set(tmp_path, "wiki", [ids], block=100_000), 2, 1).load_state_dict(state)
    ids[90_000] = 5
    with pytest.raises(OutputError, match="files have changed"):
        TokenLoader(make_set(tmp_path, "wiki", [ids]), 2, 1).load_state_dict(state)


def test_a_state_refuses_another_order(mix):
    state = TokenLoader(mix, 4, 1).state_dict()
    for key, value in {"seed": 1, "seq_len": 5, "shuffle": False}.items():
        with pytest.raises(SettingsError, match=f"saved with {key}="):
            TokenLoader(mix, **{"seq_len": 4, "batch_size": 1, key: value}).load_state_dict(state)
    with pytest.raises(SettingsError, match="saved with weights="):
        TokenLoader(list(mix), 4, 1).load_state_dict(state)
    for other in ({}, None, state | {"version": 3}, state | {"samples": -1}):
        with pytest.raises(SettingsError, match="not a TokenLoader state"):
            TokenLoader(mix, 4, 1).load_state_dict(other)


def test_a_file_beyond_four_billion_tokens(tmp_path):
    path, windows = tmp_path / "huge.bin", 2**32 // 4 + 2
    with path.open("wb") as file:  # Sparse: only its end takes disk.
        file.seek(2 * 4 * (windows - 1))
        file.write(np.array([5, 2, 6, 7, 2], "<u2").tobytes())
    loader = TokenLoader(TokenFile(path, "uint16", eos_id=2), 4, 1, shuffle=False, epochs=1)
    loader.load_state_dict(loader.state_dict(batches=windows - 1))
    assert take(loader) == [
        {"input_ids": [[5, 2, 6, 7]], "targets": [[2, 6, 7, 2]], "position_ids": [[0, 1, 0, 1]]}
    ]


def test_empty_and_tiny_files_warn(tmp_path):
    train, val = make_set(tmp_path, "wiki", [[10, 11, 2]], val=[]), tmp_path / "wiki_val.bin"
    with pytest.warns(UserWarning, match="wiki_val.bin has no tokens"):
        assert take(TokenLoader(val, 2, 1)) == []
    with pytest.warns(UserWarning, match="wiki_val.bin has no tokens"):
        assert rows(take(TokenLoader({val: 1, train: 1}, 2, 2), 1)) == [[10, 11], [10, 11]]
    with pytest.warns(UserWarning, match="do not fill one step"):
        assert take(TokenLoader(train, 2, 2, epochs=1)) == []


@pytest.mark.parametrize(
    "bad", [{"seq_len": 0}, {"batch_size": 1.5}, {"rank": 1}, {"world_size": 0}, {"seed": -1}, {"epochs": 0}]
)
def test_bad_numbers_are_named(mix, bad):
    with pytest.raises(SettingsError, match=f"{next(iter(bad))} is .* whole number"):
        TokenLoader(mix, **{"seq_len": 4, "batch_size": 1} | bad)


def test_files_that_do_not_belong_together(tmp_path, mix):
    path = next(iter(mix))
    for weight in (-1, float("nan"), float("inf"), "1"):
        with pytest.raises(SettingsError, match="its weight is"):
            TokenLoader({path: weight}, 4, 1)
    for nothing in ([], {path: 0}):
        with pytest.raises(SettingsError, match="no file to read"):
            TokenLoader(nothing, 4, 1)
    with pytest.raises(SettingsError, match="listed twice"):
        TokenLoader([path, str(path)], 4, 1)
    with pytest.raises(OutputError, match="different tokenizers"):
        TokenLoader([path, make_set(tmp_path, "other", [[9, 2]], fingerprint="cd" * 16)], 4, 1)
    with pytest.raises(OutputError, match="not the expected one"):
        TokenLoader(path, 4, 1, tokenizer="binaryllm")
