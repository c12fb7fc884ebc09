"""The compiled loops against plain Python."""

import csv
import io
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from corpusmill.readers import json_kernels, json_values, kernels
from corpusmill.readers.csv import CsvReader
from corpusmill.readers.fields import USUAL, Fields
from corpusmill.readers.formats import READERS
from corpusmill.readers.json import array_lines
from corpusmill.readers.reader import Dialect, Excerpt, Layout
from corpusmill.readers.types import Status
from support.reading import jsonl, texts, write

KEYS = ["text", "text", "content", "body", "Text", "id", "글", "", "tex", "texts", "text.body", "text.text"]
PIECES = [
    "a",
    " ",
    "가",
    "é",
    "🙂",
    '"',
    "\\",
    "/",
    "\n",
    "\t",
    "\0",
    "\x7f",
    "\u2028",
    "\ud83d",
    "]",
    "x" * 61,
]
NOISE = [
    b"",
    *(bytes([byte]) for byte in b'"\\,:{}[] \t\r\0\xff\xe2-+.0123eEudD'),
    b"\\u",
    b"\\udc00",
    b"null",
]


def random_value(rng, depth=0):
    kind = rng.random() + (0.5 if depth == 0 else -0.1 * depth)
    if kind < 0.45:
        return "".join(rng.choices(PIECES, k=rng.randrange(6)))
    if kind < 0.6:
        return rng.choice([None, True, False, 0, -12, 1.5e-30, 1e30, float("nan"), float("-inf"), 10**30])
    if kind < 0.7:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return {rng.choice(KEYS): random_value(rng, depth + 1) for _ in range(rng.randrange(5))}


def random_line(rng):
    separators = rng.choice([(",", ":"), (", ", ": "), (" ,\t", " :\r")])
    text = json.dumps(random_value(rng), ensure_ascii=rng.random() < 0.5, separators=separators)
    line = text.replace('"id"', rng.choice(['"id"', '"text"', '"t\\u0065xt"'])).encode(errors="surrogatepass")
    for _ in range(rng.choice([0, 0, 1, 2])):
        at = rng.randrange(len(line) + 1)
        line = line[:at] + rng.choice(NOISE) + line[at + rng.randrange(2) :]
    return line


def parsed(content, layout):
    return READERS[layout.format].parse_excerpts(
        [Excerpt(np.frombuffer(content, np.uint8), len(content), layout, "place")]
    )[0]


@pytest.mark.parametrize(
    "fields",
    [
        *(Fields(USUAL, False), Fields(("글", *USUAL), False, 4), Fields(("text",))),
        *(Fields(("text.text",)), Fields(("text.text.body",)), Fields(("content", "text.body", "text"))),
    ],
)
def test_json_fast_path_equals_the_slow_path(fields):
    rng = random.Random(len(fields.names))
    for _ in range(100):
        lines = [random_line(rng) for _ in range(rng.choice([1, 90]))]
        found = parsed(b"\n".join([*lines, b""]), Layout("jsonl", 10**6, fields=fields))
        values = enumerate(map(json_values.parse, lines))
        expected = {
            row: json_values.text_of(value, fields) for row, value in values if value is not json_values.BLANK
        }
        assert found.row.tolist() == list(expected)
        assert (found.status == Status.MALFORMED).tolist() == [text is None for text in expected.values()]
        repaired = [text.decode(errors="replace") for text in found.texts.to_pylist()]
        assert repaired == [(text or b"").decode(errors="replace") for text in expected.values()]


def test_only_an_odd_line_takes_the_slow_path(monkeypatch):
    rng, slow, parse = random.Random(0), [], json_values.parse
    docs = ["a" + "".join(rng.choices(PIECES, k=5)).replace("\ud83d", "") for _ in range(500)]
    clean = "".join(json.dumps({"x": random_value(rng), "text": doc}) + "\n" for doc in docs) + jsonl(*docs)
    monkeypatch.setattr(json_values, "parse", lambda line: slow.append(line) or parse(line))
    found = parsed(f"{clean}odd\n".encode(), Layout("jsonl", 10**6, fields=Fields(USUAL, False)))
    assert found.texts.to_pylist() == [doc.encode() for doc in docs * 2] + [b""]
    assert slow == [b"odd"]


def test_paths_lists_and_several_fields_take_the_fast_path(monkeypatch):
    monkeypatch.delattr(json_values, "parse")
    line = b'{"c": 1, "a": [{"b": {"c": ["x", null, "y"]}}, 7, {"b.c": "z"}], "b": {"c": "no"}, "d": "w"}\n'
    found = parsed(line, Layout("jsonl", 10**6, fields=Fields(("d", "a.b.c"))))
    assert found.texts.to_pylist() == [b"w\nx\ny\nz"]


