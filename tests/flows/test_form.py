"""What the form's lines of config do to the served settings."""

import pytest

from corpusmill import Settings
from corpusmill.errors import SettingsError
from corpusmill.settings.files import parse_options
from corpusmill.settings.layers import laid_over

SERVED = Settings(
    input="in",
    tokenizer="binaryllm",
    output="out",
    seed=7,
    where="a",
    exclude=["x"],
    sources={
        "web": {"where": "b", "exclude": ["y"], "min_doc_tokens": 9},
        "all": {"exclude": []},
        "café": {"skip": True},
    },
)


@pytest.fixture
def changed(tmp_path):
    return lambda lines, **fields: laid_over(SERVED, fields, parse_options(lines, "Settings", tmp_path))


def test_an_empty_form_changes_nothing(changed):
    assert changed("") == SERVED


def test_lines_mean_what_they_mean_in_a_file_and_fields_beat_them(changed, tmp_path):
    lines = (
        'limit = 1\noutput = " new "\nmix-tokens = "20k"\nkeep_script = { hangul = 0.1 }\n[mix]\nwiki = 10'
    )
    news = {"mix_tokens": 20_000, "keep_script": {"hangul": 0.1}, "mix": {"wiki": 10}}
    assert changed(lines, limit=2) == SERVED.model_copy(
        update=news | {"limit": 2, "output": tmp_path / "new"}
    )


def test_a_table_changes_only_its_own_keys(changed):
    tables = changed('[sources.web]\nmax_doc_tokens = 50\n[sources."cafe\u0301"]\ndedup = true').model_dump()
    assert tables["sources"] == {
        "web": {"where": "b", "exclude": ["y"], "min_doc_tokens": 9, "max_doc_tokens": 50},
        "all": {"exclude": []},
        "café": {"skip": True, "dedup": True},
    }


def test_what_removes_data_is_added_to_the_served_values(changed):
    settings = changed('where = "c"\nexclude = "z"\n[sources.new]\nwhere = "d"\nexclude = ["w"]').model_dump()
    assert (settings["where"], settings["exclude"]) == ("(a) and (c)", ["x", "z"])
    assert settings["sources"] == {
        "web": {"where": "(b) and (c)", "exclude": ["y", "z"], "min_doc_tokens": 9},
        "all": {"exclude": []},
        "café": {"skip": True},
        "new": {"where": "(a) and (d)", "exclude": ["x", "w"]},
    }
    web = changed('[sources.web]\nwhere = "d"\nexclude = ["w"]').sources["web"]
    assert (web.where, web.exclude) == ("(b) and (d)", ["y", "w"])


def test_rules_and_presets_are_added_by_name(changed):
    settings = changed('preset = "pii"\nrules.a = "x"\n[sources.web]\nrules.b = "y"\nedits.ip = ""')
    web = settings._options_for("web")
    assert (web.rules, list(web.edits)) == ({"a": "x", "b": "y"}, ["email", "resident_number", "phone"])
    with pytest.raises(SettingsError, match="preset korean-extra: it sets keep_script"):
        changed('preset = "korean-extra"')


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("seed = 1\nmix_tokens = 20k", "not valid TOML: .*line 2"),
        ("seed = 1\nlimit =", "not valid TOML: .*line 2"),
        ("sede = 1", "sede: there is no such option. Did you mean seed"),
        ("[sources.web]\nval_fraction = 2", "sources.web.val_fraction: 2 will not do"),
        ("[sources]\nweb = 1", "sources.web: 1 will not do"),
        ("exclude = []", "exclude: the form can only add"),
        ("[sources.web]\nexclude = []", "sources.web.exclude: the form can only add"),
    ],
)
def test_a_bad_line_is_named(lines, message, changed):
    with pytest.raises(SettingsError, match=f"^Settings: {message}"):
        changed(lines)
