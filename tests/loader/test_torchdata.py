"""Resuming under torchdata's StatefulDataLoader, which counts the batches itself."""

import pickle
from itertools import islice

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from corpusmill.errors import SettingsError
from corpusmill.loader import TokenLoader
from support.token_sets import make_set, numbered_documents

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.fixture
def path(tmp_path):
    """Twenty windows of 4, so a pass has five batches of 4."""
    return make_set(tmp_path, "wiki", numbered_documents([81]))


def firsts(batches, count=None):
    return [batch["input_ids"][:, 0].tolist() for batch in islice(batches, count)]


def stateful(loader, state=None, **options):
    batches = StatefulDataLoader(loader, batch_size=None, **options)
    if state:
        batches.load_state_dict(pickle.loads(state))
    return batches


def saved_after(count, loader, epoch=None, **options):
    if epoch is not None:
        loader.set_epoch(epoch)
    batches = stateful(loader, **options)
    firsts(batches, count)
    return pickle.dumps(batches.state_dict())


@pytest.mark.parametrize("workers", WORKERS, ids=["none", "two", "persistent"])
def test_training_resumes_exactly_within_and_between_passes(path, workers):
    def train(first_epoch, state):
        """What it read, and by the number of batches read, the checkpoints within and after each pass."""
        loader, seen, within, after = TokenLoader(path, 4, 4, epochs=1), [], {}, {}
        batches = stateful(loader, state, **workers)
        for epoch in range(first_epoch, 3):
            loader.set_epoch(epoch)
            for batch in batches:
                seen += firsts([batch])
                within[len(seen)] = epoch, pickle.dumps(batches.state_dict())
            after[len(seen)] = epoch + 1, pickle.dumps(batches.state_dict())
        return seen, within, after

    expected = firsts(TokenLoader(path, 4, 4, epochs=3))
    seen, within, after = train(0, None)
    assert seen == expected
    assert train(*within[10])[0] == train(*after[10])[0] == expected[10:]
    seen, again, _ = train(*within[6])
    assert seen == expected[6:]
    assert train(*again[1])[0] == expected[7:]
    assert train(*again[7])[0] == expected[13:]


@pytest.mark.parametrize("workers", WORKERS, ids=["none", "two", "persistent"])
def test_the_state_knows_its_pass(path, workers):
    expected = firsts(TokenLoader(path, 4, 4, epochs=3))
    state = saved_after(2, TokenLoader(path, 4, 4, epochs=1), 1, **workers)
    batches = stateful(loader := TokenLoader(path, 4, 4, epochs=1), state, **workers)
    assert firsts(batches) == expected[7:10]
    loader.set_epoch(2)
    assert firsts(batches) == expected[10:]


@pytest.mark.parametrize("workers", WORKERS[:2], ids=["none", "two"])
def test_an_endless_loader_goes_on_from_a_state_of_its_own(path, workers):
    first = TokenLoader(path, 4, 4)
    first.load_state_dict(first.state_dict(batches=3))
    state = saved_after(4, first, **workers)
    half = stateful(TokenLoader(path, 4, 2, rank=1, world_size=2), state, **workers)
    assert firsts(half, 5) == [rows[2:] for rows in firsts(TokenLoader(path, 4, 4), 12)[7:]]


def test_what_cannot_be_resumed_exactly_is_refused(path):
    def loader(batch_size=4, epoch=1, own_state=None, **options):
        made = TokenLoader(path, 4, batch_size, epochs=1, **options)
        if own_state:
            made.load_state_dict(own_state)
        made.set_epoch(epoch)
        return made

    own_state = loader().state_dict(batches=1)
    state = saved_after(2, loader(own_state=own_state))
    for other, cause in [
        (loader(2), "steps of 4 samples, and this loader's have 2"),
        (loader(seed=1), "saved with seed=0"),
        (loader(epoch=0), r"saved in pass 1\. Call loader\.set_epoch\(1\)"),
        (loader(), "give loader.load_state_dict what that one was given"),
    ]:
        with pytest.raises(SettingsError, match=cause):
            firsts(stateful(other, state))
    assert firsts(stateful(loader(own_state=own_state), state)) == firsts(loader())[3:]
