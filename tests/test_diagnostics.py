import json
import pickle

from corpusmill.errors import DataError, Diagnostic, TooMuchLost, explain
from corpusmill.store.manifest import Findings


def test_a_diagnostic_keeps_its_parts_through_a_pickle():
    made = Diagnostic("idle", "{option} does nothing for {!r}.", "{a}", source="all", option="seq_len")
    copy = pickle.loads(pickle.dumps(made))
    assert copy == "all: --seq-len does nothing for '{a}'."
    assert (copy.code, copy.source, copy.option, copy.arguments) == ("idle", "all", "seq_len", ("{a}",))
    assert copy.about("all") == "--seq-len does nothing for '{a}'."
    assert copy.spelling("seq_len") == "seq_len does nothing for '{a}'."


def test_an_error_keeps_its_source_through_a_pickle():
    error = pickle.loads(pickle.dumps(TooMuchLost("{nothing} is left.", 2, {"empty": 2}, source="all")))
    assert (str(error), error.dropped) == ("all: {nothing} is left.", {"empty": 2})
    assert explain(error, "all").about("all") == "{nothing} is left."


def test_a_file_that_is_named_like_its_source_keeps_its_name():
    assert explain(DataError("news: it is cut short."), "news").about("news") == "news: it is cut short."


def test_a_manifest_stores_warnings_as_strings_and_remembers_their_codes():
    stored = Findings(warnings=[Diagnostic("malformed", "2 are {bad}."), "plain"]).model_dump_json()
    assert json.loads(stored)["warnings"] == ["2 are {bad}.", "plain"]
    assert [warning.code for warning in Findings.model_validate_json(stored).warnings] == [
        "malformed",
        "plain",
    ]


def test_the_text_unit_of_an_earlier_release_is_known():
    stored = {"notes": ["Text files give a document for each line (judged from a sample)."]}
    assert Findings.model_validate(stored).text_unit == "line"
