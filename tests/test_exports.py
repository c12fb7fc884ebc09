import base64
import csv
import errno
import gzip
import json
import os
import pickle
import re
import shlex
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from corpusmill import build
from corpusmill.assemble.merge import merge
from corpusmill.encoders import load_encoder
from corpusmill.errors import OutputError, SettingsError, Stopped
from corpusmill.exports import add_exports, check_exports, export_bytes, formats, trainer_lines
from corpusmill.store.checksums import record_file
from corpusmill.store.manifest import TokenizerRecord, read_manifest
from support import unavailable
from support.building import MODEL, documents, settings_in, write_jsonl
from support.chatting import byte_tokenizer, talk, write_records
from support.mixing import mix
from support.token_sets import PAD, make_set
from support.tokenizers import rows

ALL = ["megatron", "datatrove", "olmo", "nanotron", "nanogpt", "llmc"]
DOCS = [[10, 11, 2], [40000, 2], [13, 14, 15, 16, 17, 18, 2]]
# As `merge` leaves files that were packed in blocks: padding also in the middle.
PADDED = {
    "segments": [[10, 11, 2], [PAD], [12, 13, 14, 15, 2], [PAD] * 3],
    "docs": [0, -1, 1, -1],
    "pack": "blocks",
    "seq_len": 4,
}


def manifest_of(folder, name="wiki"):
    return read_manifest(folder / f"{name}.manifest.json")


def contents(folder):
    return {name: (folder / name).read_bytes() for name in manifest_of(folder).files}


def shards(folder, dtype):
    files = sorted((folder / "llmc").iterdir())
    return [(np.fromfile(f, "<i4", 3).tolist(), np.fromfile(f, dtype, offset=1024).tolist()) for f in files]


