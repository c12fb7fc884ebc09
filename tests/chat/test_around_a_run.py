"""What the dry run foresees of conversations, and the template in the output's copy of the tokenizer."""

from transformers import AutoTokenizer

from corpusmill import build
from corpusmill.estimate.dry_run import estimate
from support.building import documents, settings_in
from support.chatting import byte_tokenizer, talk, write_records


def test_a_dry_run_asks_what_the_run_asks(tmp_path, chat):
    write_records(tmp_path / "in/talk/a.jsonl", [talk(*"qr"), talk(*"qs") | {"label": False}])
    settings = settings_in(tmp_path, **chat)
    error = estimate(settings).sources[0].error
    assert "a.jsonl line 2: its 'label' is false" in error
    assert error == build(settings).sources[0].error


def test_the_tokenizers_copy_carries_the_templates_that_were_used(tmp_path):
    own = [{"name": name, "template": "own"} for name in ("default", "tool_use")]
    options = {
        "tokenizer": byte_tokenizer(tmp_path / "bytes", chat_template=own),
        "chat": True,
        "pack": "stream",
    }
    record, out = talk(*"qr"), tmp_path / "out"
    for name in "ab":
        write_records(tmp_path / f"in/{name}/a.jsonl", [record])

    def ids_by_copy(**given):
        copy = AutoTokenizer.from_pretrained(next(out.glob("tokenizer-*")))
        return [copy.apply_chat_template(record["messages"], **given)["input_ids"]]

    for template in ("plain", "chatml"):
        assert build(settings_in(tmp_path, chat_template=template, **options)).warnings == []
        assert ids_by_copy() == documents(out / "a_train.bin")

    summary = build(settings_in(tmp_path, chat_template="plain", only="b", **options))
    assert "several chat templates" in summary.warnings[0]
    assert ids_by_copy() == documents(out / "b_train.bin")
    assert ids_by_copy(chat_template="a") == documents(out / "a_train.bin") != ids_by_copy()

    assert not build(
        settings_in(tmp_path, chat_template="chatml", chat_field="messages=absent", **options)
    ).ok
    assert ids_by_copy() == documents(out / "b_train.bin")
