"""Scores: the signals that `--score` defines, by a fastText model or by a table of the user's own."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.arrow import string_buffers
from corpusmill.curation.named_files import NamedFile, find_sorted, hash_keys
from corpusmill.curation.sql import Expression, field_as
from corpusmill.errors import SettingsError
from corpusmill.readers.columns import NULL_SPELLINGS
from corpusmill.readers.types import TextBatch
from corpusmill.settings.model import ReadOptions
from corpusmill.sources import names
from corpusmill.sources.locations import Storage
from corpusmill.text import quoted, shortened

if TYPE_CHECKING:
    from corpusmill.curation.fasttext.scoring import Model

_PREFIX = "__label__"
_HASH = "hash"  # As a key, it is the document's hash and no field.
# The text export spells it in hexadecimal, and the index has it as a number.
_HASH_SQL = "try_cast(if(typeof(hash) = 'VARCHAR', '0x', '') || hash::varchar as ubigint)"


class ModelScore(NamedTuple):
    name: str
    file: NamedFile
    label: str | None

    @property
    def signals(self) -> list[str]:
        return [self.name] if self.label else [self.name, f"{self.name}_score"]

    @property
    def labels(self) -> list[str]:
        return [label.removeprefix(_PREFIX) for label in self.file.load(_read_model).labels]

    def measure(self, texts: pa.Array) -> dict[str, pa.Array]:
        """By signal. Raises `SettingsError` if the model is damaged or lacks the label."""
        labels, wanted = self.labels, self.label and self.label.removeprefix(_PREFIX)
        if wanted and wanted not in labels:
            raise self.no_such_label(self.file.flag, wanted)
        number = labels.index(wanted) if wanted else None
        best, scores = self.file.load(_read_model).predict(*string_buffers(texts), number)
        columns = [pa.array(scores)] if wanted else [pa.array(labels).take(best), pa.array(scores)]
        return dict(zip(self.signals, columns, strict=True))

    def no_such_label(self, flag: str, label: str) -> SettingsError:
        labels = shortened(quoted(sorted(self.labels)), 2000)
        return SettingsError(f"{flag}: {self.file.location} has no label {label!r}. Use one of: {labels}.")


class TableScore(NamedTuple):
    name: str
    file: NamedFile
    field: str

    @property
    def signals(self) -> list[str]:
        return [self.name]

    @property
    def key(self) -> Expression | None:
        """What a record is looked up by, unless that is its hash."""
        return None if self.field == _HASH else field_as(self.field, "varchar", self.file.flag)

    def look_up(self, keys: NDArray[np.uint64]) -> pa.Array:
        """Null for a key that is not listed."""
        listed, values = self.file.load(_read_table, self)
        places = find_sorted(listed, keys)
        return values.take(pa.array(places, mask=places < 0))


def score_of(name: str, file: NamedFile, after_colons: str | None) -> ModelScore | TableScore:
    if file.listing.is_file and names.suffix(file.listing.files[0].path) not in names.FORMATS:
        return ModelScore(name, file, after_colons)
    if not after_colons:
        raise SettingsError(
            f"{file.flag}: {file.location} is named as a table, not as a fastText model. "
            "Add the field by which its rows are looked up, as in PATH::id."
        )
    return TableScore(name, file, after_colons)


def _read_model(file: NamedFile) -> "Model":
    from corpusmill.curation.fasttext.model import NotAModel, read_model

    (stored,) = file.listing.files
    try:
        with Storage.of(file.listing).open(stored) as stream:
            return read_model(stream, stored.size)
    except NotAModel as error:
        raise SettingsError(
            f"{file.flag}: {file.location} cannot be read as a fastText classifier: {error}. "
            "Name a whole .bin or .ftz file, or download it again."
        ) from None


def _read_table(file: NamedFile, score: TableScore) -> tuple[NDArray[np.uint64], pa.Array]:
    """Its keys in order, and their values. Those are numbers if all of them are."""
    import pyarrow.compute as pc

    key = score.key or Expression(_HASH_SQL, file.flag)
    text, number = (field_as(score.name, kind, file.flag) for kind in ("varchar", "double"))

    def read(batch: TextBatch) -> pa.Table:
        every = np.ones(len(batch.texts), np.bool_)
        keys = key.column(batch, every, pa.large_string() if score.key else pa.uint64())
        values = number.column(batch, every, pa.float64())
        hashes = hash_keys(keys) if score.key else keys
        labels = text.column(batch, every, pa.large_string())
        is_missing = pc.match_substring_regex(labels, f"(?i)^({NULL_SPELLINGS})$").fill_null(True)
        is_listed = pc.and_not(keys.is_valid(), is_missing)
        return pa.table({"key": hashes, "number": values, "label": labels}).filter(is_listed)

    pieces = list(map(read, file.batches(ReadOptions(), key.paths + text.paths)))
    if not any(pieces):
        raise SettingsError(
            f"{file.flag}: no row of {file.location} has both {score.field!r} and {score.name!r}. "
            "Give the score the name of its column, and put the column that identifies a record after ::."
        )
    table = pa.concat_tables(pieces)
    words = table["label"].filter(table["number"].is_null())
    if 0 < len(words) < len(table) / 2 or (
        len(words) and pc.all(pc.match_substring_regex(words, r"^-?\d+,\d+$")).as_py()
    ):
        raise SettingsError(
            f"{file.flag}: {file.location} has the score {words[0].as_py()[:40]!r} among numbers. "
            "Write each with a decimal point, or leave its cell empty."
        )
    column = "label" if len(words) else "number"
    order = np.argsort(keys := table["key"].to_numpy(), kind="stable")
    keys, values = keys[order], table[column].combine_chunks().take(order)
    twice = np.flatnonzero(keys[1:] == keys[:-1])
    firsts, seconds = (values.take(its).to_numpy(zero_copy_only=False) for its in (twice, twice + 1))
    # A model may score one text a little differently in another batch.
    if not (np.array_equal(firsts, seconds) if len(words) else np.allclose(firsts, seconds, 0.01, 0.01)):
        raise SettingsError(
            f"{file.flag}: {file.location} gives different scores for one {score.field!r}. "
            "Keep one row for each, or look rows up by a field that is unique."
        )
    return keys, values
