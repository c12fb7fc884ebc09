import pickle

import pytest
import torch

from corpusmill.errors import SettingsError
from corpusmill.hf import TokenDataset
from support.token_sets import make_best_fit_set, make_set

X = -100


def column(dataset, key):
    return [item[key].tolist() for item in dataset]


@pytest.fixture
def stream(tmp_path):
    return make_set(tmp_path, "wiki", [[20, 21, 2], [22, 23, 24, 2], [25, 26, 2]])


def test_a_stream_by_eye(stream):
    dataset = TokenDataset(stream, 4)
    assert column(dataset, "input_ids") == [[20, 21, 2, 22], [23, 24, 2, 25], [26, 2, 2, 2]]
    assert column(dataset, "labels") == [[20, 21, 2, 22], [23, 24, 2, 25], [26, 2, X, X]]
    assert column(dataset, "position_ids") == [[0, 1, 2, 0], [0, 1, 2, 0], [0, 1, 0, 1]]
    assert {tensor.dtype for tensor in dataset[-1].values()} == {torch.int64}


def test_no_prediction_across_the_end_of_a_document(stream, tmp_path):
    dataset = TokenDataset(stream, 4, predict_across_documents=False)
    assert column(dataset, "labels") == [[X, 21, 2, X], [X, 24, 2, X], [X, 2, X, X]]
    dataset = TokenDataset(make_best_fit_set(tmp_path), 4, predict_across_documents=False)
    assert column(dataset, "labels") == [[X, 11, 12, 13], [X, 16, 2, X], [X, 2, X, 2]]


def test_several_files_give_each_window_once_also_in_a_copy(stream, tmp_path):
    dataset = pickle.loads(pickle.dumps(TokenDataset([stream, make_best_fit_set(tmp_path)], 4)))
    assert len(dataset) == 6
    assert sorted(row[0] for row in column(dataset, "input_ids")) == [10, 15, 17, 20, 23, 26]


def test_what_would_lose_tokens_is_refused(stream, tmp_path):
    with pytest.raises(SettingsError, match="takes no weights"):
        TokenDataset({stream: 1}, 4)
    with pytest.raises(SettingsError, match="seq_len is 1"):
        TokenDataset(stream, 1)
    with pytest.raises(SettingsError, match="Use seq_len=4"):
        TokenDataset(make_best_fit_set(tmp_path), 3)
