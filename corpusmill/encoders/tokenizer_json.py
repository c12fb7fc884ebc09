"""Hugging Face `tokenizer.json` files, whose ids the tokenizers library defines."""

import hashlib
import re
from itertools import chain, count
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from corpusmill.encoders.base import Encoded, Engine, Ids, LibraryEncoder, TokenizerInfo, UnsupportedError
from corpusmill.encoders.mistral import correct_pattern
from corpusmill.encoders.once import once
from corpusmill.encoders.ragged import from_rows
from corpusmill.encoders.special_tokens import declared_tokens, find_roles
from corpusmill.encoders.tokenizers_library import LibraryTokenizer, import_tokenizers
from corpusmill.errors import SettingsError
from corpusmill.process import return_freed_memory

Config = dict[str, Any]


class TokenizerJsonEncoder(LibraryEncoder):
    """Encodes without the file's template, truncation, padding and dropout.

    `folder` holds the files that name BOS, EOS and padding; without it, the content is taken as it is.
    With `match_special`, text that spells a special token becomes that token, as in transformers.
    """

    def __init__(
        self, content: bytes, name: str, *, folder: Path | None = None, match_special: bool = False
    ) -> None:
        super().__init__("tokenizers")
        declared = declared_tokens(folder) if folder else []
        try:
            config = _bare(orjson.loads(content))
            if folder and correct_pattern(config, folder):
                content = orjson.dumps(config)
            vocab = _vocabulary(config)
            vocab_size = max(vocab.values()) + 1
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise SettingsError(
                f"{name}: not a tokenizer.json, or cut short. Download it again, or pass another --tokenizer."
            ) from error
        model, added = config["model"], config["added_tokens"]
        # Tokens that only the files beside it declare have ids and are decoded, but text never gives them.
        beside = list(dict.fromkeys(token["content"] for token in declared if token["content"] not in vocab))
        vocab.update(zip(beside, count(vocab_size)))
        vocab_size += len(beside)
        special = {vocab[token["content"]] for token in (*added, *declared) if token.get("special")}
        roles = find_roles(folder, vocab, special) if folder else {}
        decisive = orjson.dumps(
            [config | {"decoder": None}, match_special, *beside], option=orjson.OPT_SORT_KEYS
        )
        self.info = TokenizerInfo(
            name=name,
            fingerprint=hashlib.sha256(decisive).hexdigest(),
            versions={"tokenizers": import_tokenizers().__version__},
            vocab_size=vocab_size,
            bos_id=roles.get("bos"),
            eos_id=roles.get("eos"),
            pad_id=roles.get("pad"),
            unk_id=model.get("unk_id", vocab.get(model.get("unk_token"))),
        )
        # As Python objects a large vocabulary takes over 100 MB, so the file is parsed again when it is needed.
        self._content, self._match_special = content, match_special
        self.added_ids = {token["content"]: vocab[token["content"]] for token in added}
        self.declared_ids = {spelling: vocab[spelling] for spelling in beside}
        self._decoding: Config = config | {
            "model": None,
            "added_tokens": [],
            "normalizer": None,
            "pre_tokenizer": None,
        }
        self._library = once(self._load)
        self._ids, self._tokens = _spellings(model, vocab)

    def decode(self, ids: Ids) -> str:
        # Decoding needs only these tokens' spellings. The whole tokenizer would take up to 300 MB more.
        found = self._ids.searchsorted(ids, "right") - 1
        tokens = self._tokens.take(found[self._ids[found] == ids]).to_pylist()
        if not tokens:
            return ""
        vocab = dict(zip(dict.fromkeys(tokens), count()))
        model = {"type": "WordLevel", "vocab": vocab, "unk_token": tokens[0]}
        library = LibraryTokenizer(self._decoding | {"model": model}, self.info.name, match_special=False)
        return library.decode(np.array([vocab[token] for token in tokens]))

    def token_id(self, token: str) -> int | None:
        import pyarrow.compute as pc  # It takes long to import, and a cached run does without it.

        is_it = pc.equal(self._tokens.view(pa.binary()), token.encode(errors="surrogatepass"))
        found = self._ids[np.asarray(is_it)]
        return int(found[-1]) if len(found) else None

    def read_config(self) -> Config:
        return _bare(orjson.loads(self._content))

    def _encoding_config(self) -> Config:
        return self.read_config() if self._match_special else _hide_special_tokens(self.read_config())

    def _encode_reference(self, texts: pa.Array) -> Encoded:
        return from_rows(self._library().encode(texts), self.info.dtype)

    def _compile(self) -> Engine:
        self._library()  # What the library has loaded is well-formed, which the engines rely on.
        engine = self._make_engine()
        # Loading a large vocabulary frees 100 MB and more, which glibc keeps and no other thread can use.
        return_freed_memory()
        return engine

    def _make_engine(self) -> Engine:
        config = self._encoding_config()
        model = config["model"]
        if "merges" not in model and not isinstance(model["vocab"], list):
            raise UnsupportedError("its model is neither BPE nor Unigram")
        from corpusmill.encoders.compiled.description import Description

        matched = [
            token["content"]
            for token in config["added_tokens"]
            if self._match_special or not token["special"]
        ]
        description = Description(config, {token: self.added_ids[token] for token in matched})
        if "merges" not in model:
            from corpusmill.encoders.unigram.tokenizer_json import from_json
        elif [step["type"] for step in description.splitters[-1:]] == ["ByteLevel"]:
            from corpusmill.encoders.bpe.byte_level import from_json
        elif model.get("byte_fallback"):
            from corpusmill.encoders.bpe.sentencepiece import from_json
        else:
            raise UnsupportedError("its BPE is not byte-level and has no byte fallback")
        return from_json(self, description)

    def _load(self) -> LibraryTokenizer:
        config = self._encoding_config()
        library = LibraryTokenizer(config, self.info.name, match_special=self._match_special)
        # Respelling keeps the order of the added tokens.
        for token, spelling in zip(
            dict.fromkeys(token["content"] for token in config["added_tokens"]), self.added_ids, strict=True
        ):
            # Version 1 knows a token that it normalises only by its normal form.
            if library.token_id(token) not in (None, self.added_ids[spelling]):
                raise SettingsError(
                    f"{self.info.name}: the id of the added token {spelling!r} is at odds with the "
                    "vocabulary. Load the tokenizer with transformers and save it again."
                )
        return library


