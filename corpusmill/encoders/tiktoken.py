"""tiktoken's rank files, whose ids the tiktoken library defines.

Such a file lists tokens and their ranks, and says nothing of how text is split or which tokens are special.
An option names these: `RULE`, or `RULE,TOKEN,TOKEN=ID,...` with special tokens in place of the rule's own.
"""

import binascii
import hashlib
import re
from itertools import count
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from corpusmill.encoders.base import Encoded, Engine, Ids, LibraryEncoder, TokenizerInfo
from corpusmill.encoders.bpe.rules import CL100K, RULES
from corpusmill.encoders.once import once
from corpusmill.encoders.ragged import from_rows
from corpusmill.errors import SettingsError, require

IN_NAME = (
    "#tiktoken="  # The option follows this in a tokenizer's name, so that the name alone loads it again.
)
_END_OF_TEXT, _LLAMA3_BOS, _LLAMA3_EOS = "<|endoftext|>", "<|begin_of_text|>", "<|end_of_text|>"
_LLAMA3_NAMES = {
    0: _LLAMA3_BOS,
    1: _LLAMA3_EOS,
    4: "<|finetune_right_pad_id|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    8: "<|eom_id|>",
    9: "<|eot_id|>",
    10: "<|python_tag|>",
}
_RESERVED = (f"<|reserved_special_token_{number}|>" for number in count())
# Each rule, with its usual special tokens as the option would name them.
_FAMILIES = {
    "gpt2": (RULES["gpt2"], [f"{_END_OF_TEXT}=50256"]),
    "cl100k": (
        CL100K,
        [
            f"{_END_OF_TEXT}=100257",
            "<|fim_prefix|>",
            "<|fim_middle|>",
            "<|fim_suffix|>",
            "<|endofprompt|>=100276",
        ],
    ),
    "o200k": (RULES["o200k"], [f"{_END_OF_TEXT}=199999", "<|endofprompt|>=200018"]),
    "llama3": (RULES["llama3"], [_LLAMA3_NAMES.get(place) or next(_RESERVED) for place in range(256)]),
    "qwen": (
        RULES["qwen"],
        [_END_OF_TEXT, "<|im_start|>", "<|im_end|>", *(f"<|extra_{n}|>" for n in range(205))],
    ),
}


def is_rank_file(content: bytes) -> bool:
    return re.match(rb"[A-Za-z0-9+/]+={0,2} \d+\r?\n", content) is not None


class TiktokenEncoder(LibraryEncoder):
    def __init__(self, content: bytes, name: str, option: str | None) -> None:
        super().__init__("tiktoken")
        family, *tokens = (part.strip() for part in (option or "").split(","))
        if family not in _FAMILIES:
            raise SettingsError(
                f"{name}: a tiktoken rank file does not say how text is split. "
                f"Pass --tiktoken with one of: {', '.join(_FAMILIES)}."
            )
        self._rule, usual = _FAMILIES[family]
        self._ranks = _read_ranks(content, name)
        self.special_ids = _number(tokens or usual, set(self._ranks.values()), name)
        self._package = require("tiktoken", extra="tiktoken", purpose="A tiktoken rank file")
        decisive = orjson.dumps([self._rule.patterns, self.special_ids]) + b" ".join(content.split())
        self.info = TokenizerInfo(
            name=f"{name}{IN_NAME}{option}",
            fingerprint=hashlib.sha256(decisive).hexdigest(),
            versions={"tiktoken": self._package.__version__},
            vocab_size=max(*self._ranks.values(), *self.special_ids.values()) + 1,
            bos_id=self.special_ids.get(_LLAMA3_BOS),
            eos_id=self.special_ids.get(_LLAMA3_EOS, self.special_ids.get(_END_OF_TEXT)),
        )
        self._library = once(self._load)

    def decode(self, ids: Ids) -> str:
        return str(self._library().decode(ids.tolist()))

    def token_id(self, token: str) -> int | None:
        return self.special_ids.get(token, self._ranks.get(token.encode(errors="surrogatepass")))

    def _encode_reference(self, texts: pa.Array) -> Encoded:
        rows = map(self._library().encode_ordinary, texts.to_pylist())
        return from_rows([np.array(row, np.uint32) for row in rows], self.info.dtype)

    def _compile(self) -> Engine:
        from corpusmill.encoders.bpe.byte_level import from_ranks

        return from_ranks(self, self._ranks, self._rule)

    def _load(self) -> Any:
        (pattern,) = self._rule.patterns
        return self._package.Encoding(
            self.info.name, pat_str=pattern, mergeable_ranks=self._ranks, special_tokens=self.special_ids
        )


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


def _number(tokens: list[str], taken: set[int], name: str) -> dict[str, int]:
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
