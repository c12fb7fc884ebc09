"""The columns that rules need and no part stores, since they change without the text: ranks, a table's scores,
blocklists, and the named rules' verdicts."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.curation.cleaning import RANK, Cleaning, with_own_columns
from corpusmill.curation.named_files import hash_keys
from corpusmill.curation.rules import field_column, is_signal, rule_column
from corpusmill.curation.signal_names import column_of
from corpusmill.curation.sql import field_as
from corpusmill.readers.columns import is_text
from corpusmill.readers.types import TextBatch
from corpusmill.store.parts import Rows, SourcePage, SourceRecords
from corpusmill.workers.threads import Workers


@dataclass(frozen=True)
class Derived:
    """For one source."""

    cleaning: Cleaning
    paths: list[str]  # Of its files.
    ranked: dict[str, NDArray[Any]] = field(default_factory=dict)  # By signal, all its values in order.

    @classmethod
    def of(cls, cleaning: Cleaning, records: SourceRecords, workers: Workers) -> "Derived":
        derived = cls(cleaning, [file.path for file in records.inputs])
        if not (names := [name.removesuffix(RANK) for name in cleaning.signals if name.endswith(RANK)]):
            return derived

        def read(page: SourcePage) -> list[NDArray[Any]]:
            rows = derived._with_signals(page)[0]
            return [rows[column_of(name)][rows.has_text] for name in names]

        columns = map(np.concatenate, zip(*workers.gather(read, records.pages), strict=True))
        return replace(
            derived,
            ranked={name: np.sort(its[its == its]) for name, its in zip(names, columns, strict=False)},
        )

    def measured(self, page: SourcePage) -> Rows:
        """Its rows, with every signal, and with each field that a rule has a threshold on."""
        rows, batch = self._with_signals(page)
        compared = (pair for rule in self.cleaning.rules.values() for pair in rule.comparisons)
        paths = {path for path, value in compared if isinstance(value, float) and not is_signal(path)}
        numbers = {
            field_column(path): field_as(".".join(path), "double", "--rule").column(
                batch, rows.has_text, pa.float64()
            )
            for path in sorted(paths)
        }
        return rows.with_columns(**numbers)

    def judged(self, page: SourcePage) -> Rows:
        """Its rows, with every column that a rule's test reads."""
        rows, batch = self._with_signals(page)
        has_text, found = rows.has_text, {}
        signal, (names, together) = partial(signal_column, rows.table), self.cleaning.signal_rules
        if together:
            lists = together.column(
                with_own_columns(batch, together, signal), np.full(len(rows), True), pa.list_(pa.bool_())
            )
            holds = np.asarray(lists.flatten().fill_null(False)).reshape(len(rows), -1)
            found = dict(zip(map(rule_column, names), holds.T, strict=True))
        for name, rule in self.cleaning.rules.items():
            if name not in (*self.cleaning.text_rules, *names):
                given = with_own_columns(batch, rule, signal)
                found[rule_column(name)] = rule.holds(given, has_text)
        if self.cleaning.blocklists:
            from corpusmill.curation.blocklist import are_listed, read_blocklist

            listed = [
                are_listed(file.load(read_blocklist), key.column(batch, has_text, pa.large_string()))
                for key, file in self.cleaning.blocklists
            ]
            found["blocked"] = np.any(listed, axis=0)
        return rows.with_columns(**found)

    def _with_signals(self, page: SourcePage) -> tuple[Rows, TextBatch]:
        """Its rows, and its stored fields as a batch."""
        rows, fields, found = page.read_rows(), page.stored.read_fields(), {}
        stored = [its for path, its in fields.items() if is_text(path)] if fields else []
        texts = pa.concat_arrays([its.array for its in stored[0]]) if stored else _no_texts(len(rows))
        places = {number: self.paths[number] for number in page.files.tolist()}
        batch = TextBatch(texts, rows["status"], rows["file"], rows["row"], 0, fields, places)
        if "file" in self.cleaning.signals:
            found[column_of("file")] = pa.array(list(map(places.get, rows["file"].tolist())))
        for table in self.cleaning.tables:
            keys = (
                hash_keys(table.key.column(batch, rows.has_text, pa.large_string()))
                if table.key
                else rows["hash"]
            )
            found[column_of(table.name)] = table.look_up(keys)
        rows = rows.with_columns(**found)
        for name, in_order in self.ranked.items():
            values = rows[column_of(name)]
            lower = in_order.searchsorted(values.astype(in_order.dtype)) / max(len(in_order), 1)
            rows = rows.with_columns(**{column_of(name + RANK): pa.array(lower, mask=values != values)})
        return rows, batch


def signal_column(columns: Any, signal: str) -> pa.Array:
    """From a table or a dict of arrays. Counts become 64-bit, so that arithmetic on them cannot overflow."""
    column = columns[column_of(signal)]
    column = column if isinstance(column, pa.Array) else pa.array(column)
    return column.cast(pa.int64()) if pa.types.is_integer(column.type) else column


def _no_texts(count: int) -> pa.Array:
    return pa.repeat(pa.scalar("", pa.large_string()), count)
