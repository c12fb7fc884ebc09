"""JSON that is not one value a line, rewritten as if it were.

ijson finds the list that `--records` names. A plain array stays with our own kernel, because ijson gives
up on a whole file for one faulty element or one NaN, and holds the GIL.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from corpusmill.errors import DataError
from corpusmill.readers import json_values
from corpusmill.readers.encoding import to_text
from corpusmill.readers.json_kernels import elements_to_lines
from corpusmill.readers.lines import text_pieces
from corpusmill.readers.reader import Layout
from corpusmill.sources.compression import damaged

# ijson refuses a file for one stray byte, and silently alters lone surrogates. So it gets each byte as a
# character of Latin-1, and \u escapes in a disguise that no such text can hold.
_ESCAPE, _DISGUISE = "\\u", "\\b\u0100"
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=float, check_circular=False)
_STEP = 64 << 10


def json_pieces(stream: BinaryIO, layout: Layout, size: int, place: str) -> Iterable[bytes]:
    """A JSON file as UTF-8, with a line for each record."""
    pieces = text_pieces(stream, layout, size, place)
    if layout.records is not None:
        found = _parse(pieces, layout, place, prefix=layout.records)
        return (_revealed("".join(f"{_ENCODER.encode(item)}\n" for item in items)) for items in found)
    return array_lines(pieces, place) if layout.format == "json" else pieces


def array_lines(pieces: Iterable[bytes], place: str) -> Iterator[bytes]:
    state = np.zeros(5, np.int64)
    for piece in pieces:
        out = np.empty(2 * len(piece) + 64, np.uint8)
        yield out[: elements_to_lines(np.frombuffer(piece, np.uint8), out, state)].tobytes()
    if state[:3].any():
        raise damaged(place, "JSON", "a bracket or a quote is never closed")


def find_records(stream: BinaryIO, layout: Layout, path: str, place: str) -> str:
    """The ijson prefix of the elements at a path, which also names each list on the way to them."""
    lists: dict[str, None] = {}
    keys: list[str | None] = []  # For each object that is open, its latest key. None stands for a list.
    for events in _parse(text_pieces(stream, layout, _STEP, place), layout, place, prefix=None):
        for prefix, event, value in events:
            if event == "map_key":
                keys[-1] = json_values.parse(_revealed(_ENCODER.encode(value)))
            elif event in ("start_map", "start_array"):
                if event == "start_array":
                    found = ".".join(key for key in keys if key is not None)
                    if found == path:
                        return f"{prefix}.item"
                    if len(lists) < 20 and found:
                        lists[found] = None
                keys.append(None)
            elif event in ("end_map", "end_array"):
                keys.pop()
    raise NoSuchList(
        f"{place}: there is no list at {path!r}. Its lists are: {', '.join(map(repr, lists)) or 'none'}. "
        "Name the right one with --records, or leave the file out with --exclude."
    )


class NoSuchList(DataError):
    """A file lacks the list that `--records` names."""


def _parse(pieces: Iterable[bytes], layout: Layout, place: str, *, prefix: str | None) -> Iterator[list[Any]]:
    """The values at a prefix, or all of ijson's events, in as many lists as it takes."""
    import ijson

    found = ijson.sendable_list()
    if prefix is None:
        parser = ijson.parse_coro(found, multiple_values=True)
    else:
        parser = ijson.items_coro(found, prefix, multiple_values=True)
    held, fed = bytearray(), 0
    try:
        for piece in pieces:
            held += piece
            # ijson scans an unfinished string again with every piece, so pieces grow while nothing ends.
            if held and len(held) >= fed and not held.endswith(b"\\"):
                parser.send(_disguised(held))
                fed = 0 if found else fed + len(held)
                held.clear()
                yield found
                found.clear()
            if fed > layout.max_record:
                raise layout.too_large(place)
        parser.send(_disguised(held + b" "))
        parser.close()
    except ijson.JSONError as error:
        cause = error.args[0]
        cause = to_text(cause) if isinstance(cause, bytes) else str(cause)
        raise damaged(place, "JSON", cause.partition("\n")[0]) from None
    yield found


def _disguised(data: bytearray) -> bytes:
    return data.decode("latin-1").replace(_ESCAPE, _DISGUISE).encode()


def _revealed(text: str) -> bytes:
    return text.replace(_DISGUISE, _ESCAPE).encode("latin-1")