@pytest.fixture(scope="module")
def peers():
    """Calls a function of read_with_peers.py. One process serves all tests, since its imports are slow."""
    if not (python := os.environ.get("PEERS_PYTHON")):
        unavailable("PEERS_PYTHON does not name an interpreter with tests/requirements-peers.txt")
    script = Path(__file__).parent / "support/read_with_peers.py"
    # Without this, importing OLMo-core makes folders in /tmp.
    env = os.environ | {"OLMO_DISABLE_PER_RANK_TRITON_CACHE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([python, "-I", script], text=True, env=env, **pipes) as process:

        def call(*request):
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            return json.loads(next(line[7:] for line in process.stdout if line.startswith("result:")))

        yield call
        process.kill()  # Its own exit takes seconds.


def olmo_files(line):
    """The token files and the masks that a printed line names."""
    paths = [word for word in shlex.split(line) if word.startswith("/")]
    return [[path for path in paths if path.endswith(suffix)] for suffix in (".npy", ".mask")]


@pytest.mark.integration
def test_the_trainers_own_readers_read_the_exports(tmp_path, peers):
    wide = [DOCS[0], [250000, 2], DOCS[2]]
    paths = [
        make_set(tmp_path / "narrow", "narrow", DOCS, val=[[9, 9, 9, 9, 2]], exports=ALL),
        make_set(tmp_path, "wide", wide, dtype="uint32", file="wide.tokens", exports=ALL[:4]),
        make_set(tmp_path, "padded", **PADDED, exports=["megatron"]),
    ]
    *streams, padded = (peers("read", path.with_suffix("")) for path in paths)
    for found, docs in zip(streams, (DOCS, wide), strict=True):
        windows = np.concatenate(docs).reshape(3, 4).tolist()
        positions = [[0, 1, 2, 0], [0, 0, 1, 2], [0, 1, 2, 3]]
        assert found == {
            "sequences": docs,
            "document_indices": [0, 1, 2, 3],
            "input_ids": windows,
            "positions": positions,
            "words_as_its_own": True,
            "nanotron": {"input_ids": windows, "positions": positions},
            "olmo": {"input_ids": windows, "documents": [[0, 3], [3, 5], [5, 12]]},
        }
    assert padded == {"sequences": [[10, 11, 2], [12, 13, 14, 15, 2]], "document_indices": [0, 1, 2]}


def test_megatron_does_not_reuse_its_indices_after_a_rebuild(tmp_path, peers):
    make_set(tmp_path, "wiki", DOCS, exports=["megatron"])
    assert len(peers("megatron_samples", tmp_path / "wiki_train")) == 5
    assert list(tmp_path.glob("wiki_train/cache/*/*sample_index.npy"))
    make_set(tmp_path, "wiki", [[*range(100, 120), 2]], exports=["megatron"])
    assert sorted(peers("megatron_samples", tmp_path / "wiki_train")) == [
        [n, n + 1] for n in range(100, 120, 2)
    ]


def test_olmo_files_are_cut_between_documents(tmp_path, monkeypatch, peers):
    assert np.iinfo(np.uint32).max == formats.OLMO_FILE_TOKENS
    monkeypatch.setattr(formats, "OLMO_FILE_TOKENS", 7)
    make_set(tmp_path, "wiki", DOCS, val=[DOCS[2]], exports=["olmo"])
    paths, _ = olmo_files(*trainer_lines(tmp_path, [manifest_of(tmp_path)]))
    assert paths == [f"{tmp_path}/olmo/part-0000{part}-wiki_train.npy" for part in (0, 1)]
    assert [ids for ids, _ in peers("olmo_documents", paths, None, 2)] == DOCS
    table = gzip.decompress(contents(tmp_path)["olmo/part-00001-wiki_train.csv.gz"])
    assert table == b'0,7,"wiki_train-2","wiki/a.jsonl",21\n'
    assert (tmp_path / "olmo/wiki_val.npy").samefile(tmp_path / "wiki_val.bin")
    with pytest.raises(OutputError, match="over 7 tokens is too long for OLMo-core"):
        make_set(tmp_path, "long", [[9] * 8], exports=["olmo"])


def test_conversations_that_olmo_would_split_are_refused(tmp_path, monkeypatch, peers):
    write_records(tmp_path / "in/talk/a.jsonl", [talk("q", "r", "s", "t"), talk("u", "v")])
    write_jsonl(tmp_path / "in/text/a.jsonl", ["ab"])
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    options = {
        "tokenizer": byte_tokenizer(tmp_path / "bytes", eos_token="<|im_end|>", chat_template=template),
        "sources": {"talk": {"chat": True}},
        "pack": "stream",
    }
    out, refusal = (
        tmp_path / "out",
        "OLMo-core splits a file at EOS.*ends with 259, and document . has that id",
    )
    files = [out / "talk_train.bin", out / "text_train.bin"]
    talks, text = build(settings_in(tmp_path, export="olmo", **options)).sources
    assert re.search(refusal, talks.error) and text.error is None
    assert build(settings_in(tmp_path, **options)).ok
    with pytest.raises(OutputError, match=refusal):
        merge(files[::-1], tmp_path / "all.bin", export=["olmo"])
    with pytest.raises(OutputError, match=refusal):
        mix(out, mix={"talk": 1, "text": 1}, mix_tokens=24, pack="stream", export="olmo")

    (tmp_path / "ending.jinja").write_text(template + re.search("{%.*%}", talks.error)[0])
    advised = options | {"chat_template": str(tmp_path / "ending.jinja"), "eos_token": "</s>"}
    assert build(settings_in(tmp_path, export="olmo", **advised)).ok
    mix(out, mix={"talk": 1, "text": 1}, mix_tokens=24, pack="stream", export="olmo")
    monkeypatch.setattr(formats, "OLMO_FILE_TOKENS", 10)
    merged = merge(files, tmp_path / "all.bin", export=["olmo"])
    found = peers("olmo_documents", *olmo_files(*trainer_lines(tmp_path, [merged])), 257)
    assert [ids for ids, _ in found] == documents(tmp_path / "all.bin")
    assert [bytes(id_ for id_ in trained if id_ < 256) for _, trained in found] == [b"rt", b"v", b"ab"]


def test_the_layouts(tmp_path):
    make_set(tmp_path, "wiki", DOCS, val=[[9, 2]], exports=ALL)
    files = contents(tmp_path)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 4)
    assert files["wiki_train.idx"] == header + struct.pack("<3i3q4q", 3, 2, 7, 0, 6, 10, 0, 1, 2, 3)
    assert files["datatrove/wiki_train.ds.index"] == struct.pack("<3Q", 3, 5, 12)
    assert files["datatrove/wiki_train.ds.metadata"] == b"toy|2\n12\n12.0 T"
    assert list(csv.reader(gzip.decompress(files["olmo/wiki_train.csv.gz"]).decode().splitlines())) == [
        ["0", "3", "wiki_train-0", "wiki/a.jsonl", "1"],
        ["3", "5", "wiki_train-1", "wiki/a.jsonl", "11"],
        ["5", "12", "wiki_train-2", "wiki/a.jsonl", "21"],
    ]
    assert pickle.loads(files["nanogpt/wiki/meta.pkl"]) == {"vocab_size": 60000}
    assert files["llmc/wiki_val_000000.bin"] == struct.pack("<256i2H", 20240520, 1, 2, *[0] * 253, 9, 2)
    for role in ("train", "val"):
        for name in (
            f"datatrove/wiki_{role}.ds",
            f"olmo/wiki_{role}.npy",
            f"nanogpt/wiki/{role}.bin",
            f"nanotron/{role}/wiki_{role}.ds",
        ):
            assert (tmp_path / name).samefile(tmp_path / f"wiki_{role}.bin")


