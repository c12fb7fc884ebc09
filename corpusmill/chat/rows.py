"""A batch of conversations for a part. Signals and rules then see the conversations' text, not their records."""

from collections.abc import Collection
from hashlib import shake_128

import numpy as np
import pyarrow as pa

from corpusmill.chat.encoder import chat_encoder
from corpusmill.chat.options import Chat
from corpusmill.chat.shapes import Shapes
from corpusmill.chat.tokens import Encode
from corpusmill.curation.signal_names import column_of
from corpusmill.curation.signals import EncodedBatch
from corpusmill.encoders.base import Encoder
from corpusmill.readers.types import TextBatch
from corpusmill.store.parts import Columns


def encode_conversations(
    batch: TextBatch, columns: Columns, chat: Chat, encoder: Encoder, encode: Encode, signals: Collection[str]
) -> EncodedBatch:
    """It brings its own `status`, `hash`, `ids_hash` and any `sketches` and masked answers, and these columns:

    question_hash    XXH64 of the first user message
    cut_tokens       lost with its last turns
    trained_unknown  unknown tokens that are trained on
    typed_specials   special tokens that are spelled out in its messages
    refused          whether it stops the run
    """
    chats = chat_encoder(chat, encoder).encode(batch, encode, fold="sketches" in signals)
    columns, (ids, mask, offsets) = columns | chats.columns, chats.tokens
    if (masked := column_of("masked_answers")) in signals:
        conversations = map(Shapes(chat.fields).or_empty, batch.texts.view(pa.large_binary()).to_pylist())
        columns[masked] = np.array([its.masked_answers for its in conversations], np.int32)
    if "sketches" in signals:
        from corpusmill.curation.minhash import SKETCH_BYTES

        # One word can make another question. So in the place of a MinHash, which measures shared text,
        # the sketch is a long hash: equal for conversations that are equal when folded, otherwise unrelated.
        hashes = b"".join(shake_128(digest).digest(SKETCH_BYTES) for digest in chats.folded)
        columns["sketches"] = np.frombuffer(hashes, np.uint8).reshape(-1, SKETCH_BYTES)
    arrays = {"ids": ids, "mask": mask}
    return EncodedBatch(chats.batch, columns, arrays, offsets, encoder.info.unk_id, chats.causes)
