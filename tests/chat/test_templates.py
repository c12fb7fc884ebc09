"""Ids and masks, with transformers as the judge."""

import json
import random
import re

import numpy as np
import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from corpusmill.encoders import load_encoder
from corpusmill.errors import DataError, SettingsError
from support.building import MODEL
from support.chatting import (
    MARKERS,
    STYLES,
    byte_tokenizer,
    encode_records,
    say,
    spelled,
    stock,
    tagged,
    talk,
)
from support.tokenizers import (
    added_token,
    hard_texts,
    hub_file,
    like_llama_2,
    metaspace,
    save_json,
    train_sentencepiece,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL3 = "HuggingFaceTB/SmolLM3-3B"
CALL = {"type": "function", "function": {"name": "weigh", "arguments": {"what": "밀 <flour>"}}}
WITH_TOOLS = {
    "tools": [{"name": "weigh", "description": "In kg & g"}],
    "messages": [
        {"role": "user", "content": "How heavy?"},
        {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "Weigh it."},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "3 kg", "reasoning_content": "So."},
    ],
}


def hard_records(count=150):
    """With no typed special token, where we differ from transformers on purpose."""
    rng = random.Random(1)
    texts = [t for t in hard_texts(600) if t.strip() and not any(s in t for s in ("s>", "<unk>", "<|", "\0"))]
    records = [
        talk(*rng.choices(texts, k=rng.choice([2, 2, 4, 5])), system=rng.choice([None, "Be brief."]))
        for _ in range(count)
    ]
    return [*records, talk("Say yes", "yes", "yes", "yes"), talk("a", "<think>hm</think>b", "c", "\n\nd")]


def judged(tokenizer, records, template):
    found = [
        tokenizer.apply_chat_template(
            record["messages"],
            record.get("tools"),
            chat_template=template,
            return_assistant_tokens_mask=True,
            **record.get("chat_template_kwargs", {}),
        )
        for record in records
    ]
    return [(each["input_ids"], each["assistant_masks"]) for each in found]


def with_template(folder, tokenizer, template, records, **options):
    (folder / "given.jinja").write_text(template)
    return encode_records(tokenizer, records, chat_template=folder / "given.jinja", **options)


@pytest.fixture(scope="module")
def smol():
    hub_file(SMOL)
    return hub_file(SMOL, "tokenizer_config.json").parent


@pytest.fixture(scope="module", params=["byte-level", "metaspace", "stripping"])
def family(request, tmp_path_factory):
    """A tokenizer's folder, and the judge. ChatML's markers are ordinary text to all but the first."""
    folder, roles = tmp_path_factory.mktemp("tokenizer"), {"bos_token": "<s>", "eos_token": "</s>"}
    if request.param == "byte-level":
        config = json.loads(hub_file(SMOL).read_text())
        markers = [*MARKERS, *roles.values()]
    else:
        config, markers = like_llama_2(train_sentencepiece()), MARKERS
        config["decoder"] = metaspace("first")
        if request.param == "metaspace":
            config |= {"normalizer": None, "pre_tokenizer": metaspace("first", split=False)}
    first, strips = len(config["model"]["vocab"]), request.param == "stripping"
    config["added_tokens"] += [
        added_token(token, first + at, special=True, lstrip=strips and at == 0, rstrip=strips and at == 1)
        for at, token in enumerate(markers)
    ]
    save_json(folder / "tokenizer_config.json", roles)
    file = save_json(folder / "tokenizer.json", config)
    return folder, PreTrainedTokenizerFast(tokenizer_file=str(file), **roles)


@pytest.mark.parametrize("kind", [PreTrainedTokenizerFast, AutoTokenizer])
def test_smollm2s_own_template(smol, kind, tmp_path):
    judge, records = kind.from_pretrained(smol), hard_records()
    if kind is AutoTokenizer:  # Its class leaves out the file's step that splits digits.
        judge.save_pretrained(smol := tmp_path)
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    answer = "{{'<|im_start|>assistant\n'}}{% generation %}{{message.content}}<|im_end|>{% endgeneration %}{{'\n'}}"
    assert turn in judge.chat_template
    either = "{% if message.role == 'assistant' %}" + answer + "{% else %}" + turn + "{% endif %}"
    found = encode_records(smol, records)
    assert [ids for ids, _ in found] == [
        judge.apply_chat_template(r["messages"])["input_ids"] for r in records
    ]
    assert found == judged(judge, records, judge.chat_template.replace(turn, either))


