"""Near copies, benchmarks and repetition through the whole pipeline, and how their work is shown."""

import gzip
import json
import shutil
from unicodedata import normalize

import pytest
from pydantic import ValidationError

from corpusmill import CorpusmillError, build
from corpusmill.cli import main
from corpusmill.estimate.dry_run import estimate
from corpusmill.settings.layers import load_settings
from support.building import built, contents, settings_in, write_jsonl
from support.chatting import byte_tokenizer, write_records
from support.cleaning import ANSWER, ESSAYS, QUESTION, essay, write_dirty_corpus
from support.copies import dropped_rows


@pytest.fixture
def dirty(tmp_path):
    return write_dirty_corpus(tmp_path)


def drops(folder, name):
    rows = dropped_rows(folder / "out", name)
    return [
        (row["row"], row["reason"], row["match_source"], row["match_file"], row["match_row"]) for row in rows
    ]


def test_each_record_gets_its_first_reason_and_names_its_match(tmp_path, dirty):
    a, b = build(settings_in(tmp_path, **dirty)).sources
    exam = "exam"
    assert drops(tmp_path, "a") == [
        (20, "empty", None, None, None),
        (21, "repetitive", None, None, None),
        (22, "contaminated", exam, "test.jsonl", 1),
        (23, "near_duplicate", "a", "a.jsonl", 3),
    ]
    assert drops(tmp_path, "b") == [
        (0, "duplicate", "a", "a.jsonl", 0),
        (1, "near_duplicate", "a", "a.jsonl", 3),  # An exact copy of a near copy.
        (2, "contaminated", exam, "test.jsonl", 1),  # And a copy, of a document that does not stay.
        (3, "contaminated", exam, "test.jsonl", 0),
    ]
    similarities = [row["similarity"] for row in dropped_rows(tmp_path / "out", "b")]
    assert similarities[0] == 1 and 0.85 < similarities[1] < 1 and similarities[2:] == [None, None]
    assert (a.records, a.documents, b.records, b.documents) == (24, 20, 14, 10)
    assert "The field 'question'" in a.notes[0] and "costs most" in a.notes[0]


def test_the_bytes_do_not_depend_on_workers_or_chunks_and_a_second_run_is_cached(tmp_path, dirty):
    build(settings_in(tmp_path, **dirty, workers=1))
    build(settings_in(tmp_path, **dirty, workers=4, chunk_mb=0.002, output=tmp_path / "other"))
    assert contents(tmp_path / "other") == contents(tmp_path / "out")
    assert {source.status for source in build(settings_in(tmp_path, **dirty)).sources} == {"cached"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"max_repetition": 1}, "repetitive"),
        ({"similarity": 1}, "near_duplicate"),
        ({"drop_contaminated": False}, "contaminated"),
    ],
)
def test_a_new_threshold_encodes_nothing_again(tmp_path, dirty, change, reason):
    build(settings_in(tmp_path, **dirty))
    a, _ = build(settings_in(tmp_path, **dirty | change)).sources
    assert (a.status, a.chunks_reused, a.documents) == ("built", a.chunks, 21) and reason not in a.dropped
    assert "Documents that hold a benchmark's item: 1" in a.notes[0]


def test_a_table_sets_filters_or_switches_deduplication_off(tmp_path, dirty):
    tables = {"b": {"dedup": False, "decontaminate": []}}
    a, b = build(settings_in(tmp_path, **dirty, sources=tables)).sources
    assert b.dropped == {}
    assert a.dropped == {"empty": 1, "repetitive": 1, "contaminated": 1, "duplicate": 2, "near_duplicate": 1}


def test_a_table_that_switches_near_copies_off_keeps_its_rank_and_loses_exact_ones(tmp_path, dirty):
    build(settings_in(tmp_path, **dirty, sources={"b": {"near_dedup": False}}))
    assert [(row, reason) for row, reason, *_ in drops(tmp_path, "b")] == [
        (0, "duplicate"),
        (2, "contaminated"),
        (3, "contaminated"),
    ]


def test_a_moved_benchmark_changes_nothing_and_unread_files_are_named(tmp_path, dirty):
    build(settings_in(tmp_path, **dirty))
    moved = shutil.copytree(tmp_path / "exam", tmp_path / "elsewhere/exam")
    (moved / "figure.png").write_bytes(b"PNG")
    summary = build(settings_in(tmp_path, **dirty | {"decontaminate": moved}))
    assert {source.status for source in summary.sources} == {"cached"}
    assert "figure.png" in summary.warnings[0]
    (moved / "ko.csv").write_bytes(f"Q,A\n{ANSWER},1\n".encode("cp949"))
    a, b = build(settings_in(tmp_path, **dirty | {"decontaminate": f"{moved}::Q"}, encoding="cp949")).sources
    assert (
        b.dropped["contaminated"] == 1
        and "nothing is searched for from test.jsonl, train.jsonl" in a.warnings[0]
    )


