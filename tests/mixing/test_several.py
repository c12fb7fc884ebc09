"""One config for the whole training set: several mixes, each token's source, and the data card."""

import json
import re
from itertools import pairwise
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from markdown_it import MarkdownIt

from corpusmill import CorpusmillError, build
from corpusmill.cli import main
from corpusmill.loader import TokenFile, TokenLoader
from corpusmill.settings.layers import load_settings
from support.building import MODEL, pairs, prose, segments, settings_in, write_jsonl
from support.chatting import write_records
from support.cleaning import write_dirty_corpus

CONFIG = """
input = "in"
tokenizer = "binaryllm"
output = "out"
export = ["jsonl", "megatron"]
val_fraction = 0.1
blocklist.url = "takedowns.txt"

[mixes.main]
tokens = "3k"
weights = { "web_*" = 80, wiki = 20 }

[mixes.anneal]
tokens = 1500
after = "main"
weights = { web_a = 1, wiki = 1 }
"""
RUN = ["run", "--config", "c.toml", "--no-prefect"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("web_a", "web_b", "wiki")):
        hosts = [f"site{number % 4}.example" for number in range(100)]
        records = [
            {"text": f"{host} {text}", "url": f"https://{host}/"}
            for host, text in zip(hosts, prose(100, seed), strict=True)
        ]
        write_records(Path(f"in/{name}/a.jsonl"), records)
    Path("takedowns.txt").write_text("other.example\n")
    Path("c.toml").write_text(CONFIG)


def run(**flags):
    return build(load_settings(flags, config="c.toml"))


def holders(text):
    """The published files that hold this text, as UTF-8 or as ids."""
    ids = b"".join(pair.to_bytes(4, "little") for pair in pairs(text))
    files = [path for path in Path("out").rglob("*") if path.is_file() and ".corpusmill" not in path.parts]
    return {str(path) for path in files if ids in path.read_bytes() or text.encode() in path.read_bytes()}


def test_one_run_takes_a_site_out_of_everything_and_the_phases_do_not_overlap():
    assert [(mix.name, mix.status) for mix in run().mixes] == [("main", "built"), ("anneal", "built")]
    assert {
        "out/wiki_train.bin",
        "out/mixes/anneal_train.bin",
        "out/text/web_b/train-00000.jsonl",
    } <= holders("site1.")
    assert [mix.status for mix in run().mixes] == ["cached", "cached"]
    with Path("takedowns.txt").open("a") as listed:
        listed.write("site1.example\n")
    assert main(RUN) == main(["verify", "out"]) == 0
    assert not holders("site1.") and holders("site2.")
    main_, anneal = (
        {*pq.read_table(f"out/mixes/{name}_train.index.parquet")["hash"].to_pylist()}
        for name in ("main", "anneal")
    )
    assert len(main_) > 20 < len(anneal) and not main_ & anneal


def test_every_mix_is_shown_once_and_a_failed_phase_holds_back_the_next(capsys):
    assert main([*RUN, "--dry-run"]) == main(RUN) == 0
    said = capsys.readouterr()
    assert [(said.out + said.err).count(f"mixes/{name}, in tokens") for name in ("main", "anneal")] == [2, 2]
    assert "available" not in said.err and "The budget could rise to" in said.out
    assert main(["mix", "out", "--mix", "wiki=1", "--mix-name", "extra"]) == 0
    assert (
        "The source 'wiki' limits the budget, since without --mix-tokens nothing is repeated"
        in capsys.readouterr().out
    )
    summary = run(mixes={"main": {"tokens": "1B", "weights": {"wiki": 1}}})
    assert [(mix.name, mix.status) for mix in summary.mixes] == [
        ("main", "failed"),
        ("anneal", "failed"),
        ("extra", "earlier"),
    ]
    assert "it follows 'main', which failed" in summary.mixes[1].error and not summary.ok
    assert re.findall(r"<h2>Mix <code>mixes/(\w+)", Path("out/report.html").read_text()) == [
        "main",
        "anneal",
        "extra",
    ]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("[mixes.late]\ntokens = 5", r"\[mixes.late\] has no weights"),
        (
            "[mixes.late]\nweights.wiki = 1\ntoken = 5",
            "mixes.late.token: there is no such option. Did you mean tokens",
        ),
        (
            "[mixes.a]\nweights.wiki = 1\nafter = 'b'\n[mixes.b]\nweights.wiki = 1",
            r"move \[mixes.b\] above it",
        ),
        ("[mixes.late]\nweights.wiki = 1\nafter = 'absent'", "there is no such mix"),
        ("[mixes.late]\nweights.wika = 1", "this matches no source"),
        ("[mix]\nwiki = 1\n[mixes.mix]\nweights.wiki = 1", "rename one of them"),
    ],
)
def test_a_bad_table_stops_the_run_before_any_work(lines, message):
    Path("c.toml").write_text(CONFIG + lines)
    with pytest.raises(CorpusmillError, match=message):
        run()
    assert not Path("out").exists()


