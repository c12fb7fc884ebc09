"""The layers of settings, and config files as people save them."""

import pytest

from corpusmill.errors import SettingsError
from corpusmill.settings import Settings
from corpusmill.settings.layers import load_settings

PLACES = {"input": "in", "tokenizer": "binaryllm", "output": "out"}
CONFIG = 'val_fraction = 0.1\npack = "best-fit"\nseq_len = 8\neos = false\n\n[sources."한글"]\nmin_doc_tokens = 5\n'


def from_file(tmp_path, content, flags=PLACES, **options):
    (path := tmp_path / "c.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(flags, config=path, **{"environ": {}} | options)


def test_flags_beat_variables_beat_the_config_beats_the_preset(tmp_path):
    settings = from_file(
        tmp_path,
        "seed = 1\nworkers = 1\nmin_doc_tokens = 1",
        PLACES | {"seed": "3"},
        preset="korean-extra",
        environ={"CORPUSMILL_SEED": "2", "CORPUSMILL_WORKERS": "2", "CORPUSMILL_PORT_80_TCP": "tcp://x"},
    )
    assert (settings.seed, settings.workers, settings.min_doc_tokens, settings.max_doc_tokens) == (
        3,
        2,
        1,
        32768,
    )


def test_lists_in_variables():
    environ = {
        "CORPUSMILL_ONLY": "a, b",
        "CORPUSMILL_KEEP_SCRIPT": "Hangul=0.1",
        "CORPUSMILL_EXCLUDE": '["x,y"]',
    }
    settings = load_settings(PLACES, environ=environ)
    assert (settings.only, settings.keep_script, settings.exclude) == (["a", "b"], {"hangul": 0.1}, ["x,y"])


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode("utf-8-sig"),
        CONFIG.replace("\n", "\r\n").encode("utf-16"),
        CONFIG.replace("\n", "\r"),
        CONFIG.replace("_", "-"),
        CONFIG.replace("val_fraction", "Val_Fraction")
        .replace("best-fit", "Best_Fit")
        .replace("sources", "SOURCES"),
        CONFIG.replace("eos = false", "no-eos = true").replace("0.1", '"0.1"'),
    ],
)
def test_a_config_as_people_save_it(tmp_path, content):
    expected = Settings(
        **PLACES,
        val_fraction=0.1,
        pack="best-fit",
        seq_len=8,
        eos=False,
        sources={"한글": {"min_doc_tokens": 5}},
    )
    assert from_file(tmp_path, content) == expected


def test_paths_in_a_config_start_from_its_folder(tmp_path):
    (tmp_path / "t.model").touch()
    settings = from_file(tmp_path, 'input = "s3://b/c"\noutput = "o"\ntokenizer = "t.model"', {})
    assert (settings.input, settings.output, settings.tokenizer) == (
        "s3://b/c",
        tmp_path / "o",
        f"{tmp_path}/t.model",
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("val_fracton = 0.1", "c.toml: val_fracton: there is no such option. Did you mean val_fraction?"),
        ("[sources.a]\nseed = 1", "sources.a.seed: this option holds for the whole run"),
        ("[sources.a]\nmin_doc_tokens = 0", "c.toml: sources.a.min_doc_tokens: 0 will not do"),
        ("seed = 1\nSeed = 2", "Seed sets seed a second time"),
        ('input = "C:\\Users\\corpus"', "single quotes"),
        ('name = "한"'.encode("cp949"), "Save it as UTF-8"),
        ('notify_url = "ftp://secret"', "give a URL"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, content, message):
    with pytest.raises(SettingsError) as caught:
        from_file(tmp_path, content)
    assert message in str(caught.value) and "secret" not in str(caught.value)


def test_a_misspelt_variable_is_not_ignored():
    with pytest.raises(SettingsError, match=r"CORPUSMILL_WORKRS: .*Did you mean workers"):
        load_settings(PLACES, environ={"CORPUSMILL_WORKRS": "2"})


def test_a_source_table_survives_json_and_overrides_only_its_keys():
    settings = Settings(**PLACES, min_doc_tokens=7, sources={"a": {"dedup": True}})
    options = Settings.model_validate_json(settings.model_dump_json())._options_for("a")
    assert (options.min_doc_tokens, options.dedup) == (7, True)
