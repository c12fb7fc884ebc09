"""The named fields of JSON lines. Only objects, and lists that hold more than strings, pass through Python."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from corpusmill.arrow import Bytes, Positions, binary_array
from corpusmill.readers.encoding import to_utf8
from corpusmill.readers.fields import Fields
from corpusmill.readers.json.values import parse
from corpusmill.readers.where.spelled import Values, as_strings, by_spelling, group_alike
from corpusmill.readers.where.types import TEXT, FieldPath, Group, Where, find_name, is_text

_DEPTH = 32  # What lies deeper inside a field is null.


def json_groups(data: Bytes, starts: Positions, fields: Fields, where: Where) -> list[Group]:
    """The groups of the records that start at these places in padded lines."""
    from corpusmill.readers.where.kernels import ROOT, Tree, find_values

    text_is_read = fields.names == TEXT or (fields.names[:1] == TEXT and not fields.joined)
    paths = [path for path in where.paths if not (text_is_read and is_text(path))]
    if not paths:
        return group_alike(len(starts), {})
    nodes = sorted({path[: depth + 1] for path in paths for depth in range(len(path))})
    names = [to_utf8(node[-1]) for node in nodes]
    inside = [sum(other[: len(node)] == node for other in nodes) for node in nodes]
    tree = Tree(
        names=np.frombuffer(b"".join(names), np.uint8),
        name_bounds=np.cumsum([0, *map(len, names)], dtype=np.int64),
        parents=np.array([nodes.index(node[:-1]) if node[1:] else ROOT for node in nodes], np.int64),
        stops=np.arange(len(nodes)) + inside,
    )
    found = np.empty((len(nodes), len(starts)), np.int64)
    find_values(data, starts, tree, np.empty_like(data), np.empty(len(nodes), np.uint8), found)
    typed = {path: list(_typed(data, found[nodes.index(path)], path, where)) for path in paths}
    return group_alike(len(starts), typed)


def _typed(data: Bytes, found: Positions, path: FieldPath, where: Where) -> Iterator[Values]:
    from corpusmill.readers.where import kernels

    # Room that is never written to takes no memory. An item of a list is at least three bytes long.
    out, bounds = np.empty_like(data), np.empty(len(found) + len(data) // 3 + 2, np.int64)
    firsts, kinds = np.zeros(len(found) + 1, np.int64), np.empty(len(found), np.uint8)
    bounds[0] = 0
    kernels.copy_values(data, found, out, bounds, firsts, kinds)
    bounds = bounds[: firsts[-1] + 1].copy()
    items, use = as_strings(binary_array(out[: bounds[-1]], bounds)), where.uses[path]
    for kind in np.flatnonzero(np.bincount(kinds)).tolist():
        records = np.flatnonzero(kinds == kind)
        if kind == kernels.STRINGS:
            yield Values(records, pa.LargeListArray.from_arrays(firsts, items).take(records))
        elif kind != kernels.MISSING:
            values = Values(records, items if len(items) == len(records) else items.take(firsts[records]))
            if kind == kernels.NESTED:
                yield from _nested(values, where.inner_keys)
            elif kind == kernels.BARE and use == "text":
                yield from _bare_as_text(values)
            elif kind == kernels.BARE or use == "number":
                yield from by_spelling(values)
            else:
                yield values


def _bare_as_text(values: Values) -> list[Values]:
    import pyarrow.compute as pc

    is_null = np.asarray(pc.is_in(values.array, pa.array(["null", "NaN"], pa.large_string())))
    return [values.only(is_null).as_nulls(), values.only(~is_null)]


def _nested(spelled: Values, inner_keys: Sequence[str]) -> Iterator[Values]:
    """Lists and objects, parted by their shapes. Each distinct value is parsed once."""
    distinct = spelled.array.dictionary_encode()
    shapes: dict[Hashable, list[int]] = {}
    parsed = [parse(text.encode()) for text in distinct.dictionary.to_pylist()]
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
        return (
            pa.StructArray.from_arrays(columns, names, mask=is_null)
            if keys
            else pa.array(values, pa.struct([]))
        )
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