@pytest.mark.parametrize("style", STYLES)
def test_stock_templates_get_the_masks_of_tagged_ones(family, style, tmp_path):
    (folder, judge), records = family, hard_records() + [WITH_TOOLS] * (style == "qwen")
    assert with_template(tmp_path, folder, stock(style), records) == judged(judge, records, tagged(style))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("kind", [stock, tagged])
def test_an_answer_of_weight_zero_is_there_and_masked(tmp_path, style, kind):
    plain = talk(*"qrstuv")
    weighed = {"messages": [m | {"weight": int(m["content"] != "t")} for m in plain["messages"]]}
    whole, found = (
        spelled(*its)
        for its in with_template(tmp_path, byte_tokenizer(tmp_path), kind(style), [plain, weighed])
    )
    assert found == re.sub(r"\[( ?t<[^\]]*)\]", r"\1", whole) != whole


def test_smollm2_trains_only_the_answer_when_the_assistant_speaks_first(smol):
    ((ids, mask),) = encode_records(smol, [{"messages": talk("", "Hello.", "Hi", "Well?")["messages"][1:]}])
    assert load_encoder(smol).decode(np.compress(mask, ids)) == "Hello.<|im_end|>Well?<|im_end|>"


@pytest.mark.release
def test_smollm3s_own_template():
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        folder = hub_file(SMOL3, name).parent
    judge, records = AutoTokenizer.from_pretrained(folder), hard_records(30)
    records += [
        talk("a", "b", "c", "<think>\nSo.\n</think>\nd", system="Be brief. /no_think"),
        talk("How heavy?", '<tool_call>{"name": "weigh"}</tool_call>') | {"tools": WITH_TOOLS["tools"]},
    ]
    own = {"custom_instructions": "", "enable_thinking": False, "python_tools": [], "xml_tools": []}
    for more in (
        {},
        {"custom_instructions": "Be brief.", "enable_thinking": True},
        {"xml_tools": ['{"name": "f"}']},
    ):
        records.append(talk(*"abcd") | {"chat_template_kwargs": own | more})
    template = judge.chat_template.replace('strftime_now("%d %B %Y")', '"26 July 2024"')
    assert encode_records(folder, records) == judged(judge, records, template)


def calling(arguments, content=None):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [say("user", "q"), say("assistant", content, tool_calls=[call])]}


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("{{ given | tojson }}", ['{"밀": 1}'] * 2),
        ("{% for key, value in given.items() %}{{ key }}={{ value }}{% endfor %}", ["밀=1"] * 2),
        ("{{ '' + given }}", ['{"밀": 1}', '{"밀":1}']),
        ("{{ given if given is string else given | tojson }}", ['{"밀": 1}', '{"밀":1}']),
    ],
)
@pytest.mark.parametrize("content", ["{{ m.content }}", "{{ '' + m.content }}"])
def test_a_tool_call_comes_in_the_form_that_the_template_needs(tmp_path, use, content, expected):
    calls = "{% for call in m.tool_calls %}{% set given = call.function.arguments %}" + use + "{% endfor %}"
    template, records = (
        "{% for m in messages %}" + content + calls + "</s>{% endfor %}",
        [calling({"밀": 1}), calling('{"밀":1}')],
    )
    found = with_template(tmp_path, byte_tokenizer(tmp_path), template, records)
    assert [spelled(*each) for each in found] == [f"q</S>[{text}</S>]" for text in expected]


@pytest.mark.parametrize("read", ["reasoning_content", "thinking"])
def test_reasoning_has_the_aliases_that_transformers_gives_it(tmp_path, read):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}{{ m." + read + " }}{{ m.content }}</s>{% endgeneration %}{% endif %}{% endfor %}"
    )
    keys = ("reasoning_content", "thinking", "reasoning")
    records = [{"messages": [say("user", "q"), say("assistant", "r", **{key: "So."})]} for key in keys]
    found = with_template(tmp_path, byte_tokenizer(tmp_path), template, records)
    assert {spelled(*each) for each in found} == {"q[So.r</S>]"}
    assert found == judged(
        PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json")), records, template
    )


def test_the_token_that_would_follow_the_last_answer_is_added(tmp_path):
    """As in GLM, the next turn's marker ends an answer, and a tool's turn has another than the user's."""
    template = (
        "{% for m in messages %}{{ {'user': '<s>', 'tool': '</s>'}.get(m.role, '<|im_start|>') }}{{ m.content }}"
        "{{ m.tool_calls[0].function.name if m.tool_calls }}{% endfor %}"
    )
    folder, records = byte_tokenizer(tmp_path), [talk(*"qr"), talk(*"qrs"), calling({})]
    assert [spelled(*each) for each in with_template(tmp_path, folder, template, records)] == [
        "<S>q<|IM_START|>[r<S>]",
        "<S>q<|IM_START|>[r<S>]s",
        "<S>q<|IM_START|>[f</S>]",
    ]
    assert (
        spelled(*with_template(tmp_path, folder, template, records, train_on="all")[0])
        == "[<S>q<|IM_START|>r<S>]"
    )


