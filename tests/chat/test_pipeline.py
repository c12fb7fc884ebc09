"""From files of conversations to a masked set."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corpusmill import build
from corpusmill.chat.tokens import Tokens
from corpusmill.cli import main
from corpusmill.encoders import load_encoder
from corpusmill.errors import SettingsError
from corpusmill.estimate.dry_run import estimate
from support.building import (
    built,
    contents,
    documents,
    manifest_of,
    segments,
    settings_in,
    write_jsonl,
)
from support.chatting import build_talk, byte_tokenizer, conversations, failure, talk, write_records
from support.tokenizers import train_sentencepiece

PAIR = "u:q a:[r</S>]"
Q, R = talk("q", "r")["messages"]


def test_every_shape_is_found(tmp_path, chat):
    shapes = [
        talk("q", "r"),
        {"messages": [Q | {"content": [{"type": "text", "text": "q"}]}, R | {"name": None}]},
        {"messages": json.dumps([Q, R])},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]},
        {"conversation": [Q, R]},
        {"instruction": "q", "input": "", "output": "r"},
        {"prompt": "q", "completion": "r"},
        {"prompt": [Q], "completion": [R]},
        {"prompt": "q", "response": "r"},
        {"question": "q", "answer": "r"},
    ]
    others = [{"instruction": "q", "input": "i", "output": "r"}, {"question": "q", "answer": 4}]
    outcome, found = build_talk(tmp_path, shapes + others, chat)
    assert found == [*[PAIR] * len(shapes), "u:q\n\ni a:[r</S>]", "u:q a:[4</S>]"]
    assert outcome.trained_tokens == 2 * len(found)
    assert manifest_of(tmp_path / "out/talk_train.bin")["format_version"] == 2


def test_every_format_gives_the_same(tmp_path, chat):
    calls = [{"role": "assistant", "content": "", "tool_calls": [{key: "밀"}]} for key in "xy"]
    records, folder = [talk("q", "r"), {"messages": [Q, *calls]}], tmp_path / "in/talk"
    write_records(folder / "a.jsonl", records)
    (folder / "b.json").write_text(json.dumps(records, indent=2), "utf-8-sig")
    pq.write_table(table := pa.Table.from_pylist(records), folder / "c.parquet")
    with pa.ipc.new_stream(folder / "d.arrow", table.schema) as writer:
        writer.write(table)
    cells = (json.dumps(record["messages"]).replace('"', '""') for record in records)
    (folder / "e.csv").write_text("id,messages\r\n" + "".join(f'1,"{cell}"\r\n' for cell in cells))
    built(tmp_path, **chat)
    called = 'u:q a:[[{"x": "밀"}]</S>]a:[[{"y": "밀"}]</S>]'
    assert conversations(tmp_path / "out/talk_train.bin") == [PAIR, called] * 5


def test_fields_can_be_named(tmp_path, chat):
    (tmp_path / "in/talk").mkdir(parents=True)
    (tmp_path / "in/talk/a.csv").write_text("Q,A,context\nq,r,\nq,r,c\nq,,c\n")
    outcome = built(tmp_path, **chat, chat_field=["user=Q", "assistant=A", "system=context"], chat_system="d")
    assert conversations(tmp_path / "out/talk_train.bin") == [f"s:d {PAIR}", f"s:c {PAIR}"]
    assert outcome.dropped == {"malformed": 1}


def test_bad_conversations_are_dropped_counted_and_located(tmp_path, chat):
    bad = [
        ("malformed", {"messages": [Q, R | {"role": "narrator"}]}),
        ("malformed", {"messages": [Q, {"role": "assistant"}]}),
        ("malformed", {"messages": [Q | {"content": [{"type": "image"}]}, R]}),
        ("malformed", {"messages": [Q, "r"]}),
        ("malformed", '{"messages": [{"role"'),
        ("malformed", 7),
        ("no_answer", talk("q")),
        ("no_answer", talk("q", " ")),
        ("no_answer", talk()),
        ("template", talk("refuse", "r")),
    ]
    records = [talk("q", "r"), *(record for _, record in bad), talk("q", "\ud83d")]
    outcome, found = build_talk(tmp_path, records, chat, max_malformed=1)
    assert found == [PAIR, "u:q a:[\ufffd</S>]"]
    assert (outcome.dropped, outcome.repaired) == ({"malformed": 6, "no_answer": 3, "template": 1}, 1)
    listed = pq.read_table(tmp_path / "out/talk.dropped.parquet").to_pylist()
    assert [(row["row"], row["reason"]) for row in listed] == [(n + 1, why) for n, (why, _) in enumerate(bad)]
    assert (
        "conversations dropped as template: 1, first at a.jsonl line 11 (not that word)." in outcome.warnings
    )


@pytest.mark.parametrize(
    ("record", "options", "words"),
    [
        (talk("q", "r"), {"chat": False}, ["pass --chat", "--text-column"]),
        ({"instruction": "q", "output": "r"}, {"chat": False}, ["pass --chat"]),
        ({"prompt": "q", "chosen": "r", "rejected": "s"}, {}, ["preference pairs"]),
        ({"Q": "q", "A": "r"}, {}, ["'Q', 'A'", "--chat-field"]),
        ({"Q": "q", "A": "r"}, {"chat_field": ["user=Q", "assistant=B"]}, ["no field 'B'"]),
        (talk("refuse", "r"), {}, ["not that word", "--chat-template"]),
    ],
)
def test_a_source_that_cannot_be_read_fails_with_a_way_out(tmp_path, chat, record, options, words):
    error = failure(tmp_path, [record] * 2, chat, **options)
    assert [word for word in words if word not in error] == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tokenizer": "binaryllm"}, "has no chat template. Pass --chat-template"),
        ({"chat_template": "absent.jinja"}, "absent.jinja: the template cannot be read"),
        ({"export": "megatron"}, "cannot carry a loss mask"),
        ({"chat": False, "train_on": "last"}, "--train-on has no effect on text"),
        ({"chat_field": "user=Q"}, "both user and assistant"),
    ],
)
def test_settings_that_cannot_work_stop_the_run(tmp_path, chat, options, words):
    with pytest.raises((SettingsError, ValueError), match=words):
        failure(tmp_path, [talk("q", "r")], chat, **options)


@pytest.mark.parametrize(
    "limit", [{"max_doc_tokens": 16}, {"pack": "best-fit", "seq_len": 16, "shuffle": True}]
)
def test_a_long_conversation_loses_its_last_turns(tmp_path, chat, limit):
    records = [talk(*"qrqrqr"), talk(*"qrq"), talk(*"qr", "long" * 9), talk("q", "long" * 9), talk(*"qrqr")]
    outcome, found = build_talk(tmp_path, records, chat, **limit)
    assert sorted(found) == sorted([PAIR * 2, PAIR + "u:q ", PAIR, PAIR * 2])
    assert (outcome.truncated, outcome.dropped, outcome.documents_cut) == (2, {"too_long": 1}, 0)
    assert manifest_of(tmp_path / "out/talk_train.bin")["counts"]["truncated_tokens"] == 8 + 39
    assert len(build_talk(tmp_path, records, chat)[1]) == 5  # The shortened parts are not reused.


@pytest.mark.parametrize("layout", [{}, {"shuffle": True}, {"pack": "blocks", "seq_len": 50}])
def test_the_output_does_not_depend_on_chunks(tmp_path, chat, layout):
    records, outputs = [talk(f"q{n % 40}", f"r{n}") for n in range(200)], []
    for folder, more in ((tmp_path / "a", {}), (tmp_path / "b", {"chunk_mb": 0.002, "workers": 2})):
        _, train = build_talk(folder, records, chat, val_fraction=0.3, bos=True, **layout, **more)
        val = conversations(folder / "out/talk_val.bin")
        assert sorted(train + val) == sorted(f"u:q{n % 40} a:[r{n}</S>]" for n in range(200))
        assert val
        assert not {text.split()[0] for text in train} & {text.split()[0] for text in val}
        outputs.append((contents(folder / "out"), train, val))
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("limit", [None, 700])
def test_a_long_conversation_takes_little_work_to_shorten_and_to_show(tmp_path, chat, monkeypatch, limit):
    """The work is counted in the tokens that are encoded and decoded."""
    kind, work = type(load_encoder(chat["tokenizer"])), []
    encode, decode = Tokens.encode, kind.decode
    monkeypatch.setattr(Tokens, "encode", lambda *a: work.append(len((found := encode(*a)).ids)) or found)
    monkeypatch.setattr(kind, "decode", lambda self, ids: work.append(len(ids)) or decode(self, ids))
    _, found = build_talk(tmp_path, [talk(*"qr" * 300)], chat, max_doc_tokens=limit)
    assert found == [PAIR * (limit // 8 if limit else 300)]
    assert 2400 < sum(work) < 20 * 2400


def test_shortening_allows_for_reasoning_that_only_the_last_answer_keeps(tmp_path, chat):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.reasoning_content if loop.last }}{{ m.content }}</s>{% endfor %}"
    )
    messages = [m for n in range(12) for m in (Q, R | {"reasoning_content": "!" * (1 if n == 7 else 99)})]
    options = {"chat_template": tmp_path / "t.jinja", "max_doc_tokens": 41}
    assert build_talk(tmp_path, [{"messages": messages}], chat, **options)[1] == [
        "q</S>[r</S>]" * 7 + "q</S>[!r</S>]"
    ]


def test_only_conversations_that_are_the_same_are_duplicates(tmp_path, chat):
    rules = " ".join(f"Rule {n}: keep behind rail {n}." for n in range(40))
    distinct = [
        *(talk(f"What is 8 {sign} 4?", "A number.", system=rules) for sign in "+-*/"),
        talk("What is 8 + 4?", "A number!", system=rules),
        talk("a\nb", "c"),
        talk("a", "b\nc"),
        talk("b", "c", system="a"),
        *(talk("a", "b\nc") | {"tools": [{"name": name}]} for name in "fg"),
    ]
    same = {"conversations": [{"from": "human", "value": "a", "sent": 1}, {"from": "gpt", "value": "b\nc"}]}
    records, options = [*distinct, same, talk(" A", "B  c")], chat | {"chat_check": False}
    assert build_talk(tmp_path, records, options, dedup=True)[0].dropped == {"duplicate": 1}
    outcome, _ = build_talk(tmp_path, records, options, near_dedup=True)
    assert outcome.dropped == {"duplicate": 1, "near_duplicate": 1}
    assert [row["row"] for row in segments(tmp_path / "out/talk_train.bin")] == list(range(len(distinct)))


def test_a_changed_template_is_noticed_and_parts_are_reused(tmp_path, chat):
    options = chat | {"chat_template": tmp_path / "t.jinja"}
    for end in "!?":
        options["chat_template"].write_text("{% for m in messages %}{{ m.content }}" + end + "{% endfor %}")
        assert build_talk(tmp_path, [talk("q", "r")], options)[1] == [f"q{end}[r{end}]"]
    assert built(tmp_path, **options).status == "cached"
    assert built(tmp_path, **options, shuffle=True).chunks_reused == 1
    assert conversations(tmp_path / "out/talk_train.bin") == ["q?[r?]"]


def test_filters_see_the_messages_joined(tmp_path, chat):
    item = "How many sacks of barley does the old mill by the river grind between sunrise and noon?"
    write_jsonl(tmp_path / "benchmark.jsonl", [item])
    records = [
        talk("q", "r"),
        {"question": "q", "answer": "r"},
        talk(item, "r"),
        talk("q", "s"),
        talk("q", "t"),
    ]
    records = [record | {"score": 5 - n} for n, record in enumerate([*records, talk("q", "u")])]
    records += ['{"score": 0, "messages": [{"role', {"score": 0}]
    where = "score > 0 and text != 'q' || chr(10) || 't'"
    outcome, found = build_talk(
        tmp_path,
        records,
        chat,
        near_dedup=True,
        decontaminate=tmp_path / "benchmark.jsonl",
        where=where,
        max_malformed=1,
    )
    assert found == [PAIR, "u:q a:[s</S>]"]
    assert outcome.dropped == {"contaminated": 1, "duplicate": 1, "malformed": 2, "where": 2}


def test_text_beside_conversations_stays_as_it_was(tmp_path, chat):
    write_records(tmp_path / "in/talk/a.jsonl", [talk("q", "r")])
    write_jsonl(tmp_path / "in/text/a.jsonl", ["ab"])
    options = chat | {"chat": False, "sources": {"talk": {"chat": True}}, "bos": True, "export": "olmo"}
    expected = [source.tokens for source in estimate(settings_in(tmp_path, **options)).sources]
    summary, out = build(settings_in(tmp_path, **options)), tmp_path / "out"
    assert expected == [source.train_tokens for source in summary.sources] == [8, 4]
    assert conversations(out / "talk_train.bin") == [PAIR]
    assert documents(out / "text_train.bin") == [[256, 97, 98, 257]]
    assert manifest_of(out / "text_train.bin")["format_version"] == 1
    assert [path.name for path in out.glob("*.mask")] == ["talk_train.mask"]
    assert np.fromfile(out / "olmo/talk_train.mask", np.bool_).tolist() == [False] * 6 + [True] * 2
    assert summary.trainer_lines[-1].endswith(f"label_mask_paths {out}/olmo/talk_train.mask")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(np.zeros_like, "have no trained token"), (lambda mask: np.roll(mask, -3), "lack the answer")],
)
def test_validation_catches_a_wrong_mask(tmp_path, chat, monkeypatch, spoil, words):
    encode = Tokens.encode
    monkeypatch.setattr(Tokens, "encode", lambda *a: (found := encode(*a))._replace(mask=spoil(found.mask)))
    assert words in failure(tmp_path, [talk("q", "r")], chat)
    assert not (tmp_path / "out/talk_train.bin").exists()


def test_the_run_show_and_the_report_mark_what_is_trained_on(tmp_path, capsys):
    write_records(tmp_path / "in/talk/a.jsonl", [talk("q</s>", "<b>r")])
    tokenizer, out = byte_tokenizer(tmp_path / "tokenizer"), tmp_path / "out"
    flags = ["--tokenizer", tokenizer, "--output", out, "--no-prefect", "--val-fraction", 0, "--chat"]
    flags += ["--pack", "stream"]
    assert main(["run", *map(str, [tmp_path / "in", *flags, "--chat-template", "chatml"])]) == 0
    said = capsys.readouterr().err
    for words in (
        "⟪<b>r<|im_end|>⟫",
        "stay text: 1.",
        "<|im_end|> (id 259), which is not",
        "--pack best-fit",
    ):
        assert words in said
    assert "<mark>&lt;b&gt;r&lt;|im_end|&gt;</mark>" in (out / "report.html").read_text()
    assert main(["show", str(out / "talk_train.bin")]) == 0
    assert "assistant\n⟪<b>r<|im_end|>⟫\n" in capsys.readouterr().out
    assert (
        main(
            [
                "show",
                str(out / "talk_train.bin"),
                "--token",
                str(segments(out / "talk_train.bin")[0]["length"] - 2),
            ]
        )
        == 0
    )
    assert "(id 259, trained on)" in capsys.readouterr().out


def test_split_markers_and_unknown_tokens_are_warned_of(tmp_path):
    write_records(tmp_path / "in/talk/a.jsonl", [talk("a", "q")])
    (tmp_path / "t.model").write_bytes(train_sentencepiece(byte_fallback=False))
    warnings = " ".join(
        built(
            tmp_path, tokenizer=tmp_path / "t.model", chat=True, chat_template="chatml", seq_len=512
        ).warnings
    )
    assert "not single tokens of this tokenizer: <|im_start|> <|im_end|>" in warnings
    assert "trained tokens that are unknown" in warnings
