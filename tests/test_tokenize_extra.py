"""The drop-in script, judged by the checksums of the program that it replaces."""

import hashlib
import subprocess
import sys

import pytest

from support.building import MODEL, prose, write_jsonl


def tokenize_extra(*arguments, **options):
    argv = [sys.executable, "-m", "corpusmill.cli.tokenize_extra", "--no-prefect", *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, **options)


@pytest.mark.integration
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("case", ["auto_scan", "single"])
def test_the_references_checksums(shared, tmp_path, case, workers):
    flags = {
        "auto_scan": ["--input_dir", shared / "corpus", "--auto_scan", "--output_dir", tmp_path],
        "single": [
            *("--input_dir", shared / "corpus/ko_reviews", "--output", tmp_path / "reviews.bin"),
            *("--val_split", 0.1, "--seed", 7, "--no_eos"),
        ],
    }[case]
    result = tokenize_extra(
        *flags, "--tokenizer", shared / "tokenizers/korean_64k.model", "--num_proc", workers
    )
    assert result.returncode == 0 and "disagreed" not in result.stderr and "goes through" not in result.stderr
    expected = dict(
        line.split()[::-1] for line in (shared / f"reference/{case}.sha256").read_text().splitlines()
    )
    assert {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in tmp_path.glob("*.bin")
    } == expected


def test_default_names_and_loose_files(tmp_path):
    write_jsonl(tmp_path / "data/extra/my news/a.jsonl", prose(5, words=400))
    write_jsonl(tmp_path / "data/extra/loose.jsonl", prose(5, words=400))
    tokenize_extra("--input_dir", "data/extra/my news", "--tokenizer", MODEL, cwd=tmp_path, check=True)
    assert sorted(path.name for path in tmp_path.glob("data/*.bin")) == [
        "korean_extra_my news_train.bin",
        "korean_extra_my news_val.bin",
    ]
    flags = ["--auto_scan", "--output_dir", "out", "--val_split", 0, "--text_col", "absent"]
    result = tokenize_extra(
        "--input_dir", "data/extra", "--tokenizer", MODEL, *flags, cwd=tmp_path, check=True
    )
    assert [path.name for path in tmp_path.glob("out/*.bin")] == ["korean_extra_my_news_train.bin"]
    assert "directly in the input: files not read: 1, such as loose.jsonl" in result.stderr
