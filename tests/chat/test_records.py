"""Any record becomes OpenAI's messages, or says why it cannot."""

import pytest

from corpusmill.chat.messages import Ambiguous, Malformed
from corpusmill.chat.shapes import Shapes
from support.chatting import say

Q, R, S, T = say("user", "q"), say("assistant", "r"), say("user", "s"), say("assistant", "t")
SYSTEM, MASKED, THOUGHT = say("system", "x"), R | {"weight": 0}, R | {"reasoning_content": "So it must be."}
FUNCTION = {"name": "f", "arguments": {"a": 1}}
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": FUNCTION}]}
PAIR = {"question": "Who grinds?", "answer": "B"}


def read(record, fields=""):
    return Shapes(fields.split()).conversation(record)


def shared(*turns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns]}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"system": "x", "messages": [Q, R]}, [SYSTEM, Q, R]),
        ({"system": "x", "messages": [SYSTEM, Q, R]}, [SYSTEM, Q, R]),
        ({"system": "w", "messages": [SYSTEM, Q, R]}, [say("system", "w\n\nx"), Q, R]),
        ({"system_prompt": "x", "question": "q", "response": "", "answer": "r"}, [SYSTEM, Q, R]),
        ({"system": "x", "history": [["q", "r"]], "instruction": "s", "output": "t"}, [SYSTEM, Q, R, S, T]),
        ({"history": [Q, R], "prompt": "s", "response": "t"}, [Q, R, S, T]),
        ({"prompt": "q", "response": "r", "reasoning": "So it must be."}, [Q, THOUGHT]),
        ({"messages": [Q, R], "reasoning_content": "So it must be."}, [Q, THOUGHT]),
        ({"messages": [Q, R], "reasoning": "off", "context": "A long passage lies here."}, [Q, R]),
        (
            [Q, say("assistant", [{"type": "thinking", "thinking": "So it must be."}, {"text": "r"}])],
            [Q, THOUGHT],
        ),
        ([Q, R | {"weight": 0}, S, T | {"weight": 1}], [Q, MASKED, S, T]),
        ([Q | {"loss": False}, R | {"loss": False}, S, T | {"loss": True}], [Q, MASKED, S, T]),
        ({"prompt": [Q, R, S], "completion": [T]}, [Q, MASKED, S, T]),
        ({"prompt": str([Q, R, S]), "completion": "t", "label": True}, [Q, MASKED, S, T]),
        ({"question": "q", "answer": "r", "label": 0}, [Q, R]),
        ([Q, CALL | {"content": None}], [Q, CALL]),
        (
            [Q, say("assistant", None, function_call=FUNCTION), say("function", "3")],
            [Q, CALL, say("tool", "3")],
        ),
        ([Q, R | {"tool_calls": []}], [Q, R]),
        (
            shared(
                ("Human", "q"),
                ("function_call", '{"name": "f", "arguments": {"a": 1}}'),
                ("observation", "3"),
            ),
            [Q, CALL, say("tool", "3")],
        ),
        (shared(("USER", "q"), ("Model", "r"), ("human", "s"), ("chatgpt", "t")), [Q, R, S, T]),
        ([say("user", [{"type": "text", "value": "q"}]), {"role": "model", "parts": ["r"]}], [Q, R]),
        (shared(("human", "q"), ("bing", "r"), ("human", "s"), ("bard", "t")), [Q, R, S, T]),
        ([Q, CALL, say("environment", "3")], [Q, CALL, say("tool", "3")]),
        ([Q, R | {"step_loss_mask": 0}, S, T | {"loss_mask": 1}], [Q, MASKED, S, T]),
        ([Q, R | {"masked": True}], [Q, MASKED | {"masked": True}]),
        ([Q | {"children": ["m2"]}, R], [Q | {"children": ["m2"]}, R]),
        ([Q, say("model", [{"text": "So it must be.", "thought": True}, {"text": "r"}])], [Q, THOUGHT]),
        (
            [Q, R | {"reasoning_content": "", "thinking": "So it must be."}],
            [Q, THOUGHT | {"thinking": "So it must be."}],
        ),
        ({"system_message": "x", "messages": [Q, R], "functions": "def f(): pass"}, [SYSTEM, Q, R]),
        ({"system_instruction": {"parts": [{"text": "x"}]}, "messages": [Q, R]}, [SYSTEM, Q, R]),
        ({"prompt": "q", "response": "r", "thinking": "True", "history": "[none]"}, [Q, R]),
        ({"prompt": "q", "completion": "False", "label": False}, [Q, say("assistant", "False")]),
        ({"prompt": "q", "completion": str([R])}, [Q, R]),
        ({"conversations": ["q", "r", "s", "t"]}, [Q, R, S, T]),
        ({"conversation": [{"input": "q", "output": "r"}, {"input": "s", "output": "t"}]}, [Q, R, S, T]),
        ({"messages": f"[{Q}\n {R}]"}, [Q, R]),  # As NumPy prints it.
        ({"messages": str([Q, CALL]).replace("'a': 1", "'a': 1, 'b': None")}, [Q, CALL]),
        ({"messages": "['q' \"r\"\n 's' 't']"}, [Q, R, S, T]),
    ],
)
def test_a_record_gives_all_of_its_messages(record, expected):
    assert read(record).messages == expected


