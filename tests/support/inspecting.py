"""Small corpora and outputs for the tests of the report, `show` and the dry run."""

import json
from pathlib import Path

from corpusmill import Settings, build

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
TOKENIZER = EXAMPLES / "tokenizer.model"


def jsonl(*texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def settings_for(folder, **options):
    """From `folder/in` to `folder/out`."""
    usual = {"input": folder / "in", "output": folder / "out", "tokenizer": "binaryllm", "val_fraction": 0}
    return Settings(**usual | options)


def build_files(folder, files, **options):
    write_files(folder / "in", files)
    return build(settings_for(folder, **options))
