"""The plan of a mix, its options, and what is refused before any writing."""

import unicodedata

import pytest

from corpusmill.assemble.merge import merge
from corpusmill.errors import OutputError, SettingsError
from corpusmill.settings.layers import load_settings
from support.mixing import mix, prepared
from support.token_sets import make_set, numbered_documents

PLACES = {"input": "in", "tokenizer": "binaryllm", "output": "out"}


@pytest.fixture
def out(tmp_path):
    for name, documents in {"web_a": 30, "web_b": 10, "wiki": 5, "code": 20}.items():
        make_set(tmp_path, name, numbered_documents([10] * documents))
    return tmp_path


def table(plan):
    return {row.source: (row.available, row.taken, row.share, row.epochs) for row in plan.sources}


def test_a_pattern_shares_its_weight_by_tokens(out):
    plan = prepared(out, mix={"web_*": 80, "wiki": 20}, mix_tokens=500).plan
    assert table(plan) == {
        "web_a": (300, 300, 0.6, 1),
        "web_b": (100, 100, 0.2, 1),
        "wiki": (50, 100, 0.2, 2),
    }
    assert (plan.left_out, plan.limited_by, plan.largest_budget) == (["code"], "wiki", 1000)


def test_a_pattern_as_a_whole_has_its_exact_share(tmp_path):
    for name in ("a1", "a2", "a3", "b1", "b2", "b3"):
        make_set(tmp_path, name, numbered_documents([10]))
    plan = prepared(tmp_path, mix={"a*": 1, "b*": 1}, mix_tokens=10).plan
    assert [row.taken for row in plan.sources] == [2, 2, 1, 2, 2, 1]


def test_the_default_budget_is_the_most_that_repeats_nothing(out):
    assert table(prepared(out, mix={"code": 0.7, "wiki": 0.3}).plan) == {
        "code": (200, 116, 0.7, 0.58),
        "wiki": (50, 50, 0.3, 1),
    }
    assert prepared(out, mix={"wiki": 1}, max_epochs=0.5).plan.tokens == 25


def test_too_large_a_budget_is_refused_with_the_largest_that_fits(out):
    weights = {"code": 7, "wiki": 3}
    with pytest.raises(SettingsError, match=r"source 'wiki' would pass --max-epochs 4\. .* fits is 666\."):
        mix(out, mix=weights, mix_tokens=667)
    assert not (out / "mixes").exists()
    assert table(mix(out, mix=weights, mix_tokens=666))["wiki"] == (50, 200, 0.3, 4)


def test_epochs_count_what_earlier_phases_took(out):
    mix(out, mix={"wiki": 1}, mix_tokens=25, mix_name="one")  # Its third document is cut, and counts as used.
    assert table(mix(out, mix={"wiki": 1}, mix_after="one")) == {"wiki": (50, 20, 1, 1)}
    for options, message in [
        ({"mix_after": "one", "mix_tokens": 171}, "with what one took. The largest budget that fits is 170"),
        ({"mix_after": "mix"}, "used up the source 'wiki'.* fits is 150"),
        ({"mix_after": "mix", "max_epochs": 1}, "'wiki' has no tokens left"),
        ({"mix_after": "one", "seed": 1}, "Pass --seed 42"),
        ({"mix_after": "none"}, "no such mix"),
    ]:
        with pytest.raises(SettingsError, match=message):
            prepared(out, mix={"wiki": 1}, mix_name="two", **options)
    for changed in (numbered_documents([10] * 5)[::-1], numbered_documents([10] * 6)):
        make_set(out, "wiki", changed)
        with pytest.raises(SettingsError, match="'wiki' has changed since"):
            prepared(out, mix={"wiki": 1}, mix_after="one")


@pytest.mark.parametrize(
    ("other", "weights", "message"),
    [
        ({}, {"wik": 1}, "wik: this matches no source. Use one of: code, other, web_a, web_b, wiki"),
        ({}, {"w*": 1, "wiki": 1}, r"'wiki' is matched twice, by w\* and by wiki"),
        ({"fingerprint": "cd" * 16}, {"*": 1}, "different tokenizers"),
        ({"eos_id": 3}, {"*": 1}, "different special ids"),
        ({"segments": []}, {"other": 1, "wiki": 1}, "other: this has no training tokens"),
    ],
)
def test_refusals(out, other, weights, message):
    make_set(out, "other", **{"segments": numbered_documents([4])} | other)
    with pytest.raises(SettingsError, match=message):
        mix(out, mix=weights)
    assert not (out / "mixes").exists()


