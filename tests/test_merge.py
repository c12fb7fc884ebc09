import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from corpusmill.assemble.merge import merge
from corpusmill.errors import CorpusmillError, OutputError, SettingsError
from corpusmill.loader import TokenFile, TokenLoader
from corpusmill.store.publish import locked
from support.token_sets import make_best_fit_set, make_set, numbered_documents

KO, EN = [[10, 11, 2], [12, 2]], [[20, 2], [21, 22, 23, 2]]


def documents(path):
    file = TokenFile(path)
    return [file.document(n).tolist() for n in range(file.num_documents)]


def snapshot(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and ".corpusmill" not in p.parts}


def bare(path, ids, dtype="uint16"):
    path.parent.mkdir(exist_ok=True)
    np.array(ids, dtype).tofile(path)
    return path


@pytest.fixture
def pair(tmp_path):
    return [make_set(tmp_path, "ko", KO, val=[[13, 2]], block=2), make_set(tmp_path, "en", EN, val=[])]


def test_files_are_joined_with_their_index(tmp_path, pair):
    output = tmp_path / "new/all.bin"
    manifest = merge(pair, output, export=["megatron", "olmo"])
    assert output.read_bytes() == pair[0].read_bytes() + pair[1].read_bytes()
    assert documents(output) == KO + EN
    file = TokenFile(output, tokenizer=manifest.tokenizer.fingerprint)
    assert (file.manifest, file.origin(3)) == (manifest, ("en", "a.jsonl", 10))
    assert (manifest.counts.records, manifest.counts.documents, manifest.counts.text_tokens) == (4, 4, 7)
    assert (list(manifest.sides), manifest.findings.warnings) == (["train"], [])
    assert (tmp_path / "new/olmo/all.npy").samefile(output)
    assert "all.idx" in manifest.files


def test_train_and_validation_merges_both_survive_and_can_be_repeated(tmp_path, pair):
    merge(pair, tmp_path / "all_train.bin", export=["megatron"])
    merge([tmp_path / "en_val.bin", tmp_path / "ko_val.bin"], tmp_path / "all_val.bin")
    assert documents(tmp_path / "all_train.bin") == KO + EN
    merge(pair[::-1], tmp_path / "all_train.bin")
    assert (documents(tmp_path / "all_train.bin"), documents(tmp_path / "all_val.bin")) == (
        EN + KO,
        [[13, 2]],
    )
    assert not (tmp_path / "all_train.idx").exists()


def test_packed_files_keep_their_blocks(tmp_path):
    inputs = [make_best_fit_set(tmp_path, "a"), make_best_fit_set(tmp_path, "b", 50)]
    manifest = merge(inputs, tmp_path / "all.bin")
    assert documents(tmp_path / "all.bin") == numbered_documents([6, 3, 2]) + numbered_documents(
        [6, 3, 2], 50
    )
    assert (manifest.sides["train"].padding, manifest.findings.warnings) == (2, [])
    assert TokenLoader(tmp_path / "all.bin", 4, 6, shuffle=False)[0]["targets"][4].tolist() == [
        56,
        2,
        -100,
        -100,
    ]
    with pytest.raises(SettingsError, match="cannot express"):
        merge(inputs, tmp_path / "all.bin", export=["olmo"])


def test_shared_documents_are_counted_between_inputs_only(tmp_path, pair):
    again = make_set(tmp_path, "again", [*KO, KO[0], [30, 2], [30, 2]])
    assert merge([*pair, again], tmp_path / "all.bin").findings.warnings == [
        f"{pair[0]} and {again} share 2 documents; the merged file repeats them."
    ]


def test_validation_beside_a_bare_file_warns(tmp_path, pair):
    (bare := tmp_path / "theirs.bin").write_bytes(pair[1].read_bytes())
    merged = merge([bare, tmp_path / "ko_val.bin"], tmp_path / "all.bin", dtype="uint16")
    warning = f"Validation files were merged with files that have no manifest: {tmp_path / 'ko_val.bin'}."
    assert warning in merged.findings.warnings


@pytest.mark.parametrize(
    ("other", "what"),
    [
        ({"fingerprint": "cd" * 16}, "tokenizers"),
        ({"dtype": "uint32"}, "dtypes"),
        ({"eos_id": None}, "special ids"),
        ({"bos_id": 1}, "special ids"),
        ({"seq_len": 2}, "packing"),
    ],
)
def test_files_that_differ_are_refused(tmp_path, pair, other, what):
    with pytest.raises(SettingsError, match=rf"ko_train\.bin.*other_train\.bin.*different {what}"):
        merge([pair[0], make_set(tmp_path, "other", EN, **other)], tmp_path / "all.bin")
    assert not (tmp_path / "all.bin").exists()


