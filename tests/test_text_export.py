"""The text export, as datasets, DuckDB, TRL and corpusmill itself read it."""

import gzip
import json
import shutil
import zipfile

import datasets
import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import xxhash

from corpusmill import CorpusmillError, build
from corpusmill.cli import main
from corpusmill.loader import TokenLoader
from corpusmill.tasks import export_text
from support.building import MODEL, built, prose, settings_in, verify_folder, write_jsonl
from support.chatting import say, talk, write_records
from support.pausing import paused_at
from support.tokenizers import hub_file
from support.web import web_texts

KINDS = pytest.mark.parametrize("kind", ["parquet", "jsonl"])
CHAT = {"chat": True, "chat_template": "plain", "pack": "stream"}


def load(folder, name="s"):
    return datasets.load_dataset(str(folder / "out/text"), name, cache_dir=str(folder / "cache"))


def files(out, pattern="text/*/*"):
    return {str(path.relative_to(out)): path.read_bytes() for path in out.glob(pattern)}


def assert_reads_back(folder, **options):
    places = {"input": folder / "out/text", "output": folder / "again", "split": "given"}
    assert build(settings_in(folder, **options | places)).ok
    again, first = (
        {name: its for name, its in files(folder / out, "*.bin").items() if its} for out in ("again", "out")
    )
    assert again == first != {}


@KINDS
def test_datasets_opens_it_and_it_gives_the_same_tokens(tmp_path, kind):
    texts = [f" {text}\r\n\u2028\0" for text in prose(60)]
    write_records(
        tmp_path / "in/s/a.jsonl",
        [{"id": row, "body": text, "m": {"a": [1]}} for row, text in enumerate(texts)],
    )
    (tmp_path / "in/[t]").mkdir()
    table = {"text": ["a table's row", ""], "day": pa.array([0, 1], pa.date32()), "image": [b"\0\xff", b""]}
    pq.write_table(pa.table(table), tmp_path / "in/[t]/a.parquet")
    (tmp_path / "in/[t]/b.csv").write_text("text,n\na cell,007\n")
    (tmp_path / "in/[t]/c.txt").write_text("a line\n")
    options = {"tokenizer": MODEL, "val_fraction": 0.2, "max_doc_tokens": 9}
    rules = {
        "s": {"rules": {"short": "signals.words > 4"}, "text_column": "body"},
        "[t]": {"val_fraction": 0},
    }
    summary = build(settings_in(tmp_path, export=kind, sources=rules, **options))
    assert summary.ok and all(not faults for _, faults in verify_folder(tmp_path / "out"))

    splits = load(tmp_path)
    assert (
        set(splits) == {"train", "validation"}
        and sum(map(len, splits.values())) == summary.sources[1].documents
    )
    assert list(splits["train"]["row"]) == sorted(splits["train"]["row"])
    for row in (*splits["train"], *splits["validation"]):
        assert (row["text"], row["source"], row["file"]) == (texts[row["row"]], "s", "a.jsonl")
        assert row["hash"] == xxhash.xxh64_hexdigest(row["text"].encode()) and row["signals"]["words"] > 4
        assert json.loads(row["metadata"]) == {"id": row["row"], "m": {"a": [1]}}
    others = duckdb.sql(f"select metadata from '{tmp_path}/out/text/?t?/*.{kind}'").fetchall()
    assert others == [('{"day":"1970-01-01","image":"AP8="}',), ('{"n":"007"}',), ("{}",)]
    assert load(tmp_path, "[t]")["train"]["text"] == ["a table's row", "a cell", "a line"]
    assert_reads_back(tmp_path, **options, sources={"[t]": {"val_fraction": 0}})
    assert [
        source.status
        for source in build(settings_in(tmp_path, export=kind, sources=rules, **options)).sources
    ] == ["cached"] * 2


def test_a_source_with_edits_gives_only_the_fields_that_are_named(tmp_path):
    write_records(
        tmp_path / "in/s/a.jsonl",
        [{"text": "ask a@b.org", "html": "a@b.org", "meta": {"n": 1, "by": "a@b.org"}}],
    )
    for keep, metadata in (([], "{}"), (["meta.n", "text"], '{"meta.n":1,"text":null}')):
        built(tmp_path, export="jsonl", preset="pii", keep_field=keep)
        (row,) = map(json.loads, files(tmp_path / "out").values())
        assert (row["text"], row["metadata"]) == ("ask <email>", metadata)
    assert (
        "names the field id, which no record has"
        in build(settings_in(tmp_path, export="jsonl", keep_field="id")).sources[0].error
    )