@pytest.mark.parametrize("legacy", [False, True])
def test_a_model_file_adds_spaces_as_transformers_does(shared, tmp_path, legacy):
    (tmp_path / "tokenizer.model").write_bytes((shared / "tokenizers/mistral_v1.model").read_bytes())
    save_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", "legacy": legacy})
    records = [talk("Two and two?", "4", "And a mill?", "It grinds.")]
    expected = judged(AutoTokenizer.from_pretrained(tmp_path), records, tagged("mistral"))
    assert with_template(tmp_path, tmp_path, stock("mistral"), records) == expected


def test_plain_suits_a_base_model():
    encoder = load_encoder(MODEL)
    ((ids, mask),) = encode_records(
        MODEL, [talk("the rain", "the wind", system="walk")], chat_template="plain"
    )
    prompt, whole = (
        encoder.encode([f"System: walk User: the rain Assistant:{end}"])[0] for end in ("", " the wind")
    )
    assert ids == [*whole, encoder.info.eos_id]
    assert mask == [0] * len(prompt) + [1] * (len(ids) - len(prompt))


LOOP = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"


@pytest.mark.parametrize(
    ("template", "options", "expected"),
    [
        (LOOP + "</s>\n\n{% endfor %}", {}, "u:q</S>\n\na:[r</S>]\n\nu:s</S>\n\na:[t</S>]\n\n"),
        (LOOP + "</s>{% endfor %}", {"train_on": "last"}, "u:q</S>a:r</S>u:s</S>a:[t</S>]"),
        (LOOP + "</s>{% endfor %}", {"train_on": "all"}, "[u:q</S>a:r</S>u:s</S>a:t</S>]"),
        (LOOP + "</s>{% endfor %}", {"chat_system": "x"}, "s:x</S>u:q</S>a:[r</S>]u:s</S>a:[t</S>]"),
        (
            LOOP + "<|im_end|></s>\n{% endfor %}",
            {"train_on": "last"},
            "u:q{0}a:r{0}u:s{0}a:[t<|IM_END|></S>]\n".format("<|IM_END|></S>\n"),
        ),
        (
            "{% for m in messages %}{{ '<s>a</t>' if m.role == 'assistant' }}{{ m.content }}.{% endfor %}"
            "{{ '<s>a<t>' if add_generation_prompt }}",
            {},
            "q.<S>a[</t>r.]s.<S>a[</t>t.]",
        ),
        # A loop over the messages' numbers, as in EXAONE 4.
        (
            "{% for i in range(messages | length) %}{% set m = messages[i] %}"
            "{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}",
            {},
            "u:q</S>a:[r</S>]u:s</S>a:[t</S>]",
        ),
        # Adjacent tags make one answer.
        (
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content }}"
            "{% endgeneration %}{% generation %}</s>{% endgeneration %}{% endif %}{% endfor %}",
            {"train_on": "last"},
            "qr</S>s[t</S>]",
        ),
        # The next turn's marker ends an answer, as in GLM.
        ("{% for m in messages %}<s>{{ m.content }}{% endfor %}</s>", {}, "<S>q<S>[r<S>]s<S>[t</S>]"),
        (
            "{{ strftime_now('%Y') }}{{ n + 1 }}{{ word }}{{ on is false }}" + LOOP + ".{% endfor %}",
            {"chat_arg": ["n=1", "word=hi", "on=False"], "train_on": "last"},
            "20242hiTrueu:q.a:r.u:s.a:[t.]",
        ),
        (
            "{% for i in range(1, messages | length, 2) %}{{ messages[i - 1].content }}"
            "{% generation %}={{ messages[i].content }}{% endgeneration %};{% endfor %}",
            {},
            "q[=r];s[=t];",
        ),
    ],
)
def test_what_is_trained_on(tmp_path, template, options, expected):
    (found,) = with_template(tmp_path, byte_tokenizer(tmp_path), template, [talk(*"qrst")], **options)
    assert spelled(*found) == expected