@pytest.mark.parametrize("name", ["ko_train.bin", "ko_val.bin", "ko.bin", "all.bin", "bare.bin", "all.txt"])
def test_nothing_that_is_needed_is_replaced(tmp_path, pair, name):
    merge(pair, tmp_path / "all.bin")
    (tmp_path / "link.bin").symlink_to(bare(tmp_path / "bare.bin", [5, 2]))
    before = snapshot(tmp_path)
    with pytest.raises(SettingsError, match="--output"):
        merge([pair[0], tmp_path / "all.bin", tmp_path / "link.bin"], tmp_path / name, dtype="uint16")
    assert snapshot(tmp_path) == before


def test_an_export_does_not_replace_an_input(tmp_path):
    source = bare(tmp_path / "olmo/all.npy", [5, 2])
    with pytest.raises(SettingsError, match="would replace the input"):
        merge([source], tmp_path / "all.bin", dtype="uint16", export=["olmo"])
    assert list(snapshot(tmp_path)) == [source]


@pytest.mark.parametrize("name", ["ko_train.bin", "ko_train.index.parquet"])
def test_a_damaged_input_leaves_the_last_output(tmp_path, pair, name):
    merge(pair[1:], tmp_path / "all.bin")
    np.memmap(tmp_path / name, "u1", "r+")[5] ^= 1  # In the tokens, a middle block.
    with pytest.raises(OutputError, match=f"{name} does not match its manifest"):
        merge(pair, tmp_path / "all.bin")
    assert documents(tmp_path / "all.bin") == EN


def test_a_lock_a_full_disk_and_no_input_are_reported(tmp_path, pair, monkeypatch):
    with locked(tmp_path / ".corpusmill", "all"), pytest.raises(OutputError, match="locked by another run"):
        merge(pair, tmp_path / "all.bin")
    with pytest.raises(SettingsError, match="nothing to merge"):
        merge([], tmp_path / "all.bin")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1))
    with pytest.raises(CorpusmillError, match="free"):
        merge(pair, tmp_path / "all.bin")


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_bare_files_are_split_at_eos(tmp_path, dtype):
    inputs = [
        bare(tmp_path / f"{n}.bin", ids, dtype) for n, ids in enumerate([[5, 9, 6, 7, 9], [], [5, 9, 8]])
    ]
    with pytest.raises(OutputError, match="give its dtype"):
        merge(inputs, tmp_path / "all.bin")
    manifest = merge(inputs, tmp_path / "all.bin", dtype=dtype, eos_id=9)
    assert documents(tmp_path / "all.bin") == [[5, 9], [6, 7, 9], [5, 9], [8]]
    assert (manifest.tokenizer, TokenFile(tmp_path / "all.bin").origin(3)) == (None, ("2", "2.bin", 1))
    unknown, unfinished, shared = manifest.findings.warnings
    assert "No tokenizer is recorded" in unknown
    assert "2.bin does not end with the EOS id 9" in unfinished
    assert "2.bin share 1 document;" in shared


def test_without_an_eos_id_a_bare_file_is_one_document(tmp_path):
    manifest = merge(
        [bare(tmp_path / "a.bin", [5, 9, 6])], tmp_path / "all.bin", dtype="uint16", export=["nanogpt"]
    )
    assert documents(tmp_path / "all.bin") == [[5, 9, 6]]
    assert "counts as one document" in manifest.findings.warnings[0]
    assert pickle.loads((tmp_path / "nanogpt/all/meta.pkl").read_bytes()) == {"vocab_size": 10}


def test_a_bare_file_joins_ours(tmp_path, pair):
    other = bare(tmp_path / "other.bin", [12, 2, 30, 2])
    manifest = merge([other, pair[0]], tmp_path / "all.bin", dtype="uint16")
    assert documents(tmp_path / "all.bin") == [[12, 2], [30, 2], *KO]
    assert manifest.tokenizer.name == "toy"
    assert "share 1 document" in manifest.findings.warnings[-1]
    for inputs, message in [
        ([bare(tmp_path / "big.bin", [60000, 2]), pair[0]], "id 60000 is not among"),
        ([other, make_best_fit_set(tmp_path)], "has no blocks"),
        ([other, make_set(tmp_path, "bos", [[1, 5, 2]], bos_id=1)], "does not start with BOS"),
    ]:
        with pytest.raises(CorpusmillError, match=message):
            merge(inputs, tmp_path / "all.bin", dtype="uint16")
