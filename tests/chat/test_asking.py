"""A run stops where it would lose or mistrain something, and the advice of its error leads to the right result."""

import json
import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corpusmill import build
from support.building import built, settings_in
from support.chatting import build_talk, conversations, failure, say, talk

PAIR = "u:q a:[r</S>]"
Q, R = talk("q", "r")["messages"]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
COMPLETE = "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{{ m.tool_calls }}</s>{% endfor %}"


def write_table(folder, records, suffix):
    path, table = folder / f"in/talk/a.{suffix}", pa.Table.from_pylist(records)
    path.parent.mkdir(parents=True)
    if suffix == "parquet":
        pq.write_table(table, path)
    elif suffix == "csv":
        table.to_pandas().to_csv(path)
    else:
        path.write_text(json.dumps(records))


def error_of(folder, chat):
    return build(settings_in(folder, **chat)).sources[0].error


def fields_in(advice):
    return re.findall(r"--chat-field (\w+=[\w.]*\w)", advice)


def template(folder, source):
    (folder / "t.jinja").write_text(source)
    return {"chat_template": folder / "t.jinja"}


@pytest.mark.parametrize("suffix", ["json", "parquet", "csv"])
def test_text_beside_a_pair_is_joined_or_left_out(tmp_path, chat, suffix):
    row = {"id": "a", "system": "x", "instruction": "q", "input": "i", "output": "r"}
    write_table(tmp_path, [row | {"context": ""}, row | {"context": "c"}], suffix)
    error = error_of(tmp_path, chat)
    assert re.match(rf"talk: a.{suffix} \w+ \d: the text in 'context' would be lost.* 1 of 2", error)
    for advice, added in zip(error.split("To leave it out"), ("\n\nc", ""), strict=True):
        built(tmp_path, **chat, chat_field=fields_in(advice))
        assert conversations(tmp_path / "out/talk_train.bin") == [
            f"s:x u:q\n\ni{more} a:[r</S>]" for more in ("", added)
        ]


@pytest.mark.parametrize("suffix", ["json", "parquet", "csv"])
def test_following_the_advice_hides_no_other_field(tmp_path, chat, suffix):
    row, story = {"question": "q", "answer": "r", "a": "", "b": "", "story": ""}, "It was a mill."
    write_table(tmp_path, [row | {"a": "q", "b": "y"}, row | {"story": story}], suffix)
    fields = []
    for _ in range(2):
        fields = fields_in(error_of(tmp_path, chat | {"chat_field": fields}).partition("To leave")[0])
    built(tmp_path, **chat, chat_field=fields)
    assert conversations(tmp_path / "out/talk_train.bin") == [
        f"u:q\n\n{more} a:[r</S>]" for more in ("q\n\ny", story)
    ]


def test_choices_are_joined_a_line_each(tmp_path, chat):
    write_table(tmp_path, [{"question": "q", "choices": {"text": ["x", "y"]}, "answer": "r"}], "parquet")
    built(tmp_path, **chat, chat_field=fields_in(error_of(tmp_path, chat).partition("To leave")[0]))
    assert conversations(tmp_path / "out/talk_train.bin") == ["u:q\n\nx\ny a:[r</S>]"]


def test_the_advice_keeps_the_fields_that_were_named(tmp_path, chat):
    records = [{"who": "x", "question": "q", "context": "c", "answer": "r"}]
    advice = failure(tmp_path, records, chat, chat_field="system=who").partition("To leave")[0]
    assert build_talk(tmp_path, records, chat, chat_field=fields_in(advice))[1] == ["s:x u:q\n\nc a:[r</S>]"]


def test_lists_within_lists_are_read_as_pandas_writes_them(tmp_path, chat):
    history = [["array(a, dtype=object)", "b's"], ["c", "d" * 80]]
    write_table(tmp_path, [{"instruction": "q", "output": "r", "history": history}], "csv")
    built(tmp_path, **chat)
    assert conversations(tmp_path / "out/talk_train.bin") == [
        "".join(f"u:{asked} a:[{answer}</S>]" for asked, answer in history) + PAIR
    ]


@pytest.mark.parametrize("kind", [bool, int])
@pytest.mark.parametrize("suffix", ["json", "parquet", "csv"])
def test_answers_that_are_labelled_bad_are_not_trained_on(tmp_path, chat, suffix, kind):
    records = [{"prompt": [Q], "completion": [say("assistant", s)], "label": kind(s == "r")} for s in "rs"]
    write_table(tmp_path, records, suffix)
    error = error_of(tmp_path, chat)
    (where,) = shlex.split(re.search("--where (.*) to keep", error)[1])
    built(tmp_path, **chat, where=where)
    assert conversations(tmp_path / "out/talk_train.bin") == [PAIR]
    built(tmp_path, **chat, chat_field=fields_in(error))
    assert conversations(tmp_path / "out/talk_train.bin") == [PAIR, "u:q a:[s</S>]"]