def strict_rows(lines, spaced):
    """Each row's line and second cell by Python's parser, which starts again on the line after a fault."""
    at = 0
    while at < len(lines):
        reader = csv.reader(lines[at:], strict=True, skipinitialspace=spaced)
        try:
            cells, count = next(reader), reader.line_num
        except csv.Error:
            cells, count = ["a fault"], 1
        if len(cells) > 1 or "".join(cells).strip():
            yield at, cells[1] if len(cells) > 1 and not "".join(cells[3:]).strip() else None
        at += count


def test_csv_rows_equal_pythons_wherever_the_pieces_end():
    rng = random.Random(4)
    signs = [*'",,\n \r\0a', '""', ',"', '"\n', "\r\n", "\n\ufeff", "가", "x" * 61]
    for _ in range(400):
        text, spaced = "a,b,c\n" + "".join(rng.choices(signs, k=rng.randrange(60))), rng.random() < 0.3
        dialect = Dialect(",", spaced=spaced, header=("a", "b", "c"))
        data, size, found, passed = text.encode(), rng.choice([9, 1000]), [], 0
        layout = Layout("csv", 10**6, fields=Fields(("b",)), dialect=dialect)
        for excerpt in CsvReader().read(io.BytesIO(data), layout, None, size, "place"):
            cells, malformed, row, rows, _ = excerpt.content
            for cell, is_bad, line in zip(cells.to_pylist(), malformed, row, strict=True):
                found.append((passed + line, None if is_bad else cell.decode()))
            passed += rows
        lines = [line.removesuffix("\r") + "\n" for line in text.removesuffix("\n").split("\n")]
        assert found == list(strict_rows(lines, spaced))[1:], text


def test_array_elements_become_lines_wherever_the_pieces_end():
    rng = random.Random(1)
    for _ in range(300):
        values = [random_value(rng) for _ in range(rng.randrange(8))]
        data, size = json.dumps(values, indent=rng.choice([None, 1])).encode(), rng.choice([1, 7, 64, 200])
        lines = b"".join(array_lines((data[at : at + size] for at in range(0, len(data), size)), "place"))
        assert json.dumps([json.loads(line) for line in lines.splitlines()]) == json.dumps(values)


def test_text_is_copied_without_carriage_returns_at_line_ends():
    rng = random.Random(2)
    for _ in range(500):
        text = b"".join(rng.choices([b"\r", b"\n", b"\r\n", b"a", b"x" * 62], k=rng.randrange(9))) + b"\n"
        expected = text.strip(b"\r\n").replace(b"\r\n", b"\n")
        assert parsed(text, Layout("text", 10**6, unit="file")).texts.to_pylist() == [expected]


def test_utf8_check_equals_python():
    rng, verdicts = random.Random(3), set()
    edges = bytes.fromhex("00 7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ed ef f0 f1 f4 f5 ff")
    for _ in range(40_000):
        odd = bytes([rng.choice(edges), *rng.choices(edges[1:9], k=rng.randrange(4))])
        data = "가".encode() * rng.choice([0, 1, 50]) + odd + b"a" * rng.choice([0, 1, 150])
        verdicts.add(valid := data.decode(errors="ignore").encode() == data)
        assert kernels.is_utf8(np.frombuffer(data, np.uint8)) == valid, data
    assert verdicts == {True, False}


def test_each_kernel_is_compiled_for_one_signature(tmp_path):
    write(tmp_path, {"a.jsonl": jsonl("a"), "b.json": '["b"]', "c.txt": "c\n\nd", "d.txt": "", "e.jsonl": ""})
    write(tmp_path, {"f.csv": "id,text\n1,f", "g.txt": "g\n<|endoftext|>\n"})
    for unit in ("line", "paragraph", "file"):
        assert "b" in texts(tmp_path, text_unit=unit) and "a" in texts(
            tmp_path, text_unit=unit, chunk_mb=1e-5
        )
    compiled = [json_kernels.extract_texts, json_kernels.elements_to_lines, kernels.find_rows]
    compiled += [
        kernels._follows_on,
        kernels.find_line_feeds,
        kernels.mark_blank,
        kernels.copy_texts,
    ]
    assert [len(kernel.signatures) for kernel in compiled] == [1] * 7


@pytest.mark.release
def test_kernels_stay_in_bounds(tmp_path):
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        Path(__file__).with_name("test_fuzz.py"),
        "-k",
        "not in_bounds",
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert list(tmp_path.rglob("*.nbi"))