def test_one_field_of_a_benchmark_and_a_changed_benchmark(tmp_path, dirty):
    options = dirty | {"decontaminate": f"{tmp_path}/exam::answers"}
    assert [
        source.dropped.get("contaminated") for source in build(settings_in(tmp_path, **options)).sources
    ] == [None, 1]
    (tmp_path / "exam/dev.jsonl").write_text(json.dumps({"answers": [ESSAYS[7][100:200]]}))
    assert [
        source.dropped.get("contaminated") for source in build(settings_in(tmp_path, **options)).sources
    ] == [1, 1]


@pytest.mark.parametrize("place", ["exam", "exam/test.jsonl", "test.jsonl", "a/exam", "a/exam.jsonl"])
def test_a_benchmark_inside_the_input_is_no_source(tmp_path, place):
    write_jsonl(tmp_path / "in/a/a.jsonl", [*ESSAYS[:3], QUESTION])
    path = tmp_path / "in" / place
    write_jsonl(path if path.suffix else path / "items.jsonl", [QUESTION])
    summary = build(settings_in(tmp_path, decontaminate=path))
    assert [(s.source, s.records, s.dropped, s.warnings) for s in summary.sources] == [
        ("a", 4, {"contaminated": 1}, [])
    ]
    assert summary.warnings == []


@pytest.mark.parametrize(
    ("benchmark", "message"),
    [
        ("nowhere", "does not exist"),
        ("exam::qestion", "no item has the field 'qestion'.*'question'"),
        ("cut.jsonl.gz", "truncated"),
    ],
)
def test_an_unusable_benchmark_stops_the_run_and_leaves_the_output(tmp_path, dirty, benchmark, message):
    build(settings_in(tmp_path, **dirty))
    before = contents(tmp_path / "out")
    (tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(json.dumps({"q": essay(5)}).encode())[:-40])
    with pytest.raises(CorpusmillError, match=f"--decontaminate.*{message}"):
        build(settings_in(tmp_path, **dirty | {"decontaminate": f"{tmp_path}/{benchmark}"}))
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    "options",
    [
        {"similarity": 0.9, "dedup": True},
        {"overlap": 30},
        {"drop_contaminated": False},
        {"sources": {"a": {"overlap": 30}}},
    ],
)
def test_an_option_without_effect_is_refused(tmp_path, options):
    with pytest.raises(ValidationError, match="has no effect"):
        settings_in(tmp_path, **options)


def test_a_config_finds_its_benchmarks_beside_itself(tmp_path, dirty):
    (tmp_path / "job.toml").write_text(
        'input = "in"\noutput = "out"\ntokenizer = "binaryllm"\ndecontaminate = ["exam::question"]\n'
    )
    summary = build(load_settings({}, config=tmp_path / "job.toml"))
    assert [source.dropped["contaminated"] for source in summary.sources] == [1, 1]


def test_a_dry_run_estimates_each_filter(tmp_path, dirty):
    a, _ = estimate(settings_in(tmp_path, **dirty)).sources
    assert a.dropped == {"empty": 1, "repetitive": 1, "contaminated": 1}
    assert "cannot tell how much --near-dedup drops" in a.warnings[0] and not (tmp_path / "out").exists()


