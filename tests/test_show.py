import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corpusmill.cli import main
from corpusmill.store.destinations import open_destination
from support.inspecting import TOKENIZER, build_files, jsonl, write_files

LETTERS = "abcdefghijklmnopqrstuvwxyz"


@pytest.fixture
def show(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(["show", *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        return err if status else out

    return run


def test_a_document_comes_with_its_source_file_and_line(tmp_path, show):
    build_files(tmp_path, {"news/a.jsonl": jsonl("first") + b"\n" + jsonl("둘째\nline")})
    file = tmp_path / "out/news_train.bin"
    assert (
        show(file, "--doc", 1)
        == "document 1 of 2, 7 tokens\nsource news, a.jsonl line 3\n\n둘째\nline<EOS>\n"
    )
    assert show(file).endswith("line 1\n\nfirst<EOS>\n")


@pytest.mark.parametrize("pack", ["stream", "blocks", "best-fit"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_every_position_is_marked_in_its_own_document(tmp_path, show, pack, shuffle):
    texts = [LETTERS[:18], "01", LETTERS.upper()[:10]]
    seq_len = None if pack == "stream" else 4
    build_files(tmp_path, {"s/a.jsonl": jsonl(*texts)}, pack=pack, seq_len=seq_len, shuffle=shuffle)
    file = tmp_path / "out/s_train.bin"
    shown = [show(file, "--token", position) for position in range(file.stat().st_size // 4)]

    expected = []
    for line, text in enumerate(texts, 1):
        marked = [f"{text[:at]}⟦{text[at : at + 2]}⟧{text[at + 2 :]}<EOS>" for at in range(0, len(text), 2)]
        expected += [f"line {line}\n\n{one}\n" for one in [*marked, f"{text}⟦<EOS>⟧"]]
    in_documents = [page for page in shown if "is padding" not in page]
    assert sorted(page.partition("a.jsonl ")[2] for page in in_documents) == sorted(expected)
    assert len(shown) - len(in_documents) == (0 if pack == "stream" else 2)
    for page, token in zip(shown, np.fromfile(file, "<u4").tolist(), strict=True):
        assert token == 65537 or f"⟦{token.to_bytes(2).decode()}⟧" in page


def test_a_token_that_is_part_of_a_character_marks_the_whole_character(tmp_path, show):
    build_files(tmp_path, {"s/a.jsonl": jsonl("the 🙂 the")}, tokenizer=TOKENIZER)
    file = tmp_path / "out/s_train.bin"
    texts = [show(file, "--token", at).splitlines()[-1] for at in range(file.stat().st_size // 2)]
    assert texts.count("the ⟦🙂⟧ the</s>") == 4
    assert texts[0] == "⟦the⟧ 🙂 the</s>"
    assert texts[-2] == "the 🙂⟦ the⟧</s>"


def test_a_position_in_a_long_document_shows_its_surroundings(tmp_path, show):
    build_files(tmp_path, {"s/a.jsonl": jsonl("가" * 1000 + "!!" + "나" * 1000)})
    page = show(tmp_path / "out/s_train.bin", "--token", 1500)
    assert f"\n…{'가' * 133}⟦!!⟧{'나' * 133}…\n" in page
    assert "--doc 0 shows the whole document" in page


def test_terminal_escapes_are_spelled_out_and_line_breaks_kept(tmp_path, show):
    build_files(tmp_path, {"s\x1b[2J/a\x07.jsonl": jsonl("\x1b[31mred\r\n\tnext\u202e\x9b")}, name="s")
    page = show(tmp_path / "out/s_train.bin")
    assert page.endswith(
        "source s\\x1b[2J, a\\x07.jsonl line 1\n\n\\x1b[31mred\\r\n\tnext\\u202e\\x9b<EOS>\n"
    )


def test_a_merged_file_in_a_moved_folder_knows_each_origin(tmp_path, show):
    (tmp_path / "in/wiki").mkdir(parents=True)
    pq.write_table(pa.table({"text": ["one", "two"]}), tmp_path / "in/wiki/t.parquet")
    build_files(tmp_path, {"news/a.jsonl": jsonl("zero")})
    inputs = [str(tmp_path / f"out/{name}_train.bin") for name in ("news", "wiki")]
    assert main(["merge", *inputs, "--output", str(tmp_path / "out/all.bin")]) == 0
    (tmp_path / "out").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "in")
    assert show(tmp_path / "moved/all.bin").endswith("source news, a.jsonl line 1\n\nzero<EOS>\n")
    assert show(tmp_path / "moved/all.bin", "--doc", 2).endswith("source wiki, t.parquet row 1\n\ntwo<EOS>\n")
    assert show(tmp_path / "moved/wiki_train.bin", "--doc", 1).endswith("t.parquet row 1\n\ntwo<EOS>\n")


def test_a_file_merged_from_bare_ones_needs_a_tokenizer(tmp_path, show):
    write_files(tmp_path, {"bare.bin": np.array([0x6869, 65537], "<u4").tobytes()})
    merged = tmp_path / "out/all.bin"
    assert main(["merge", str(tmp_path / "bare.bin"), "--dtype", "uint32", "--output", str(merged)]) == 0
    assert "records no tokenizer" in show(merged, status=2)
    assert show(merged, "--tokenizer", "binaryllm").endswith("hi<EOS>\n")
    assert "are not all ids of" in show(merged, "--tokenizer", TOKENIZER, status=2)


def test_only_the_tokenizer_that_made_the_file_is_accepted(tmp_path, show):
    copy = shutil.copy(TOKENIZER, tmp_path / "t.model")
    build_files(tmp_path, {"s/a.jsonl": jsonl("맑은 날")}, tokenizer=copy)
    file = tmp_path / "out/s_train.bin"
    copy.unlink()
    (kept,) = tmp_path.glob("out/tokenizer-*")
    shutil.rmtree(kept)
    assert "If it has moved, pass --tokenizer" in show(file, status=2)
    assert show(file, "--tokenizer", TOKENIZER).endswith("맑은 날</s>\n")
    assert "binaryllm is not the tokenizer that made" in show(file, "--tokenizer", "binaryllm", status=2)
    copy.write_bytes(TOKENIZER.read_bytes().replace(b"<pad>", b"<PAD>"))
    assert "is not the tokenizer that made" in show(file, status=2)


def test_numbers_out_of_range_and_bad_files_get_a_clear_error(tmp_path, show):
    build_files(tmp_path, {"s/a.jsonl": jsonl("ab", "cd")}, val_fraction=1e-9)
    file = tmp_path / "out/s_train.bin"
    assert "has no document 2. Pass --doc 0 to 1." in show(file, "--doc", 2, status=2)
    assert "has no document -1" in show(file, "--doc", -1, status=2)
    assert "has no token 4. Pass --token 0 to 3." in show(file, "--token", 4, status=2)
    assert "is empty" in show(tmp_path / "out/s_val.bin", status=2)
    assert "no such file" in show(tmp_path / "out/other.bin", status=1)
    file.write_bytes(bytes(16))
    assert "does not match its manifest" in show(file, status=1)


def test_a_stale_file_is_shown_with_a_plain_warning(tmp_path, capsys):
    build_files(tmp_path, {"s/a.jsonl": jsonl("ab")})
    output = open_destination(tmp_path / "out")
    output.write_manifest(output.read_manifest("s").model_copy(update={"stale": "its source is gone."}))
    assert main(["show", str(file := tmp_path / "out/s_train.bin")]) == 0
    assert capsys.readouterr().err == f"warning: {file} is out of date: its source is gone.\n"


def test_a_colleague_needs_only_the_output(tmp_path, show):
    copy = shutil.copy(TOKENIZER, tmp_path / "mine.model")
    build_files(tmp_path, {"s/a.jsonl": jsonl("맑은 날")}, tokenizer=copy, mix={"s": 1})
    copy.unlink()
    out = (tmp_path / "out").rename(tmp_path / "theirs")
    assert main(["merge", str(out / "s_train.bin"), "--output", str(tmp_path / "merged/all.bin")]) == 0
    for file in (out / "s_train.bin", out / "mixes/mix_train.bin", tmp_path / "merged/all.bin"):
        assert show(file).endswith("맑은 날</s>\n")


def test_a_bare_file_is_shown_by_its_dtype(tmp_path, show):
    write_files(tmp_path, {"bare.bin": np.array([0x6869, 65537, 0x796F, 0x2121, 65537], "<u4").tobytes()})
    bare = tmp_path / "bare.bin", "--dtype", "uint32", "--tokenizer", "binaryllm"
    assert "give its dtype" in show(bare[0], status=1)
    assert show(*bare, "--doc", 1) == "document 1 of 2, 3 tokens\n\nyo!!<EOS>\n"
    assert show(*bare, "--token", 3).endswith("yo⟦!!⟧<EOS>\n")
    assert show(*bare, "--eos-id", 0x796F).endswith("\nhi<EOS>yo\n")
