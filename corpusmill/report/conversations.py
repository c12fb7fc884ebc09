"""What a build says of its conversations: why it stops, or else an example, notes and warnings."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from corpusmill.chat.display import decode_stretches
from corpusmill.chat.encoder import ChatEncoder, chat_encoder
from corpusmill.chat.options import Chat
from corpusmill.curation.verdicts import REASONS, Verdict, count_reasons, judge
from corpusmill.encoders.base import Encoder
from corpusmill.errors import DataError, Diagnostic, TooMuchLost
from corpusmill.report.accounts import Decided, Tally
from corpusmill.settings.model import Pack, SourceOptions
from corpusmill.store.manifest import Findings
from corpusmill.store.parts import Rows, faulty
from corpusmill.text import storable

_MARKER = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,30}\]")
_SHOWN = 200  # Characters at each end of a stretch of the example.


def refuse_faults(
    source: str,
    pages: Iterable[Rows],
    describe: Callable[[Rows], list[str]],
    causes: dict[str, str],
    options: SourceOptions,
) -> None:
    """Fail a source for any conversation that needs a decision, or for too many that cannot be written."""
    records, dropped, counts, places = 0, Counter[str](), Counter[str](), dict[str, str]()
    for rows in pages if causes else ():
        records += len(rows)
        dropped.update(count_reasons(judge(rows, options)))
        for kind, found in faulty(rows).items():
            counts[kind] += int(found.sum())
            if found.any() and kind not in places:
                (places[kind],) = describe(rows[found][:1])
    if counts["refused"]:
        others = f" Records that stop the run: {counts['refused']:,} of {records:,}."
        raise DataError(f"{places['refused']}: {causes['refused']}{others}", source=source)
    is_empty = dropped.total() == records
    for kind, fault, way_out in (
        ("malformed", "are malformed", "Mend them"),
        ("template", "are rejected by the chat template", "Mend them, or pass another --chat-template"),
    ):
        if (count := counts[kind]) and (is_empty or (count > 1 and count / records > options.max_malformed)):
            way_out += "" if is_empty else ", or raise --max-malformed to drop them"
            raise TooMuchLost(
                f"{count:,} of {records:,} records {fault}, first at {places[kind]}: "
                f"{causes[kind].rstrip('.')}. {way_out}.",
                records,
                dropped,
                source,
            )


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
            Diagnostic(
                "split_markers",
                f"the template's markers are not single tokens of this tokenizer: {' '.join(split)}. "
                "Check that the two belong together. --chat-template plain needs no markers.",
            )
        )
    if unknown := tally.sums["trained_unknown"]:
        yield Diagnostic(
            "trained_unknown",
            f"trained tokens that are unknown to the tokenizer: {unknown:,}. A model will learn to write them.",
        )
    causes = decided.records.causes
    if "malformed" in causes:
        yield Diagnostic(
            "malformed_chat",
            f"{tally.occurrences['malformed'][0].place} is malformed: {causes['malformed']}.",
        )
    for reason in ("no_answer", "template", "too_long"):
        if count := tally.dropped[reason]:
            cause = causes.get(reason, REASONS[reason][1])
            place = tally.occurrences[reason][0].place
            yield Diagnostic(
                reason, f"conversations dropped as {reason}: {count:,}, first at {place} ({cause})."
            )
