import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from corpusmill.encoders import load_encoder
from corpusmill.errors import OutputError, SettingsError
from corpusmill.loader import TokenFile
from support.token_sets import EOS, FINGERPRINT, make_best_fit_set, make_set, numbered_documents

DOCS = [[10, 11, 2], [12, 2], [13, 14, 15, 2]]


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_tokens_documents_and_origins(tmp_path, dtype):
    file = TokenFile(make_set(tmp_path, "wiki", DOCS, dtype=dtype))
    assert (len(file), file.num_documents, file.dtype, file.eos_id) == (9, 3, dtype, EOS)
    assert file[2:5].tolist() == [2, 12, 2]
    assert [file.document(n).tolist() for n in (0, 1, 2, -1)] == [*DOCS, DOCS[-1]]
    assert [file.document_at(at) for at in range(9)] == [0, 0, 0, 1, 1, 2, 2, 2, 2]
    assert file.origin(2) == ("wiki", "a.jsonl", 20)
    with pytest.raises(IndexError, match="has 3 documents"):
        file.document(3)
    with pytest.raises(IndexError, match="has 9 tokens"):
        file.document_at(9)


def test_best_fit_pieces_are_joined_again(tmp_path):
    file = TokenFile(make_best_fit_set(tmp_path))
    assert [file.document(n).tolist() for n in range(3)] == numbered_documents([6, 3, 2])
    assert [file.document_at(at) for at in range(12)] == [0, 0, 0, 0, 1, 1, 1, None, 2, 2, 0, 0]
    assert file.origin(2) == ("packed", "a.jsonl", 20)


def test_documents_beyond_the_first_row_group(tmp_path):
    count = 140_000
    pieces = [[7]] * count + [[8], [9]]
    file = TokenFile(make_set(tmp_path, "many", pieces, docs=[*range(count), 3, count], seq_len=2))
    assert (file.document(3).tolist(), file.document(count).tolist()) == ([7, 8], [9])
    assert (file.document_at(count), file.document_at(count + 1)) == (3, count)
    assert file.origin(count) == ("many", "a.jsonl", 10 * count)


def test_an_empty_file_opens(tmp_path):
    make_set(tmp_path, "wiki", DOCS, val=[])
    file = TokenFile(tmp_path / "wiki_val.bin")
    assert (len(file), file.num_documents, file.tokens.tolist()) == (0, 0, [])


def test_a_moved_or_linked_file_is_the_same_file(tmp_path):
    before = TokenFile(make_set(tmp_path / "a", "wiki", DOCS)).identity
    shutil.move(tmp_path / "a", tmp_path / "b")
    (tmp_path / "latest.bin").symlink_to(tmp_path / "b/wiki_train.bin")
    assert TokenFile(tmp_path / "b/wiki_train.bin").identity == before
    assert TokenFile(tmp_path / "latest.bin").identity == before


@pytest.mark.parametrize("name", ["packed_train.bin", "packed_train.offsets", "packed_train.fill"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "bytes, not"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x7f"), "checksum"),
        (lambda path: path.unlink(), "missing|no such file"),
    ],
)
def test_damage_is_refused(tmp_path, name, damage, cause):
    path = make_best_fit_set(tmp_path)
    damage(tmp_path / name)
    with pytest.raises(OutputError, match=f"{name}.*({cause})"):
        TokenFile(path)


@pytest.mark.parametrize("position", [0, 8])
def test_both_end_blocks_are_checked(tmp_path, position):
    path = make_set(tmp_path, "wiki", DOCS, block=2)
    np.memmap(path, "<u2", "r+")[position] = 99
    with pytest.raises(OutputError, match=f"range at byte {2 * position} differs"):
        TokenFile(path)


@pytest.mark.parametrize("first_time", [False, True])
def test_a_half_published_set_is_refused(tmp_path, first_time):
    path = make_set(tmp_path, "wiki", DOCS)
    committed = tmp_path / ".corpusmill/publishing/wiki"
    committed.mkdir()
    (shutil.move if first_time else shutil.copy)(tmp_path / "wiki.manifest.json", committed)
    with pytest.raises(OutputError, match="publishing has not finished"):
        TokenFile(path, "uint16")


def test_a_stale_file_warns(tmp_path):
    with pytest.warns(UserWarning, match="out of date: its source was removed"):
        TokenFile(make_set(tmp_path, "wiki", DOCS, stale="its source was removed"))


