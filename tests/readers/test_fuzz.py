"""Seeded damage to small files of every format. Reading gives records or a message, and nothing else."""

import gzip
import json
import random

import pytest

from corpusmill.errors import DataError
from support.reading import arrow, jsonl, records

TEXTS = ['She said "go", and\tleft.', "버스가 늦게\n왔다 🙂", "back\\slash", "x" * 70] * 3
NESTED = [{"id": [1.5e3, None, {"a": True}], "meta": {"body": text}} for text in TEXTS]
QUOTED = ['"' + text.replace('"', '""') + '"' for text in TEXTS]
SAMPLES = {
    "a.jsonl": (jsonl(*TEXTS) + json.dumps({"text": TEXTS[1]}), {}),
    "nested.jsonl": ("\n".join(map(json.dumps, NESTED)), {"text_column": "meta.body"}),
    "a.json": (json.dumps([{"text": text} for text in TEXTS], indent=1), {}),
    "list.json": (json.dumps({"data": NESTED}), {"records": "data", "text_column": "meta.body"}),
    "a.csv": ("id,text\r\n" + "".join(f"1,{cell}\r\n" for cell in QUOTED), {}),
    "a.tsv": ("text\tid\n" + "".join(f"{cell}\t1\n" for cell in QUOTED), {}),
    "a.txt": ("\r\n\r\n".join(TEXTS), {}),
    "stories.txt": ("\n<|endoftext|>\n".join(TEXTS), {}),
    "wiki_00": ("".join(f'<doc id="1" title="A">\n{text}\n</doc>\n' for text in TEXTS), {}),
    "a.jsonl.gz": (gzip.compress(jsonl(*TEXTS).encode(), mtime=0), {}),
    "a.arrow": (arrow({"text": TEXTS}, rows=4), {}),
}
MARKS = [
    *(bytes([byte]) for byte in b'"\\{}[],:\n\r\t \0\xff\xe1'),
    b"\\u",
    b"\\ud800",
    b'""',
    b"\xef\xbb\xbf",
]


def damage(data, rng):
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(data) + 1)
        stop = start + rng.choice([0, 0, 1, 1, 9, len(data)])
        data = data[:start] + rng.choice([b"", *MARKS]) * rng.choice([1, 1, 1, 70]) + data[stop:]
    return data


@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_file_gives_the_same_records_in_any_chunks_or_a_message(tmp_path, name):
    sample, options = SAMPLES[name]
    rng, path = random.Random(name), tmp_path / name

    def read(**more):
        try:
            return records(path, **options, **more)
        except DataError as error:
            assert name in str(error)
            return None

    for _ in range(25):
        path.write_bytes(damage(sample.encode() if isinstance(sample, str) else sample, rng))
        assert read() == read(chunk_mb=0.0002, batch_bytes=64), path.read_bytes()
