"""Which encoding a file has, judged from a sample that no chunk size affects."""

import codecs
import re

from corpusmill.errors import DataError
from corpusmill.readers.streams import DAMAGE, to_text

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_LETTER_IN_WORD = re.compile(rb"[A-Za-z]{2}[\x80-\xfe][A-Za-z ]|[\x80-\xfe][A-Za-z]{2}")
_STRAY_BYTES = 5  # So few invalid bytes are never taken for another encoding.


def choose_encoding(sample: bytes, given: str | None, place: str) -> str:
    """A byte order mark decides, then evident UTF-8, then `--encoding`. Fails if the choice is wrong."""
    encoding = next((name for mark, name in _MARKS.items() if sample.startswith(mark)), None)
    if encoding is None:
        if given in (None, "utf-8-sig") or _is_evidently_utf8(sample):
            encoding = "utf-8"
        elif given in ("utf-16", "utf-32"):
            encoding = f"{given}-{_byte_order(sample)}"
        else:
            encoding = str(given)
    text = to_text(sample, encoding)
    if (inner := text.strip("\0")).count("\0") > max(2, len(inner) // 8):
        raise DataError(
            f"{place}: the file is full of NUL bytes. If it is UTF-16 text, pass --encoding "
            f"utf-16-{_byte_order(sample)}; if it is not text, leave it out with --exclude."
        )
    if (share := invalid_share(text)) is not None:
        name = encoding.removesuffix("-sig").upper()
        raise DataError(
            f"{place}: {share:.0%} of the lines sampled are not valid {name}. "
            "Name the file's encoding: --encoding cp949 for Korean Windows text, shift_jis for Japanese, "
            "cp1252 for Western."
        )
    return encoding


def is_garbled(record: bytes) -> bool:
    """Whether a record's invalid bytes look like text in another encoding, and not like an accident."""
    text = to_text(record)
    invalid = text.count(DAMAGE)
    if invalid * 2 < _beyond_ascii(text) or (invalid <= 20 and invalid * 500 < len(text)):
        return False
    return invalid > 2 or _LETTER_IN_WORD.search(record) is not None


def refuse_other_encoding(place: str, format: str, *, records: int, garbled: int, first_row: int) -> None:
    """Fail a file with too many garbled records to be accidents. `first_row` counts from 0."""
    if garbled * 2 <= records and garbled < 1000 and (garbled <= 5 or garbled * 100 <= records):
        return
    first = f"line {first_row + 1}" if format in ("jsonl", "csv", "text") else f"row {first_row}"
    found = f"{place}: {garbled:,} of {records:,} records, first at {first},"
    if format in ("parquet", "arrow"):
        raise DataError(
            f"{found} are not valid UTF-8. Name another column with --text-column, or convert this one."
        )
    raise DataError(
        f"{found} are not valid UTF-8, or not valid in the encoding given. Name the file's encoding: "
        "--encoding cp949 for Korean Windows text, shift_jis for Japanese, cp1252 for Western. "
        "A file that mixes encodings must be converted."
    )


def invalid_share(text: str) -> float | None:
    """The share of damaged lines if the text is in another encoding, or None if it has only stray bytes."""
    invalid = text.count(DAMAGE)
    if invalid <= _STRAY_BYTES or invalid * 2 < _beyond_ascii(text):
        return None
    lines = [line for line in text.split("\n") if line.strip()]
    share = sum(DAMAGE in line for line in lines) / len(lines)
    is_dense = invalid > len(text) / 50
    return share if is_dense or (share > 0.5 and len(lines) > 2) else None


def _is_evidently_utf8(sample: bytes) -> bool:
    text = to_text(sample)
    return "\0" not in text and _beyond_ascii(text) > 4 + 20 * text.count(DAMAGE)


def _beyond_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def _byte_order(sample: bytes) -> str:
    return "be" if sample[::2].count(0) > sample[1::2].count(0) else "le"