@pytest.mark.parametrize(
    ("record", "fields", "expected"),
    [
        ({"t": [{"a": "q", "b": "r"}, {"a": "s", "b": "t"}]}, "user=t.a assistant=t.b", [Q, R, S, T]),
        ({"a": ["q", "s"], "b": ["r", "t"], "system": "x"}, "user=a assistant=b", [SYSTEM, Q, R, S, T]),
        (
            {"p": "p", "a": ["q", "s"], "b": ["r", "t"]},
            "user=p user=a assistant=b",
            [say("user", "p\n\nq"), R, S, T],
        ),
        (
            {"q1": "q", "q2": "s", "a1": "r", "a2": "t"},
            "user=q1 user=q2 assistant=a1 assistant=a2",
            [Q, R, S, T],
        ),
        ({"q1": "q", "a1": "r"}, "user=q1 user=q2 assistant=a1 assistant=a2", [Q, R]),
        ({"a": "q", "b": "r", "c": "s", "d": "t"}, "user=a assistant=b user=c assistant=d", [Q, R, S, T]),
        ({"a": "q", "b": "s", "c": "r"}, "user=a user=b assistant=c", [say("user", "q\n\ns"), R]),
        ({"prompt": [Q, R, S], "chosen": [T]}, "messages=chosen", [Q, MASKED, S, T]),
        ({"prompt": [Q, R, S], "chosen": [Q, R, S, T]}, "messages=chosen", [Q, MASKED, S, T]),
        ({"prompt": "q", "chosen": [SYSTEM, Q, R]}, "messages=chosen", [SYSTEM, Q, R]),
        ({"system": "x", "question": "q", "chosen": "r"}, "messages=chosen", [SYSTEM, Q, R]),
        ({"conversations": [Q], "rejected": R}, "messages=rejected", [Q, R]),
        ({"chosen": [Q, R]}, "messages=chosen", [Q, R]),
        ({"prompt": "User: q", "chosen": str([Q, R])}, "messages=chosen", [Q, R]),
        (
            {"q": "q", "r1_plan": "r", "r1_reply": "t"},
            "user=q assistant=r1_plan assistant=r1_reply",
            [Q, say("assistant", "r\n\nt")],
        ),
        ({"system": "x", "messages": [Q, R], "label": False}, "ignore=system ignore=label", [Q, R]),
    ],
)
def test_named_fields_give_turns_in_order(record, fields, expected):
    assert read(record, fields).messages == expected


@pytest.mark.parametrize("fields", ["", "user=instruction assistant=output"])
@pytest.mark.parametrize(
    "answer",
    [
        '[{"from": "Oslo", "to": "Rome"}]',
        '[{"role": "manager", "name": "Ann"}]',
        '[{"role": "user", "id": 7}]',
        '[{"content": "A post"}]',
        '[{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]',
    ],
)
def test_an_answer_that_is_json_stays_an_answer(answer, fields):
    found = read({"instruction": "Write JSON.", "output": answer}, fields)
    assert found.messages == [say("user", "Write JSON."), say("assistant", answer)]


