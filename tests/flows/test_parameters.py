"""What becomes of the settings that `tokenize_corpus` is given, and of those that the server stores."""

import pytest

from support.prefect import Command

pytestmark = pytest.mark.integration

PROGRAM = """
from corpusmill import CorpusmillError, Settings
from corpusmill.flows import tokenize_corpus

url = "s3://key:hunter2@bucket/data"
given = {"input": url, "tokenizer": "binaryllm", "output": "out", "exclude": ["a", url]}
stored = tokenize_corpus.serialize_parameters({"settings": Settings(**given)})["settings"]
print(stored["input"], *stored["exclude"])
for where in (None, "score > 1"):
    tables = {"s": {"where": "score > 2", "exclude": ["b"]}}
    whole = Settings(**given, where=where, sources=tables)
    assert tokenize_corpus.validate_parameters({"settings": whole.model_dump(mode="json")})["settings"] == whole
try:
    given |= {"output": url, "cache_dir": url}
    tokenize_corpus.validate_parameters({"settings": given})
except CorpusmillError as error:
    print(error)
"""


def test_urls_in_lists_are_masked_and_a_url_as_cache_is_refused_without_its_secret(tmp_path):
    with Command([], program=["-c", PROGRAM], cwd=tmp_path, PREFECT_HOME=tmp_path) as command:
        stored, refusal = command.finish(0).stdout.splitlines()
    assert stored == "s3://bucket/data a s3://bucket/data"
    assert refusal.startswith("--cache-dir: ") and "give a local folder" in refusal
    assert "hunter2" not in refusal + command.stderr