def test_an_empty_thought_that_the_prompt_holds_is_not_trained_on(tmp_path):
    folder, records = byte_tokenizer(tmp_path), [talk("q", "<b>", "s", "t")]
    (found,) = with_template(tmp_path, folder, stock("qwen"), records, chat_arg="enable_thinking=false")
    assert "assistant\n[<b><|IM_END|>]\n" in spelled(*found)
    assert spelled(*found).endswith("assistant\n<think>\n\n</think>\n\n[t<|IM_END|>]\n")


@pytest.mark.parametrize(
    "use",
    [
        "{{ '{' + c | trim + '}' + c }}",
        "{{ c if c is string else 'other' }}",
        "{{ 'a' if c == 'r' }}{{ c }}",
        "{{ 'a' if c in ['r', 's'] }}{{ c }}",
        "{{ c | int(7) }}{{ c }}",
        "{{ c | length }}{{ c }}",
        "{{ ('>' ~ c).count('r') }}{{ c }}",
        "{{ (c + ' ') | trim }}",
        "{{ c + '<' | safe }}",
        "{{ c | tojson }}",
        "{{ c.split('r') | join('R') }}",
        "{{ c or 'nothing' }}",
        "{{ m }}",
        "{% set written %}{{ c }}{% endset %}{{ written | length }}{{ c }}",
    ],
)
def test_one_rendering_serves_many_only_where_contents_do_not_matter(tmp_path, use):
    template = "{% for m in messages %}{% set c = m.content %}" + use + "</s>{% endfor %}"
    records = [talk("q", "r"), talk("", " 12 "), talk("{0}", "<r\n")]
    found = with_template(tmp_path, byte_tokenizer(tmp_path), template, records, train_on="all")
    judge = PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"))
    assert [ids for ids, _ in found] == [
        judge.apply_chat_template(record["messages"], chat_template=template)["input_ids"]
        for record in records
    ]


def test_a_tools_result_is_never_trained_on(tmp_path):
    template = (
        "{% for m in messages if m.role != 'tool' %}{{ m.content }}"
        "{{ messages[loop.index].content if m.tool_calls }}</s>{% endfor %}"
    )
    found = with_template(tmp_path, byte_tokenizer(tmp_path), template, [WITH_TOOLS, talk(*"qr")])
    assert [spelled(*each) for each in found] == ["", "q</S>[r</S>]"]


def test_typed_special_tokens_stay_text(tmp_path):
    template = "{{ tools | tojson(ensure_ascii=true) }}" + LOOP + "</s>{% endfor %}"
    record = talk("<s><s>", "a</s>b<|im_end|>", system="</s>") | {"tools": [{"<s>": "</s>"}]}
    (found,) = with_template(tmp_path, byte_tokenizer(tmp_path), template, [record])
    assert spelled(*found) == '[{"<s>": "</s>"}]s:</s></S>u:<s><s></S>a:[a</s>b<|im_end|></S>]'


def test_the_tokenizers_own_templates_are_found(tmp_path):
    named = [{"name": name, "template": name + LOOP + "{% endfor %}"} for name in ("default", "tool_use")]
    folder, records = (
        byte_tokenizer(tmp_path, chat_template=named),
        [talk(*"qr"), talk(*"qr") | {"tools": [1]}],
    )
    assert [spelled(*each) for each in encode_records(folder, records)] == [
        "defaultu:qa:[r]",
        "tool_useu:qa:[r]",
    ]
    (folder / "chat_template.jinja").write_text("file" + LOOP + "{% endfor %}")
    assert spelled(*encode_records(folder, records)[0]) == "fileu:qa:[r]"


@pytest.mark.parametrize(
    ("template", "error", "words"),
    [
        (
            "{{ messages | map(attribute='content') | join }}",
            DataError,
            "cannot be found.*generation.*chatml",
        ),
        ("{{ messages.append(1) }}", DataError, "unsafe"),
        ("\n{% for %}", SettingsError, "given.jinja: line 2 is not valid Jinja"),
    ],
)
def test_a_template_that_cannot_be_used_is_refused(tmp_path, template, error, words):
    with pytest.raises(error, match=words):
        with_template(tmp_path, byte_tokenizer(tmp_path), template, [talk(*"qr")])


def test_special_tokens_that_are_found_after_normalising_are_refused(tmp_path):
    config = like_llama_2(train_sentencepiece())
    config["added_tokens"] = [token | {"normalized": True} for token in config["added_tokens"]]
    with pytest.raises(DataError, match='Set "normalized" to false'):
        with_template(
            tmp_path, save_json(tmp_path / "tokenizer.json", config), LOOP + "</s>{% endfor %}", [{}]
        )
