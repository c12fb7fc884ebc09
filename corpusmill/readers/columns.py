"""A record's fields as Arrow columns.

What is computed from a record must not depend on its neighbours, so no type is inferred across records. A column
is a list of `Values`, each of one type. JSON and CSV only spell their values, and whether 007 is a number depends
on what it is used for. Readers therefore pass on the spelling, and `with_types` settles it for each expression.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import Positions, string_buffers
from corpusmill.readers import json_values
from corpusmill.readers.encoding import is_all_utf8, repair, to_utf8

FieldPath = tuple[str, ...]  # A field, and the keys that lead into it.
Use = Literal["text", "number", "any"]  # What an expression takes a field for.
TEXT: FieldPath = ("text",)
WHOLE_RECORD: FieldPath = ()  # All fields: a table's row as a struct, or the bytes of any other record.
_DEPTH = 32  # What lies deeper inside a field is null.
NULL_SPELLINGS = r"|null|nan|na|#?n/a|none|\\n"  # As pandas, R and databases write them.
_SPELLINGS = {  # The first that fits decides.
    r"-?\d{1,18}": pa.int64(),
    r"-?\d{19,38}": pa.decimal128(38),
    r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|-?inf(inity)?": pa.float64(),
    r"true|false": pa.bool_(),
    NULL_SPELLINGS: pa.null(),
}


class Form(Enum):
    """How values are held. All but typed ones are `large_binary`, and may be invalid UTF-8."""

    TYPED = auto()
    CELL = auto()  # Of a CSV file.
    STRING = auto()  # A JSON string, unescaped.
    LITERAL = auto()  # A JSON number, true, false or null.
    NESTED = auto()  # A JSON object or array.
    RECORD = auto()  # A whole record, as its file has it.


class Values(NamedTuple):
    """A field's values in some records of a batch, where they have one form and type."""

    records: Positions  # Ascending.
    array: pa.Array
    form: Form = Form.TYPED
    keys_left: int = 0  # The path's last keys, where they lead into a map or a JSON column.

    def only(self, chosen: NDArray[np.bool_]) -> Self:
        if chosen.all():
            return self
        return self._replace(records=self.records[chosen], array=self.array.filter(chosen))

    def has(self, record: int) -> bool:
        at = self.records.searchsorted(record)
        return bool(at < len(self.records) and self.records[at] == record)

    def among(self, stays: NDArray[np.bool_]) -> Self:
        """Those of the records that stay, numbered as if the others were gone."""
        kept = self.only(stays[self.records])
        return kept._replace(records=(np.cumsum(stays) - 1)[kept.records])

    def slice(self, start: int, stop: int) -> Self:
        """Those of the records in a range, numbered from its start."""
        first, last = self.records.searchsorted([start, stop]).tolist()
        return self._replace(records=self.records[first:last] - start, array=self.array[first:last])

    def as_nulls(self) -> "Values":
        return Values(self.records, pa.nulls(len(self.records)))


# A record that is in none of a column's values lacks the field.
FieldColumns = Mapping[FieldPath, Sequence[Values]]


def is_text(path: FieldPath) -> bool:
    return len(path) == 1 and find_name(path[0], TEXT) is not None


def find_name(name: str, names: Sequence[str]) -> int | None:
    """Where the name is: spelled exactly, or else with ASCII letters in another case. The last one counts."""
    alike = [at for at, other in enumerate(names) if fold_case(other) == fold_case(name)]
    return max(alike, key=lambda at: (names[at] == name, at), default=None)


def fold_case(name: str) -> bytes:
    """As in DuckDB, case matters only outside ASCII."""
    return name.encode(errors="replace").lower()


def concatenate(pieces: Iterable[tuple[int, FieldColumns]]) -> FieldColumns:
    """Join columns, each given with the number of its first record."""
    joined: dict[FieldPath, list[Values]] = {}
    for first, columns in pieces:
        for path, column in columns.items():
            joined.setdefault(path, []).extend(each._replace(records=each.records + first) for each in column)
    return joined


def as_strings(spelled: pa.Array) -> pa.Array:
    """A `large_binary` array as strings, with U+FFFD for what is not UTF-8."""
    if not is_all_utf8(*string_buffers(spelled)):
        spelled = pa.array([item and repair(item)[0] for item in spelled.to_pylist()], pa.large_binary())
    return spelled.view(pa.large_string())


def with_types(column: Iterable[Values], use: Use, inner_keys: Sequence[str]) -> list[Values]:
    """The column with one `Values` for each type that it has. Objects get the `inner_keys` that they lack, as nulls."""
    alike: dict[tuple[pa.DataType, int], list[Values]] = {}
    for given in column:
        for values in _typed(given, use, inner_keys) if len(given.records) else ():
            if len(values.records):
                alike.setdefault((values.array.type, values.keys_left), []).append(values)
    return list(map(_merged, alike.values()))


