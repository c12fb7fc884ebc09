"""The layers of settings, and config files as people save them."""

from pathlib import Path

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
        b"\xfe\xff" + CONFIG.encode("utf-16-be"),
        f'# encoding = "cp949"\n# {"§¤Ã©✓" * 99}\n{CONFIG}',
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


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("WORKRS", "2", "Did you mean workers"),
        ("NO_EOS", "1", "Set CORPUSMILL_EOS=false"),
        ("DRY_RUN", "1", "Pass --dry-run on the command line"),
        ("ONLY", '["a"', "this is not JSON"),
        ("SEED", "x", "'x' will not do"),
    ],
)
def test_a_bad_variable_is_explained(name, text, message):
    with pytest.raises(SettingsError, match=f"^CORPUSMILL_{name}: .*{message}"):
        load_settings(PLACES, environ={f"CORPUSMILL_{name}": text})


def test_a_layer_replaces_a_table_whole_but_adds_to_the_sources(tmp_path):
    (preset := tmp_path / "p.toml").write_text(
        "keep_script = {hangul = 0.5}\nsources = {a = {skip = true}, b = {skip = true}}"
    )
    settings = from_file(tmp_path, "keep_script = {ascii = 0.1}\nsources.b.dedup = true", preset=str(preset))
    assert settings.keep_script == {"ascii": 0.1}
    assert settings.model_dump()["sources"] == {"a": {"skip": True}, "b": {"dedup": True}}


def test_an_empty_config_sets_nothing_and_settings_alone_reads_no_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("CORPUSMILL_SEED", "7")
    assert from_file(tmp_path, "").seed == Settings(**PLACES).seed == 42
    assert load_settings(PLACES).seed == 7


@pytest.mark.parametrize(
    ("key", "url"), [("cache_dir", "s3://key:secret@bucket/out"), ("output", "simplecache::gs://bucket")]
)
def test_a_url_that_cannot_serve_is_refused(tmp_path, key, url):
    others = {name: value for name, value in PLACES.items() if name != key}
    for place, load in {
        "--" + key.replace("_", "-"): lambda: load_settings(others | {key: url}),
        f"CORPUSMILL_{key.upper()}": lambda: load_settings(
            others, environ={f"CORPUSMILL_{key.upper()}": url}
        ),
        f"c.toml: {key}": lambda: from_file(tmp_path, f'{key} = "{url}"', others),
    }.items():
        with pytest.raises(SettingsError, match=f"{place}: .*give a local folder") as caught:
            load()
        assert "secret" not in str(caught.value)
    for value in (url, Path(url), Path(url).parent):
        with pytest.raises(ValueError, match="give a local folder"):
            Settings(**others, **{key: value})


def test_an_output_is_a_path_unless_it_is_a_url():
    for given, kept in {"out": Path("out"), "file:///out": Path("/out"), "s3://b/out": "s3://b/out"}.items():
        settings = Settings(**PLACES | {"output": given})
        assert settings.output == Settings.model_validate_json(settings.model_dump_json()).output == kept
    with pytest.raises(ValueError, match="as a plain string"):
        Settings(**PLACES | {"output": Path("s3://b/out")})


@pytest.mark.parametrize("folder", ["run-12:30/out", "/mnt/s3:/out", "s3"])
def test_a_local_folder_is_not_taken_for_a_url(folder):
    assert Settings(**PLACES | {"output": folder}).output == Path(folder)


def test_a_source_table_survives_json_and_overrides_only_its_keys():
    settings = Settings(**PLACES, min_doc_tokens=7, sources={"a": {"dedup": True}})
    options = Settings.model_validate_json(settings.model_dump_json())._options_for("a")
    assert (options.min_doc_tokens, options.dedup) == (7, True)


def test_stray_spaces_and_line_breaks_are_trimmed_unless_they_may_be_meant(tmp_path):
    (spaced := tmp_path / "real ").mkdir()
    typed = {"input": str(spaced), "tokenizer": "t\n", "output": " out\r\n", "exclude": [" *.md"]}
    typed |= {"text_column": " text\n", "separator": "\n\n", "sources": {"a": {"path": " a"}}}
    settings = Settings(**typed)
    assert (settings.input, settings.tokenizer, str(settings.output)) == (str(spaced), "t", "out")
    assert (settings.exclude, settings.sources["a"].path) == (["*.md"], "a")
    assert (settings.text_column, settings.separator) == ([" text"], "\n\n")
    for output in (" ", "out\nother"):
        with pytest.raises(SettingsError, match=r"--output: .* on one line"):
            load_settings(typed | {"output": output}, environ={})


def test_a_flag_that_removes_data_adds_to_the_configs_list(tmp_path):
    (config := tmp_path / "c.toml").write_text(
        'exclude = "a"\n[sources.own]\nexclude = ["b"]\n[sources.exempt]\nexclude = []\n'
    )
    flags = {"input": "in", "tokenizer": "binaryllm", "output": "out", "exclude": ["c"]}
    settings = load_settings(flags, config=config, environ={})
    assert [its.exclude for its in (settings, *settings.sources.values())] == [["a", "c"], ["b", "c"], []]


def test_an_option_without_effect_is_named_as_it_was_set(tmp_path):
    for message, load in {
        "^--no-chat-check has no effect": lambda: load_settings(PLACES | {"chat_check": False}, environ={}),
        "^CORPUSMILL_OVERLAP has no effect": lambda: load_settings(
            PLACES, environ={"CORPUSMILL_OVERLAP": "20"}
        ),
        "c.toml: similarity has no effect": lambda: from_file(tmp_path, "similarity = 0.9"),
        "^web: --train-on has no effect": lambda: from_file(tmp_path, 'sources.web.train_on = "last"'),
    }.items():
        with pytest.raises(SettingsError, match=message):
            load()
