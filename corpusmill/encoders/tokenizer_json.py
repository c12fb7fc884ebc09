"""Hugging Face `tokenizer.json` files, whose ids the tokenizers library defines."""

import hashlib
import os
import re
from itertools import chain, count, pairwise
from operator import add
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from corpusmill.arrow import string_buffers
from corpusmill.encoders.base import (
    Encoded,
    Engine,
    Ids,
    LibraryEncoder,
    SpecialToken,
    SpecialTokens,
    TokenizerInfo,
    UnsupportedError,
    from_rows,
    once,
)
from corpusmill.encoders.bpe.rules import RULES
from corpusmill.encoders.files import declared_tokens, special_token_ids, tokenizer_config
from corpusmill.errors import SettingsError, require
from corpusmill.process import return_freed_memory

Config = dict[str, Any]
# Mistral's Tekken vocabulary is recognised by its last token, 后汉书, since fine-tuned models rename the special ones.
_TEKKEN_LAST_TOKEN, _TEKKEN_LAST_ID = "åĲİæ±īä¹¦", 131_071
# tokenizers 0.2x holds about 100 bytes for each token of a call.
_CALL_BYTES = 1 << 18


class TokenizerJsonEncoder(LibraryEncoder):
    """Encodes without the file's template, truncation, padding and dropout.

    `folder` holds the files that name BOS, EOS and padding; without it, the content is taken as it is.
    With `match_special`, text that spells a special token becomes that token, as in transformers.
    """

    def __init__(
        self, content: bytes, name: str, *, folder: Path | None = None, match_special: bool = False
    ) -> None:
        super().__init__("tokenizers")
        declared = list(declared_tokens(folder).values()) if folder else []
        try:
            config = _without_template(orjson.loads(content))
            if folder and _fix_mistral_regex(config, folder):
                content = orjson.dumps(config)
            vocab = _vocabulary(config)
            vocab_size = max(vocab.values()) + 1
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise SettingsError(
                f"{name}: not a tokenizer.json, or cut short. Download it again, or pass another --tokenizer."
            ) from error
        model, added = config["model"], config["added_tokens"]
        # Tokens that only the files beside it declare have ids and are decoded, but text never gives them.
        extra = list(dict.fromkeys(token["content"] for token in declared if token["content"] not in vocab))
        vocab.update(zip(extra, count(vocab_size)))
        vocab_size += len(extra)
        special = {vocab[token["content"]] for token in (*added, *declared) if token.get("special")}
        roles = special_token_ids(folder, vocab, special) if folder else {}
        fingerprinted = orjson.dumps(
            [config | {"decoder": None}, match_special, *extra], option=orjson.OPT_SORT_KEYS
        )
        self.info = TokenizerInfo(
            name=name,
            fingerprint=hashlib.sha256(fingerprinted).hexdigest(),
            versions={"tokenizers": _import_tokenizers().__version__},
            vocab_size=vocab_size,
            bos_id=roles.get("bos"),
            eos_id=roles.get("eos"),
            pad_id=roles.get("pad"),
            unk_id=model.get("unk_id", vocab.get(model.get("unk_token"))),
        )
        # As Python objects a large vocabulary takes over 100 MB, so the file is parsed again when it is needed.
        self._content, self._match_special = content, match_special
        self._added_ids = {token["content"]: vocab[token["content"]] for token in added}
        self._declared_ids = {spelling: vocab[spelling] for spelling in extra}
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
        library = _Library(self._decoding | {"model": model}, self.info.name, match_special=False)
        return library.decode(np.array([vocab[token] for token in tokens]))

    def token_id(self, token: str) -> int | None:
        import pyarrow.compute as pc  # It takes long to import, and a cached run does without it.

        is_it = pc.equal(self._tokens.view(pa.binary()), token.encode(errors="surrogatepass"))
        found = self._ids[np.asarray(is_it)]
        return int(found[-1]) if len(found) else None

    def special_tokens(self, *, legacy: bool = False) -> SpecialTokens:
        config, name = self._read_config(), self.info.name
        added = [token for token in config["added_tokens"] if token.get("special")]
        by_text = {text: SpecialToken(token) for text, token in self._declared_ids.items()} | {
            token["content"]: SpecialToken(
                self._added_ids[token["content"]], token["lstrip"], token["rstrip"]
            )
            for token in added
        }
        continuation, normalizing = self, None
        if (unprefixed := _without_first_space(config.get("pre_tokenizer"))) != config.get("pre_tokenizer"):
            continuation = TokenizerJsonEncoder(orjson.dumps(config | {"pre_tokenizer": unprefixed}), name)
        if config.get("normalizer") and any(token["normalized"] for token in added):
            normalizing = TokenizerJsonEncoder(orjson.dumps(config), name, match_special=True)
        return SpecialTokens(by_text, continuation, normalizing)

    def _read_config(self) -> Config:
        return _without_template(orjson.loads(self._content))

    def _encoding_config(self) -> Config:
        return self._read_config() if self._match_special else _hide_special_tokens(self._read_config())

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
        from corpusmill.encoders.compiled.rewriting import JsonConfig

        matched = [
            token["content"]
            for token in config["added_tokens"]
            if self._match_special or not token["special"]
        ]
        file = JsonConfig(config, {token: self._added_ids[token] for token in matched}, _merge_pairs(model))
        if "merges" not in model:
            from corpusmill.encoders.unigram.tokenizer_json import from_json
        elif [step["type"] for step in file.splitters[-1:]] == ["ByteLevel"]:
            from corpusmill.encoders.bpe.engine import byte_level_from_json as from_json
        elif model.get("byte_fallback"):
            from corpusmill.encoders.bpe.engine import byte_fallback_from_json as from_json
        else:
            raise UnsupportedError("its BPE is not byte-level and has no byte fallback")
        return from_json(self, file)

    def _load(self) -> "_Library":
        config = self._encoding_config()
        library = _Library(config, self.info.name, match_special=self._match_special)
        # Respelling keeps the order of the added tokens.
        for token, spelling in zip(
            dict.fromkeys(token["content"] for token in config["added_tokens"]), self._added_ids, strict=True
        ):
            # Version 1 knows a token that it normalises only by its normal form.
            if library.token_id(token) not in (None, self._added_ids[spelling]):
                raise SettingsError(
                    f"{self.info.name}: the id of the added token {spelling!r} is at odds with the "
                    "vocabulary. Load the tokenizer with transformers and save it again."
                )
        return library