def show(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main(["show", *map(str, arguments)]) == status
    return "".join(capsys.readouterr())


def test_show_prints_dropped_records_beside_their_matches(tmp_path, dirty, capsys):
    build(settings_in(tmp_path, **dirty, chunk_mb=0.002))
    listed = tmp_path / "out/b.dropped.parquet"
    assert show(capsys, listed, "--reason", "duplicate").splitlines() == [
        "duplicate (one of 1): b.parquet row 0",
        f"    {ESSAYS[0]}",
        "matches a, a.jsonl line 1, similarity 1.00",
        f"    {ESSAYS[0]}",
    ]
    everything = show(capsys, listed)
    assert f"question: {QUESTION}" in everything and f"answers.text: {ANSWER}" in everything
    assert everything.count("\nmatches ") == 4 and show(capsys, listed, "--count", 1).count("\nmatches ") == 3
    assert "Use one of: contaminated, duplicate" in show(capsys, listed, "--reason", "empty", status=2)
    (tmp_path / "exam/test.jsonl").touch()
    assert "the benchmarks have changed" in show(capsys, listed, "--reason", "contaminated")
    shutil.rmtree(tmp_path / "in/a")
    assert "the source is no longer there" in show(capsys, listed, "--reason", "duplicate")
    (tmp_path / "in/b/b.parquet").touch()
    assert "has changed since the build" in show(capsys, listed, status=1)


@pytest.mark.parametrize("chat", [False, True])
def test_show_marks_the_matching_passage_wherever_it_lies(tmp_path, capsys, chat):
    quiz = {"question": "Où est le café?", "choices": ["à côté", "en été", "물레방아 곁"]}
    write_records(tmp_path / "exam.jsonl", [quiz, {"question": QUESTION}])
    leaks = [normalize("NFD", "Où est le café?\nA. à côté\nB. en été\nC. 물레방아 곁"), QUESTION[6:-1]]
    texts = [f"{ESSAYS[0] * 3} ({leak}) {ESSAYS[1]}" for leak in leaks] + ["It stays."]
    records = [{"question": text, "answer": "so"} if chat else {"text": text} for text in texts]
    write_records(tmp_path / "in/s/a.jsonl", records)
    options = {"chat": True, "chat_template": "plain", "pack": "stream"} if chat else {}
    built(tmp_path, decontaminate=tmp_path / "exam.jsonl", tokenizer=byte_tokenizer(tmp_path), **options)
    shown = show(capsys, tmp_path / "out/s.dropped.parquet").replace("\n    ", "\n")
    for leak in leaks:
        assert f"{ESSAYS[0][-50:]} (⟦{leak}⟧) {ESSAYS[1][:50]}" in shown
    assert "earlier characters] …" in shown and ESSAYS[0] not in shown


def test_items_that_cannot_be_found_are_counted_on_every_run(tmp_path, dirty):
    for status in ("built", "cached"):
        source = build(settings_in(tmp_path, **dirty)).sources[0]
        assert source.status == status and "1 of the 4 items of exam cannot be found" in source.warnings[0]


def test_a_benchmark_given_whole_and_by_its_question_finds_a_short_question_alone(tmp_path):
    asked = "How many sacks does the mill grind in a week of rain?"
    items = [{"question": asked, "answer": QUESTION}, {"question": "Why?", "answer": ANSWER}]
    write_records(exam := tmp_path / "exam.jsonl", items)
    write_jsonl(tmp_path / "in/s/a.jsonl", [asked, ANSWER, "It stays."])
    assert built(tmp_path, decontaminate=exam).dropped == {"contaminated": 1}
    both = built(tmp_path, decontaminate=[exam, f"{exam}::question"])
    assert both.dropped == {"contaminated": 2} and "cannot be found" not in "".join(both.warnings)


def test_symbols_count_and_spacing_case_and_composition_do_not(tmp_path):
    texts = [f"Évaluez l'expression 128 {sign} 64, puis écrivez-la." for sign in "+-×÷"]
    texts += [f"Take {dose} mg of it twice a day with water." for dose in ("1.25", "125")]
    write_jsonl(
        tmp_path / "in/s/a.jsonl", [*texts, normalize("NFD", texts[0]).upper().replace(" ", ""), "=" * 5000]
    )
    built(tmp_path, near_dedup=True, max_repetition=0.3)
    assert drops(tmp_path, "s") == [
        (6, "near_duplicate", "s", "a.jsonl", 0),
        (7, "repetitive", None, None, None),
    ]


def test_show_gives_a_faulty_record_as_its_line_and_keeps_text_harmless(tmp_path, capsys):
    path = write_jsonl(tmp_path / "in/s/a.jsonl.gz", ["long enough to stay", "\x1b[2J"])
    path.write_bytes(gzip.compress(path.read_bytes() + b'\n{"text": "cut\n{"text": null}\n'))
    built(tmp_path, min_doc_tokens=5)
    assert show(capsys, tmp_path / "out/s.dropped.parquet").split("\n\n") == [
        'empty (one of 1): a.jsonl.gz line 5\n    {"text": null}',
        'malformed (one of 1): a.jsonl.gz line 4\n    {"text": "cut',
        "too_short (one of 1): a.jsonl.gz line 2\n    \\x1b[2J\n",
    ]