def merge_sides(model: Config) -> tuple[list[str], list[str]]:
    """The left and the right token of each merge. Older files write the two with a space between them."""
    merges = model.get("merges") or []
    if merges and isinstance(merges[0], str):
        sides = " ".join(merges[merges[0].startswith("#version") :]).split(" ")
    else:
        sides = list(chain.from_iterable(merges))
    return sides[::2], sides[1::2]


def _bare(config: Config) -> Config:
    """The tokenizer without all that adds, removes or randomises ids."""
    model = config["model"] | ({"dropout": None} if "merges" in config["model"] else {})
    off = {"post_processor": None, "truncation": None, "padding": None}
    added = [token for token in config.get("added_tokens") or [] if token["content"]]
    return config | off | {"model": model, "added_tokens": added}


def _vocabulary(config: Config) -> dict[str, int]:
    """Every token's id. The library numbers added tokens itself, whatever ids the file gives them."""
    entries = config["model"]["vocab"]
    vocab = dict(entries) if isinstance(entries, dict) else {piece: i for i, (piece, _) in enumerate(entries)}
    next_id = len(entries)
    for token in config["added_tokens"]:
        if token["content"] not in vocab:
            vocab[token["content"]] = next_id
            next_id += 1
    return vocab


def _spellings(model: Config, vocab: dict[str, int]) -> tuple[Ids, pa.Array]:
    """The ids in order, and their tokens. A Unigram model may list a piece twice, and both ids are decoded."""
    pieces = [piece for piece, _ in model["vocab"]] if isinstance(model["vocab"], list) else []
    ids = np.array([*range(len(pieces)), *vocab.values()])
    tokens, order = [*pieces, *vocab], ids.argsort(kind="stable")
    return ids[order], pa.array([tokens[at] for at in order.tolist()], pa.string())


def _hide_special_tokens(config: Config) -> Config:
    """Respell the special tokens so that no text matches them.

    The library's `encode_special_tokens` only hands their spelling on to the model, and a model that
    has `</s>` in its vocabulary, such as T5's, then gives that id all the same.
    """
    model = config["model"]
    special = {token["content"] for token in config["added_tokens"] if token.get("special")}
    lefts, rights = merge_sides(model)
    # Those that the model needs for ordinary text keep their spelling.
    hidden = {
        spelling: f"{spelling} \U0010ffff"
        for spelling in special.difference(lefts, rights, map(add, lefts, rights))
        if len(spelling) > 1 and not re.fullmatch("<0x..>", spelling)
    }
    vocab = model["vocab"].copy()
    if isinstance(vocab, dict):
        vocab.update(
            {hiding: vocab.pop(spelling) for spelling, hiding in hidden.items() if spelling in vocab}
        )
    else:
        vocab = [[hidden[entry[0]], entry[1]] if entry[0] in hidden else entry for entry in vocab]
    model = model | {"vocab": vocab}
    if model.get("unk_token") in hidden:
        model["unk_token"] = hidden[model["unk_token"]]
    added = [t | {"content": hidden.get(t["content"], t["content"])} for t in config["added_tokens"]]
    return config | {"model": model, "added_tokens": added}
