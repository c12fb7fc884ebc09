"""Real web text, and the fastText library."""

import gzip
import json
import subprocess
from pathlib import Path

from support import unavailable

_DEBIAN_PYTHON = "/usr/bin/python3"


def web_records(shared, name):
    with gzip.open(shared / f"web/{name}.jsonl.gz") as file:
        return [json.loads(line) for line in file]


def web_texts(shared, name):
    return [record["text"] for record in web_records(shared, name)]


def fasttext(*arguments):
    argv = [_DEBIAN_PYTHON, "-I", Path(__file__).with_name("with_fasttext.py"), *arguments]
    done = subprocess.run(argv, capture_output=True, text=True) if Path(_DEBIAN_PYTHON).exists() else None
    if not done or "No module named 'fasttext'" in done.stderr:
        unavailable("Debian's python3-fasttext is not installed")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout or "null")


def library_scores(model, texts, folder):
    (folder / "texts.json").write_text(json.dumps(texts))
    return fasttext("predict", model, folder / "texts.json")