def test_the_expected_tokenizer_in_each_form(tmp_path):
    encoder = load_encoder("binaryllm")
    right = make_set(tmp_path, "right", DOCS, fingerprint=encoder.info.fingerprint)
    wrong = make_set(tmp_path, "wrong", DOCS)
    for tokenizer in (encoder, "binaryllm", encoder.info.fingerprint):
        assert len(TokenFile(right, tokenizer=tokenizer)) == 9
        with pytest.raises(OutputError, match=f"made with the tokenizer toy .{FINGERPRINT}"):
            TokenFile(wrong, tokenizer=tokenizer)


def test_given_facts_must_agree_with_the_manifest(tmp_path):
    path = make_set(tmp_path, "wiki", DOCS)
    with pytest.raises(OutputError, match="holds uint16, not uint32"):
        TokenFile(path, np.uint32)
    with pytest.raises(OutputError, match="EOS id is 2, not 5"):
        TokenFile(path, eos_id=5)


@pytest.mark.parametrize("dtype", ["uint16", np.uint32, "int32"])
def test_a_bare_file(tmp_path, dtype):
    path = tmp_path / "other.bin"
    np.array([5, 2, 2, 6, 7], dtype).tofile(path)
    assert TokenFile(path, dtype).document(0).tolist() == [5, 2, 2, 6, 7]
    file = TokenFile(path, dtype, eos_id=2)
    assert [file.document(n).tolist() for n in range(file.num_documents)] == [[5, 2], [2], [6, 7]]
    with pytest.raises(OutputError, match="does not record where"):
        file.origin(0)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (bytes(4), {}, "give its dtype"),
        (bytes(6), {"dtype": "uint32"}, "not a whole number of uint32"),
        (bytes(4), {"dtype": "float32"}, "uint16, uint32 or int32"),
        (bytes(4), {"dtype": "u16bit"}, "uint16, uint32 or int32"),
        (bytes(4), {"dtype": "uint16", "eos_id": 70000}, "cannot occur in uint16"),
        (bytes(4), {"dtype": "uint16", "tokenizer": "binaryllm"}, "records no tokenizer"),
        (b"\x93NUMPY\1\0", {"dtype": "uint16"}, "NumPy header"),
        (np.array([20240520, 1], "<i4").tobytes(), {"dtype": "uint16"}, "llm.c header"),
    ],
)
def test_bare_files_that_would_be_misread(tmp_path, content, options, message):
    (tmp_path / "other.bin").write_bytes(content)
    with pytest.raises((OutputError, SettingsError), match=message):
        TokenFile(tmp_path / "other.bin", **options)


def test_an_open_file_outlives_a_rebuild(tmp_path):
    file = TokenFile(make_best_fit_set(tmp_path))
    make_set(tmp_path, "packed", DOCS)
    assert file.document(0).tolist() == [10, 11, 12, 13, 14, 2]
    assert (file.document_at(10), file.origin(2)) == (0, ("packed", "a.jsonl", 20))


def test_a_file_without_its_index_still_gives_tokens(tmp_path):
    path = make_set(tmp_path, "wiki", DOCS)
    (tmp_path / "wiki_train.index.parquet").unlink()
    file = TokenFile(path)
    assert file.document(1).tolist() == DOCS[1]
    with pytest.raises(OutputError, match=r"index\.parquet.*missing"):
        file.origin(1)


def test_a_pickle_holds_no_tokens_and_notices_a_rebuild(tmp_path):
    file = TokenFile(make_set(tmp_path, "wiki", numbered_documents([5000, 5000])))
    pickled = pickle.dumps(file)
    assert len(pickled) < 1000
    assert np.array_equal(pickle.loads(pickled).tokens, file.tokens)
    make_set(tmp_path, "wiki", DOCS)
    with pytest.raises(OutputError, match="has changed since it was opened"):
        pickle.loads(pickled)


def test_training_imports_nothing_heavy(tmp_path):
    script = (
        "import sys; from corpusmill.loader import TokenLoader; next(iter(TokenLoader(sys.argv[1], 4, 2)));"
        "print(sorted({'prefect', 'numba', 'torch', 'pyarrow'} & sys.modules.keys()))"
    )
    command = [sys.executable, "-c", script, make_best_fit_set(tmp_path)]
    assert subprocess.check_output(command, text=True) == "[]\n"


def test_an_open_file_holds_no_descriptor_and_its_slices_outlive_it():
    before = len(list(Path("/proc/self/fd").iterdir()))
    file = TokenFile(Path(__file__).parents[1] / "fixtures/format-1/out/notes_val.bin")
    tokens = file.tokens[:1]
    assert len(list(Path("/proc/self/fd").iterdir())) <= before
    del file
    assert tokens.tolist() == [65536] and not tokens.flags.writeable
