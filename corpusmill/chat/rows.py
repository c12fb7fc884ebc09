"""What a part's rows say of conversations."""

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
    chats = chat_encoder(chat, encoder).encode(batch, encode)
    ids, _, offsets = chats.tokens
    beside = measure_records(rows, chats.batch, (ids, offsets), encoder.info.unk_id, measures)
    for name, column in chats.columns.items():
        rows[name] = column
    return chats, beside
