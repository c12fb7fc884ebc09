import pytest

from corpusmill.sources.splits import find_splits
from support.reading import advice, jsonl, listing, write


@pytest.mark.parametrize(
    ("read", "held_out"),
    [
        # Named as a split is.
        ("train.jsonl", "test.jsonl|validation.jsonl|Test_1.jsonl|dev-v2.0.json|test data.csv"),
        ("restraint.jsonl|contest.txt|latest.txt", "test.jsonl"),
        ("data/train-00000-of-00002-9a7e11b0.parquet", "data/test-00000-of-00001-cafe01ab.parquet"),
        ("ko/train/unit-test.jsonl|ko/train/test.jsonl", "ko/test/1.jsonl|ko/val.jsonl"),
        ("1.Training/a.json", "2.Validation/a.json"),
        ("split=train/0.parquet", "split=test/0.parquet"),
        ("training_data/train.jsonl", "training_data/test.jsonl"),
        # Named as a neighbour is, but for that word.
        ("news_train.jsonl|other.jsonl", "news_test.jsonl"),
        ("뉴스_train.txt", "뉴스_test.txt"),
        ("TinyStories-train.txt|vocab.txt", "TinyStories-valid.txt"),
        ("news train.txt", "news test.txt"),
        ("wiki.train.txt", "wiki.dev.txt"),
        ("c4-ko.tfrecord-00000-of-01024.json.gz", "c4-ko-validation.tfrecord-00000-of-00001.json.gz"),
        ("c4-ko/0.json|web.txt", "c4-ko-validation/0.json|web-test.txt"),
        ("train.tsv", "dev_matched.tsv|public_test.tsv"),
        # Titles.
        ("Bullet train.txt|Turing test.txt|Val d'Aosta.txt|Turing.txt", ""),
        ("Road train.txt|Road test.txt|Ferry.txt", ""),
        ("Train.txt|Blood_test.txt|Blood.txt|Test pilot.md", ""),
        ("Night train/1.txt|Blood test/1.txt", ""),
        # Pages of a manual, and topics.
        ("install.md|testing.md|usage.md", ""),
        ("index.md|test.md|dev.md|validation.md|unit-test.md", ""),
        ("training.md|evaluation.md|install.md", ""),
        ("index.md|guide/testing.md", ""),
        ("guide/a.md|testing/b.md|dev/c.md", ""),
        ("wiki.jsonl|dev_blogs.jsonl|software_testing.jsonl", ""),
        ("|".join(f"{word}.txt" for word in [*"abcdefghij", "night_train", "blood_test"]), ""),
        ("train/a.md|extra/c.md", "test/b.md"),
        ("training.txt", "testing.txt"),
        ("part-0.txt|part-1.txt|part-2.txt", "test.txt"),
        # No other data.
        ("a_test.jsonl|b_test.jsonl", ""),
        ("test.jsonl|validation.jsonl|meta.json", ""),
        ("train_test.jsonl|a.jsonl", ""),
    ],
)
def test_what_is_held_out(read, held_out):
    held_out = set(filter(None, held_out.split("|")))
    assert find_splits([*read.split("|"), *held_out])[:2] == (held_out, set())


@pytest.mark.parametrize(
    ("read", "doubtful"),
    [
        ("mnli.train.tsv", "xnli.test.tsv|xnli.dev.tsv"),
        ("Mnli.train.json", "Xnli.test.json"),
        ("mnli_train/0.jsonl", "xnli_test/0.jsonl"),
        ("wiki.jsonl", "xnli.test.jsonl|squad-dev-v2.json|test_xnli.jsonl"),
        ("install.txt|usage.txt", "testing.txt|test.txt"),
        ("install.md|train.md", "test.md"),
        ("cooking/0.jsonl|travel/0.jsonl", "testing/0.jsonl"),
    ],
)
def test_what_may_be_a_split_is_asked_about(tmp_path, read, doubtful):
    read, doubtful = read.split("|"), doubtful.split("|")
    write(tmp_path, dict.fromkeys(read + doubtful, jsonl("a")))
    options = advice(tmp_path, "may be test or validation data.*--include")
    assert {file.path for file in listing(tmp_path, **options).files} == set(read)
    assert {file.path for file in listing(tmp_path, include=["*"]).files} == {*read, *doubtful}


def test_text_files_that_are_documents_are_pages_too(tmp_path):
    write(tmp_path, dict.fromkeys(["install.txt", "testing.txt", "usage.txt"], "a"))
    assert len(listing(tmp_path, text_unit="file").files) == 3


def test_the_terminal_says_what_is_held_out(tmp_path):
    found = listing(write(tmp_path, dict.fromkeys(["mnli.train.tsv", "mnli.dev.tsv"], jsonl("a"))))
    assert [file.path for file in found.files] == ["mnli.train.tsv"]
    assert found.notes == ["Left out as test or validation data: mnli.dev.tsv. --include reads them."]
    assert "mnli.dev.tsv" in listing(tmp_path, include=["mnli*"]).warnings[0]
    assert not listing(tmp_path, include=["*.dev.*"]).warnings


@pytest.mark.parametrize("name", ["devtest.jsonl", "newstest2014.jsonl", "holdout.jsonl", "heldout/a.jsonl"])
def test_other_usual_names_of_a_test_split(name):
    assert find_splits(["train.jsonl", name]) == ({name}, set(), set())


def test_a_split_before_a_language_is_doubtful():
    assert find_splits(["wiki.jsonl", "xnli.test.en.jsonl"]).ambiguous == {"xnli.test.en.jsonl"}
