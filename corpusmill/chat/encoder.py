"""A batch of records -> conversations that fit, with their ids, masks and what is known of each."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import shake_128
from itertools import compress, pairwise, repeat
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_digest, xxh64_intdigest

from corpusmill.arrow import bounds_of, cut_points
from corpusmill.chat.losses import find_loss, is_switch
from corpusmill.chat.messages import Ambiguous, Conversation, Malformed, is_trained
from corpusmill.chat.options import Chat
from corpusmill.chat.shapes import NOT_PARSED, Shapes, parse_record
from corpusmill.chat.template import Rejected
from corpusmill.chat.tokens import BREAK, Encode, Masked, Tokens
from corpusmill.chat.turns import Renderer, Stretches
from corpusmill.curation.signal_names import column_of
from corpusmill.curation.signals import EncodedBatch
from corpusmill.encoders.base import Encoder
from corpusmill.errors import DataError
from corpusmill.native.slices import gathered
from corpusmill.readers.chat_fields import REASONING
from corpusmill.readers.types import Status, TextBatch
from corpusmill.store.parts import Columns, faulty
from corpusmill.text import storable

_STEP_BYTES = 1 << 19  # Of records that are held as Python objects at a time.
_TRIED_IN_TURN = 2  # Among so few cuts, bisection would save no rendering.
_READABLE = (Status.OK, Status.REPAIRED, Status.GARBLED)


@dataclass(slots=True)
class _Draft:
    """One record on its way."""

    status: int
    conversation: Conversation = field(default=Conversation([]))
    text: bytes = b""
    question_hash: int = 0
    identity: int = 0
    folded: bytes = b""
    typed: int = 0  # Special tokens in its messages.
    is_plain: bool = False  # It has no tools or variables, and its messages have only a role and a content.
    cause: str = ""  # Why it is malformed, or rejected by the template.
    refusal: str = ""  # Why it stops the run, and the way out.


class _Shortening:
    """A bisection of the cuts, and then a descent from the longest that may fit.

    Many templates write only the last answer's reasoning, so a longer conversation can have fewer tokens.
    The bisection therefore measures each cut without that reasoning, which gives a bound that grows.
    """

    def __init__(self, conversation: Conversation) -> None:
        self._whole = conversation
        self._cuts = [at + 1 for at, message in enumerate(conversation.messages[:-1]) if is_trained(message)]
        self._low = 0  # The cuts below this one may fit. Those that cannot are removed.

    def trial(self) -> Conversation | None:
        """The next one to measure, until the bisection is over."""
        if len(self._cuts) - self._low <= _TRIED_IN_TURN:
            return None
        *earlier, last = self._whole.messages[: self._cuts[self._middle]]
        last = {key: value for key, value in last.items() if key not in REASONING}
        if "content" in last:
            last["content"] = last["content"].rpartition("</think>")[2]
        return self._whole._replace(messages=[*earlier, last])

    def narrow(self, *, fits: bool) -> None:
        if fits:
            self._low = self._middle + 1
        else:
            del self._cuts[self._middle :]

    def shorter(self) -> Conversation:
        """Each call gives a shorter one, and at last one without messages."""
        return self._whole._replace(messages=self._whole.messages[: self._cuts.pop() if self._cuts else 0])

    @property
    def _middle(self) -> int:
        return (self._low + len(self._cuts)) // 2


@lru_cache(8)
def chat_encoder(chat: Chat, encoder: Encoder) -> "ChatEncoder":
    """Raises `DataError` if the template cannot be used with this tokenizer."""
    return ChatEncoder(chat, encoder)


class ChatEncoder:
    """Threads may share one."""

    def __init__(self, chat: Chat, encoder: Encoder) -> None:
        self.chat, self.encoder = chat, encoder
        specials = encoder.special_tokens(legacy=chat.legacy)
        self._shapes, self._tokens = Shapes(chat.fields), Tokens(encoder, specials)
        self.special = re.compile(self._tokens.pattern)
        self._renderers = lru_cache(256)(self._new_renderer)
        self.renderer = self._renderers(False, ())
        if specials.normalizing:
            self._check_normalized_specials(specials.normalizing)

    def encode(
        self, batch: TextBatch, known: Columns, encode: Encode, signals: Collection[str]
    ) -> EncodedBatch:
        """The batch with each conversation's text and status in the place of its record's, for signals and rules.

        It brings its own `status`, `hash`, `ids_hash` and any `sketches` and masked answers, and these columns:

        question_hash    XXH64 of the first user message
        cut_tokens       lost with its last turns
        trained_unknown  unknown tokens that are trained on
        typed_specials   special tokens that are spelled out in its messages
        refused          whether it stops the run
        """
        records, fold = batch.texts.view(pa.large_binary()), "sketches" in signals
        steps, causes, folded = [], dict[str, str](), list[bytes]()
        for start, stop in pairwise(cut_points(records, _STEP_BYTES)):
            given = records[start:stop].to_numpy(zero_copy_only=False), batch.status[start:stop].tolist()
            drafts = list(map(self._read, *given, repeat(fold)))
            steps.append(self._encode_step(drafts, encode))
            for kind, rows in faulty(steps[-1][2]).items():
                if rows.any():
                    first = drafts[rows.argmax()]
                    cause = first.refusal if kind == "refused" else first.cause or NOT_PARSED
                    causes.setdefault(kind, storable(cause.replace(BREAK, "")))
            folded += [draft.folded for draft in drafts] if fold else []
        texts, tokens, columns = zip(*steps, strict=True)
        joined = {name: np.concatenate([its[name] for its in columns]) for name in columns[0]}
        batch = replace(batch, texts=pa.concat_arrays(texts).view(pa.large_string()), status=joined["status"])
        if (masked := column_of("masked_answers")) in signals:
            conversations = map(self._shapes.or_empty, records.to_pylist())
            joined[masked] = np.array([its.masked_answers for its in conversations], np.int32)
        if fold:
            joined["sketches"] = _sketches(folded)
        ids, mask = (np.concatenate([its[kind] for its in tokens]) for kind in (0, 1))
        arrays, offsets = {"ids": ids, "mask": mask}, bounds_of(joined["length"])
        return EncodedBatch(batch, known | joined, arrays, offsets, self.encoder.info.unk_id, causes)

    def text_of(self, record: bytes) -> bytes:
        return self._read(record, Status.OK).text

    def encode_one(self, record: bytes) -> tuple[Conversation, Masked]:
        """What is kept of a record's conversation, and its ids by the reference library."""
        draft = self._read(record, Status.OK)
        draft.is_plain = False  # So that the template itself is the judge.
        tokens, _ = self._fit([draft], Encoder.encode_reference)
        return draft.conversation, tokens

    def _new_renderer(self, has_tools: bool, switches: tuple[tuple[str, Any], ...]) -> Renderer:
        chat, variables = self.chat, json.loads(self.chat.variables) | dict(switches)
        if has_tools and chat.tool_template:
            return Renderer(chat.tool_template, {"tools": []} | variables, chat.train_on, self.special)
        return Renderer(chat.template, variables, chat.train_on, self.special)

    def _renderer_for(self, conversation: Conversation) -> Renderer:
        """A switch such as `enable_thinking` can change an answer's header, which a renderer learns once."""
        if not conversation.tools and not conversation.variables:
            return self.renderer
        switches = [pair for pair in (conversation.variables or {}).items() if is_switch(pair[1])]
        return self._renderers(bool(conversation.tools), tuple(switches))

    def _encode_step(
        self, drafts: list[_Draft], encode: Encode
    ) -> tuple[pa.Array, Masked, dict[str, NDArray[Any]]]:
        tokens, cut_tokens = self._fit(drafts, encode)
        texts, count = [draft.text for draft in drafts], len(drafts)
        columns = {
            "status": np.array([draft.status for draft in drafts], np.uint8),
            "length": np.diff(tokens.offsets),
            "hash": np.fromiter(map(xxh64_intdigest, texts), np.uint64, count),
            # Duplicates are known by their messages and tools, whatever template each source has.
            "ids_hash": np.array([draft.identity for draft in drafts], np.uint64),
            "question_hash": np.array([draft.question_hash for draft in drafts], np.uint64),
            "typed_specials": np.array([draft.typed for draft in drafts], np.uint32),
            "refused": np.array([bool(draft.refusal) for draft in drafts], np.uint32),
            "cut_tokens": cut_tokens,
            "trained_unknown": np.zeros(count, np.int64),
        }
        if (unknown := self.encoder.info.unk_id) is not None:
            places = np.flatnonzero((tokens.ids == unknown) & tokens.mask.view(np.bool_))
            columns["trained_unknown"] = np.diff(places.searchsorted(tokens.offsets))
        return pa.array(texts, pa.large_binary()), tokens, columns

    def _read(self, record: bytes, status: int, fold: bool = False) -> _Draft:
        if status not in _READABLE:
            return _Draft(status)
        try:
            value, is_repaired = parse_record(record)
            status = status or (Status.REPAIRED if is_repaired else Status.OK)
            conversation = self._shapes.conversation(value)
            text, question = conversation.text, conversation.question
            identity = xxh3_64_intdigest(conversation.identity())
            folded = xxh3_128_digest(conversation.identity(folded=True)) if fold else b""
            is_plain = conversation.tools is None and conversation.variables is None
            for message in conversation.messages:
                is_plain = is_plain and len(message) == 2 and "content" in message
            if (system := self.chat.system) is not None:
                own, conversation = conversation, conversation.with_system(system)
                is_plain = is_plain and (conversation is own or not self.special.search(system))
            typed: list[str] = []
            if not is_plain or self.special.search(text):
                conversation = Conversation(*self._as_text(list(conversation), typed))
        except (Malformed, RecursionError, orjson.JSONEncodeError) as error:
            return _Draft(Status.MALFORMED, cause=str(error))
        except Ambiguous as error:
            return _Draft(Status.NO_ANSWER, refusal=str(error))
        status = status if conversation.has_answer else Status.NO_ANSWER
        question_hash = xxh64_intdigest(question.encode())
        return _Draft(
            status, conversation, text.encode(), question_hash, identity, folded, len(typed), is_plain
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
        shortenings: dict[int, _Shortening] = {}
        while rendered := dict(self._render(drafts, pending)):
            tokens, numbers = self._tokens.encode(list(rendered.values()), encode), np.array(list(rendered))
            sizes = np.diff(tokens.offsets)
            whole[numbers] = np.maximum(whole[numbers], sizes)
            fits = sizes <= (self.chat.limit or sizes)
            starts[numbers[fits]] = len(ids) + bounds_of(sizes[fits])[:-1]
            lengths[numbers[fits]] = sizes[fits]
            ids, mask = (
                np.concatenate([held, gathered(new, tokens.offsets[:-1][fits], sizes[fits])])
                for held, new in ((ids, tokens.ids), (mask, tokens.mask))
            )
            too_long = numbers[~fits].tolist()
            if too_long and not shortenings:
                shortenings = {at: _Shortening(drafts[at].conversation) for at in too_long}
                self._bisect(drafts, shortenings, encode)
            pending = [at for at in too_long if _shorten(drafts[at], shortenings[at])]
        fitted = Masked(gathered(ids, starts, lengths), gathered(mask, starts, lengths), bounds_of(lengths))
        return fitted, whole - lengths

    def _bisect(self, drafts: list[_Draft], shortenings: dict[int, _Shortening], encode: Encode) -> None:
        """Each round halves the search of every conversation, with one call to the encoder."""
        while trials := {
            at: replace(drafts[at], conversation=trial)
            for at, shortening in shortenings.items()
            if (trial := shortening.trial())
        }:
            rendered = dict(self._render(trials, list(trials), check=False))
            too_long = set[int]()
            if rendered:  # One that the template rejects is left to the descent, which reports it.
                sizes = np.diff(self._tokens.encode(list(rendered.values()), encode).offsets)
                too_long.update(compress(rendered, sizes > (self.chat.limit or sizes)))
            for at in trials:
                shortenings[at].narrow(fits=at not in too_long)

    def _render(
        self, drafts: list[_Draft] | dict[int, _Draft], numbers: list[int], *, check: bool = True
    ) -> Iterator[tuple[int, Stretches]]:
        for number in numbers:
            draft = drafts[number]
            renderer = self._renderer_for(draft.conversation)
            if not (draft.is_plain and (stretches := renderer.render_plain(draft.conversation))):
                try:
                    stretches = renderer.render(draft.conversation)
                except Rejected as error:
                    draft.status, draft.cause = Status.TEMPLATE, str(error)[:300] or "it gives no reason"
                    continue
                if draft.typed:  # `tojson(ensure_ascii=true)` spells a break out.
                    stretches = [text.replace(json.dumps(BREAK)[1:-1], BREAK) for text in stretches]
                if check and self.chat.check:
                    draft.refusal = find_loss(renderer, draft.conversation, stretches)
            yield number, stretches

    def _check_normalized_specials(self, normalizing: Encoder) -> None:
        """Such a tokenizer gives a special token or its spelling, depending on the text beside it."""
        text = self.renderer.trial_text
        expected, _ = normalizing.encode_reference([text])
        if not np.array_equal(expected, self._tokens.encode([[text]], Encoder.encode_reference).ids):
            raise DataError(
                f"{self.encoder.info.name} looks for its special tokens after normalising the text, and so "
                'misreads the chat template\'s. Set "normalized" to false for them in its added_tokens.'
            )


def _shorten(draft: _Draft, shortening: _Shortening) -> bool:
    """Whether an answer is left."""
    draft.conversation, draft.refusal = shortening.shorter(), ""
    if not draft.conversation.has_answer:
        draft.status = Status.TOO_LONG
    return draft.status != Status.TOO_LONG


def _sketches(folded: list[bytes]) -> NDArray[np.uint8]:
    """One word can make another question. So in the place of a MinHash, which measures shared text, the sketch is a
    long hash: equal for conversations that are equal with case and white space folded, otherwise unrelated."""
    from corpusmill.curation.minhash import SKETCH_BYTES

    hashes = b"".join(shake_128(digest).digest(SKETCH_BYTES) for digest in folded)
    return np.frombuffer(hashes, np.uint8).reshape(-1, SKETCH_BYTES)
