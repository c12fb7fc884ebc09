"""A source's edits, scores, named rules and blocklists, parsed and checked.

A rule is judged after encoding, from the signals and fields that the parts store, so a new threshold reads no text.
One that names `text` is judged while the text is in memory, and its verdict is stored instead.
"""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from corpusmill.curation.benchmarks import split_field
from corpusmill.curation.named_files import NamedFile, find_named_file
from corpusmill.curation.rules import REASONS, SIGNALS, is_signal, named_rule, signal_of
from corpusmill.curation.scores import ModelScore, TableScore, score_of
from corpusmill.curation.signal_names import BUILT_IN
from corpusmill.curation.sql import Condition, Edit, Expression, FieldUse, field_as, field_uses
from corpusmill.errors import SettingsError
from corpusmill.readers.columns import FieldPath, Values, is_text
from corpusmill.readers.types import TextBatch
from corpusmill.settings.model import FilterOptions
from corpusmill.store.checksums import fingerprint

RANK = "_rank"
_MOST_RULES = 200  # A verdict is a byte.


class Blocklist(NamedTuple):
    field: Expression
    file: NamedFile


@dataclass(frozen=True)
class Cleaning:
    """It travels to a cluster's workers."""

    edits: Mapping[str, Edit] = field(default_factory=dict)
    rules: Mapping[str, Condition] = field(default_factory=dict)
    scores: tuple[ModelScore | TableScore, ...] = ()
    blocklists: tuple[Blocklist, ...] = ()
    measures_all_scores: bool = False

    @cached_property
    def signals(self) -> list[str]:
        """Those that are wanted, with each that a wanted rank is of."""
        named = [signal_of(path) for rule in self.rules.values() for path in rule.paths if is_signal(path)]
        named += [name for score in self.scores for name in score.signals if self.measures_all_scores]
        return sorted({*named, *(name.removesuffix(RANK) for name in named)})

    @property
    def models(self) -> list[ModelScore]:
        return [
            its for its in self.scores if isinstance(its, ModelScore) and {*its.signals} & {*self.signals}
        ]

    @property
    def tables(self) -> list[TableScore]:
        return [its for its in self.scores if isinstance(its, TableScore) and its.name in self.signals]

    @cached_property
    def text_rules(self) -> dict[str, Condition]:
        """The rules that are judged while encoding. One that also needs a later signal has the text stored."""
        later = {"file", *(table.name for table in self.tables)}

        def is_later(path: FieldPath) -> bool:
            return is_signal(path) and (signal_of(path) in later or signal_of(path).endswith(RANK))

        named = {name: rule for name, rule in self.rules.items() if any(map(is_text, rule.paths))}
        return {name: rule for name, rule in named.items() if not any(map(is_later, rule.paths))}

    @cached_property
    def signal_rules(self) -> tuple[list[str], Expression | None]:
        """The rules that name only signals, and a list of them all. One query costs as much as a page's rule."""
        names = [name for name, rule in self.rules.items() if all(map(is_signal, rule.paths))]
        together = ", ".join(f"({self.rules[name].sql}\n)" for name in names)
        return names, _expression(f"[{together}]") if names else None

    @cached_property
    def stored_paths(self) -> list[FieldPath]:
        """The fields that a part keeps."""
        keys = [*(its.field for its in self.blocklists), *(its.key for its in self.tables if its.key)]
        paths = {path for key in keys for path in key.paths}
        for name, rule in self.rules.items():
            paths |= {path for path in rule.paths if not (is_text(path) and name in self.text_rules)}
        return sorted(path for path in paths if not is_signal(path))

    @property
    def field_uses(self) -> list[FieldUse]:
        expressions = [
            *self.edits.values(),
            *self.rules.values(),
            *(its.key for its in self.tables if its.key),
        ]
        uses = [use for expression in expressions for use in field_uses(expression)]
        for location, file in {its.file.location: its.file for its in self.blocklists}.items():
            paths = tuple(its.field.paths[0] for its in self.blocklists if its.file.location == location)
            way_out = (
                'In its [sources.NAME] table, name its own field for this list, as in blocklist.link = "PATH", '
                f'or remove the list with blocklist.{".".join(paths[0])} = "".'
            )
            uses.append(FieldUse(file.flag, paths, way_out))
        return [use for use in uses if not is_signal(use.paths[0]) and not is_text(use.paths[0])]

    @property
    def part_key(self) -> list[object]:
        """What decides a part, besides its signals."""
        return [[(name, edit.identity) for name, edit in self.edits.items()], self.stored_paths]

    @property
    def blocklists_key(self) -> list[str]:
        return [f"{its.field.sql} {its.file.key}" for its in self.blocklists]

    @property
    def key(self) -> str | None:
        """It tells what a build key's settings do not: the order of edits and rules, and the state of the files."""
        expressions = [its.identity for its in (*self.edits.values(), *self.rules.values())]
        files = [its.file.key for its in (*self.scores, *self.blocklists)]
        files += [f"{name} {after_colons}" for name, _, after_colons in self.scores]
        return f"{fingerprint(files)} {fingerprint(expressions)}" if expressions or files else None

    def check(self, earlier_key: str | None = None) -> None:
        """Raises `SettingsError` for a bad file or expression. What an earlier build has used is not loaded."""
        if self.key == earlier_key:
            return
        are_new = str(self.key).split()[0] != str(earlier_key).split()[0]
        if self.blocklists and are_new:
            from corpusmill.curation.blocklist import read_blocklist

            for blocklist in self.blocklists:
                blocklist.file.load(read_blocklist)
        types = {"file": pa.string()}
        for score in self.scores:
            if isinstance(score, TableScore):
                types[score.name] = score.look_up(np.zeros(0, np.uint64)).type
            elif not score.label:
                types[score.name] = pa.string()
            if isinstance(score, ModelScore) and are_new:
                score.measure(pa.array([""], pa.large_string()))
        for expression in (*self.edits.values(), *self.rules.values()):
            given = {
                path: types.get(signal_of(path), pa.float64()) for path in filter(is_signal, expression.paths)
            }
            given |= dict.fromkeys(filter(is_text, expression.paths), pa.large_string())
            if len(given) == len(expression.paths):  # The types of a record's fields are not known yet.
                expression.check_types(given)
        for rule in self.rules.values():
            self._check_labels(rule)
        for name in self.signals:
            if name.endswith(RANK) and not pa.types.is_floating(
                types.get(name.removesuffix(RANK), pa.float64())
            ):
                raise SettingsError(f"--rule: {SIGNALS}.{name} ranks text. Only a number has a rank.")

    def _check_labels(self, rule: Condition) -> None:
        """A misspelt language would drop all of its documents."""
        for model in (its for its in self.models if not its.label):
            for path, value in rule.comparisons:
                is_of_model = is_signal(path) and signal_of(path) == model.name
                if is_of_model and isinstance(value, str) and value not in model.labels:
                    raise model.no_such_label(rule.flag, value)


