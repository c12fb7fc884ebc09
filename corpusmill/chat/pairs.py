"""Preference pairs. A pair passes through the stages as one conversation: its prompt, and then both sides."""

from corpusmill.chat.messages import Conversation, Message

SIDES = ("chosen", "rejected")
PAIRS_ROLE = "pairs=chosen"  # Among the roles of `Shapes`, it makes every record a pair.
_SIDE = "\0side"  # The key by which a message belongs to one.


def join_pair(chosen: Conversation, rejected: Conversation) -> Conversation:
    """Each comes with the prompt, which is the messages that they share. Each side keeps at least one."""
    sides = [[_without(message, "weight") for message in its.messages] for its in (chosen, rejected)]
    shared = 0
    while shared < min(map(len, sides)) - 1 and sides[0][shared] == sides[1][shared]:
        shared += 1
    own = [
        message | {_SIDE: name} for name, side in zip(SIDES, sides, strict=True) for message in side[shared:]
    ]
    return chosen._replace(messages=sides[0][:shared] + own)


def split_pair(messages: list[Message]) -> dict[str, list[Message]]:
    """By the columns that TRL takes."""
    return {
        name: [_without(message, _SIDE) for message in messages if message.get(_SIDE, "prompt") == name]
        for name in ("prompt", *SIDES)
    }


def _without(message: Message, unwanted: str) -> Message:
    return {key: value for key, value in message.items() if key != unwanted}
