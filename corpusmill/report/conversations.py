"""What a build says of its conversations: an example, notes and warnings."""

import re
from collections.abc import Iterator

import numpy as np

from corpusmill.chat.display import decode_stretches
from corpusmill.chat.encoder import ChatEncoder, chat_encoder
from corpusmill.chat.options import Chat
from corpusmill.curation.verdicts import REASONS, Verdict
from corpusmill.encoders.base import Encoder
from corpusmill.report.accounts import Decided, Tally
from corpusmill.settings.model import Pack
from corpusmill.store.manifest import Findings
from corpusmill.text import storable

_MARKER = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,30}\]")
_SHOWN = 200  # Characters at each end of a stretch of the example.


def with_conversations(
    findings: Findings, chat: Chat, decided: Decided, tally: Tally, encoder: Encoder, pack: Pack
) -> Findings:
    chats = chat_encoder(chat, encoder)
    return findings.model_copy(
        update={
            "conversation": _example(decided, encoder),
            "notes": [*findings.notes, *map(storable, _notes(chats, tally, pack))],
            "warnings": [*findings.warnings, *map(storable, _warnings(chats, decided, tally))],
        }
    )


def _example(decided: Decided, encoder: Encoder) -> list[str]:
    """The first conversation that is kept."""
    for page in decided.records.pages:
        if len(kept := np.flatnonzero(decided.verdicts[page.records] == Verdict.kept)):
            ids, mask = (its.read_opening(kept[0], 1 << 14) for its in (page.stored, page.stored.mask))
            return [
                text if len(text) <= 2 * _SHOWN else f"{text[:_SHOWN]} … {text[-_SHOWN:]}"
                for text in decode_stretches(encoder, ids, mask)[:9]
            ]
    return []


def _notes(chats: ChatEncoder, tally: Tally, pack: Pack) -> Iterator[str]:
    if typed := tally.sums["typed_specials"]:
        yield f"Special tokens that are typed inside messages stay text: {typed:,}."
    if ending := chats.renderer.ending:
        last = chats.special.findall(ending)[-1:]
        token = chats.encoder.token_id(last[0] if last else ending)
        if token is None or token != chats.encoder.info.eos_id:
            which = repr(ending) if token is None else f"{last[0] if last else ending} (id {token})"
            yield f"Answers end with {which}, which is not the tokenizer's EOS. Stop generating on it."
    if pack != "best-fit":
        yield (
            "A training window can part an answer from its question. "
            "--pack best-fit with --seq-len keeps each conversation in one block."
        )


def _warnings(chats: ChatEncoder, decided: Decided, tally: Tally) -> Iterator[str]:
    markers = dict.fromkeys(_MARKER.findall(chats.renderer.trial_text))
    if split := [marker for marker in markers if chats.encoder.token_id(marker) is None]:
        yield (
            f"the template's markers are not single tokens of this tokenizer: {' '.join(split)}. "
            "Check that the two belong together. --chat-template plain needs no markers."
        )
    if not chats.renderer.ending and chats.chat.train_on != "all":
        yield "no token that ends an answer is trained on, so a model cannot learn to stop. Check the template."
    if (calls := tally.sums["tool_calls"]) and not chats.tool_renderer.writes_calls:
        yield f"the template leaves out tool calls, which {calls:,} answers have. Pass another --chat-template."
    if unknown := tally.sums["trained_unknown"]:
        yield f"trained tokens that are unknown to the tokenizer: {unknown:,}. A model will learn to write them."
    for reason in ("no_answer", "template", "too_long"):
        if count := tally.dropped[reason]:
            cause = decided.records.rejection if reason == "template" else REASONS[reason][1]
            place = tally.occurrences[reason][0].place
            yield f"conversations dropped as {reason}: {count:,}, first at {place} ({cause})."