def _merge_pairs(model: Config) -> tuple[list[str], list[str]]:
    """The left and the right token of each merge. Older files write the two with a space between them."""
    merges = model.get("merges") or []
    if merges and isinstance(merges[0], str):
        sides = " ".join(merges[merges[0].startswith("#version") :]).split(" ")
    else:
        sides = list(chain.from_iterable(merges))
    return sides[::2], sides[1::2]


def _without_template(config: Config) -> Config:
    """The config without its post-processor, truncation, padding and dropout."""
    model = config["model"] | ({"dropout": None} if "merges" in config["model"] else {})
    off = {"post_processor": None, "truncation": None, "padding": None}
    added = [token for token in config.get("added_tokens") or [] if token["content"]]
    return config | off | {"model": model, "added_tokens": added}


def _without_first_space(step: Any) -> Any:
    """The pre-tokenizer without the prefix space that it adds only at the start of a text."""
    if step and step["type"] == "Sequence":
        return step | {"pretokenizers": list(map(_without_first_space, step["pretokenizers"]))}
    return step | {"prepend_scheme": "never"} if step and step.get("prepend_scheme") == "first" else step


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
    lefts, rights = _merge_pairs(model)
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


def _fix_mistral_regex(config: dict[str, Any], folder: Path) -> bool:
    """Replace Llama 3's pattern with Tekken's in a Tekken vocabulary, and say whether that was needed.

    Mistral published some files, Small 3.1's among them, with the converter's default pattern, though the
    models were trained with Tekken's. transformers does the same when it is given `fix_mistral_regex=True`.
    """
    match config:
        case {
            "model": {"vocab": dict(vocab)},
            "pre_tokenizer": {"pretokenizers": [{"pattern": {"Regex": str(found)} as pattern}, *_]},
        } if (
            vocab.get(_TEKKEN_LAST_TOKEN) == _TEKKEN_LAST_ID
            and (found,) == RULES["llama3"].patterns
            and tokenizer_config(folder).get("fix_mistral_regex") is not False
        ):
            (pattern["Regex"],) = RULES["tekken"].patterns
            return True
    return False


def _import_tokenizers() -> ModuleType:
    return require("tokenizers", extra="hf", purpose="A tokenizer.json")


class _Library:
    """One interface to the tokenizers library, whose versions 0.2x and 1.x are called differently.

    It encodes on the calling thread, which the library offers only as a setting of the whole process.
    """

    def __init__(self, config: dict[str, Any], name: str, *, match_special: bool) -> None:
        library = _import_tokenizers()
        self._name, self._match_special = name, match_special
        self._compiled = hasattr(library, "CompiledTokenizer")  # From version 1 on.
        try:
            self._tokenizer = library.Tokenizer.from_str(orjson.dumps(config).decode())
            if self._compiled:
                library.set_max_threads(1)
                self._tokenizer = self._tokenizer.compile()
            else:
                os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
                self._tokenizer.encode_special_tokens = not match_special
        except Exception as error:  # Version 0.2x raises this class itself.
            raise self._error("load it", error) from error

    def encode(self, texts: pa.Array) -> list[Ids]:
        try:
            return self._encode_compiled(texts) if self._compiled else self._encode_in_slices(texts)
        except MemoryError:
            raise
        except Exception as error:
            raise self._error("encode with it", error) from error

    def decode(self, ids: Ids) -> str:
        return str(self._tokenizer.decode(ids.tolist(), skip_special_tokens=False))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def _encode_compiled(self, texts: pa.Array) -> list[Ids]:
        encodings = self._tokenizer.encode_batch(
            texts.to_numpy(zero_copy_only=False).tolist(),
            add_special_tokens=False,
            encode_special_tokens=not self._match_special,
        )
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    def _encode_in_slices(self, texts: pa.Array) -> list[Ids]:
        slices = string_buffers(texts)[1][:-1] // _CALL_BYTES
        cuts = [0, *(np.flatnonzero(np.diff(slices)) + 1).tolist(), len(texts)]
        return [
            np.array(encoding.ids, np.uint32)
            for start, stop in pairwise(cuts)
            for encoding in self._tokenizer.encode_batch_fast(
                texts[start:stop].to_numpy(zero_copy_only=False).tolist(), add_special_tokens=False
            )
        ]

    def _error(self, action: str, error: Exception) -> SettingsError:
        cause = " ".join(str(error).split())
        return SettingsError(
            f"{self._name}: tokenizers {_import_tokenizers().__version__} cannot {action} ({cause}). "
            "Download the tokenizer again, or upgrade that package."
        )
