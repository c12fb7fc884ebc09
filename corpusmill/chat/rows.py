"""A batch of conversations for a part. Signals and rules then see the conversations' text, not their records."""

from hashlib import shake_128

import numpy as np

from corpusmill.chat.encoder import chat_encoder
from corpusmill.chat.options import Chat
from corpusmill.chat.tokens import Encode
from corpusmill.curation.signals import EncodedBatch
from corpusmill.encoders.base import Encoder
from corpusmill.readers.types import TextBatch
from corpusmill.store.parts import Columns


def encode_conversations(
    batch: TextBatch, columns: Columns, chat: Chat, encoder: Encoder, encode: Encode, *, sketches: bool
) -> EncodedBatch:
    """It brings its own `status`, `hash`, `ids_hash` and any `sketches`, and these columns:

    question_hash    XXH64 of the first user message
    cut_tokens       lost with its last turns
    trained_unknown  unknown tokens that are trained on
    typed_specials   special tokens that are spelled out in its messages
    refused          whether it stops the run
    """
    chats = chat_encoder(chat, encoder).encode(batch, encode, fold=sketches)
    columns, (ids, mask, offsets) = columns | chats.columns, chats.tokens
    if sketches:
        from corpusmill.curation.minhash import SKETCH_BYTES

        # One word can make another question. So in the place of a MinHash, which measures shared text,
        # the sketch is a long hash: equal for conversations that are equal when folded, otherwise unrelated.
        hashes = b"".join(shake_128(digest).digest(SKETCH_BYTES) for digest in chats.folded)
        columns["sketches"] = np.frombuffer(hashes, np.uint8).reshape(-1, SKETCH_BYTES)
    arrays = {"ids": ids, "mask": mask}
    return EncodedBatch(chats.batch, columns, arrays, offsets, encoder.info.unk_id, chats.causes)
