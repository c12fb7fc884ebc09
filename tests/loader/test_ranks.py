"""In a distributed job, no loader gives every process the same batches unasked."""

import pytest
import torch.distributed as dist
from accelerate.data_loader import prepare_data_loader
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader, DistributedSampler

from corpusmill.errors import SettingsError
from corpusmill.hf import BinaryLLMTokenizer, TokenDataset
from corpusmill.loader import TokenLoader
from corpusmill.loader.torch import PackedDataset, create_train_dataloader
from support.token_sets import make_set, numbered_documents

ASKS = "one of 2 processes, and without rank and world_size"


@pytest.fixture
def path(tmp_path):
    """Four windows of 4, which start with 10, 14, 18 and 22."""
    return make_set(tmp_path, "wiki", numbered_documents([17]))


@pytest.fixture
def torchrun(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")


def firsts(batches):
    return [first for batch in batches for first in batch["input_ids"][:, 0].tolist()]


def by_accelerate(loader, rank):
    return prepare_data_loader(loader, num_processes=2, process_index=rank)


def test_token_loader_asks_for_its_rank(path, torchrun):
    for partly in ({}, {"rank": 0}, {"world_size": 2}):
        with pytest.raises(SettingsError, match=ASKS):
            TokenLoader(path, 4, 1, **partly)
    options = {"shuffle": False, "epochs": 1}
    assert firsts(TokenLoader(path, 4, 1, rank=0, world_size=2, **options)) == [10, 18]
    assert firsts(TokenLoader(path, 4, 1, rank=1, world_size=2, **options)) == [14, 22]
    assert firsts(TokenLoader(path, 4, 1, rank=0, world_size=1, **options)) == [10, 14, 18, 22]


def test_a_process_group_counts_even_if_it_is_made_after_the_loader(path):
    loader = TokenLoader(path, 4, 1)
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        with pytest.raises(SettingsError, match=ASKS):
            next(iter(loader))
    finally:
        dist.destroy_process_group()


def test_the_text_loader_asks_unless_accelerate_divides_it(tmp_path, torchrun):
    (tmp_path / "text").mkdir()
    (tmp_path / "text/a.txt").write_text("a\nb\nc\nd\ne\n")  # A block each: BOS, the letter, and EOS twice.

    def loader(**ranks):
        options = {"batch_size": 1, "max_length": 4, "num_workers": 0, "cache_dir": tmp_path / "cache"}
        return create_train_dataloader(tmp_path / "text", BinaryLLMTokenizer(), **options, **ranks)

    def letters(batches):
        return "".join(chr(batch["input_ids"][0, 1]) for batch in batches)

    with pytest.raises(SettingsError, match=ASKS):
        letters(plain := loader())
    assert [letters(by_accelerate(plain, rank)) for rank in (0, 1)] == ["ac", "bd"]
    assert [letters(loader(rank=rank, world_size=2)) for rank in (0, 1)] == ["ac", "bd"]
    assert letters(loader(rank=0, world_size=1)) == "abcd"


def test_datasets_are_divided_by_whoever_reads_them(path, torchrun):
    assert firsts(by_accelerate(DataLoader(TokenDataset(path, 4)), 1)) == [14, 22]
    packed = PackedDataset(path, 4)
    second = DataLoader(packed, sampler=DistributedSampler(packed, 2, 1, shuffle=False))
    assert [inputs[0, 0] for inputs, _ in second] == [14, 22]


def test_a_sampler_would_keep_the_length_of_an_interrupted_pass(path):
    loader = TokenLoader(path, 4, 1, rank=0, world_size=1, epochs=1)
    assert len(DistributedSampler(loader, 2, 0)) == 2
    loader.load_state_dict(loader.state_dict(batches=2))
    with pytest.raises(SettingsError, match="Give the loader rank and world_size"):
        DistributedSampler(loader, 2, 0)
    ranked = TokenLoader(path, 4, 1, rank=0, world_size=2, epochs=1)
    ranked.load_state_dict(loader.state_dict())
    assert [len(list(ranked)) for _ in range(2)] == [1, 2]
