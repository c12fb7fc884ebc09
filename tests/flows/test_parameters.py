"""What becomes of the settings that the form or the API sends, and of those that the server stores."""

import json

from support.prefect import Command

PROGRAM = """
import sys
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
    given |= {"output": url, "cache_dir": url, "notify_url": sys.argv[1]}
    tokenize_corpus.validate_parameters({"settings": given})
except CorpusmillError as error:
    print(error)
"""


def test_urls_in_lists_are_masked_and_a_url_as_cache_is_refused_without_its_secret(site, tmp_path):
    with Command([site.webhook], program=["-c", PROGRAM], cwd=tmp_path, PREFECT_HOME=tmp_path) as command:
        stored, refusal = command.finish(0).stdout.splitlines()
    assert stored == "s3://bucket/data a s3://bucket/data"
    assert refusal.startswith("--cache-dir: ") and "give a local folder" in refusal
    ((_, body),) = site.posts
    assert body["error"] == refusal
    assert "hunter2" not in json.dumps(body)


WORDING = """
import sys
from prefect.runtime import deployment
from corpusmill.flows.form import worded

deployment.id = "any"
for message in sys.argv[1:]:
    print(worded(message))
"""


def test_messages_of_a_served_run_name_fields(tmp_path):
    messages = {
        "Pass --format jsonl, or pass --exclude or --text-column.": (
            "Set “Format” to jsonl, or set “Exclude” or “Text Column”."
        ),
        "--dedup --dedup-scope corpus drops them.": "“Dedup” with “Dedup Scope” corpus drops them.",
        "INPUT: pass --no-eos (see --limit)": "“Input”: set “Eos” off (see “Limit”)",
        "in/--name: '--seed', Dask's --memory-limit": "in/--name: '--seed', Dask's --memory-limit",
    }
    with Command(messages, program=["-c", WORDING], PREFECT_HOME=tmp_path) as command:
        assert command.finish(0).stdout.splitlines() == list(messages.values())
