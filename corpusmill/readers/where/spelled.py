"""Values that a file only spells, as CSV and JSON do, to typed arrays and groups."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import Positions, string_buffers
from corpusmill.readers.encoding import is_all_utf8, repair
from corpusmill.readers.where.types import FieldPath, Group, Use

_NULLS = ("", "null", "nan", "na", "n/a", "#n/a", "none", "\\n")  # As pandas, R and databases write them.
_BOOLEANS = ("true", "false")
_INFINITIES = ("inf", "-inf", "infinity", "-infinity")


class Values(NamedTuple):
    """A field's values in some records, where they have one type."""

    records: Positions
    array: pa.Array

    def only(self, chosen: NDArray[np.bool_]) -> "Values":
        return self if chosen.all() else Values(self.records[chosen], self.array.filter(chosen))

    def as_nulls(self) -> "Values":
        return Values(self.records, pa.nulls(len(self.records)))

    def as_type(self, kind: pa.DataType) -> "Values":
        return Values(self.records, self.array.cast(kind))


def as_strings(spelled: pa.Array) -> pa.Array:
    """A `large_binary` array as strings, with U+FFFD for what is not UTF-8."""
    if not is_all_utf8(*string_buffers(spelled)):
        spelled = pa.array([item and repair(item)[0] for item in spelled.to_pylist()], pa.large_binary())
    return spelled.view(pa.large_string())


def by_spelling(strings: Values) -> Iterator[Values]:
    """The numbers, truth values and nulls among strings, each with its type, and the strings that remain."""
    import pyarrow.compute as pc

    from corpusmill.readers.where import kernels

    trimmed = Values(strings.records, pc.ascii_trim_whitespace(strings.array))
    spellings = np.empty(len(trimmed.records), np.uint8)
    kernels.tell_numbers(*string_buffers(trimmed.array), spellings)
    types = {
        kernels.INTEGER: pa.int64(),
        kernels.LONG_INTEGER: pa.decimal128(38),
        kernels.FLOAT: pa.float64(),
    }
    for spelling, kind in types.items():
        if (chosen := spellings == spelling).any():
            yield trimmed.only(chosen).as_type(kind)
    if not (is_word := spellings == kernels.WORD).any():
        return
    words = Values(trimmed.records[is_word], pc.ascii_lower(trimmed.only(is_word).array))
    is_null, is_boolean, is_infinite = (
        np.asarray(pc.is_in(words.array, pa.array(known, pa.large_string())))
        for known in (_NULLS, _BOOLEANS, _INFINITIES)
    )
    yield words.only(is_null).as_nulls()
    yield words.only(is_boolean).as_type(pa.bool_())
    yield words.only(is_infinite).as_type(pa.float64())
    yield strings.only(is_word).only(~(is_null | is_boolean | is_infinite))


def type_cells(cells: Values, use: Use) -> list[Values]:
    """CSV cells. Only the condition can tell whether 007 is a number."""
    strings = Values(cells.records, as_strings(cells.array))
    if use != "text":
        return list(by_spelling(strings))
    is_empty = np.diff(string_buffers(cells.array)[1]) == 0
    return [strings.only(is_empty).as_nulls(), strings.only(~is_empty)]


def group_alike(count: int, fields: Mapping[FieldPath, Sequence[Values]]) -> list[Group]:
    """Part `count` records by the types of all their fields. A field need not cover every record."""
    if not count:
        return []
    groups = np.zeros(count, np.int64)
    located = {}  # For each record: which of the field's `Values` has it, if any, and at what position.
    for path, typed in fields.items():
        which, position = located[path] = np.full(count, -1), np.zeros(count, np.int64)
        for number, values in enumerate(typed):
            which[values.records], position[values.records] = number, np.arange(len(values.records))
        if which.min() != which.max():
            groups = np.unique(groups * (len(typed) + 1) + which + 1, return_inverse=True)[1]
    found = []
    for records in np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1]):
        found.append(Group(records, {}))
        for path, (which, position) in located.items():
            if (number := which[records[0]]) >= 0:
                array = fields[path][number].array
                found[-1].values[path] = (
                    array if len(array) == len(records) else array.take(position[records])
                )
    return found