@pytest.mark.parametrize(
    "record",
    [{"prompt": "q", "chosen": "r", "rejected": "s"}, {"prompt": [Q], "chosen": [R], "rejected": [R]}],
)
def test_one_side_of_a_preference_pair_follows_its_prompt(tmp_path, chat, record):
    write_table(tmp_path, [record], "parquet")
    built(tmp_path, **chat, chat_field=fields_in(error_of(tmp_path, chat)))
    assert conversations(tmp_path / "out/talk_train.bin") == [PAIR]


def test_no_flag_is_advised_for_transcripts(tmp_path, chat):
    assert "--" not in failure(tmp_path, [{"chosen": "Human: q", "rejected": "Human: q"}] * 2, chat)


@pytest.mark.parametrize("content", [[Q, R], [[Q, R]]])
def test_a_file_that_is_a_list_of_messages_is_one_conversation(tmp_path, chat, content):
    (tmp_path / "in/talk").mkdir(parents=True)
    (tmp_path / "in/talk/a.json").write_text(json.dumps(content, indent=1))
    built(tmp_path, **chat)
    assert conversations(tmp_path / "out/talk_train.bin") == [PAIR]


@pytest.mark.parametrize(
    ("records", "options", "advice", "remedy", "expected"),
    [
        (
            [{"Q": "q", "A": "r"}] * 2,
            {},
            "--chat-field user=",
            {"chat_field": ["user=Q", "assistant=A"]},
            [PAIR] * 2,
        ),
        ([{"data": [talk(*"qr")]}], {}, "--records", {"records": "data"}, [PAIR]),
        ([talk(*"qr")], {"max_doc_tokens": 5}, "--max-doc-tokens", {"max_doc_tokens": 8}, [PAIR]),
        ([talk(*"qr")], {"pack": None, "seq_len": 5}, "--seq-len", {"seq_len": 8}, [PAIR]),
        (
            [talk(*"qr") | {"tools": TOOLS}],
            {},
            "--chat-field ignore=tools",
            {"chat_field": "ignore=tools"},
            [PAIR],
        ),
        (
            [talk(*"qr"), *[[Q, say("narrator", "r")]] * 2],
            {},
            "line 2: the role 'narrator' is none of system, user, assistant and tool. Mend them, or raise "
            "--max-malformed",
            {"max_malformed": 1},
            [PAIR],
        ),
        ([talk(*"qr"), *[talk("refuse", "r")] * 2], {}, "--max-malformed", {"max_malformed": 1}, [PAIR]),
        (
            [talk("refuse", "r")],
            {},
            "line 1: not that word. Mend them, or pass another --chat-template.",
            {"chat_template": "plain"},
            ["User: refuse Assistant:[ r</S>]"],
        ),
    ],
)
def test_the_advice_is_followed(tmp_path, chat, records, options, advice, remedy, expected):
    assert advice in failure(tmp_path, records, chat, **options)
    assert build_talk(tmp_path, records, chat, **options | remedy)[1] == expected


def test_no_flag_is_advised_where_every_record_is_malformed(tmp_path, chat):
    assert "--" not in failure(tmp_path, [[Q, say("narrator", "r")]] * 3, chat)


def turns(body, among="messages"):
    return "{% for m in " + among + " %}" + body + "{% endfor %}"


PLAIN = turns("{{ m.content }}</s>")


@pytest.mark.parametrize(
    ("source", "messages", "words"),
    [
        (
            turns("{{ m.content }}</s>", "messages if m.role != 'system'"),
            [say("system", "s"), Q, R],
            "the system message",
        ),
        (
            turns("{{ m.content[:9] }}</s>"),
            [say("user", "A longer question"), R],
            "the user message (message 1)",
        ),
        (
            turns("{{ m.content }}</s>", "messages if m.role != 'tool'"),
            [Q, say("tool", "3"), R],
            "the tool message",
        ),
        (PLAIN, [Q, R | {"thinking": "So."}], "the last answer's reasoning"),
        (
            turns("{{ m.content.split('</think>')[-1] }}</s>"),
            [Q, say("assistant", "<think>So.</think>r")],
            "reasoning",
        ),
        (PLAIN, [Q, R | {"tool_calls": [CALL]}], "a tool call"),
        (
            turns("{{ m.content }}{{ (m.tool_calls or [])[:1] }}</s>"),
            [Q, R | {"tool_calls": [CALL] * 2}],
            "a tool call",
        ),
        (
            turns("{{ m.tool_calls or m.content }}</s>"),
            [Q, R | {"tool_calls": [CALL]}],
            "the words beside a tool call",
        ),
        (turns("{{ m.content }}\n"), [Q, R], "no trained stop token"),
        (
            turns(
                "{% if m.role == 'user' %}{{ m.content }}{% else %}"
                "{% generation %}{{ m.content }}{% endgeneration %}</s>{% endif %}"
            ),
            [Q, R],
            "no trained stop token",
        ),
    ],
)
def test_a_template_that_loses_something_stops_the_run(tmp_path, chat, source, messages, words):
    records, options = [{"messages": messages}], template(tmp_path, source)
    error = failure(tmp_path, records, chat, **options)
    assert [
        word for word in ("a.jsonl line 1", words, "--chat-template", "--no-chat-check") if word not in error
    ] == []
    (lossy,) = build_talk(tmp_path, records, chat, **options, chat_check=False)[1]
    (whole,) = build_talk(tmp_path, records, chat, **template(tmp_path, COMPLETE))[1]
    assert [message for message in messages if message["content"] not in whole] == []
    assert whole.endswith("</S>]")
    assert whole != lossy


