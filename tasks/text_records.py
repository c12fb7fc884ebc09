"""What the text export holds of each record. It is stored in the part, so no file is read twice."""

import base64
import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from corpusmill.arrow import sizes_of
from corpusmill.chat.messages import SIDES, split_pair
from corpusmill.chat.options import Chat
from corpusmill.chat.shapes import Shapes
from corpusmill.readers.chat_fields import (
    ANSWER_KEYS,
    CHAT_PAIRS,
    EXTRA_KEYS,
    LABEL_KEYS,
    PROMPT_KEYS,
    VARIABLES,
)
from corpusmill.readers.columns import WHOLE_RECORD, Form, Values, as_strings, find_name
from corpusmill.readers.encoding import repair
from corpusmill.readers.formats import READERS
from corpusmill.readers.reader import Layout
from corpusmill.readers.types import TextBatch
from corpusmill.store.parts import Columns

_PLAIN = {"role", "content"}


class TextExport(NamedTuple):
    """It travels to a cluster's workers."""

    fields: tuple[str, ...] | None  # Those that go into `metadata`. None stands for all but the text's.

    def records(self, batch: TextBatch, chat: Chat | None) -> tuple[dict[str, pa.Array], Columns]:
        """The export's columns as strings, of which all but `text` are JSON; and columns for the part's rows."""
        exported, rows = _conversations(batch.texts, chat) if chat else ({"text": batch.texts}, {})
        exported["metadata"] = _as_json(self._metadata(batch))
        sizes = np.sum([sizes_of(column) for column in exported.values()], axis=0)
        return exported, rows | {"exported_bytes": sizes}

    def _metadata(self, batch: TextBatch) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = [{}] * len(batch.texts)
        has_text = sizes_of(batch.texts) > 0
        for values in batch.columns.get(WHOLE_RECORD, ()):
            values = values.only(has_text[values.records])
            layouts = [batch.layouts[file] for file in batch.file[values.records].tolist()]
            for number, layout, record in zip(
                values.records.tolist(), layouts, _decoded(values, layouts), strict=True
            ):
                if isinstance(record, dict):
                    _remove_text(record, layout)
                    found[number] = record if self.fields is None else _picked(record, self.fields)
        return found


def _decoded(values: Values, layouts: list[Layout]) -> Iterable[Any]:
    if values.form is Form.RECORD:
        return map(_decode, values.array.to_pylist(), layouts)
    texts = _text_fields(layouts[0])[: None if layouts[0].fields.joined else 1] if layouts else ()
    # The text is most of a record, and need not become a Python string.
    columns = zip(values.array.type.names, values.array.flatten(), strict=True)
    others = {name: pa.nulls(len(column)) if name in texts else column for name, column in columns}
    return pa.table(others).to_pylist()  # type: ignore[no-any-return]


def _decode(record: bytes, layout: Layout) -> Any:
    reader = READERS[layout.format]
    with suppress(ValueError):  # Its text was read, so its bytes are at fault.
        return reader.decode(record, layout, is_malformed=False) if reader.has_fields else None
    with suppress(ValueError):
        return reader.decode(repair(record)[0], layout, is_malformed=False)
    return None


@cache
def _text_fields(layout: Layout) -> list[str]:
    """A conversation's reader also takes the fields that may be content, and most of those are tags."""
    if (roles := layout.fields.chat) is None:
        return list(layout.fields.names)
    named = (pair.partition("=")[2] for pair in roles if not pair.startswith("ignore="))
    usual = {*named, *PROMPT_KEYS, *ANSWER_KEYS, *EXTRA_KEYS, *chain.from_iterable(CHAT_PAIRS)} - {
        *LABEL_KEYS
    }
    return [name for name in layout.fields.names if name in usual]


def _remove_text(record: dict[str, Any], layout: Layout) -> None:
    def remove(value: Any, path: str) -> None:
        first, _, rest = path.partition(".")
        if isinstance(value, list):
            for item in value:
                remove(item, path)
        elif isinstance(value, dict) and path in value:
            del value[path]
        elif isinstance(value, dict) and rest:
            remove(value.get(first), rest)

    names = _text_fields(layout)
    for name in names if layout.fields.joined else [name for name in names if record.get(name, "") != ""][:1]:
        remove(record, name)


def _picked(record: dict[str, Any], paths: Iterable[str]) -> dict[str, Any]:
    picked = {}
    for path in paths:
        value: Any = record
        for key in path.split("."):
            at = find_name(key, list(value)) if isinstance(value, dict) else None
            value = None if at is None else list(value.values())[at]
        picked[path] = value
    return picked


def _conversations(records: pa.Array, chat: Chat) -> tuple[dict[str, pa.Array], Columns]:
    """Whole, however many of their turns fit in a block."""
    read = map(Shapes(chat.fields).or_empty, records.view(pa.large_binary()).to_pylist())
    conversations = [its.with_system(chat.system) for its in read]
    turns = [
        split_pair(its.messages) if chat.reads_pairs else {"messages": its.messages} for its in conversations
    ]
    exported = {name: _as_json(its[name] for its in turns) for name in turns[0]}
    exported["tools"] = _as_json(its.tools for its in conversations)
    exported[VARIABLES] = _as_json(its.variables for its in conversations)
    rows = {
        "is_plain": [
            all(message.keys() == _PLAIN for side in its.values() for message in side) for its in turns
        ],
        "has_variables": [bool(its.variables) for its in conversations],
        "masked": [its.masked_answers > 0 for its in conversations],
        "equal_sides": [chat.reads_pairs and its[SIDES[0]] == its[SIDES[1]] != [] for its in turns],
    }
    return exported, {name: np.array(flags, np.bool_) for name, flags in rows.items()}


def _as_json(values: Iterable[Any]) -> pa.Array:
    def spell(other: Any) -> str:
        return base64.b64encode(other).decode() if isinstance(other, bytes) else str(other)

    def dump(value: Any) -> bytes:
        try:
            return orjson.dumps(value, default=spell)
        except orjson.JSONEncodeError:  # It has half of a surrogate pair, or an integer beyond 64 bits.
            return json.dumps(value, default=spell).encode()

    return as_strings(pa.array(list(map(dump, values)), pa.large_binary()))
