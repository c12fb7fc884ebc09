"""Comparing a written conversation with its record."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.chat.encoder import ChatEncoder
from corpusmill.chat.messages import Conversation, is_trained
from corpusmill.chat.tokens import BREAK
from corpusmill.chat.turns import turns_not_found
from corpusmill.encoders.base import Ids

_COMPARED = 200  # Characters at the end of each answer.


def is_written_rightly(chats: ChatEncoder, record: bytes, ids: Ids, mask: NDArray[Any], place: str) -> bool:
    """Whether the reference gives these ids and this mask. Raises `DataError` if it misses an answer."""
    conversation, expected = chats.encode_one(record)
    if not np.array_equal(ids, expected.ids) or not np.array_equal(mask, expected.mask):
        return False
    if not chats.chat.check:
        return True
    trained, passed = _letters(chats.encoder.decode(ids[mask == 1])), 0
    for answer in _answers(conversation)[-1 if chats.chat.train_on == "last" else 0 :]:
        # Through the tokenizer, as it may normalise the text. The cut may part a letter from its accent.
        ending = _letters(chats.encoder.decode(chats.encoder.encode_reference([answer[-_COMPARED:]])[0]))
        if (passed := trained.find(ending[4 * (len(answer) > _COMPARED) :], passed)) < 0:
            raise turns_not_found(f"the trained tokens of {place} lack the answer that ends {answer[-40:]!r}")
    return True


def _answers(conversation: Conversation) -> list[str]:
    """Without reasoning, and the words beside a tool call, which templates move or rewrite."""
    return [
        "" if message.get("tool_calls") else message["content"].replace(BREAK, "").rpartition("</think>")[2]
        for message in conversation.messages
        if is_trained(message)
    ]


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text))