def test_tools_that_the_system_message_spells_out_are_not_lost(tmp_path, chat):
    record = talk(*"qr", system='Call {"name": "f"}.') | {"tools": TOOLS}
    assert build_talk(tmp_path, [record], chat)[1] == ['s:Call {"name": "f"}. ' + PAIR]
    assert "leaves out the tools" in failure(
        tmp_path, [talk(*"qr", system="Be brief.") | {"tools": TOOLS}], chat
    )


@pytest.mark.parametrize("suffix", ["json", "parquet", "csv"])
def test_a_record_has_its_own_template_variables(tmp_path, chat, suffix):
    header = "a:{{ '' if think else 'quick:' }}"
    body = "{% if m.role == 'user' %}{{ m.content }} {% else %}" + header + "{{ m.content }}</s>{% endif %}"
    source = "{{ rules }}" + turns(body) + "{% if add_generation_prompt %}" + header + "{% endif %}"
    own = [{"think": False, "rules": ""}, {"think": True, "rules": "No </s>. "}, {"think": None, "rules": ""}]
    write_table(tmp_path, [talk(*"qr") | {"chat_template_kwargs": each} for each in own], suffix)
    built(tmp_path, **chat, **template(tmp_path, source), chat_arg={"think": True}, dedup=True)
    assert conversations(tmp_path / "out/talk_train.bin") == [
        "q a:quick:[r</S>]",
        "No </s>. q a:[r</S>]",
        "q a:[r</S>]",
    ]
    error = error_of(tmp_path, chat)
    assert "leaves out the text of chat_template_kwargs" in error
    built(tmp_path, **chat, chat_field=fields_in(error))
    assert conversations(tmp_path / "out/talk_train.bin") == [PAIR] * 3


def test_rewriting_and_dropping_earlier_reasoning_are_no_loss(tmp_path, chat):
    source = turns(
        "{{ m.reasoning_content if loop.last }}"
        "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content | tojson | upper }}</s>"
    )
    messages = [
        say("user", "a\nb"),
        say("assistant", "<think>x</think>r", reasoning="y"),
        Q,
        R | {"reasoning": "z"},
    ]
    _, found = build_talk(tmp_path, [{"messages": messages}], chat, **template(tmp_path, source))
    assert found == ['"A\\NB"</S>[r</S>]"Q"</S>[zr</S>]']


def test_a_template_whose_answers_cannot_be_found_is_tagged_or_replaced(tmp_path, chat):
    source = turns("{{ m[0].content }}⟪{{ m[1].content }}</s>⟫", "messages | batch(2)")
    records, bare = [talk(*"qr")], source.replace("⟪", "").replace("⟫", "")
    assert re.search(
        "generation.*chatml or plain", failure(tmp_path, records, chat, **template(tmp_path, bare))
    )
    tagged = source.replace("⟪", "{% generation %}").replace("⟫", "{% endgeneration %}")
    assert build_talk(tmp_path, records, chat, **template(tmp_path, tagged))[1] == ["q[r</S>]"]
    assert "assistant\n[r<|IM_END|>]" in build_talk(tmp_path, records, chat, chat_template="chatml")[1][0]


def test_an_untrained_answer_is_never_trained_for_want_of_a_loop(tmp_path, chat):
    source = turns(
        "{{ m }}{% if loop.index is even %}{% generation %}{{ m }}</s>{% endgeneration %}{% endif %}",
        "messages | map(attribute='content')",
    )
    records = [{"messages": [Q, R | {"weight": 0}, Q, R]}]
    assert "none can be left untrained" in failure(tmp_path, records, chat, **template(tmp_path, source))
