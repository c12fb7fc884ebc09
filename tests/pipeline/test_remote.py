"""Whole runs on a real S3 server."""

import json

import pytest

from support.building import ROOT, built, contents, corpusmill, prose, write_jsonl
from support.s3 import KEY, SECRET, s3, s3_server  # noqa: F401

pytestmark = pytest.mark.integration


def test_s3_gives_the_local_bytes_follows_etags_and_keeps_no_credential(tmp_path, s3):  # noqa: F811
    def run(url):
        flags = ["--tokenizer", "binaryllm", "--chunk-mb", 0.01, "--no-prefect", "--json"]
        result = corpusmill("run", url, "--output", tmp_path / "remote", *flags)
        assert result.returncode == 0, result.stderr
        assert KEY not in result.stdout + result.stderr and SECRET not in result.stdout + result.stderr
        return {source["source"]: source for source in json.loads(result.stdout)["sources"]}

    s3.put_folder(ROOT / "examples/corpus", "corpus")
    s3.put({"corpus/extra/a.jsonl": write_jsonl(tmp_path / "in/extra/a.jsonl", prose(500)).read_bytes()})
    first = run(f"{s3.url}/corpus")
    built(tmp_path, val_fraction=0.002)
    assert len(first) == 4 and contents(tmp_path / "out").items() <= contents(tmp_path / "remote").items()

    # The same size, so only the ETag tells.
    s3.put({"corpus/extra/a.jsonl": (tmp_path / "in/extra/a.jsonl").read_bytes().replace(b"mill", b"hill")})
    second = run(f"{s3.url}/corpus")
    assert {name for name, source in second.items() if source["status"] != "cached"} == {"extra"}
    assert second["extra"]["chunks_reused"] == 0
    for path in (tmp_path / "remote").rglob("*"):
        assert path.is_dir() or (
            KEY.encode() not in path.read_bytes() and SECRET.encode() not in path.read_bytes()
        )
