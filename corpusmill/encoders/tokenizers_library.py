"""One face for the tokenizers library, whose versions 0.2x and 1.x are called differently."""

import os
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from corpusmill.arrow import string_buffers
from corpusmill.encoders.base import Ids
from corpusmill.errors import SettingsError, require

# Version 0.2x holds about 100 bytes for each token of a call.
_CALL_BYTES = 1 << 18


def import_tokenizers() -> ModuleType:
    return require("tokenizers", extra="hf", purpose="A tokenizer.json")


class LibraryTokenizer:
    """Encodes on the calling thread. The library offers that only as a setting of the whole process."""

    def __init__(self, config: dict[str, Any], name: str, *, match_special: bool) -> None:
        library = import_tokenizers()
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
            raise self._refusal("load it", error) from error

    def encode(self, texts: pa.Array) -> list[Ids]:
        try:
            return self._encode_compiled(texts) if self._compiled else self._encode_in_slices(texts)
        except MemoryError:
            raise
        except Exception as error:
            raise self._refusal("encode with it", error) from error

    def decode(self, ids: Ids) -> str:
        return str(self._tokenizer.decode(ids.tolist(), skip_special_tokens=False))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def _encode_compiled(self, texts: pa.Array) -> list[Ids]:
        encodings = self._tokenizer.encode_batch(
            _strings(texts), add_special_tokens=False, encode_special_tokens=not self._match_special
        )
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    def _encode_in_slices(self, texts: pa.Array) -> list[Ids]:
        slices = string_buffers(texts)[1][:-1] // _CALL_BYTES
        cuts = [0, *(np.flatnonzero(np.diff(slices)) + 1).tolist(), len(texts)]
        return [
            np.array(encoding.ids, np.uint32)
            for start, stop in pairwise(cuts)
            for encoding in self._tokenizer.encode_batch_fast(
                _strings(texts[start:stop]), add_special_tokens=False
            )
        ]

    def _refusal(self, action: str, error: Exception) -> SettingsError:
        cause = " ".join(str(error).split())
        return SettingsError(
            f"{self._name}: tokenizers {import_tokenizers().__version__} cannot {action} ({cause}). "
            "Download the tokenizer again, or upgrade that package."
        )


def _strings(texts: pa.Array) -> list[str]:
    strings: list[str] = texts.to_numpy(zero_copy_only=False).tolist()
    return strings