def _merged(alike: list[Values]) -> Values:
    records = np.concatenate([values.records for values in alike])
    array = pa.chunked_array([values.array for values in alike])
    if np.any(records[1:] < records[:-1]):
        order = np.argsort(records)
        records, array = records[order], array.take(order)
    return alike[0]._replace(records=records, array=array)


def _typed(values: Values, use: Use, inner_keys: Sequence[str]) -> Iterable[Values]:
    import pyarrow.compute as pc

    if values.form is Form.TYPED:
        return [values]
    strings = Values(values.records, as_strings(values.array))
    if values.form is Form.NESTED:
        return _by_shape(strings, inner_keys)
    if values.form is Form.STRING:
        return _by_spelling(strings) if use == "number" else [strings]
    if use != "text":
        return _by_spelling(strings)
    nulls = [""] if values.form is Form.CELL else ["null", "NaN"]
    is_null = np.asarray(pc.is_in(strings.array, pa.array(nulls, pa.large_string())))
    return [strings.only(is_null).as_nulls(), strings.only(~is_null)]


def _by_spelling(strings: Values) -> Iterator[Values]:
    """The numbers, truth values and nulls among strings, each with its type, and the strings that remain."""
    import pyarrow.compute as pc

    words = Values(strings.records, pc.ascii_lower(pc.ascii_trim_whitespace(strings.array)))
    for spelling, kind in _SPELLINGS.items():
        fits = np.asarray(pc.match_substring_regex(words.array, f"^({spelling})$"))
        found = words.only(fits)
        yield found.as_nulls() if kind == pa.null() else found._replace(array=found.array.cast(kind))
        if fits.all():
            return
        words, strings = words.only(~fits), strings.only(~fits)
    yield strings


def _by_shape(spelled: Values, inner_keys: Sequence[str]) -> Iterator[Values]:
    """Lists and objects, parted by their shapes. Each distinct value is parsed once."""
    distinct = spelled.array.dictionary_encode()
    shapes: dict[Hashable, list[int]] = {}
    parsed = [json_values.parse(text.encode()) for text in distinct.dictionary.to_pylist()]
    for number, value in enumerate(parsed):
        shapes.setdefault(_shape(value, 0), []).append(number)
    indices, position = np.asarray(distinct.indices), np.empty(len(parsed), np.int64)
    for numbers in shapes.values():
        position[numbers] = np.arange(len(numbers))
        chosen = np.isin(indices, numbers)
        array = _as_array([parsed[number] for number in numbers], inner_keys, 0)
        yield Values(spelled.records[chosen], array.take(position[indices[chosen]]))


def _shape(value: Any, depth: int) -> Hashable:
    """Values of one shape get one type from `_as_array`, whichever of them are given together."""
    if depth == _DEPTH:
        return None
    if isinstance(value, dict):
        return dict, *((key, _shape(item, depth + 1)) for key, item in value.items())
    if isinstance(value, list):
        return list, *dict.fromkeys(_shape(item, depth + 1) for item in value)
    return _scalar_type(value)


def _scalar_type(value: Any) -> type:
    return float if type(value) is int and value >= 1 << 63 else type(value)


def _as_array(values: list[Any], inner_keys: Sequence[str], depth: int) -> pa.Array:
    """Where the items of a list differ in type, integers become floats, or else all become text."""
    types = set(map(_scalar_type, values)) - {type(None), object}  # An object stands for a faulty value.
    if not types or depth == _DEPTH:
        return pa.nulls(len(values))
    is_null = pa.array([type(value) not in (dict, list) for value in values])
    if types == {dict}:
        keys = list(dict.fromkeys(key for value in values for key in value or ()))
        keys += [key for key in inner_keys if find_name(key, keys) is None]
        columns = [
            _as_array([(value or {}).get(key) for value in values], inner_keys, depth + 1) for key in keys
        ]
        names = [to_utf8(key).decode(errors="replace") for key in keys]
        if not keys:
            return pa.array(values, pa.struct([]))
        return pa.StructArray.from_arrays(columns, names, mask=is_null)
    if types == {list}:
        items = _as_array([item for value in values for item in value or ()], inner_keys, depth + 1)
        offsets = np.cumsum([0, *(len(value or ()) for value in values)])
        return pa.LargeListArray.from_arrays(offsets, items, mask=is_null)
    if types in ({bool}, {int}):
        return pa.array(values)
    if types <= {int, float}:
        return pa.array(np.array(values, np.float64), from_pandas=True)
    return as_strings(pa.array(list(map(_spelling, values)), pa.large_binary()))


def _spelling(value: Any) -> bytes | None:
    if value is None or isinstance(value, str):
        return None if value is None else to_utf8(value)
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # It is nested too deeply, or holds half of a surrogate pair.
        return None
