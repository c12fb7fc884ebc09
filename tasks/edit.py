"""Edit: apply a source's edits in order. Every later stage sees the new text."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.arrow import bounds_of, sizes_of
from corpusmill.chat.editing import EditedRecords
from corpusmill.chat.options import Chat
from corpusmill.curation.cleaning import without_text
from corpusmill.curation.duplicates import EXAMPLES
from corpusmill.curation.excerpts import Witness
from corpusmill.curation.rules import edit_column
from corpusmill.curation.sql import Edit
from corpusmill.readers.columns import Values
from corpusmill.readers.types import Status, TextBatch
from corpusmill.store.parts import Columns


def apply_edits(
    batch: TextBatch, edits: Mapping[str, Edit], chat: Chat | None, witness: Witness
) -> tuple[TextBatch, Columns]:
    """Also gives a column for each edit: the bytes by which it lengthens a record, or null if it changes nothing."""
    conversations = EditedRecords(batch.texts, chat.fields) if chat else None
    owners = conversations.owners if conversations else np.arange(len(batch.texts))
    strings, columns = _for_strings(batch, conversations) if conversations else batch, {}
    changes = []
    for name, edit in edits.items():
        old, has_text = strings.texts, sizes_of(strings.texts) > 0
        given = replace(strings, columns=without_text(strings, edit.paths))
        # Choosing records copies their text, and only another record's fields could make the edit fail.
        new = edit.column(given, has_text | (not given.columns), pa.large_string())
        is_changed = np.asarray(pc.not_equal(old, new).fill_null(False)) & has_text
        if len(changed := np.flatnonzero(is_changed)):
            strings = replace(strings, texts=pc.if_else(pa.array(is_changed), new, old))
        records, firsts = np.unique(owners[changed], return_index=True)
        for record, string in zip(records[:EXAMPLES].tolist(), changed[firsts].tolist(), strict=False):
            changes.append((string, (name, record, old[string].as_py(), new[string].as_py())))
        growth = np.bincount(owners, sizes_of(strings.texts) - sizes_of(old), len(batch.texts)).astype(
            np.int32
        )
        columns[edit_column(name)] = pa.array(growth, mask=~np.isin(np.arange(len(growth)), records))
    for string, change in changes:
        witness(*change, strings.texts[string].as_py())
    texts = conversations.with_strings(strings.texts) if conversations else strings.texts
    status = np.where((sizes_of(texts) == 0) & (sizes_of(batch.texts) > 0), Status.EMPTY, batch.status)
    return replace(batch, texts=texts, status=status.astype(np.uint8)), columns


def _for_strings(batch: TextBatch, conversations: EditedRecords) -> TextBatch:
    """A batch with a record for each string of a conversation, which has that conversation's fields."""
    owners = conversations.owners
    bounds = bounds_of(np.bincount(owners, minlength=len(batch.texts)))

    def repeated(values: Values) -> Values:
        counts = np.diff(bounds)[values.records]
        array = values.array.take(np.repeat(np.arange(len(counts)), counts))
        return values._replace(records=np.flatnonzero(np.isin(owners, values.records)), array=array)

    columns = {path: list(map(repeated, column)) for path, column in batch.columns.items()}
    places = batch.status[owners], batch.file[owners], batch.row[owners]
    return TextBatch(conversations.strings, *places, batch.next_row, columns, batch.places)