def test_indexes_run_on_from_batch_to_batch(tmp_path):
    count = 70_000
    make_set(tmp_path, "wiki", [[7, 2]] * count, exports=ALL)
    files, starts = contents(tmp_path), np.arange(count) * 2
    assert np.array_equal(np.frombuffer(files["wiki_train.idx"], "<i8", count, 34 + 4 * count), starts * 2)
    assert np.array_equal(np.frombuffer(files["datatrove/wiki_train.ds.index"], "<u8"), starts + 2)
    assert files["datatrove/wiki_train.ds.metadata"].endswith(b"\n140000\n140 kT")
    assert gzip.decompress(files["olmo/wiki_train.csv.gz"]).splitlines()[-1].startswith(b"139998,140000,")
    added = sum(len(files[name]) for name in files if name.endswith((".idx", ".index", ".gz", "0.bin")))
    assert added <= export_bytes(ALL, token_bytes=4 * count, segments=count) <= 2 * added


def test_llmc_shards_are_even_and_hold_no_padding(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "LLMC_SHARD_TOKENS", 7)
    make_set(tmp_path, "wiki", **PADDED, dtype="uint32", exports=["llmc"])
    assert shards(tmp_path, "<u4") == [
        ([20240801, 7, 4], [10, 11, 2, 12]),
        ([20240801, 7, 4], [13, 14, 15, 2]),
    ]


def test_without_hard_links_the_same_bytes_are_copied(tmp_path, monkeypatch):
    def no_links(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    make_set(tmp_path / "linked", "wiki", DOCS, val=[], exports=ALL)
    monkeypatch.setattr(os, "link", no_links)
    monkeypatch.setattr("time.time", lambda: 1e9)
    make_set(tmp_path / "copied", "wiki", DOCS, val=[], exports=ALL)
    assert contents(tmp_path / "copied") == contents(tmp_path / "linked")
    assert (tmp_path / "copied/wiki_train.bin").stat().st_nlink == 1


def test_every_file_is_recorded_and_belongs_to_one_source(tmp_path):
    for name in ("wiki", "news"):
        make_set(tmp_path, name, DOCS, val=[], exports=ALL)
    wiki, news = manifest_of(tmp_path).files, manifest_of(tmp_path, "news").files
    assert not wiki.keys() & news.keys()
    found = {path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".json"}
    assert {str(path.relative_to(tmp_path)): record_file(path) for path in found} == wiki | news


def test_an_export_can_be_stopped(tmp_path):
    def stop():
        raise Stopped

    make_set(tmp_path, "wiki", DOCS)
    with pytest.raises(Stopped):
        add_exports(tmp_path, manifest_of(tmp_path), ["llmc"], check_stop=stop)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        *((name, {"pack": "best-fit"}, "cannot express --pack best-fit") for name in ALL),
        *((name, {"pack": "blocks"}, "would train on the padding") for name in ALL[1:5]),
        ("nanogpt", {"dtype": "uint32"}, "uint16 only"),
        ("megatron", {"train_file": "wiki.idx"}, "writes its index to wiki.idx"),
    ],
)
def test_what_a_format_cannot_express_is_refused(name, options, message):
    plain = {"dtype": "uint16", "pack": "stream"}
    check_exports([name], **plain)
    with pytest.raises(SettingsError, match=f"--export {name}.*{message}"):
        check_exports([name], **plain | options)


