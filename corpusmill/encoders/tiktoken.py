"""tiktoken's rank files and Mistral's tekken.json, whose ids the tiktoken library defines.

A rank file lists tokens and their ranks, but neither the pre-tokenizer's pattern nor the special tokens.
--tiktoken names these: `RULE`, or `RULE,TOKEN,TOKEN=ID,...` with special tokens in place of the rule's own.
`RULE:SIZE` in place of `RULE` declares that another vocabulary, of that many ranks, splits text by the rule.
"""

import binascii
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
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
from corpusmill.encoders.bpe.rules import CL100K, RULES
from corpusmill.encoders.files import RULE_SEPARATOR, declared_tokens
from corpusmill.errors import SettingsError, require

END_OF_TEXT, _LLAMA_BOS, _LLAMA_EOS = "<|endoftext|>", "<|begin_of_text|>", "<|end_of_text|>"
_HINT = "Download it again, or pass another --tokenizer."


class Family(NamedTuple):
    """What a rank file leaves out, for a family of models that publishes one."""

    pattern: str
    sizes: tuple[int, ...]  # The numbers of ranks in the family's files.
    special: Sequence[str]  # As --tiktoken would list them.
    nfc: bool = False
    roles: tuple[str, str, str] = (_LLAMA_BOS, _LLAMA_EOS, "")  # BOS, EOS and padding.

    def encodes_as(self, other: "Family") -> bool:
        return (self.pattern, self.nfc) == (other.pattern, other.nfc)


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
_TEKKEN = [  # For the early files, which name none.
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
]

_FAMILIES = {
    "gpt2": Family(RULES["gpt2"].patterns[0], (50_256, 50_280), [f"{END_OF_TEXT}=50256"]),  # r50k and p50k
    "cl100k": Family(CL100K.patterns[0], (100_256,), _CL100K),
    "o200k": Family(
        RULES["o200k"].patterns[0], (199_998,), [f"{END_OF_TEXT}=199999", "<|endofprompt|>=200018"]
    ),
    "llama3": Family(RULES["llama3"].patterns[0], (128_000,), _LLAMA3),
    "llama4": Family(RULES["o200k"].patterns[0], (200_000,), _LLAMA4),
    "qwen": Family(RULES["qwen"].patterns[0], (151_643,), _QWEN, nfc=True),
    "kimi": Family(RULES["kimi"].patterns[0], (163_584,), (), roles=("[BOS]", "[EOS]", "[PAD]")),
}


def _kimi_specials(first: int, folder: Path) -> list[str]:
    """Each release names its own, in the tokenizer_config.json beside the ranks."""
    named = {first: "[BOS]", first + 1: "[EOS]", first + 254: "[UNK]", first + 255: "[PAD]"}
    named |= {token: entry["content"] for token, entry in declared_tokens(folder).items()}
    return [named.get(token, f"<|reserved_token_{token}|>") for token in range(first, first + 256)]


def is_rank_file(content: bytes) -> bool:
    return re.match(rb"[A-Za-z0-9+/]+={0,2} \d+\r?\n", content) is not None


def is_tekken(content: bytes) -> bool:
    return b'"default_num_special_tokens"' in content and b'"token_bytes"' in content


def load_rank_file(content: bytes, name: str, option: str | None, folder: Path) -> "TiktokenEncoder":
    rule, *tokens = (part.strip() for part in (option or "").split(","))
    fields = content.split()
    ranks = _read_ranks(fields[::2], fields[1::2], name)
    family = _choose_family(rule, len(ranks), name, lists_tokens=bool(tokens))
    listed = tokens or family.special or _kimi_specials(len(ranks), folder)
    special_ids = _assign_special_ids(listed, set(ranks.values()), name)
    return TiktokenEncoder(f"{name}{RULE_SEPARATOR}{option}", b" ".join(fields), ranks, special_ids, family)


def load_tekken(content: bytes, name: str) -> "TiktokenEncoder":
    """Its special tokens have the first ids, and it lists more ranks than the model uses."""
    try:
        file = orjson.loads(content)
        config = file["config"]
        first, size = config["default_num_special_tokens"], config["default_vocab_size"]
        entries = file["vocab"][: size - first]
        spellings = [entry["token_bytes"].encode() for entry in entries]
        named = [token["token_str"] for token in file.get("special_tokens") or ()] or _TEKKEN
        special = [*named, *(f"<SPECIAL_{token}>" for token in range(len(named), first))]
        special_ids = dict(zip(special, range(first), strict=True))
        family = Family(str(config["pattern"]), (), (), roles=("<s>", "</s>", "<pad>"))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SettingsError(f"{name}: not a tekken.json throughout, or cut short. {_HINT}") from error
    ranks = _read_ranks(spellings, range(first, size), name)
    return TiktokenEncoder(name, b" ".join(spellings), ranks, special_ids, family)


class TiktokenEncoder(LibraryEncoder):
    """`listing` is the ranks as text, for the fingerprint."""

    def __init__(
        self, name: str, listing: bytes, ranks: dict[bytes, int], special_ids: dict[str, int], family: Family
    ) -> None:
        super().__init__("tiktoken")
        self._ranks, self.special_ids, self._family = ranks, special_ids, family
        self._package = require("tiktoken", extra="tiktoken", purpose="A tiktoken rank file or a tekken.json")
        versions = {"tiktoken": self._package.__version__}
        if family.nfc:
            versions["unicodedata"] = unicodedata.unidata_version
        bos, eos, pad = family.roles
        self.info = TokenizerInfo(
            name=name,
            fingerprint=hashlib.sha256(orjson.dumps([[family.pattern], special_ids]) + listing).hexdigest(),
            versions=versions,
            vocab_size=max(*ranks.values(), *special_ids.values()) + 1,
            bos_id=special_ids.get(bos),
            eos_id=special_ids.get(eos, special_ids.get(END_OF_TEXT)),
            pad_id=special_ids.get(pad),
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

        return from_tiktoken(self, self._ranks, self._family.pattern, nfc=self._family.nfc)

    def _load(self) -> Any:
        return self._package.Encoding(
            self.info.name,
            pat_str=self._family.pattern,
            mergeable_ranks=self._ranks,
            special_tokens=self.special_ids,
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


def _read_ranks(spellings: Sequence[bytes], numbers: Iterable[bytes | int], name: str) -> dict[bytes, int]:
    """From the tokens in base64, and their ranks."""
    try:
        ranks = dict(zip(map(binascii.a2b_base64, spellings), map(int, numbers), strict=True))
    except ValueError as error:
        raise SettingsError(f"{name}: its list of tokens is damaged, or cut short. {_HINT}") from error
    if len(set(ranks.values())) < len(spellings) or not all(0 <= rank < 1 << 31 for rank in ranks.values()):
        raise SettingsError(f"{name}: a token or a rank is listed twice, or a rank is out of range. {_HINT}")
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise SettingsError(f"{name}: lacks a token for some byte, so it cannot spell all text. {_HINT}")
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
