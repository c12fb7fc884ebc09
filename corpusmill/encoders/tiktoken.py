"""tiktoken's rank files, whose ids the tiktoken library defines.

Such a file lists tokens and their ranks, and says nothing of how text is split or which tokens are special.
An option names these: `RULE`, or `RULE,TOKEN,TOKEN=ID,...` with special tokens in place of the rule's own.
`RULE:SIZE` in place of `RULE` declares that another vocabulary, of that many ranks, splits text by the rule.
"""

import binascii
import hashlib
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from corpusmill.encoders.base import Encoded, Engine, Ids, LibraryEncoder, TokenizerInfo
from corpusmill.encoders.once import once
from corpusmill.encoders.ragged import from_rows
from corpusmill.encoders.tiktoken_families import END_OF_TEXT, FAMILIES, LLAMA_BOS, LLAMA_EOS, Family
from corpusmill.errors import SettingsError, require

IN_NAME = (
    "#tiktoken="  # The option follows this in a tokenizer's name, so that the name alone loads it again.
)


def is_rank_file(content: bytes) -> bool:
    return re.match(rb"[A-Za-z0-9+/]+={0,2} \d+\r?\n", content) is not None


class TiktokenEncoder(LibraryEncoder):
    def __init__(self, content: bytes, name: str, option: str | None) -> None:
        super().__init__("tiktoken")
        rule, *tokens = (part.strip() for part in (option or "").split(","))
        self._ranks = _read_ranks(content, name)
        self._family = _choose_family(rule, len(self._ranks), name, lists_tokens=bool(tokens))
        self.special_ids = _number(tokens or self._family.special, set(self._ranks.values()), name)
        self._package = require("tiktoken", extra="tiktoken", purpose="A tiktoken rank file")
        decisive = orjson.dumps([self._family.rule.patterns, self.special_ids]) + b" ".join(content.split())
        versions = {"tiktoken": self._package.__version__}
        if self._family.nfc:
            versions["unicodedata"] = unicodedata.unidata_version
        self.info = TokenizerInfo(
            name=f"{name}{IN_NAME}{option}",
            fingerprint=hashlib.sha256(decisive).hexdigest(),
            versions=versions,
            vocab_size=max(*self._ranks.values(), *self.special_ids.values()) + 1,
            bos_id=self.special_ids.get(LLAMA_BOS),
            eos_id=self.special_ids.get(LLAMA_EOS, self.special_ids.get(END_OF_TEXT)),
        )
        self._library = once(self._load)

    def decode(self, ids: Ids) -> str:
        return str(self._library().decode(ids.tolist()))

    def token_id(self, token: str) -> int | None:
        return self.special_ids.get(token, self._ranks.get(token.encode(errors="surrogatepass")))

    def _encode_reference(self, texts: pa.Array) -> Encoded:
        strings = texts.to_pylist()
        if self._family.nfc:
            strings = [unicodedata.normalize("NFC", text) for text in strings]
        rows = map(self._library().encode_ordinary, strings)
        return from_rows([np.array(row, np.uint32) for row in rows], self.info.dtype)

    def _compile(self) -> Engine:
        from corpusmill.encoders.bpe.byte_level import from_ranks

        return from_ranks(self, self._ranks, self._family.rule, nfc=self._family.nfc)

    def _load(self) -> Any:
        (pattern,) = self._family.rule.patterns
        return self._package.Encoding(
            self.info.name, pat_str=pattern, mergeable_ranks=self._ranks, special_tokens=self.special_ids
        )


def _choose_family(rule: str, size: int, name: str, *, lists_tokens: bool) -> Family:
    """Any rule encodes with any ranks, so only the file's size can show that the wrong one was named."""
    rule, _, declared = rule.partition(":")
    if rule not in FAMILIES:
        raise SettingsError(
            f"{name}: a tiktoken rank file does not say how text is split. "
            f"Pass --tiktoken with one of: {', '.join(FAMILIES)}."
        )
    family = FAMILIES[rule]
    owner = next((key for key, other in FAMILIES.items() if size in other.sizes), None)
    if declared:
        fits = declared == str(size)
    elif lists_tokens:  # Only the splitting is the family's then.
        fits = owner is None or family.encodes_as(FAMILIES[owner])
    else:
        fits = owner == rule
    if not fits:
        way_out = (
            f"Pass --tiktoken {owner}, whose size that is." if owner else "Check that the file is whole."
        )
        raise SettingsError(
            f"{name}: has {size} ranks, and the rule {rule} is for a file of {declared or family.sizes[0]}, so "
            f"the ids could be wrong. {way_out} For a vocabulary of its own that splits text exactly as "
            f"{rule} does, write the rule as {rule}:{size}"
        )
    return family


def _read_ranks(content: bytes, name: str) -> dict[bytes, int]:
    fields = content.split()
    way_out = "Download it again, or pass another --tokenizer."
    try:
        ranks = dict(zip(map(binascii.a2b_base64, fields[::2]), map(int, fields[1::2]), strict=True))
    except ValueError as error:
        raise SettingsError(
            f"{name}: not a tiktoken rank file throughout, or cut short. {way_out}"
        ) from error
    if (
        2 * len(set(ranks.values())) < len(fields)
        or not 0 <= min(ranks.values()) <= max(ranks.values()) < 1 << 31
    ):
        raise SettingsError(
            f"{name}: a token or a rank is listed twice, or a rank is out of range. {way_out}"
        )
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise SettingsError(f"{name}: lacks a token for some byte, so it cannot spell all text. {way_out}")
    return ranks


def _number(tokens: Sequence[str], taken: set[int], name: str) -> dict[str, int]:
    """Each special token's id. One that is not given follows the one before it, or the last rank."""
    special: dict[str, int] = {}
    token_id = max(taken)
    for entry in tokens:
        given = re.fullmatch(r"(.+)=([0-9]{1,9})", entry)
        token, token_id = (given[1], int(given[2])) if given else (entry, token_id + 1)
        if not token or token in special or token_id in taken:
            raise SettingsError(
                f"{name}: the special token {token!r} is empty or named twice, or its id, {token_id}, is taken. "
                "Name this file's own, as in: --tiktoken 'gpt2,<|endoftext|>,<|pad|>=60000'"
            )
        special[token] = token_id
        taken.add(token_id)
    return special
