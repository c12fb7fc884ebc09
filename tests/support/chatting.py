"""Conversations, templates in the styles of well-known models, and reading a masked set with no loader."""

import json
from itertools import groupby

import numpy as np
import pyarrow as pa

from corpusmill import Settings, build
from corpusmill.chat.encoder import chat_encoder
from corpusmill.chat.options import resolve_chat
from corpusmill.encoders import load_encoder
from corpusmill.readers.types import TextBatch
from support.building import built, segments, settings_in
from support.tokenizers import added_token, byte_pairs_config, save_json

# ⟪ and ⟫ stand where the generation tags go.
STYLES = {
    "llama3": (
        "{{ bos_token }}{% for message in messages %}"
        "{{ '<|start_header_id|>' + message['role'] + '<|end_header_id|>\\n\\n' }}"
        "{% if message.role == 'assistant' %}⟪{{ message['content'] | trim + '<|eot_id|>' }}⟫"
        "{% else %}{{ message['content'] | trim + '<|eot_id|>' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
    ),
    "mistral": (
        "{% set system = messages[0].content if messages[0].role == 'system' else none %}"
        "{{ bos_token }}{% for message in (messages if system is none else messages[1:]) %}"
        "{% if (message.role == 'user') != (loop.index0 % 2 == 0) %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}"
        "{% if message.role == 'user' %}{{ '[INST] ' }}"
        "{% if loop.first and system %}{{ system + '\\n\\n' }}{% endif %}{{ message.content + ' [/INST]' }}"
        "{% else %}⟪{{ ' ' + message.content | trim + eos_token }}⟫{% endif %}{% endfor %}"
    ),
    "gemma": (
        "{{ bos_token }}{% for message in messages %}{% if message.role == 'system' %}{% continue %}{% endif %}"
        "{% if message.role == 'assistant' %}"
        "{{ '<start_of_turn>model\\n' }}⟪{{ message.content | trim + '<end_of_turn>' }}⟫{{ '\\n' }}"
        "{% else %}{{ '<start_of_turn>user\\n' + message.content | trim + '<end_of_turn>\\n' }}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
    ),
    # It looks for the last question in a loop of its own, and drops the reasoning of earlier answers.
    "qwen": (
        "{% if tools %}{{ '<|im_start|>system\\n' }}{% for tool in tools %}{{ tool | tojson }}{% endfor %}"
        "{{ '<|im_end|>\\n' }}{% endif %}{% set ns = namespace(last=0) %}"
        "{% for message in messages %}{% if message.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}"
        "{% endfor %}{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
        "{% if message.role == 'assistant' %}⟪{% if loop.index0 > ns.last %}"
        "{{ '<think>\\n' + (message.reasoning_content or '') + '\\n</think>\\n\\n' }}{% endif %}"
        "{{ (message.content or '').split('</think>')[-1] }}{% for call in message.tool_calls %}"
        "{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}{{ '<|im_end|>' }}⟫"
        "{% else %}{{ message.content + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
        "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"
    ),
}
MARKERS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<start_of_turn>", "<end_of_turn>"]
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]  # Of `byte_tokenizer`, from id 256 on.


def stock(style):
    return STYLES[style].replace("⟪", "").replace("⟫", "")


def tagged(style):
    return STYLES[style].replace("⟪", "{% generation %}").replace("⟫", "{% endgeneration %}")


def talk(*contents, system=None):
    """Questions and answers in turn."""
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    return {"messages": [{"role": "system", "content": system}] * (system is not None) + messages}


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in records))
    return path


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def build_talk(folder, records, chat, /, **options):
    write_records(folder / "in/talk/a.jsonl", records)
    return built(folder, **chat | options), conversations(folder / "out/talk_train.bin")


def failure(folder, records, chat, /, **options):
    write_records(folder / "in/talk/a.jsonl", records)
    return build(settings_in(folder, **chat | options)).sources[0].error


def byte_tokenizer(folder, **config):
    """A token for each byte, and `SPECIAL`."""
    folder.mkdir(exist_ok=True)
    added = [added_token(token, 256 + at, special=True) for at, token in enumerate(SPECIAL)]
    save_json(folder / "tokenizer.json", byte_pairs_config([], added_tokens=added))
    save_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>", **config})
    return folder


def encode_records(tokenizer, records, **options):
    """Each record's ids and mask, without the pipeline."""
    options = {"pack": "stream"} | options
    settings = Settings(input="none", output="none", tokenizer=tokenizer, chat=True, **options)
    encoder, zeros = load_encoder(tokenizer), np.zeros(len(records), np.uint8)
    chats = chat_encoder(resolve_chat(settings, settings, encoder), encoder)
    batch = TextBatch(pa.array(map(json.dumps, records), pa.large_string()), zeros, zeros, zeros, 0)
    encoded = chats.encode(batch, {}, lambda by, texts: by.encode(texts), ())
    rows = (np.split(encoded.arrays[name], encoded.offsets[1:-1]) for name in ("ids", "mask"))
    return [(one.tolist(), other.tolist()) for one, other in zip(*rows, strict=True)]


def spelled(ids, mask):
    """The text of `byte_tokenizer`'s ids, with what is trained on in brackets."""
    text = b""
    for trained, run in groupby(zip(ids, mask, strict=True), lambda pair: pair[1]):
        part = b"".join(SPECIAL[id_ - 256].upper().encode() if id_ > 255 else bytes([id_]) for id_, _ in run)
        text += b"[" + part + b"]" if trained else part
    return text.decode()


def conversations(file):
    """Each segment but padding, as `spelled` gives it. Special tokens are in capitals."""
    mask, found = np.fromfile(file.with_suffix(".mask"), np.uint8), []
    rows = segments(file)
    assert len(mask) == sum(row["length"] for row in rows)
    for row in rows:
        its = mask[row["start"] :][: row["length"]]
        assert row["doc"] >= 0 or not its.any()
        found += [spelled(row["tokens"], its)] if row["doc"] >= 0 else []
    return found
