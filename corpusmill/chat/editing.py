"""The strings of conversations that edits apply to: each message's text, its reasoning, and those in its tool calls."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from corpusmill.chat.messages import Conversation
from corpusmill.chat.shapes import AS_READ, Shapes
from corpusmill.readers.chat_fields import REASONING

_EDITED = {"content", "tool_calls", *REASONING}
_OF_A_CALL = {"id", "type", "name"}  # These identify it.


class EditedRecords:
    """The conversations of a batch. A record that cannot be read has no strings, and stays as it is."""

    def __init__(self, records: pa.Array, fields: Sequence[str]) -> None:
        shapes, self._records = Shapes(fields), records.view(pa.large_binary()).to_pylist()
        self._conversations = list(map(shapes.or_empty, self._records))
        strings, owners = list[str](), list[int]()

        def note(string: str) -> str:
            strings.append(string)
            return string

        for number, conversation in enumerate(self._conversations):
            _mapped(conversation, note)
            owners += [number] * (len(strings) - len(owners))
        self.strings, self.owners = pa.array(strings, pa.large_string()), np.array(owners, np.intp)

    def with_strings(self, strings: pa.Array) -> pa.Array:
        """The records, with these strings in the place of their own."""
        records, new = list(self._records), iter(strings.to_pylist())
        for number, conversation in enumerate(self._conversations):
            if (edited := _mapped(conversation, lambda _: next(new))) != conversation:
                records[number] = orjson.dumps({AS_READ: list(edited)})
        return pa.array(records, pa.large_binary()).view(pa.large_string())


def _mapped(conversation: Conversation, change: Callable[[str], str]) -> Conversation:
    def items(value: dict[str, Any], is_argument: bool) -> Iterator[tuple[str, Any]]:
        for key, item in value.items():
            if is_argument or key not in _OF_A_CALL:
                item = (
                    arguments(item) if key == "arguments" and not is_argument else mapped(item, is_argument)
                )
            yield key, item

    def mapped(value: Any, is_argument: bool = False) -> Any:
        if isinstance(value, dict):
            return dict(items(value, is_argument))
        if isinstance(value, list):
            return [mapped(item, is_argument) for item in value]
        return change(value) if isinstance(value, str) else value

    def arguments(value: Any) -> Any:
        """OpenAI holds them as JSON, whose escapes an edit must neither miss nor break."""
        try:
            parsed = orjson.loads(value)
        except orjson.JSONDecodeError:
            return mapped(value, True)
        return value if (edited := mapped(parsed, True)) == parsed else orjson.dumps(edited).decode()

    messages = [
        {key: mapped(value) if key in _EDITED else value for key, value in message.items()}
        for message in conversation.messages
    ]
    return conversation._replace(messages=messages)
