import json
import re

import pytest

from corpusmill.cli.commands import main
from corpusmill.encoders import load_encoder
from corpusmill.settings.model import ReadOptions
from corpusmill.sources.types import Source
from corpusmill.training.sample import sample_texts
from support.building import corpusmill, prose, write_jsonl
from support.reading import jsonl, parquet, write
from support.tokenizers import BPE, assert_rows, hard_texts, rows


@pytest.fixture
def train(tmp_path, capsys):
    """Runs the command from `in` to `tok`, and gives its status and all that it printed."""
    write_jsonl(tmp_path / "in/mill/a.jsonl", prose(500))

    def run(*flags):
        folders = [tmp_path / "in", "--output", tmp_path / "tok"]
        status = main(list(map(str, ["train-tokenizer", *folders, "--vocab-size", 340, *flags])))
        return status, "".join(capsys.readouterr())

    return run


def sample_sizes(printed):
    return {name: float(size) for name, size in re.findall(r"^(\w+) +([\d.]+) kB +\d\.\d\d", printed, re.M)}


def test_text_decodes_to_itself_and_transformers_gives_the_same_ids(train, tmp_path):
    transformers = pytest.importorskip("transformers")
    write_jsonl(tmp_path / "in/hard/a.jsonl", hard_texts(600, seed=1))
    assert train("--vocab-size", 900)[0] == 0

    encoder, texts = load_encoder(tmp_path / "tok"), [*hard_texts(1000), *prose(20, seed=1)]
    assert (encoder.engine, encoder.info.vocab_size) == (BPE, 900)
    decoded = [encoder.decode(encoder.encode([text])[0]) for text in texts]
    assert_rows(texts, decoded, [text.replace("\u2581", " ") for text in texts])
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "tok")
    assert_rows(texts, rows(encoder.encode(texts)), theirs(texts, split_special_tokens=True)["input_ids"])
    assert (theirs.eos_token_id, theirs.pad_token_id) == (encoder.info.eos_id, encoder.info.pad_id) == (2, 3)


def test_the_model_depends_on_input_and_seed_alone(train, tmp_path):
    model, flags = tmp_path / "tok/tokenizer.model", ["--sample-mb", 0.02]
    corpusmill("train-tokenizer", tmp_path / "in", "--output", model.parent, "--vocab-size", 340, *flags)
    first = model.read_bytes()
    assert "Replaced" in train(*flags)[1]
    assert model.read_bytes() == first
    train(*flags, "--seed", 1)
    assert model.read_bytes() != first


def test_the_mix_sets_each_sources_share_even_if_one_runs_short(train, tmp_path):
    write_jsonl(tmp_path / "in/small/a.jsonl", [f"{number:04} {'x' * 95}" for number in range(100)])
    write_jsonl(tmp_path / "in/unused/a.jsonl", prose(50))
    mix = ["--mix", "mi*=3", "--mix", "small=1"]
    assert sample_sizes(train(*mix, "--sample-mb", 0.02)[1]) == {"mill": 15, "small": 5}
    assert sample_sizes(train(*mix)[1]) == {"mill": 30, "small": 10}


def test_long_documents_are_trained_on(train, tmp_path):
    write_jsonl(tmp_path / "in/long/a.jsonl", ["\u2585" + " quizzical" * 9000 + "." * 70_000])
    train()
    assert len(load_encoder(tmp_path / "tok").encode([" quizzical"])[0]) == 1


def test_reading_options_apply(train, tmp_path):
    lines = (json.dumps({"text": "no", "본문": f"{n} 똠방각하"}, ensure_ascii=False) for n in range(99))
    write(tmp_path / "in", {"old/a.jsonl": "\n".join(lines).encode("cp949")})
    flags = ["--only", "old", "--text-column", "본문", "--vocab-size", 280]
    status, printed = train(*flags)
    assert (status, "--encoding cp949" in printed) == (1, True)
    assert train(*flags, "--encoding", "cp949")[0] == 0
    assert load_encoder(tmp_path / "tok").token_id("똠") is not None


def test_a_runs_config_serves_and_says_what_is_not_applied(train, tmp_path):
    write(tmp_path / "in", {"talk/a.jsonl": jsonl("hello"), "web/a.jsonl": jsonl(*prose(50))})
    (config := tmp_path / "run.toml").write_text("sources.talk.chat = true\nsources.web.dedup = true")
    assert "talk: conversations cannot be sampled" in train("--config", config)[1]
    assert not (tmp_path / "tok").exists()
    status, printed = train("--config", config, "--only", "mill", "--only", "web")
    assert (status, list(sample_sizes(printed))) == (0, ["mill", "web"])
    assert "warning: web: the sample is of the raw text" in printed


def test_a_damaged_source_is_refused(train, tmp_path):
    write(tmp_path / "in", {"torn/a.jsonl": jsonl(*prose(90)) + '{"text": "cut\n' * 10})
    assert "torn: 10 of 100 sampled records are malformed" in train()[1]
    assert train("--max-malformed", 0.2)[0] == 0


@pytest.mark.parametrize("size", [261, 50_000])
def test_an_impossible_size_is_refused_with_one_that_works(train, size):
    status, printed = train("--vocab-size", size)
    assert status == 2
    assert train("--vocab-size", re.search(r"--vocab-size (\d+) or", printed)[1])[0] == 0


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer_config.json", "tokenizer.json"])
def test_a_file_that_is_not_its_own_is_never_replaced(train, tmp_path, name):
    train()
    (theirs := tmp_path / "tok" / name).write_text("{}")
    status, printed = train()
    assert (status, theirs.read_text()) == (2, "{}")
    assert f"{theirs} was not written by train-tokenizer" in printed
    theirs.rename(tmp_path / name)
    assert train()[0] == 0


@pytest.mark.parametrize("form", ["jsonl", "row groups", "files"])
def test_a_sample_fills_its_budget_from_all_over_the_source(tmp_path, form):
    texts = [f"{number:04} {text}".ljust(1000)[:1000] for number, text in enumerate(prose(8000, words=300))]
    files = {
        "jsonl": lambda: {"a.jsonl": jsonl(*texts)},
        "row groups": lambda: {"a.parquet": parquet({"text": texts}, row_group_size=2000, compression=None)},
        "files": lambda: {f"{at:04}.jsonl": jsonl(*texts[at : at + 20]) for at in range(0, 8000, 20)},
    }
    write(tmp_path, files[form]())
    sample = sample_texts(Source("s", str(tmp_path)), ReadOptions(), 1_500_000, seed=0)
    assert 1_499_997 <= len("".join(sample).encode()) <= 1_500_000
    assert len(set(sample)) == len(sample)
    assert set(sample[:-1]) <= set(texts)
    assert {int(text[:4]) // 2000 for text in sample[:-1]} == {0, 1, 2, 3}
