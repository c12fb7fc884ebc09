"""tiktoken's rank files, whose ids the tiktoken library defines.

Such a file lists tokens and their ranks, but neither the pre-tokenizer's pattern nor the special tokens.
--tiktoken names these: `RULE`, or `RULE,TOKEN,TOKEN=ID,...` with special tokens in place of the rule's own.
`RULE:SIZE` in place of `RULE` declares that another vocabulary, of that many ranks, splits text by the rule.
"""

import binascii
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from corpusmill.encoders.base import (
    Encoded,
    Engine,
    Ids,
    LibraryEncoder,
    SpecialToken,
    SpecialTokens,
    TokenizerInfo,
    from_rows,
    once,
)
from corpusmill.encoders.bpe.rules import CL100K, RULES, Rule
from corpusmill.encoders.files import RULE_SEPARATOR
from corpusmill.errors import SettingsError, require

END_OF_TEXT, _LLAMA_BOS, _LLAMA_EOS = "<|endoftext|>", "<|begin_of_text|>", "<|end_of_text|>"


class Family(NamedTuple):
    """What a rank file leaves out, for a family of models that publishes one."""

    rule: Rule
    sizes: tuple[int, ...]  # The numbers of ranks in the family's files.
    special: Sequence[str]  # As --tiktoken would list them.
    nfc: bool = False

    def encodes_as(self, other: "Family") -> bool:
        return (self.rule, self.nfc) == (other.rule, other.nfc)


def _llama_specials(size: int, named: dict[int, str], kind: str = "") -> list[str]:
    """A range of Llama's special tokens. Those without a name are reserved, and numbered in turn."""
    reserved = _reserved(kind, count())
    return [f"<|{named[place]}|>" if place in named else next(reserved) for place in range(size)]


def _reserved(kind: str, numbers: Iterable[int]) -> Iterator[str]:
    return (f"<|{kind}reserved_special_token_{number}|>" for number in numbers)


_LLAMA3 = _llama_specials(
    256,
    {
        0: "begin_of_text",
        1: "end_of_text",
        4: "finetune_right_pad_id",
        6: "start_header_id",
        7: "end_header_id",
        8: "eom_id",
        9: "eot_id",
        10: "python_tag",
    },
)
_LLAMA4 = [
    *(_LLAMA_BOS, _LLAMA_EOS, "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"),
    *("<|header_start|>", "<|header_end|>", "<|eom|>", "<|eot|>", "<|step|>"),
    *_reserved("text_post_train_", range(6)),
    *("<|python_start|>", "<|python_end|>", "<|finetune_right_pad|>"),
    *_reserved("text_post_train_", range(8, 69)),
    *_llama_specials(
        1054,
        {
            0: "image_start",
            1: "image_end",
            4: "tile_x_separator",
            5: "tile_y_separator",
            10: "image",
            12: "patch",
        },
        "vision_",
    ),
    *_llama_specials(10, {8: "reasoning_thinking_start", 9: "reasoning_thinking_end"}, "reasoning_"),
    *_reserved("", range(904)),
]
_CL100K = [
    f"{END_OF_TEXT}=100257",
    "<|fim_prefix|>",
    "<|fim_middle|>",
    "<|fim_suffix|>",
    "<|endofprompt|>=100276",
]
_QWEN = [END_OF_TEXT, "<|im_start|>", "<|im_end|>", *(f"<|extra_{number}|>" for number in range(205))]

_FAMILIES = {
    "gpt2": Family(RULES["gpt2"], (50_256, 50_280), [f"{END_OF_TEXT}=50256"]),  # r50k and p50k
    "cl100k": Family(CL100K, (100_256,), _CL100K),
    "o200k": Family(RULES["o200k"], (199_998,), [f"{END_OF_TEXT}=199999", "<|endofprompt|>=200018"]),
    "llama3": Family(RULES["llama3"], (128_000,), _LLAMA3),
    "llama4": Family(RULES["o200k"], (200_000,), _LLAMA4),
    "qwen": Family(RULES["qwen"], (151_643,), _QWEN, nfc=True),
}


def is_rank_file(content: bytes) -> bool:
    return re.match(rb"[A-Za-z0-9+/]+={0,2} \d+\r?\n", content) is not None