def test_the_lines_for_trainers(tmp_path):
    make_set(tmp_path, "wiki", DOCS, val=[[9, 2]], exports=ALL)
    make_set(tmp_path, "my news", DOCS, val=[], exports=["megatron", "nanogpt", "nanotron"])
    make_set(tmp_path, "plain", DOCS)
    manifests = [manifest_of(tmp_path, name) for name in ("wiki", "my news", "plain")]
    *lines, sampling = trainer_lines(Path("/out"), manifests)
    assert sampling.startswith("nanoGPT, in sample.py")
    assert lines == [
        "Megatron: --data-path /out/wiki_train '/out/my news_train'",
        "Megatron, with this split: --train-data-path /out/wiki_train '/out/my news_train'"
        " --valid-data-path /out/wiki_val",
        "datatrove: /out/datatrove/wiki_train.ds",
        "OLMo: /out/olmo/wiki_train.npy",
        "nanoGPT: --dataset=/out/nanogpt/wiki",
        "nanoGPT: --dataset='/out/nanogpt/my news' (it also needs a val.bin with tokens there)",
        "llm.c: -i '/out/llmc/wiki_train_??????.bin' -j '/out/llmc/wiki_val_??????.bin'",
        "nanotron: dataset_folder: /out/nanotron/train",
        "nanotron, for validation: dataset_folder: /out/nanotron/val",
    ]


def test_wide_llmc_shards_name_the_one_program_that_reads_them(tmp_path):
    make_set(tmp_path, "wiki", DOCS, dtype="uint32", exports=["llmc"])
    assert trainer_lines(Path("/out"), [manifest_of(tmp_path)]) == [
        "llm.c's train_llama3.py (its C trainers read uint16 only): --input_bin '/out/llmc/wiki_train_??????.bin'"
    ]


@pytest.mark.parametrize(
    ("name", "library", "first_line"),
    [
        ("org/model", "tokenizers", "org/model|2"),
        ("/models/gpt/tokenizer.json", "tokenizers", "/models/gpt|2"),
        ("/models/llama/tokenizer.model", "sentencepiece", "/models/llama|2"),
        ("/models/llama", "transformers", "/models/llama|2"),
        ("/models/korean.model", "sentencepiece", "2 bytes a token"),
        ("org/model@v1", "tokenizers", "2 bytes a token"),
        ("LlamaTokenizer", "transformers", "2 bytes a token"),
        ("binaryllm", "", "2 bytes a token"),
    ],
)
def test_nanotron_is_given_a_tokenizer_only_if_it_can_load_it(tmp_path, name, library, first_line):
    tokenizer = TokenizerRecord(name=name, fingerprint="ab", vocab_size=50, versions={library: "1"})
    make_set(tmp_path, "wiki", DOCS, val=[], exports=["nanotron"], tokenizer=tokenizer)
    assert (tmp_path / "nanotron/train/wiki_train.ds.metadata").read_text().splitlines()[0] == first_line
    assert not (tmp_path / "nanotron/val").exists()
    last_line = trainer_lines(tmp_path, [manifest_of(tmp_path)])[-1]
    assert ("token_size_in_bytes: 2, vocab_size: 50" in last_line) == ("|" not in first_line)


@pytest.mark.parametrize("kind", ["model", "json", "tiktoken"])
def test_the_line_for_sampling_in_nanogpt_gives_our_ids(tmp_path, kind):
    path = MODEL
    if kind == "json":
        from tokenizers import ByteLevelBPETokenizer

        trained = ByteLevelBPETokenizer()
        trained.train_from_iterator(["the mill, the mill"], show_progress=False)
        trained.save(str(path := tmp_path / "it's.json"))
    if kind == "tiktoken":
        ranks = [b"%s %d\n" % (base64.b64encode(bytes([byte])), byte) for byte in range(256)]
        (tmp_path / "ranks").write_bytes(b"".join(ranks))
        path = f"{tmp_path / 'ranks'}#tiktoken=gpt2,<|endoftext|>"
    encoder, text = load_encoder(path), "the mill 강물"
    tokenizer = TokenizerRecord.model_validate(encoder.info, from_attributes=True)
    make_set(tmp_path, "wiki", DOCS, exports=["nanogpt"], tokenizer=tokenizer)
    exec(trainer_lines(tmp_path, [manifest_of(tmp_path)])[-1].partition(" with: ")[2], sample := {})
    (ids,) = rows(encoder.encode_reference([text]))
    assert sample["encode"](text) == ids and sample["decode"](ids) == text
