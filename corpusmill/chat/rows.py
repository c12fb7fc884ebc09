"""What a part's rows say of conversations."""

from dataclasses import replace
from hashlib import shake_128

import numpy as np

from corpusmill.chat.encoder import EncodedChats, chat_encoder
from corpusmill.chat.options import Chat
from corpusmill.chat.tokens import Encode
from corpusmill.curation.measures import BatchMeasures, Measures, measure_records
from corpusmill.encoders.base import Encoder
from corpusmill.readers.types import TextBatch
from corpusmill.store.parts import Rows


def measure_conversations(
    rows: Rows, batch: TextBatch, chat: Chat, encoder: Encoder, encode: Encode, measures: Measures
) -> tuple[EncodedChats, BatchMeasures]:
    """Encode a batch of records, and fill in their rows. Filters then see the conversations' text."""
    chats = chat_encoder(chat, encoder).encode(batch, encode, fold=measures.sketches)
    ids, _, offsets = chats.tokens
    beside = measure_records(
        rows, chats.batch, (ids, offsets), encoder.info.unk_id, replace(measures, sketches=False)
    )
    for name, column in chats.columns.items():
        rows[name] = column
    if measures.sketches:
        from corpusmill.curation.near import SKETCH_BYTES

        # One word can make another question. So in the place of a MinHash, which measures shared text,
        # the sketch is a long hash: equal for conversations that are equal when folded, otherwise unrelated.
        sketches = b"".join(shake_128(digest).digest(SKETCH_BYTES) for digest in chats.folded)
        beside = beside._replace(sketches=np.frombuffer(sketches, np.uint8).reshape(-1, SKETCH_BYTES))
    return chats, beside
