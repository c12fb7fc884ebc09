"""What the readers need of a condition, and what they gather for it."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import Positions

FieldPath = tuple[str, ...]  # A field, and the keys that lead into it, as the condition spells them.
Use = Literal["text", "number", "any"]
TEXT: FieldPath = ("text",)


class Where(Protocol):
    """A condition. It can be pickled, and used from any thread."""

    @property
    def flag(self) -> str:
        """How messages name it."""

    @property
    def identity(self) -> str:
        """All that decides its verdicts."""

    @property
    def paths(self) -> tuple[FieldPath, ...]:
        """The fields to read. None lies inside another."""

    @property
    def inner_keys(self) -> tuple[str, ...]:
        """The keys that it may look up inside those fields."""

    @property
    def uses(self) -> Mapping[FieldPath, Use]:
        """What it takes each field for."""

    def __hash__(self) -> int: ...

    def keeps_values(self, values: Mapping[FieldPath, pa.Array], rows: int, place: str) -> NDArray[np.bool_]:
        """Whether it is true of each row. A field that is not given is null."""


class Group(NamedTuple):
    """Records that have the same fields, with the same types."""

    records: Positions
    values: dict[FieldPath, pa.Array]

    def serialized(self) -> pa.Buffer:
        columns = [pa.array(self.records), *self.values.values()]
        return pa.record_batch(columns, [""] * len(columns)).serialize()


def is_text(path: FieldPath) -> bool:
    return len(path) == 1 and find_name(path[0], TEXT) is not None


def find_name(name: str, names: Sequence[str]) -> int | None:
    """Where the name is: spelled exactly, or else with ASCII letters in another case. The last one counts."""
    alike = [at for at, other in enumerate(names) if _folded(other) == _folded(name)]
    return max(alike, key=lambda at: (names[at] == name, at), default=None)


def _folded(name: str) -> bytes:
    return name.encode(errors="replace").lower()
