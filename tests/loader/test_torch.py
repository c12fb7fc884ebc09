from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from corpusmill.errors import SettingsError
from corpusmill.loader import TokenLoader
from corpusmill.loader.torch import PackedDataset, TextDataset
from support.token_sets import make_best_fit_set, make_set, numbered_documents

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def inputs(batches, count=None):
    return [batch["input_ids"].tolist() for batch in islice(batches, count)]


def pairs(dataset):
    return [(x.tolist(), y.tolist()) for x, y in dataset]


@pytest.fixture
def path(tmp_path):
    return make_set(tmp_path, "wiki", numbered_documents([40] * 10))


@pytest.mark.parametrize(("workers", "start"), [(0, None), (3, "fork")])
def test_a_dataloader_keeps_the_order_and_can_be_resumed(path, workers, start):
    expected = inputs(TokenLoader(path, 4, 3, rank=1, world_size=2), 30)
    loader = TokenLoader(path, 4, 3, rank=1, world_size=2)
    batches = list(
        islice(DataLoader(loader, batch_size=None, num_workers=workers, multiprocessing_context=start), 7)
    )
    assert batches[0]["targets"].dtype == torch.int64
    with pytest.raises(SettingsError, match=r"state_dict\(batches=N\)"):
        loader.state_dict()
    resumed = TokenLoader(path, 4, 3, rank=1, world_size=2)
    resumed.load_state_dict(loader.state_dict(batches=7))
    assert inputs(batches) + inputs(DataLoader(resumed, batch_size=None, num_workers=2), 23) == expected


def eighteen_batches(path):
    return TokenLoader(path, 2, 11, epochs=1)


@pytest.mark.parametrize(
    ("workers", "start", "persistent"),
    [(0, None, False), (2, "fork", False), (2, "fork", True), (1, "spawn", True)],
)
def test_set_epoch_gives_whole_passes_after_a_resume(path, workers, start, persistent):
    whole, expected = eighteen_batches(path), []
    for epoch in range(4):
        whole.set_epoch(epoch)
        expected.append(inputs(whole))
    whole.set_epoch(1)
    loader = eighteen_batches(path)
    loader.load_state_dict(whole.state_dict(batches=16))
    batches = DataLoader(
        loader, None, num_workers=workers, multiprocessing_context=start, persistent_workers=persistent
    )
    seen = []
    for epoch in (1, 2, 3):
        loader.set_epoch(epoch)
        seen.append(inputs(batches))
    assert [len(each) for each in seen] == [2, 18, 18]
    assert seen == [expected[1][16:], *expected[2:]]
    with pytest.raises(SettingsError, match=r"state_dict\(batches=N\).*since set_epoch"):
        loader.state_dict()


class Wrapper(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


@pytest.mark.parametrize(
    ("workers", "used", "wrap"), [(0, 16, False), (2, 16, False), (0, 23, False), (2, 16, True)]
)
def test_without_set_epoch_a_resumed_pass_is_finished_and_the_next_is_refused(path, workers, used, wrap):
    loader = eighteen_batches(path)
    loader.load_state_dict(loader.state_dict(batches=used))
    assert inputs([loader[0], loader[0]])  # Looking at a batch is no pass.
    batches = DataLoader(Wrapper(loader) if wrap else loader, batch_size=None, num_workers=workers)
    assert inputs(batches) == inputs(eighteen_batches(path))[used % 18 :]
    assert f"set_epoch(n) before each pass, starting with {used // 18}" in refusal(batches)
    loader.set_epoch(2)
    assert len(inputs(batches)) == 18


@pytest.mark.parametrize(("workers", "wrap"), [(0, False), (1, True)])
def test_without_set_epoch_a_state_at_the_end_of_a_pass_is_refused(path, workers, wrap):
    loader = eighteen_batches(path)
    loader.load_state_dict(loader.state_dict(batches=18))
    batches = DataLoader(Wrapper(loader) if wrap else loader, batch_size=None, num_workers=workers)
    assert "only the 0 batches" in refusal(batches)


def refusal(batches):
    running = None
    with pytest.raises(SettingsError) as error:
        list(running := iter(batches))
    if hasattr(running, "_shutdown_workers"):  # Collecting it later would wait five seconds.
        running._shutdown_workers()
    return str(error.value)


def test_persistent_workers_refuse_to_miss_a_loaded_state(path):
    loader = TokenLoader(path, 4, 3)
    batches = DataLoader(loader, batch_size=None, num_workers=1, persistent_workers=True)
    inputs(batches, 1)
    loader.load_state_dict(loader.state_dict(batches=1))
    with pytest.raises(SettingsError, match="Make a new DataLoader"):
        inputs(batches, 1)
    # The traceback keeps the workers' iterator alive, and collecting it later waits five seconds.
    batches._iterator._shutdown_workers()


def test_workers_end_with_the_epoch_also_inside_an_iterable_dataset(path):
    loader, expected = TokenLoader(path, 4, 7, epochs=1), inputs(TokenLoader(path, 4, 7, epochs=1))
    assert len(expected) == 14
    assert inputs(DataLoader(loader, batch_size=None, num_workers=3)) == expected
    wrapped = DataLoader(Wrapper(loader), batch_size=None, num_workers=3, persistent_workers=True)
    assert inputs(wrapped) == expected
    loader.set_epoch(1)
    assert inputs(wrapped) == inputs(loader) != expected


def test_packed_dataset(tmp_path):
    dataset = PackedDataset(make_set(tmp_path, "wiki", [[10, 11, 2], [12, 13, 14, 2]]), 3)
    assert pairs(dataset) == [([10, 11, 2], [11, 2, -1]), ([12, 13, 14], [13, 14, -1])]
    x, y = next(iter(DataLoader(dataset, batch_size=2)))
    assert (x.shape, x.dtype, y.dtype) == ((2, 3), torch.int64, torch.int64)


def test_text_dataset_on_a_bare_file(tmp_path):
    np.array([10, 11, 12, 13, 14], "<u2").tofile(tmp_path / "bare.bin")
    dataset = TextDataset(tmp_path / "bare.bin", 3, dtype="uint16")
    assert pairs(dataset) == [([10, 11, 12], [11, 12, 13]), ([11, 12, 13], [12, 13, 14])]
    assert dataset[-1][0].tolist() == [11, 12, 13]
    assert len(TextDataset(tmp_path / "bare.bin", 9, dtype="uint16")) == 0


def test_padding_is_never_a_target(tmp_path):
    path = make_best_fit_set(tmp_path)
    assert pairs(PackedDataset(path, 4))[1] == ([15, 16, 2, 0], [16, 2, -1, -1])
    assert pairs(TextDataset(path, 4))[5] == ([16, 2, 0, 17], [2, -1, -1, 2])


def test_datasets_accept_an_empty_file_and_refuse_a_bad_length(tmp_path):
    path = make_set(tmp_path, "wiki", [])
    assert len(PackedDataset(path, 4)) == len(TextDataset(path, 4)) == 0
    with pytest.raises(SettingsError, match="seq_len is 0"):
        PackedDataset(path, 0)
