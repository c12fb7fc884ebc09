"""The `binaryllm` tokenizer: an id is two bytes of UTF-8, big-endian, and an odd last byte stands alone."""

import hashlib
import re
from collections.abc import Iterable
from itertools import groupby

import numpy as np
import pyarrow as pa

from corpusmill.arrow import sizes_of, string_buffers
from corpusmill.encoders.base import Encoded, Encoder, Ids, TokenizerInfo, from_rows

PAIRS = 1 << 16
BOS_ID, EOS_ID = PAIRS, PAIRS + 1
VOCAB_SIZE = PAIRS + 2
_SPECIAL = {BOS_ID: "<BOS>", EOS_ID: "<EOS>"}


def encode_text(text: str) -> Ids:
    """The ids of one text. An empty text is the single id 0."""
    data = text.encode() or b"\0"
    if len(data) % 2:
        data = data[:-1] + b"\0" + data[-1:]
    return np.frombuffer(data, ">u2")


def decode_text(ids: Iterable[int]) -> str:
    """The text of one document's ids, all below `PAIRS`.

    An id under 256 is a NUL and a byte, except at the end: there it may also be an odd last byte,
    which is far likelier.
    """
    data = np.fromiter(ids, ">u2").tobytes()
    if data[-2:-1] == b"\0":
        data = data[:-2] + data[-1:]
    return data.decode(errors="replace")


def pair_token(pair: int) -> str:
    return f"<U{pair:04X}>"


def pair_id(token: str) -> int | None:
    return int(token[2:6], 16) if re.fullmatch(r"<U[0-9A-Fa-f]{4}>", token) else None


class BinaryLLMEncoder(Encoder):
    info = TokenizerInfo(
        name="binaryllm",
        fingerprint=hashlib.sha256(b"binaryllm").hexdigest(),
        versions={},
        vocab_size=VOCAB_SIZE,
        bos_id=BOS_ID,
        eos_id=EOS_ID,
    )
    engine = "numpy"

    def decode(self, ids: Ids) -> str:
        return "".join(
            "".join(_SPECIAL[token] for token in run) if special else decode_text(run)
            for special, run in groupby(ids.tolist(), _SPECIAL.__contains__)
        )

    def token_id(self, token: str) -> int | None:
        return next((found for found, name in _SPECIAL.items() if name == token), pair_id(token))

    def _encode(self, texts: pa.Array) -> Encoded:
        import pyarrow.compute as pc

        # Padded with NULs to even lengths, the whole buffer reads as one run of pairs.
        lengths = sizes_of(texts)
        missing = np.where(lengths == 0, 2, lengths % 2)
        fill = pa.array(["", "\0", "\0\0"], texts.type)
        data, bounds = string_buffers(pc.binary_join_element_wise(texts, fill.take(missing), fill[0]))
        ids, offsets = data.view(">u2").astype(self.info.dtype), bounds // 2
        ids[offsets[1:][missing == 1] - 1] >>= 8
        return ids, offsets

    def _encode_reference(self, texts: pa.Array) -> Encoded:
        return from_rows([encode_text(text) for text in texts.to_pylist()], self.info.dtype)