class TiktokenEncoder(LibraryEncoder):
    def __init__(self, content: bytes, name: str, option: str | None) -> None:
        super().__init__("tiktoken")
        rule, *tokens = (part.strip() for part in (option or "").split(","))
        self._ranks = _read_ranks(content, name)
        self._family = _choose_family(rule, len(self._ranks), name, lists_tokens=bool(tokens))
        self.special_ids = _assign_special_ids(
            tokens or self._family.special, set(self._ranks.values()), name
        )
        self._package = require("tiktoken", extra="tiktoken", purpose="A tiktoken rank file")
        fingerprinted = orjson.dumps([self._family.rule.patterns, self.special_ids]) + b" ".join(
            content.split()
        )
        versions = {"tiktoken": self._package.__version__}
        if self._family.nfc:
            versions["unicodedata"] = unicodedata.unidata_version
        self.info = TokenizerInfo(
            name=f"{name}{RULE_SEPARATOR}{option}",
            fingerprint=hashlib.sha256(fingerprinted).hexdigest(),
            versions=versions,
            vocab_size=max(*self._ranks.values(), *self.special_ids.values()) + 1,
            bos_id=self.special_ids.get(_LLAMA_BOS),
            eos_id=self.special_ids.get(_LLAMA_EOS, self.special_ids.get(END_OF_TEXT)),
        )
        self._library = once(self._load)

    def decode(self, ids: Ids) -> str:
        return str(self._library().decode(ids.tolist()))

    def token_id(self, token: str) -> int | None:
        return self.special_ids.get(token, self._ranks.get(token.encode(errors="surrogatepass")))

    def special_tokens(self, *, legacy: bool = False) -> SpecialTokens:
        return SpecialTokens({text: SpecialToken(token) for text, token in self.special_ids.items()}, self)

    def _encode_reference(self, texts: pa.Array) -> Encoded:
        strings = texts.to_pylist()
        if self._family.nfc:
            strings = [unicodedata.normalize("NFC", text) for text in strings]
        rows = map(self._library().encode_ordinary, strings)
        return from_rows([np.array(row, np.uint32) for row in rows], self.info.dtype)

    def _compile(self) -> Engine:
        from corpusmill.encoders.bpe.engine import from_tiktoken

        return from_tiktoken(self, self._ranks, self._family.rule, nfc=self._family.nfc)

    def _load(self) -> Any:
        (pattern,) = self._family.rule.patterns
        return self._package.Encoding(
            self.info.name, pat_str=pattern, mergeable_ranks=self._ranks, special_tokens=self.special_ids
        )


def _choose_family(rule: str, size: int, name: str, *, lists_tokens: bool) -> Family:
    """Any rule encodes with any ranks, so only the file's size can show that the wrong one was named."""
    rule, _, declared = rule.partition(":")
    if rule not in _FAMILIES:
        raise SettingsError(
            f"{name}: a tiktoken rank file does not say how text is split. "
            f"Pass --tiktoken with one of: {', '.join(_FAMILIES)}."
        )
    family = _FAMILIES[rule]
    owner = next((key for key, other in _FAMILIES.items() if size in other.sizes), None)
    if declared:
        fits = declared == str(size)
    elif lists_tokens:  # Only the splitting is the family's then.
        fits = owner is None or family.encodes_as(_FAMILIES[owner])
    else:
        fits = owner == rule
    if not fits:
        hint = f"Pass --tiktoken {owner}, whose size that is." if owner else "Check that the file is whole."
        raise SettingsError(
            f"{name}: has {size} ranks, and the rule {rule} is for a file of {declared or family.sizes[0]}, so "
            f"the ids could be wrong. {hint} For a vocabulary of its own that splits text exactly as "
            f"{rule} does, write the rule as {rule}:{size}"
        )
    return family


def _read_ranks(content: bytes, name: str) -> dict[bytes, int]:
    fields = content.split()
    hint = "Download it again, or pass another --tokenizer."
    try:
        ranks = dict(zip(map(binascii.a2b_base64, fields[::2]), map(int, fields[1::2]), strict=True))
    except ValueError as error:
        raise SettingsError(f"{name}: not a tiktoken rank file throughout, or cut short. {hint}") from error
    if (
        2 * len(set(ranks.values())) < len(fields)
        or not 0 <= min(ranks.values()) <= max(ranks.values()) < 1 << 31
    ):
        raise SettingsError(f"{name}: a token or a rank is listed twice, or a rank is out of range. {hint}")
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise SettingsError(f"{name}: lacks a token for some byte, so it cannot spell all text. {hint}")
    return ranks


def _assign_special_ids(tokens: Sequence[str], taken: set[int], name: str) -> dict[str, int]:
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
