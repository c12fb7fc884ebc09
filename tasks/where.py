"""Where: drop the records that fail --where before they are encoded, and check that a source has its fields."""

import builtins
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa

from corpusmill.arrow import binary_array, bounds_of, string_buffers
from corpusmill.chat.options import Chat
from corpusmill.chat.shapes import Shapes
from corpusmill.curation.sql import Condition, FieldUse
from corpusmill.native.slices import gathered
from corpusmill.readers.columns import FieldPath, is_text
from corpusmill.readers.spans import Span, single_files
from corpusmill.readers.types import Status, TextBatch
from corpusmill.text import printable

_START, _STEP = 64 << 10, 4 << 20  # The bytes of each file that are looked at first, and then at a time.
_AT_ONCE = 64  # Files or spans that are searched before the next look at what is still missing.
_FILES_SHOWN, _FIELDS_SHOWN = 8, 60


def apply_where(batch: TextBatch, where: Condition | None, chat: Chat | None) -> TextBatch:
    """The batch without the text of the records that fail."""
    if where is None:
        return batch
    has_text = ~np.isin(batch.status, [Status.EMPTY, Status.MALFORMED, Status.NOT_HTML])
    judged = batch
    if chat:  # The condition's `text` is the messages joined. A malformed record stays malformed.
        joined = pa.array(map(Shapes(chat.fields).text, batch.texts.to_pylist()), pa.large_string())
        has_text &= joined.is_valid().to_numpy(zero_copy_only=False)
        judged = replace(batch, texts=joined.fill_null(""))
    if not (fails := has_text & ~where.holds(judged, has_text)).any():
        return batch
    status = np.where(batch.status == Status.GARBLED, Status.UNWANTED_GARBLED, Status.UNWANTED)
    text, bounds = string_buffers(batch.texts)
    sizes = np.diff(bounds) * ~fails
    texts = binary_array(gathered(text, bounds[:-1], sizes), bounds_of(sizes)).view(pa.large_string())
    return replace(batch, texts=texts, status=np.where(fails, status, batch.status).astype(np.uint8))


def find_missing_field(
    spans: Sequence[Span],
    uses: Sequence[FieldUse],
    *,
    map: Callable[..., Iterable[set[FieldPath]]] = builtins.map,
    check_stop: Callable[[], None] = lambda: None,
    only_starts: bool = False,
) -> str | None:
    """What to say if no record has one of the fields. Most sources show them all in their first records.

    In JSON, any record may be the first to have a field. So all are searched before one is called missing,
    unless `only_starts` is given.
    """
    missing = [use for use in uses if not any(builtins.map(is_text, use.paths))]
    ragged = (span for span in single_files(spans) if span.reader.is_ragged)
    searches = [(_files(spans), True)] + [(ragged, False)] * (not only_starts)
    for units, is_start in searches:
        count = 1
        while missing and (some := list(islice(units, count))):
            wanted = frozenset(path for use in missing for path in use.paths)
            found = set[FieldPath]().union(*map(partial(_search, wanted, is_start, check_stop), some))
            missing = [use for use in missing if found.isdisjoint(use.paths)]
            count = min(2 * count, _AT_ONCE)
    if not missing:
        return None
    first_files = islice(_files(spans), _FILES_SHOWN)
    names = list(dict.fromkeys(name for file in first_files for name in _field_names(file)))
    shown = ", ".join(names[:_FIELDS_SHOWN]) + (", ..." if len(names) > _FIELDS_SHOWN else "")
    flag, paths, way_out = missing[0]
    return (
        f"{flag} names the field {printable('.'.join(paths[0]))}, which no record has. "
        f"The fields are: {printable(shown) or 'text'}. {way_out}"
    )


def _files(spans: Sequence[Span]) -> Iterator[Span]:
    """Each file once, whole."""
    previous = None
    for span in single_files(spans):
        if span.files != previous:
            yield replace(span, extent=None)
        previous = span.files


def _search(
    wanted: frozenset[FieldPath], is_start: bool, check_stop: Callable[[], None], span: Span
) -> set[FieldPath]:
    """Those of the fields that a span of one file has."""
    found: set[FieldPath] = set()
    for batch in span.batches(_START if is_start else _STEP) if span.reader.has_fields else ():
        check_stop()
        found |= {path for path in wanted if batch.columns.get(path)}
        if found == wanted or (is_start and np.any(batch.status != Status.MALFORMED)):
            break
    return found


def _field_names(span: Span) -> Iterable[str]:
    (file,), (layout,) = span.files, span.layouts
    with span.storage.open(file) as stream:
        return span.reader.field_names(stream, layout, span.storage.place(file.path))
