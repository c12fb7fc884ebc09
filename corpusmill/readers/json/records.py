"""JSON lines to records, with no Python object for a clean one."""

import numpy as np
import pyarrow as pa

from corpusmill.arrow import binary_array, join_columns, string_buffers
from corpusmill.readers.encoding import to_utf8
from corpusmill.readers.fields import Fields
from corpusmill.readers.json import values
from corpusmill.readers.layout import Records
from corpusmill.readers.text.records import Lines, text_records

_DEPTH = 8192  # Lines that are nested more deeply take the slow path.


def json_records(lines: Lines, fields: Fields) -> Records:
    if fields.chat is not None:
        return text_records(lines)
    searches = [(name,) for name in fields.names] if fields.joined else [fields.names]
    found = [_extract(lines, names, fields) for names in searches]
    is_sure = np.all([np.diff(string_buffers(texts)[1]) > 0 for texts in found], axis=0)
    texts, unsure = join_columns(found), np.flatnonzero(~is_sure)
    malformed, rows = np.zeros(len(texts), np.bool_), int(lines.excerpt_bounds[-1])
    if not len(unsure):
        return Records(texts, malformed, lines.row, rows)

    parsed, is_record = [], np.ones(len(texts), np.bool_)
    for index in unsure.tolist():
        value = values.parse_view(lines.data[lines.starts[index] : lines.ends[index]].data)
        text = values.text_of(value, fields)
        parsed.append(text or b"")
        malformed[index], is_record[index] = text is None, value is not values.BLANK
    order = np.arange(len(texts))
    order[unsure] = len(texts) + np.arange(len(unsure))
    texts = pa.concat_arrays([texts, pa.array(parsed, pa.large_binary())]).take(order[is_record])
    return Records(texts, malformed[is_record], lines.row[is_record], rows)


def _extract(lines: Lines, names: tuple[str, ...], fields: Fields) -> pa.Array:
    """Each line's text under the first of the names that it has, or nothing if the kernel is not sure."""
    from corpusmill.readers.json.kernels import Search, extract_texts

    spelled = [to_utf8(name) for name in names]
    search = Search(
        names=np.frombuffer(b"".join(spelled), np.uint8),
        name_bounds=np.cumsum([0, *map(len, spelled)], dtype=np.int64),
        is_path=fields.joined and "." in names[0],
        takes_strings=names == fields.names,
        closers=np.empty(_DEPTH, np.uint8),
        places=np.empty(_DEPTH, np.int64),
    )
    out, bounds = np.empty_like(lines.data), np.zeros(len(lines.starts) + 1, np.int64)
    extract_texts(lines.data, lines.starts, search, out, bounds)
    return binary_array(out, bounds)