def test_without_a_tokenizer_only_text_is_written(tmp_path, capsys):
    write_jsonl(tmp_path / "in/s/a.jsonl", ["one", "two", "one", ""])
    run = ["run", f"{tmp_path}/in", "--output", f"{tmp_path}/out", "--no-prefect", "--near-dedup"]
    assert main(run) == 2 and "--tokenizer is missing" in capsys.readouterr().err
    run += ["--export", "parquet"]
    for flags in (
        ["--min-doc-tokens", "5"],
        ["--mix", "s=1"],
        ["--rule", "a=signals.tokens > 1"],
        ["--export", "olmo"],
    ):
        assert main([*run, *flags]) == 2 and "--tokenizer" in capsys.readouterr().err
    assert main([*run, "--dry-run"]) == main(run) == main(["verify", f"{tmp_path}/out"]) == 0
    assert "Text files and report.html are in" in capsys.readouterr().out
    assert load(tmp_path)["train"]["text"] == ["one", "two"] and not files(tmp_path / "out", "*.bin")
    assert "<h1>2 documents from 1 source" in (tmp_path / "out/report.html").read_text()

    assert main([*run, "--tokenizer", "binaryllm"]) == 0
    assert main(run) == 2 and "which a run without --tokenizer would remove" in capsys.readouterr().err
    built(tmp_path)
    assert not files(tmp_path / "out") and "config_name" not in (tmp_path / "out/text/README.md").read_text()


@KINDS
def test_the_bytes_depend_on_neither_workers_nor_chunks(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(export_text, "GROUP_BYTES", 2000)
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(2000))
    built(tmp_path, export=kind, val_fraction=0.1, workers=1)
    first = files(tmp_path / "out")
    assert {f"text/s/train-00002.{kind}", f"text/s/validation-00000.{kind}"} < first.keys()
    built(tmp_path, export=kind, val_fraction=0.1, workers=3, chunk_mb=0.007, force=True)
    assert files(tmp_path / "out") == first


@pytest.mark.integration
@pytest.mark.parametrize(
    "moment", [r"open .*staging/s/text/s/validation", r"os.rename .*out/text/s/validation"]
)
def test_the_same_bytes_after_a_kill(tmp_path, moment):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(100))
    built(tmp_path, export="jsonl", val_fraction=0.1, output=tmp_path / "clean")
    run = [
        "run",
        tmp_path / "in",
        "--output",
        tmp_path / "out",
        "--export",
        "jsonl",
        "--val-fraction",
        0.1,
        "--no-prefect",
    ]
    with paused_at(moment, *run):
        pass
    assert main(list(map(str, run))) == 0
    assert files(tmp_path / "out") == files(tmp_path / "clean")


TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = say(
    "assistant", "", tool_calls=[{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]
)
WITH_TOOLS = {
    "messages": [say("user", "1+1"), CALL, say("tool", "2"), say("assistant", "Two")],
    "tools": TOOLS,
}
PAIRS = [
    {"prompt": "Hi", "chosen": "Hello", "rejected": "Go away"},
    {"prompt": [say("user", "A")], "chosen": [say("assistant", "B")], "rejected": [say("assistant", "C")]},
    {"chosen": talk("D", "E", "F", "G")["messages"], "rejected": talk("D", "E", "F", "H")["messages"]},
    {"instruction": "Add", "input": "1 2", "chosen": "3", "rejected": "4", "system": "Be brief"},
    {
        "conversations": [{"from": "human", "value": "I"}],
        **{side: {"from": "gpt", "value": side} for side in ("chosen", "rejected")},
    },
    {"prompt": "Hi", "chosen": "Go away", "rejected": "Hello"},
    {"prompt": "Hi", "chosen": "Hello", "rejected": "Go away"},
    {"prompt": "Hi", "chosen": "Same", "rejected": "Same"},
]


@KINDS
def test_conversations_and_pairs(tmp_path, kind):
    write_records(
        tmp_path / "in/plain/a.jsonl", [{"question": "Q", "answer": "A", "source": "forum"}, talk("a", "b")]
    )
    write_records(
        tmp_path / "in/tools/a.jsonl", [talk("c", "d"), WITH_TOOLS | {"chat_template_kwargs": {"x": True}}]
    )
    write_records(tmp_path / "in/pairs/a.jsonl", PAIRS)
    (tmp_path / "t.jinja").write_text("{{ tools }}{{ x }}{{ messages | tojson }}")
    options = CHAT | {"chat_template": tmp_path / "t.jinja", "train_on": "all", "dedup": True, "export": kind}
    pairs, *_ = build(settings_in(tmp_path, **options)).sources
    assert (pairs.error, pairs.dropped, pairs.train_tokens) == (None, {"duplicate": 1, "equal_sides": 1}, 0)
    rows = load(tmp_path, "pairs")["train"]
    assert [
        ["|".join(m["content"] for m in row[side]) for side in ("prompt", "chosen", "rejected")]
        for row in rows
    ] == [
        ["Hi", "Hello", "Go away"],
        ["A", "B", "C"],
        ["D|E|F", "G", "H"],
        ["Be brief|Add\n\n1 2", "3", "4"],
        ["I", "chosen", "rejected"],
        ["Hi", "Go away", "Hello"],
    ]
    first = load(tmp_path, "plain")["train"][0]
    assert (first["messages"], first["metadata"]) == (talk("Q", "A")["messages"], '{"source":"forum"}')
    row = load(tmp_path, "tools")["train"][1]
    assert (
        row["messages"][1] == CALL
        and json.loads(row["tools"]) == TOOLS
        and row["chat_template_kwargs"] == {"x": True}
    )
    assert_reads_back(tmp_path, **options)
    assert build(settings_in(tmp_path, mix={"p*": 1}, **options)).mix.error.endswith(
        "cannot be mixed. Leave it out."
    )
    assert "use --export parquet" in build(settings_in(tmp_path, only="pairs", **CHAT)).sources[0].error


def test_a_masked_answer_is_not_lost_in_silence(tmp_path):
    masked = [say("user", "a"), say("assistant", "bad", weight=0), say("user", "b"), say("assistant", "good")]
    write_records(tmp_path / "in/s/a.jsonl", [talk("c", "d"), {"messages": masked}])
    options = {"chat": True, "tokenizer": None, "export": "parquet"}
    error = build(settings_in(tmp_path, **options)).sources[0].error
    assert (
        "a.jsonl line 2 has an answer that is not trained on" in error
        and "'signals.masked_answers = 0'" in error
    )
    assert built(tmp_path, rules={"unmasked": "signals.masked_answers = 0"}, **options).documents == 1
    assert built(tmp_path, train_on="all", **options).documents == 2
    with pytest.raises(CorpusmillError, match="no effect on text alone"):
        built(tmp_path, chat_template="plain", **options)


@pytest.mark.integration
def test_trl_takes_a_step_on_each(tmp_path):
    import trl
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    write_records(tmp_path / "in/sft/a.jsonl", [talk("c", "d"), talk("e", "f")])
    write_records(tmp_path / "in/tools/a.jsonl", [talk("c", "d"), WITH_TOOLS])
    write_records(tmp_path / "in/dpo/a.jsonl", PAIRS)
    assert build(settings_in(tmp_path, chat=True, tokenizer=None, export="parquet")).ok
    hub_file(smol := "HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = AutoTokenizer.from_pretrained(smol)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(tmp_path / "model")
    for name, trainer, config in (
        ("sft", trl.SFTTrainer, trl.SFTConfig),
        ("tools", trl.SFTTrainer, trl.SFTConfig),
        ("dpo", trl.DPOTrainer, trl.DPOConfig),
    ):
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        arguments = config(str(tmp_path / "runs"), max_steps=1, use_cpu=True, bf16=False, **quiet)
        data = {"train_dataset": load(tmp_path, name)["train"], "processing_class": tokenizer}
        outcome = trainer(model=str(tmp_path / "model"), args=arguments, **data).train()
        assert outcome.global_step == 1 and 0 < outcome.training_loss < 20


def test_from_raw_downloads_to_a_training_step(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source in ("web", "news"):
        (tmp_path / "raw" / source).mkdir(parents=True)
    with (shared / "web/pages.warc").open("rb") as pages, gzip.open("raw/web/a.warc.gz", "wb") as packed:
        shutil.copyfileobj(pages, packed)
    with zipfile.ZipFile("raw/news/a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number, text in enumerate(web_texts(shared, "ko_excerpts")[:50]):
            archive.writestr(f"{number}.json", json.dumps({"text": f"{text} 문의 kim@news.kr"}))
    for command in (
        "run raw --output clean --export parquet --preset pii --near-dedup --val-fraction 0.1 --no-prefect",
        "train-tokenizer clean/text --output tokenizer --vocab-size 3000",
        "run clean/text --split given --tokenizer tokenizer --output out --mix web=1 --mix news=2 --no-prefect",
    ):
        assert main(command.split()) == 0
    assert duckdb.sql(
        "select count(*) from 'clean/text/news/*.parquet' where text like '%문의 <email>'"
    ).fetchall() == [(50,)]
    loader = TokenLoader("out/mixes/mix_train.bin", 64, 32, extra=["source"])
    batch = {key: torch.from_numpy(values) for key, values in next(iter(loader)).items()}
    model = torch.nn.Sequential(torch.nn.Embedding(3000, 8), torch.nn.Linear(8, 3000))

    def loss():
        return torch.nn.functional.cross_entropy(
            model(batch["input_ids"]).flatten(0, 1), batch["targets"].flatten()
        )

    (before := loss()).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert (
        loss() < before
        and loader.sources == ["news", "web"]
        and {0, 1} <= set(batch["source"].unique().tolist())
    )