def with_own_columns(
    batch: TextBatch, expression: Expression, signal: Callable[[str], pa.Array]
) -> TextBatch:
    """The batch with the signals that the expression names, and with its text in place of any field of that name."""
    every = np.arange(len(batch.texts))
    own = {path: [Values(every, signal(signal_of(path)))] for path in filter(is_signal, expression.paths)}
    return replace(batch, columns={**without_text(batch, expression.paths), **own})


def without_text(batch: TextBatch, paths: tuple[FieldPath, ...]) -> dict[FieldPath, list[Values]]:
    return {path: list(batch.columns.get(path, ())) for path in paths if not is_text(path)}


def parse_cleaning(
    options: FilterOptions,
    find: Callable[[str, str], NamedFile] = find_named_file,
    *,
    all_scores: bool = False,
) -> Cleaning:
    """Raises `SettingsError`. It loads no file: `Cleaning.check` does."""
    scores = []
    for name, given in options.scores.items():
        if name in BUILT_IN or not re.fullmatch(r"[a-z][a-z0-9_]*", name) or name.endswith(RANK):
            raise SettingsError(
                f"--score {name}: use a name of lower-case letters, digits and underscores "
                f"that is no built-in signal's and does not end in {RANK}."
            )
        location, after_colons = split_field(given)
        scores.append(score_of(name, find(f"--score {name}", location), after_colons))
    known = [*BUILT_IN, *(name for score in scores for name in score.signals)]
    if twice := [name for name in known if known.count(name) > 1]:
        raise SettingsError(
            f"--score {twice[0]}: another score gives a signal of that name. Rename one of them."
        )
    if taken := options.rules.keys() & {*REASONS, "kept", "repaired", "truncated"}:
        raise SettingsError(f"--rule {min(taken)}: that is a built-in reason. Give the rule another name.")
    if len(options.rules) > _MOST_RULES:
        raise SettingsError(f"--rule: there are over {_MOST_RULES} rules. Join some with `and`.")
    edits = {name: _edit(name, sql) for name, sql in options.edits.items()}
    rules = {name: named_rule(name, sql) for name, sql in options.rules.items()}
    for rule in rules.values():
        _check_signals(rule, known)
    return Cleaning(edits, rules, tuple(scores), tuple(_blocklists(options, find)), all_scores)


@cache
def _expression(sql: str) -> Expression:
    return Expression(sql, "--rule")


@cache
def _edit(name: str, sql: str) -> Edit:
    edit = Edit(sql, f"--edit {name}")
    if any(map(is_signal, edit.paths)):
        raise SettingsError(
            f"{edit.flag} names a signal, but those are measured after the edits. Use a rule."
        )
    return edit


def _check_signals(rule: Condition, known: list[str]) -> None:
    for name in (signal_of(path) for path in rule.paths if is_signal(path)):
        if name.removesuffix(RANK) not in known:
            close = difflib.get_close_matches(name, known)
            advice = f"Did you mean {SIGNALS}.{close[0]}? " if close else ""
            raise SettingsError(
                f"{rule.flag} names {SIGNALS}.{name}, which is not a signal. {advice}"
                f"Define it with --score, or use one of: {', '.join(known)}."
            )


def _blocklists(options: FilterOptions, find: Callable[[str, str], NamedFile]) -> Iterator[Blocklist]:
    for name, locations in options.blocklist.items():
        flag = f"--blocklist {name}"
        yield from (
            Blocklist(field_as(name, "varchar", flag), find(flag, location)) for location in locations
        )
