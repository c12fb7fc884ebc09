"""Bytes to text: a file's encoding, and what becomes of the bytes that are not valid in it.

Whatever a codec cannot decode becomes the byte 0xFF, which UTF-8 never has. So every kind of damage
reaches `repair`, and is counted there. charset-normalizer cannot choose the encoding for us: it gives
up on a file with one stray byte, which must still be read.
"""

import codecs
import io
import re
from collections.abc import Iterable, Iterator

import numpy as np

from corpusmill.arrow import Bytes, Positions
from corpusmill.errors import DataError
from corpusmill.readers.types import Status

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_ANY_MARK = tuple(_MARKS)
_REPLACEMENT = "\ufffd".encode()
_LETTER_IN_WORD = re.compile(rb"[A-Za-z]{2}[\x80-\xfe][A-Za-z ]|[\x80-\xfe][A-Za-z]{2}| [\xc0-\xfc] ")
# JSON that escapes what is not ASCII. Its damage is lone surrogates, so it need not be searched to its end.
_ESCAPED = re.compile(rb"\\u(?:00[a-f]|d[89a-f])", re.IGNORECASE)
_ENOUGH_CHARACTERS = 20  # Beyond ASCII, to tell UTF-8 from another encoding.
_SLICE = 1 << 20
NAME_THE_ENCODING = (
    "Name the file's encoding: --encoding cp949 for Korean Windows text, shift_jis for Japanese, "
    "cp1252 for Western."
)


def _mark_damage(error: UnicodeError) -> tuple[str | bytes, int]:
    if isinstance(error, UnicodeEncodeError):
        return b"\xff" * (error.end - error.start), error.end
    if isinstance(error, UnicodeDecodeError):
        return "\udcff", error.end
    raise error


codecs.register_error("corpusmill", _mark_damage)


def to_text(data: bytes) -> str:
    return data.decode("utf-8", "corpusmill")


def to_utf8(text: str) -> bytes:
    return text.encode("utf-8", "corpusmill")


def decoded(pieces: Iterable[bytes], encoding: str) -> Iterable[bytes]:
    """The pieces in UTF-8, without a byte order mark."""
    if encoding == "utf-8":
        return pieces
    if encoding == "utf-8-sig":
        return _without_first(len(codecs.BOM_UTF8), pieces)
    return map(to_utf8, codecs.iterdecode(pieces, encoding, "corpusmill"))


def choose_encoding(sample: bytes, given: str | None, place: str) -> str:
    """A byte order mark decides. Otherwise it is UTF-8, unless another is given and the sample is not."""
    if sample.startswith(_ANY_MARK):
        return next(name for mark, name in _MARKS.items() if sample.startswith(mark))
    has_nuls = 0 in sample
    if given is None and not has_nuls:
        return "utf-8"
    byte_order = "be" if has_nuls and sample[::2].count(0) > sample[1::2].count(0) else "le"
    encoding = f"{given}-{byte_order}" if given in ("utf-16", "utf-32") else given
    if encoding is None or encoding == "utf-8-sig":
        encoding = "utf-8"
    elif not has_nuls:
        _, invalid, beyond_ascii = _mend(sample)
        encoding = "utf-8" if beyond_ascii > (4 + 20 * invalid if invalid else 0) else encoding
    if has_nuls and (text := sample.decode(encoding, "replace").strip("\0")).count("\0") > 2 + len(text) // 8:
        raise DataError(
            f"{place}: the file is full of NUL bytes. If it is UTF-16 text, pass --encoding "
            f"utf-16-{byte_order}; if it is not text, leave it out with --exclude."
        )
    return encoding


def is_all_utf8(data: Bytes, bounds: Positions) -> bool:
    from corpusmill.readers.kernels import is_utf8

    first_bytes = data[bounds[: np.searchsorted(bounds, len(data))]]
    return is_utf8(data) and not np.any(first_bytes & 0xC0 == 0x80)  # No text may start inside a character.


def repair(record: bytes) -> tuple[bytes, Status]:
    """The record with U+FFFD for what is not UTF-8, and whether that looks like an accident.

    In another encoding, most of what is not ASCII is invalid. One or two invalid bytes are an accident,
    unless they stand in a word as a Western letter would. So are a few in a long text.
    """
    mended, invalid, beyond_ascii = _mend(record)
    if not invalid:
        return record, Status.OK
    is_common = invalid * 2 >= beyond_ascii and (invalid > 20 or invalid * 500 >= len(record))
    is_garbled = is_common and (invalid > 2 or _LETTER_IN_WORD.search(record))
    return mended, Status.GARBLED if is_garbled else Status.REPAIRED


def refuse_other_encoding(place: str, format: str, *, records: int, garbled: int, first_row: int) -> None:
    """Fail a file with too many garbled records to be accidents. `first_row` counts from 0."""
    if garbled * 2 <= records and garbled < 1000 and (garbled <= 5 or garbled * 100 <= records):
        return
    first = f"line {first_row + 1}" if format in ("jsonl", "csv", "text") else f"row {first_row}"
    found = f"{place}: {garbled:,} of {records:,} records, first at {first}, are not valid UTF-8"
    if format in ("parquet", "arrow"):
        raise DataError(f"{found}. Name another column with --text-column, or convert this one to UTF-8.")
    raise DataError(
        f"{found}, or not valid in the encoding given. {NAME_THE_ENCODING} "
        "A file that mixes encodings must be converted."
    )


def count_invalid_bytes(pieces: Iterable[bytes]) -> int:
    """The invalid bytes among a file's first characters beyond ASCII, or 0 if most of those are UTF-8."""
    invalid = beyond_ascii = 0
    for piece in pieces:
        _, more_invalid, more = _mend(piece.replace(b"\xff", b""))  # This byte is damage more often than ÿ.
        invalid, beyond_ascii = invalid + more_invalid, beyond_ascii + more
        if beyond_ascii >= _ENOUGH_CHARACTERS or _ESCAPED.search(piece):
            break
    return invalid if invalid * 2 > beyond_ascii else 0


def refuse_garbled_start(head: bytes, place: str) -> None:
    """Fail at once where most of a file's first lines are garbled, since its field names would be too."""
    if head.isascii() or head.decode(errors="replace").count("\ufffd") <= 5:
        return
    statuses = [repair(line)[1] for line in head.split(b"\n") if line.strip()]
    if (share := statuses.count(Status.GARBLED) / len(statuses)) > 0.5:
        raise DataError(
            f"{place}: {share:.0%} of the first lines are not valid UTF-8, or not valid in the encoding "
            f"given. {NAME_THE_ENCODING}"
        )


def _without_first(count: int, pieces: Iterable[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        yield piece[count:]
        count = max(0, count - len(piece))


def _mend(data: bytes) -> tuple[bytes, int, int]:
    """The data as valid UTF-8, the count of replacements, and the count of characters beyond ASCII."""
    slices = (data[at : at + _SLICE] for at in range(0, len(data), _SLICE))  # A str takes up to 4 times more.
    mended, beyond_ascii = io.BytesIO(), 0
    for text in codecs.iterdecode(slices, "utf-8", "replace"):
        mended.write(text.encode())
        beyond_ascii += len(text) - len(text.encode("ascii", "ignore"))
    whole = mended.getvalue()
    return whole, whole.count(_REPLACEMENT) - data.count(_REPLACEMENT), beyond_ascii
