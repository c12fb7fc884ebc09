"""Putting a batch's records before the condition."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import binary_array, bounds_of, string_buffers
from corpusmill.errors import DataError
from corpusmill.native.slices import gathered
from corpusmill.readers.conversations import Shapes
from corpusmill.readers.types import Status, TextBatch
from corpusmill.readers.where.types import FieldPath, Group, Where, is_text


def apply_condition(
    batch: TextBatch,
    groups: Sequence[Group],
    where: Where,
    places: Mapping[int, str],
    chat: Sequence[str] | None,
) -> TextBatch:
    """The batch without the text of the records that fail. `places` names its files, and `chat` is as in `Fields`."""
    has_text = (batch.status != Status.EMPTY) & (batch.status != Status.MALFORMED)
    judged = batch
    if chat is not None:  # The condition's `text` is the messages joined. A malformed record stays malformed.
        joined = pa.array(map(Shapes(chat).text, batch.texts.to_pylist()), pa.large_string())
        has_text &= joined.is_valid().to_numpy(zero_copy_only=False)
        judged = replace(batch, texts=joined.fill_null(""))
    fails = np.zeros(len(has_text), np.bool_)
    is_plain_text = has_text.copy()
    for group in groups:
        is_plain_text[group.records] = False
    for whole in _merged([*groups, Group(np.flatnonzero(is_plain_text), {})], judged, where):
        if len((group := _only(whole, has_text[whole.records])).records):
            fails[group.records] = ~_keeps(group, judged, where, places)
    if not fails.any():
        return batch
    status = np.where(batch.status == Status.GARBLED, Status.UNWANTED_GARBLED, Status.UNWANTED)
    text, bounds = string_buffers(batch.texts)
    sizes = np.diff(bounds) * ~fails
    texts = binary_array(gathered(text, bounds[:-1], sizes), bounds_of(sizes)).view(pa.large_string())
    return replace(batch, texts=texts, status=np.where(fails, status, batch.status).astype(np.uint8))


def _merged(groups: Iterable[Group], batch: TextBatch, where: Where) -> Iterable[Group]:
    """One group for each combination of types, since each query takes a millisecond or two to start.

    A record without a field named `text` has its text under that name.
    """
    alike: dict[tuple[tuple[FieldPath, ...], object], list[Group]] = {}
    for records, values in groups:
        lacks_text = tuple(path for path in where.paths if is_text(path) and path not in values)
        given = {path: array for path, array in values.items() if not pa.types.is_null(array.type)}
        types = frozenset((path, array.type) for path, array in given.items())
        alike.setdefault((lacks_text, types), []).append(Group(records, given))
    for (lacks_text, _), some in alike.items():
        records = np.concatenate([group.records for group in some])
        values = {path: pa.chunked_array([group.values[path] for group in some]) for path in some[0].values}
        is_all = np.array_equal(records, np.arange(len(batch.texts)))
        yield Group(
            records,
            values | {path: batch.texts if is_all else batch.texts.take(records) for path in lacks_text},
        )


def _only(group: Group, chosen: NDArray[np.bool_]) -> Group:
    if chosen.all():
        return group
    return Group(group.records[chosen], {path: array.filter(chosen) for path, array in group.values.items()})


def _keeps(group: Group, batch: TextBatch, where: Where, places: Mapping[int, str]) -> NDArray[np.bool_]:
    """If the condition cannot be evaluated, halving finds the first record to blame."""
    first, count = int(group.records[0]), len(group.records)
    place = places[int(batch.file[first])]
    if count == 1:
        place += f", in the record that starts {batch.texts[first].as_py()[:40]!r}"
    try:
        return where.keeps_values(group.values, count, place)
    except DataError:
        if count == 1:
            raise
    is_early = np.arange(count) < count // 2
    return np.concatenate(
        [_keeps(_only(group, half), batch, where, places) for half in (is_early, ~is_early)]
    )