def test_names_as_they_stand_and_as_macos_stores_them(tmp_path):
    decomposed = unicodedata.normalize("NFD", "위키")
    for name in ("a[1]", "a1", decomposed):
        make_set(tmp_path, name, numbered_documents([4]))
    assert list(table(prepared(tmp_path, mix={"a[1]": 1, "위*": 1}).plan)) == ["a[1]", decomposed]


def test_a_merged_file_is_no_source_and_is_never_replaced(out):
    merge([out / "wiki_train.bin"], out / "all_train.bin")
    assert list(table(prepared(out, mix={"*": 1}).plan)) == ["code", "web_a", "web_b", "wiki"]
    merge([out / "wiki_train.bin"], out / "mixes/mix_train.bin")
    with pytest.raises(SettingsError, match="Choose another --mix-name"):
        mix(out, mix={"wiki": 1})


def test_a_damaged_source_is_not_copied_and_the_previous_mix_stays(out):
    mix(out, mix={"wiki": 1})
    before = (out / "mixes/mix_train.bin").read_bytes()
    (out / "wiki_train.bin").write_bytes(bytes(100))
    with pytest.raises(OutputError, match=r"'wiki' cannot be mixed: .* checksum"):
        mix(out, mix={"wiki": 1}, mix_tokens=30)
    assert (out / "mixes/mix_train.bin").read_bytes() == before


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("500M", 5 * 10**8),
        ("10b", 10**10),
        ("1.5T", 15 * 10**11),
        ("1.1 B", 11 * 10**8),
        ("2,000", 2000),
        ("2e6", 2 * 10**6),
    ],
)
def test_budgets_as_people_write_them(text, tokens):
    assert load_settings(PLACES | {"mix": ["a=1"], "mix_tokens": text}, environ={}).mix_tokens == tokens


def test_a_config_and_variables(tmp_path):
    (config := tmp_path / "c.toml").write_text('mix_tokens = "10B"\n[mix]\n"Ko_web-*" = 35\nwiki = 0.5\n')
    settings = load_settings(PLACES, config=config, environ={})
    assert (settings.mix, settings.mix_tokens) == ({"Ko_web-*": 35, "wiki": 0.5}, 10**10)
    environ = {
        "CORPUSMILL_MIX": "a=1, year=2020=3",
        "CORPUSMILL_MIX_TOKENS": "5k",
        "CORPUSMILL_MAX_EPOCHS": "1.5",
    }
    settings = load_settings(PLACES, config=config, environ=environ)
    assert (settings.mix, settings.mix_tokens, settings.max_epochs) == ({"a": 1, "year=2020": 3}, 5000, 1.5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"mix": ["a=0"]}, "--mix: '0' will not do: input should be greater than 0"),
        ({"mix": ["a=nan"]}, "finite"),
        ({"mix": ["a"]}, "write NAME=WEIGHT"),
        ({"mix": ["a=1", "a=2"]}, "'a' is named twice"),
        ({"mix": {"wiki": {"ko": 1}}}, '"wiki.ko" = 10'),
        ({"mix": {"a": 1, "mix_tokens": "1B"}}, "move it above the first"),
        ({"mix": ["a=1"], "mix_tokens": "1,5B"}, "write a whole number"),
        ({"mix": ["a=1"], "mix_tokens": "1.5"}, "write a whole number"),
        ({"mix": ["a=1"], "mix_tokens": "0"}, "greater than or equal to 1"),
        ({"mix": ["a=1"], "mix_name": "../a"}, "without folders"),
        ({"mix": ["a=1"], "mix_after": "mix"}, "pass another --mix-name"),
        ({"mix_tokens": "1B"}, "--mix-tokens has no effect without weights"),
    ],
)
def test_bad_options(flags, message):
    with pytest.raises(SettingsError, match=message):
        load_settings(PLACES | flags, environ={})
