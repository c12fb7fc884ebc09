"""Finding the last answer after which a conversation can be cut so that it fits."""

from corpusmill.chat.messages import Conversation, is_trained
from corpusmill.readers.chat_fields import REASONING

_TRIED_IN_TURN = 2  # Among so few cuts, bisection would save no rendering.


class Shortening:
    """A bisection of the cuts, and then a descent from the longest that may fit.

    Many templates write only the last answer's reasoning, so a longer conversation can have fewer tokens.
    The bisection therefore measures each cut without that reasoning, which gives a bound that grows.
    """

    def __init__(self, conversation: Conversation) -> None:
        self._whole = conversation
        self._cuts = [at + 1 for at, message in enumerate(conversation.messages[:-1]) if is_trained(message)]
        self._low = 0  # The cuts below this one may fit. Those that cannot are removed.

    def trial(self) -> Conversation | None:
        """The next one to measure, until the bisection is over."""
        if len(self._cuts) - self._low <= _TRIED_IN_TURN:
            return None
        *earlier, last = self._whole.messages[: self._cuts[self._middle]]
        last = {key: value for key, value in last.items() if key not in REASONING}
        if "content" in last:
            last["content"] = last["content"].rpartition("</think>")[2]
        return self._whole._replace(messages=[*earlier, last])

    def narrow(self, *, fits: bool) -> None:
        if fits:
            self._low = self._middle + 1
        else:
            del self._cuts[self._middle :]

    def shorter(self) -> Conversation:
        """Each call gives a shorter one, and at last one without messages."""
        return self._whole._replace(messages=self._whole.messages[: self._cuts.pop() if self._cuts else 0])

    @property
    def _middle(self) -> int:
        return (self._low + len(self._cuts)) // 2