@pytest.mark.parametrize(
    "beside",
    [
        {"id": "a b c d e", "source": "Written by a large model", "tags": ["a", "b", "c", "d"], "score": 3},
        {"text": "Below is a task. Who grinds? The answer follows: B", "context": ""},
        {"meta": {"note": "This is not for the model."}, "num_choices": 4, "style": "very formal"},
        {"context": "Who grinds?"},
        {"input_len": 5, "instruction_quality": "good", "context_size": 300, "input_format": "text"},
        {"original_question": "Who is it that grinds?", "rejected": "It is not known who."},
        {"most_similar_instructions": {"Who is it that grinds?": 0.3}, "skills": "[]"},
    ],
)
@pytest.mark.parametrize("fields", ["", "user=question assistant=answer"])
def test_ids_tags_and_repetitions_need_no_answer(beside, fields):
    assert read(PAIR | beside, fields).text == "Who grinds?\nB"


@pytest.mark.parametrize(
    ("record", "fields", "words"),
    [
        (PAIR | {"context": "Plan B"}, "", "'context' would be lost"),
        (PAIR | {"choices": [1, 2]}, "", "'choices' would be lost"),
        (PAIR | {"choices": {"text": ["x", "y"], "label": ["A", "C"]}}, "", "in 'choices.text' would"),
        (PAIR | {"A": "x", "option_b": "y"}, "", "'A', 'option_b'"),
        (PAIR | {"a": "x", "b": "Who", "c": "y"}, "", "user=a --chat-field user=b --chat-field user=c"),
        (PAIR | {"ans0": 1, "mc_answer1": "y", "answer_c": "z"}, "", "'ans0', 'mc_answer1', 'answer_c'"),
        (PAIR | {"opciones": ["x", "y"]}, "", "'opciones'"),
        (PAIR | {"opciones": "['x' 'y']"}, "", "'opciones'"),
        (
            PAIR | {"source": "The miller ground the grain all night long, and slept all the next day."},
            "",
            "'source'",
        ),
        (PAIR | {"story": "B ground the grain all night."}, "user=question assistant=answer", "'story'"),
        ({"prompt": "q", "chosen": "r", "story": "B ground the grain."}, "messages=chosen", "ignore=story"),
        (PAIR | {"story": "B ground the grain all night."}, "", "'story'"),
        (PAIR | {"背景": "磨坊主整夜都在磨面粉。"}, "", "'背景'"),
        (PAIR | {"hint": "Flour."}, "user=question assistant=answer", "'hint'"),
        (PAIR | {"history": "He has ground grain for years."}, "", "user=history"),
        ({"prompt": [Q], "completion": [R], "context": "c"}, "", "Move it into the messages"),
        ({"prompt": "q", "chosen": "r", "context": "c"}, "messages=chosen", "ignore=context"),
        ({"prompt": "q", "completion": "r", "label": 0}, "", "--where 'label > 0'"),
        ({"messages": [Q, R], "kto_tag": False}, "", "--where kto_tag"),
        ({"messages": [Q, R], "kto_tag": 0}, "", "--where 'kto_tag > 0'"),
        (
            {"text": "q", "replies": [{"text": "r"}, {"text": "t"}]},
            "user=text assistant=replies.text",
            "rival",
        ),
        ({"q": "q", "a1": "r", "a2": "t"}, "user=q assistant=a1 assistant=a2", "rival"),
        ([Q | {"replies": [R, T]}], "", "rival"),
        ([Q, R | {"parent_id": 1}, T | {"parent_id": 1}], "", "rival"),
        ({"a": ["q", "s", "u"], "b": ["r", "t"]}, "user=a assistant=b", "cannot be paired"),
    ],
)
def test_a_record_that_would_lose_something_asks(record, fields, words):
    with pytest.raises(Ambiguous, match=words):
        read(record, fields)


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ([Q, say("narrator", "r")], "the role 'narrator'"),
        ([Q, say("assistant", None)], "the assistant has no content"),
        ([say("user", [{"type": "image_url", "value": "a.png"}])], "image_url.* is not text"),
        ([Q, "r"], "'r' in its list is no message"),
        ({"messages": "Hello"}, "not JSON: 'Hello'"),
        ({"messages": [Q, R], "tools": "a ladder"}, "'tools' is text"),
        (shared(("function_call", "{}")), "has no name"),
        ({"question": "q", "answer": None}, "among 'question'"),
    ],
)
def test_a_malformed_record_says_why(record, words):
    with pytest.raises(Malformed, match=words):
        read(record)