@pytest.mark.parametrize("layout", [{}, {"pack": "best-fit", "seq_len": 64}])
def test_a_batch_gives_each_tokens_source(layout):
    assert run(export=[], **layout).ok
    files = [Path("out/mixes/anneal_train.bin"), Path("out/web_b_val.bin")]
    loader = TokenLoader(files, 64, 4, epochs=1, drop_last=False, extra=["source"])
    assert loader.sources == ["web_a", "web_b", "wiki"] and TokenFile(files[1]).sources == ["web_b"]
    names = {
        file.name: [row["source"] for row in segments(file) for _ in row["tokens"]] + [None] * 64
        for file in files
    }
    seen = set()
    for step, batch in enumerate(loader):
        for numbers, (path, start, _) in zip(batch["source"].tolist(), loader.locate(step), strict=True):
            expected = names[path.name][start : start + 64] if path else [None] * 64
            assert [None if number < 0 else loader.sources[number] for number in numbers] == expected
            seen.update(numbers)
    assert seen == {-1, 0, 1, 2}


def test_the_card_has_the_summarys_figures_and_users_text_stays_text(tmp_path):
    folder, odd = tmp_path / "dirty", "<b>*x*|[y](z)_`w` &amp;"
    options = write_dirty_corpus(folder)
    write_jsonl(folder / "in" / odd / "a.jsonl", prose(30))
    table = {"license": "CC <i>BY</i>\n# 4.0", "url": "https://me:secret@example.org/d_1_?key=secret"}
    cleaning = {
        "rules": {"few": "signals.words >= 5 or text || '*' = '|'"},
        "edits": {"marks": "replace(text, 'mill', '')"},
    }
    mixes = {"m": {"weights": {"a": 1, "b": 2}}}
    settings = settings_in(
        folder, tokenizer=MODEL, val_fraction=0.2, sources={odd: table | cleaning}, mixes=mixes, **options
    )
    assert build(settings).ok
    summary, card = (
        json.loads((folder / "out/summary.json").read_text()),
        (folder / "out/DATACARD.md").read_text(),
    )
    assert str(tmp_path) not in card and str(MODEL.parent) not in card and "secret" not in card

    tokens, rows = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card), []
    assert {child.type for token in tokens for child in token.children or ()} == {"text", "softbreak"}
    for before, token in pairwise(tokens):
        rows += [[]] * (token.type == "tr_open")
        if before.type == "td_open":
            rows[-1] = [*rows[-1], token.children[0].content]
    for source in summary["sources"]:
        row = next(row for row in rows if row[:1] == [source["source"]])
        assert row[3:5] + row[6:] == [
            f"{source[key]:,}" for key in ("records", "documents", "train_tokens", "val_tokens")
        ]
        assert all(
            [reason, f"{count:,}"] in [row[::2] for row in rows]
            for reason, count in source["dropped"].items()
        )
    for share in summary["mixes"][0]["sources"]:
        assert [share["source"], f"{share['available']:,}", f"{share['taken']:,}"] in [
            row[:3] for row in rows
        ]
    starts = [row[:3] for row in rows]
    assert [odd, "CC <i>BY</i>\\n# 4.0", "https://example.org/d_1_"] in starts and [
        "exam",
        "question",
        "4",
    ] in starts
    assert {cleaning["rules"]["few"], cleaning["edits"]["marks"], "similarity < 0.8"} <= {
        row[1] for row in rows if row
    }

    assert {source.status for source in build(settings.model_copy(update={"mixes": {}})).sources} == {
        "cached"
    }
    relicensed = settings_in(
        folder, **settings.model_dump() | {"sources": {odd: cleaning | {"license": "MIT"}}}
    )
    assert {source.status for source in build(relicensed).sources} == {"cached"}
    assert "| MIT | not stated |" in (folder / "out/DATACARD.md").read_text()
