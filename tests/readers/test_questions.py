"""What only a whole run can ask about: a guess that has changed, and a file with few accents."""

import gzip
import json

import pytest

from corpusmill import build
from corpusmill.estimate.dry_run import estimate
from support.building import built, contents, documents, pairs, settings_in
from support.reading import jsonl, write

A, B = "The tide came in early.", "버스가 늦게 왔다."


def error_of(folder, **options):
    """The one source's error, which a dry run must foresee."""
    (foreseen,), (source,) = (run(settings_in(folder, **options)).sources for run in (estimate, build))
    assert foreseen.error == source.error
    return source.error


@pytest.mark.parametrize(("unit", "count"), [("line", 9), ("paragraph", 4)])
def test_a_guessed_unit_that_is_not_the_outputs_is_asked_about(tmp_path, unit, count):
    write(tmp_path / "in/s", {"part-0.txt": f"{A}\n" * 3})
    assert built(tmp_path).documents == 3
    # The words that every release has written, from which its unit is read.
    notes = json.loads((tmp_path / "out/s.manifest.json").read_text())["findings"]["notes"]
    assert notes == [
        "Text files give a document for each line (judged from a sample; --text-unit changes it)."
    ]
    before = contents(tmp_path / "out")
    write(tmp_path / "in/s", {"part-1.txt": f"{A}\n{B}\n\n" * 3})
    assert "--text-unit line to keep that, or --text-unit paragraph to change it" in error_of(tmp_path)
    assert contents(tmp_path / "out") == before
    assert built(tmp_path, text_unit=unit).documents == count
    assert (error_of(tmp_path) is None) == (unit == "paragraph")


def test_a_trials_guess_binds_no_run(tmp_path):
    write(tmp_path / "in/s", {"part-0.txt": f"{A}\n" * 3, "part-1.txt": f"{A}\n{B}\n\n" * 3})
    assert built(tmp_path, limit=2).documents == 2
    assert built(tmp_path).documents == 4


@pytest.mark.parametrize(
    ("name", "docs"),
    [
        ("a.jsonl", [A] * 9000 + ["Un café."] * 2 + [A] * 500),
        ("a.jsonl.gz", [f"{n} €" for n in range(9)]),
        ("a.txt", [A * 100 + " It’s a naïve thought."]),
    ],
    ids=range(3),
)
def test_western_text_with_few_accents_is_asked_about(tmp_path, name, docs):
    content = ("\n".join(docs) if name == "a.txt" else jsonl(*docs)).encode("cp1252")
    write(tmp_path / "in/s", {name: gzip.compress(content) if name.endswith("gz") else content})
    assert "cp1252 for Western. If it is damaged UTF-8, --encoding utf-8" in error_of(tmp_path)
    built(tmp_path, encoding="cp1252", eos=False)
    assert documents(tmp_path / "out/s_train.bin") == list(map(pairs, docs))
    assert built(tmp_path, encoding="utf-8").repaired == sum(not doc.isascii() for doc in docs)


@pytest.mark.parametrize(
    ("content", "repaired"),
    [
        (jsonl(A).encode() + b'{"text": "A stray \x92 byte"}\n', 1),
        (jsonl(B).encode() + b'{"text": "A stray \x92 byte"}\n' * 3, 3),
        (b'{"text": "Half an emoji \\ud83d"}\n' * 3, 3),
    ],
    ids=range(3),
)
def test_damaged_utf8_is_repaired_without_a_question(tmp_path, content, repaired):
    write(tmp_path / "in/s", {"a.jsonl": content})
    assert built(tmp_path).repaired == repaired
