"""A batch of records -> conversations that fit, with their ids, masks and what is known of each."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh64_intdigest

from corpusmill.arrow import bounds_of, cut_points
from corpusmill.chat.options import Chat
from corpusmill.chat.template import Rejected
from corpusmill.chat.tokens import BREAK, Encode, Masked, Tokens
from corpusmill.chat.turns import Renderer, Stretches
from corpusmill.chat.vocabulary import read_vocabulary
from corpusmill.encoders.base import Encoded, Encoder
from corpusmill.encoders.tokenizer_json import TokenizerJsonEncoder
from corpusmill.errors import DataError
from corpusmill.native.runs import gathered
from corpusmill.readers.conversations import Conversation, Malformed, Shapes, parse_record
from corpusmill.readers.types import Status, TextBatch

_STEP_BYTES = 1 << 19  # Of records that are held as Python objects at a time.
_READABLE = (Status.OK, Status.REPAIRED, Status.GARBLED)


class EncodedChats(NamedTuple):
    batch: TextBatch  # With each conversation's text and status in the place of its record's.
    tokens: Masked  # A record that is dropped has none.
    columns: dict[str, NDArray[Any]]  # For the rows of a part.
    rejection: str  # What the template said of the first conversation that it rejected.


@dataclass(slots=True)
class _Draft:
    """One record on its way."""

    status: int
    conversation: Conversation = field(default=Conversation([], None))
    text: bytes = b""
    question_hash: int = 0
    typed: int = 0  # Special tokens in its messages.
    tool_calls: int = 0
    is_plain: bool = False  # It has no tools, and its messages have only a role and a content.
    rejection: str = ""


def by_reference(encoder: Encoder, texts: pa.Array) -> Encoded:
    return encoder.encode_reference(texts)


@lru_cache(8)
def chat_encoder(chat: Chat, encoder: Encoder) -> "ChatEncoder":
    """Raises `DataError` if the template cannot be used with this tokenizer."""
    return ChatEncoder(chat, encoder)


class ChatEncoder:
    """Threads may share one."""

    def __init__(self, chat: Chat, encoder: Encoder) -> None:
        self.chat, self.encoder = chat, encoder
        self.vocabulary = read_vocabulary(encoder, legacy=chat.legacy)
        self.special = re.compile(self.vocabulary.pattern)
        self._shapes, self._tokens = Shapes(chat.fields), Tokens(self.vocabulary)
        variables = json.loads(chat.variables)
        self.renderer = self.tool_renderer = Renderer(chat.template, variables, chat.train_on, self.special)
        if chat.tool_template:
            variables = {"tools": []} | variables
            self.tool_renderer = Renderer(chat.tool_template, variables, chat.train_on, self.special)
        self._refuse_normalised_specials()

    def encode(self, batch: TextBatch, encode: Encode) -> EncodedChats:
        records = batch.texts.view(pa.large_binary())
        steps = [
            self._encode_step(records[start:stop], batch.status[start:stop], encode)
            for start, stop in pairwise(cut_points(records, _STEP_BYTES))
        ]
        texts, tokens, columns, rejections = zip(*steps, strict=True)
        joined = {name: np.concatenate([its[name] for its in columns]) for name in columns[0]}
        batch = replace(batch, texts=pa.concat_arrays(texts).view(pa.large_string()), status=joined["status"])
        ids, mask = (np.concatenate([its[kind] for its in tokens]) for kind in (0, 1))
        rejection = next(filter(None, rejections), "")
        return EncodedChats(batch, Masked(ids, mask, bounds_of(joined["length"])), joined, rejection)

    def text_of(self, record: bytes) -> bytes:
        return self._read(record, Status.OK).text

    def encode_one(self, record: bytes) -> tuple[Conversation, Masked]:
        """What is kept of a record's conversation, and its ids by the reference library."""
        draft = self._read(record, Status.OK)
        draft.is_plain = False  # So that the template itself is the judge.
        tokens, _ = self._fit([draft], by_reference)
        return draft.conversation, tokens

    def _encode_step(
        self, records: pa.Array, status: NDArray[np.uint8], encode: Encode
    ) -> tuple[pa.Array, Masked, dict[str, NDArray[Any]], str]:
        drafts = list(map(self._read, records.to_numpy(zero_copy_only=False), status.tolist()))
        tokens, cut_tokens = self._fit(drafts, encode)
        texts, count = [draft.text for draft in drafts], len(drafts)
        columns = {
            "status": np.array([draft.status for draft in drafts], np.uint8),
            "length": np.diff(tokens.offsets),
            "hash": np.fromiter(map(xxh64_intdigest, texts), np.uint64, count),
            # Copies are known by their text, whatever template each source has.
            "ids_hash": np.fromiter(map(xxh3_64_intdigest, texts), np.uint64, count),
            "question_hash": np.array([draft.question_hash for draft in drafts], np.uint64),
            "typed_specials": np.array([draft.typed for draft in drafts], np.uint32),
            "tool_calls": np.array([draft.tool_calls for draft in drafts], np.uint32),
            "cut_tokens": cut_tokens,
            "trained_unknown": np.zeros(count, np.int64),
        }
        if (unknown := self.encoder.info.unk_id) is not None:
            places = np.flatnonzero((tokens.ids == unknown) & tokens.mask.view(np.bool_))
            columns["trained_unknown"] = np.diff(places.searchsorted(tokens.offsets))
        rejection = next((draft.rejection for draft in drafts if draft.rejection), "")
        return pa.array(texts, pa.large_binary()), tokens, columns, rejection

    def _read(self, record: bytes, status: int) -> _Draft:
        if status not in _READABLE:
            return _Draft(status)
        try:
            value, is_repaired = parse_record(record)
            status = status or (Status.REPAIRED if is_repaired else Status.OK)
            conversation = self._shapes.conversation(value)
            text, question = conversation.text, conversation.question
            messages, is_plain = conversation.messages, conversation.tools is None
            for message in messages:
                is_plain = is_plain and len(message) == 2 and "content" in message
            if (
                self.chat.system is not None
                and messages
                and messages[0]["role"] not in ("system", "developer")
            ):
                messages.insert(0, {"role": "system", "content": self.chat.system})
                is_plain = is_plain and not self.special.search(self.chat.system)
            typed: list[str] = []
            if not is_plain or self.special.search(text):
                conversation = Conversation(*self._as_text(list(conversation), typed))
        except (Malformed, RecursionError, orjson.JSONEncodeError):
            return _Draft(Status.MALFORMED)
        status = status if conversation.has_answer else Status.NO_ANSWER
        calls = 0 if is_plain else sum(bool(message.get("tool_calls")) for message in messages)
        return _Draft(
            status,
            conversation,
            text.encode(),
            xxh64_intdigest(question.encode()),
            len(typed),
            calls,
            is_plain,
        )

    def _as_text(self, value: Any, typed: list[str]) -> Any:
        """The value with a break in every special token that it spells. These are added to `typed`."""
        if isinstance(value, str):
            while found := self.special.findall(value):
                broken = self.special.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)
                typed += found
                if min(map(len, found)) == 1:  # No break fits inside one character.
                    return broken
                value = broken
            return value
        if isinstance(value, list):
            return [self._as_text(item, typed) for item in value]
        if isinstance(value, dict):
            return {self._as_text(key, typed): self._as_text(item, typed) for key, item in value.items()}
        return value

    def _fit(self, drafts: list[_Draft], encode: Encode) -> tuple[Masked, NDArray[np.int64]]:
        """Encode the drafts, and shorten them until they fit. Also gives the tokens that each has lost."""
        starts, lengths, whole = np.zeros((3, len(drafts)), np.int64)
        ids, mask = np.zeros(0, self.encoder.info.dtype), np.zeros(0, np.uint8)
        pending = [at for at, draft in enumerate(drafts) if draft.status in _READABLE]
        while rendered := dict(self._render(drafts, pending)):
            tokens, numbers = self._tokens.encode(list(rendered.values()), encode), np.array(list(rendered))
            sizes = np.diff(tokens.offsets)
            whole[numbers] = np.maximum(whole[numbers], sizes)
            fits = sizes <= (self.chat.limit or sizes)
            starts[numbers[fits]], lengths[numbers[fits]] = (
                len(ids) + bounds_of(sizes[fits])[:-1],
                sizes[fits],
            )
            ids, mask = (
                np.concatenate([held, gathered(new, tokens.offsets[:-1][fits], sizes[fits])])
                for held, new in ((ids, tokens.ids), (mask, tokens.mask))
            )
            pending = [at for at in numbers[~fits].tolist() if _shorten(drafts[at])]
        fitted = Masked(gathered(ids, starts, lengths), gathered(mask, starts, lengths), bounds_of(lengths))
        return fitted, whole - lengths

    def _render(self, drafts: list[_Draft], numbers: list[int]) -> Iterator[tuple[int, Stretches]]:
        for number in numbers:
            draft = drafts[number]
            renderer = self.tool_renderer if draft.conversation.tools else self.renderer
            try:
                stretches = (renderer.render_plain if draft.is_plain else renderer.render)(draft.conversation)
            except Rejected as error:
                draft.status, draft.rejection = Status.TEMPLATE, str(error).replace(BREAK, "")[:300]
                continue
            if draft.typed:  # `tojson(ensure_ascii=true)` spells a break out.
                stretches = [text.replace(json.dumps(BREAK)[1:-1], BREAK) for text in stretches]
            yield number, stretches

    def _refuse_normalised_specials(self) -> None:
        """Such a tokenizer gives a special token or its spelling, depending on the text beside it."""
        if content := self.vocabulary.normalising:
            text, name = self.renderer.trial_text, self.encoder.info.name
            expected, _ = TokenizerJsonEncoder(content, name, match_special=True).encode_reference([text])
            if not np.array_equal(expected, self._tokens.encode([[text]], by_reference).ids):
                raise DataError(
                    f"{name} looks for its special tokens after normalising the text, and so misreads the "
                    'chat template\'s. Set "normalized" to false for them in its added_tokens.'
                )


def _shorten(draft: _Draft) -> bool:
    """Whether an answer is left."""
    draft.conversation = draft.conversation.shortened()
    if not draft.conversation.has_answer:
        draft.status = Status.TOO_LONG
    return draft.status != Status.TOO_LONG
