"""Expressions on a record's fields: one DuckDB expression, and never more than that.

DuckDB parses the expression, and its syntax tree is checked against what is allowed: fields, constants,
operators, and functions of one record whose value is the same on every run. Apart from that check, the
connection can reach no file, network or extension.

A stage asks the readers for an expression's `paths`, and gives their batches to `column` or `holds`.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.errors import DataError, SettingsError
from corpusmill.readers.columns import FieldPath, Form, Use, Values, fold_case, is_text, with_types
from corpusmill.readers.types import TextBatch
from corpusmill.text import printable, shortened

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_Node = dict[str, Any]
_LOOKUPS = ("STRUCT_EXTRACT", "ARRAY_EXTRACT")  # As in a.b and a['b'], or a[1].
_LITERALS = {"STRING": "text", "INTEGER": "number", "NUMERIC": "number"}
_SHOWN = 200  # Characters of an expression in a message.
_CHANGES = "changes from run to run"
_SEVERAL_RECORDS = "looks at several records, and a condition sees one at a time"
_REFUSED_SYNTAX = {
    "SUBQUERY": "a subquery, ANY or ALL is not allowed. To look in a list, write: 'news' in tags",
    "WINDOW": f"a window function {_SEVERAL_RECORDS}",
    "STAR": "* and COLUMNS are not allowed; name each field",
    "POSITIONAL_REFERENCE": "a field must be given by its name, not its position",
    "PARAMETER": "a parameter has no value here; write the value itself",
    "DEFAULT": "DEFAULT has no value here",
}
# These are written without brackets, and so are parsed as fields.
_CLOCKS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
# DuckDB calls these consistent, but they tell of DuckDB itself.
_ABOUT_DUCKDB = {"version", "json_serialize_plan"}
_TYPICAL = "Give one SQL expression, such as: int_score >= 3 and lang = 'ko'"


class Expression:
    """A checked expression. It can be pickled, and used from any thread. `option` names it in messages."""

    gives = ""  # The type that its values must have in DuckDB, if any.

    def __init__(self, sql: str, option: str = "--where") -> None:
        import duckdb

        self.sql, self.flag = sql, f'{option} "{printable(shortened(sql, _SHOWN))}"'
        try:
            sql.encode()
            duckdb.SQLExpression(sql)  # Refuses a second statement, a second expression and any clause.
            tree = _parse(sql)
            if tree.get("alias"):
                raise _Refused(f"{tree['alias']} follows it without an operator. {_TYPICAL}")
            mentions = list(_walk(tree))
        except duckdb.Error as error:
            raise SettingsError(f"{self.flag} cannot be read: {_cause(error)}. {_TYPICAL}") from None
        except UnicodeError:
            raise SettingsError(f"{self.flag} is not valid UTF-8. Check the terminal's encoding.") from None
        except RecursionError:
            raise SettingsError(f"{self.flag} is nested too deeply. Use IN for a list of values.") from None
        except _Refused as error:
            raise SettingsError(f"{self.flag} cannot be used: {printable(str(error))}.") from None
        self.identity = f"DuckDB {duckdb.__version__}: {sql}"  # All that decides its values.
        named = dict.fromkeys(mention.path for mention in mentions if mention.is_field)
        # The fields to read, as it spells them. None lies inside another.
        self.paths = tuple(path for path in named if not any(path[:at] in named for at in range(len(path))))
        self.fields = tuple(dict.fromkeys(path[0] for path in named))
        self._inner_keys = tuple(
            dict.fromkeys(key for each in mentions for key in each.inner_keys(self.paths))
        )
        self._hints = {(mention.path, hint) for mention in mentions for hint in mention.hints}
        self.comparisons = list(_comparisons(tree))  # Each field that is compared with a constant, and that.

    def check_types(self, types: Mapping[FieldPath, pa.DataType]) -> None:
        """Raises `SettingsError` unless it works on fields of these types."""
        try:
            kind, _ = self._run(
                self._table({path: pa.nulls(0, its) for path, its in types.items()}, 0), "Settings"
            )
        except DataError as error:
            raise SettingsError(str(error).removeprefix("Settings: ")) from None
        if kind != self.gives:
            raise SettingsError(self._wrong_type(kind))

    def evaluate(self, table: pa.Table, place: str) -> pa.ChunkedArray:
        """Its value for each row, in order."""
        kind, values = self._run(table, place)
        # A field that is null throughout has no type.
        if self.gives not in ("", kind) and values.null_count < len(values):
            raise DataError(f"{place}: {self._wrong_type(kind)}")
        return values

    def column(self, batch: TextBatch, chosen: NDArray[np.bool_], kind: pa.DataType) -> pa.Array:
        """A value of this type for each record of the batch. It is null for those that are not chosen."""
        found = list(self.evaluate_batch(batch, chosen))
        values = pa.chunked_array([chunk for each in found for chunk in each.array.cast(kind).chunks], kind)
        if len(found) != 1 or not chosen.all():
            order = np.full(len(chosen), -1)
            order[np.concatenate([np.zeros(0, int), *(each.records for each in found)])] = np.arange(
                len(values)
            )
            values = values.take(pa.array(order, mask=order < 0))
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()

    def _wrong_type(self, kind: str) -> str:
        wanted = "true or false. Compare it with something, as in: int_score >= 3"
        return f"{self.flag} gives {printable(kind)}, not {wanted if self.gives == 'BOOLEAN' else 'the new text.'}"

    def _run(self, table: pa.Table, place: str) -> tuple[str, pa.ChunkedArray]:
        """Its type in DuckDB, and its values."""
        import duckdb

        names = self._resolve(table.column_names, place)
        records = table.select(names) if names else pa.table({"none": pa.nulls(table.num_rows)})
        try:
            with _connection().cursor() as cursor:
                relation = cursor.from_arrow(records).select(duckdb.SQLExpression(self.sql))
                return str(relation.types[0]), relation.to_arrow_table().column(0)
        except (duckdb.Error, pa.ArrowException) as error:
            types = printable(", ".join(f"{field.name} is {field.type}" for field in records.schema if names))
            raise DataError(
                f"{place}: {self.flag} fails: {_cause(error)}. {f'Here {types}. ' if types else ''}"
                "Where a value may have another type, convert it with try_cast(FIELD as TYPE)."
            ) from None

    def evaluate_batch(self, batch: TextBatch, chosen: NDArray[np.bool_]) -> Iterator[Values]:
        """Its values for the chosen records. A field that a record lacks is null, but `text` is then its text.

        Each query takes a millisecond or two to start, so there is one for each combination of types.
        """
        groups = np.zeros(len(chosen), np.int64)
        columns: list[tuple[FieldPath, Values]] = []
        for path in self.paths:
            column = [each.only(chosen[each.records]) for each in _column(batch, path)]
            use = "any" if all(each.form is Form.TYPED for each in column) else self._uses[path]
            typed = with_types(column, use, self._inner_keys)
            types = np.zeros(len(chosen), np.int64)
            for number, values in enumerate((each for each in typed if each.array.type != pa.null()), 1):
                types[values.records] = number
                columns.append((path[: len(path) - values.keys_left], values))
            groups = groups * (len(typed) + 1) + types
            if groups.max(initial=0) > len(groups):  # Numbering them anew keeps the numbers small.
                groups = np.unique(groups, return_inverse=True)[1]
        for group in np.flatnonzero(np.bincount(groups[chosen])).tolist():
            yield from self._evaluate_group(batch, columns, chosen & (groups == group))

    def _evaluate_group(
        self, batch: TextBatch, columns: list[tuple[FieldPath, Values]], group: NDArray[np.bool_]
    ) -> Iterator[Values]:
        """If it cannot be evaluated, halving finds the first record to blame."""
        records = np.flatnonzero(group)
        first = int(records[0])
        place = batch.places[int(batch.file[first])]
        if len(records) == 1 and (opening := batch.texts[first].as_py()[:40]):
            place += f", in the record that starts {opening!r}"
        given = {path: each.only(group[each.records]).array for path, each in columns if each.has(first)}
        try:
            found = [Values(records, self.evaluate(self._table(given, len(records)), place))]
        except DataError:
            if len(records) == 1:
                raise
            found = []
        if not found:
            is_early = np.arange(len(group)) < records[len(records) // 2]
            for half in (is_early, ~is_early):
                found += self._evaluate_group(batch, columns, group & half)
        yield from found

    def _table(self, given: Mapping[FieldPath, pa.Array], rows: int) -> pa.Table:
        """The fields, with nulls for those that are not given."""
        nulls = {
            path: pa.nulls(rows, pa.list_(pa.null()) if (path, "list") in self._hints else pa.null())
            for path in self.paths
            if not any(path[: len(start)] == start for start in given)
        }
        return pa.table(_nested({**given, **nulls}) or {"none": pa.nulls(rows)})

    @cached_property
    def _uses(self) -> Mapping[FieldPath, Use]:
        """What it takes each field for. In CSV and JSON, that settles whether 3 and "3" are numbers."""
        return {path: self._use(path) for path in self.paths}

    def _use(self, path: FieldPath) -> Use:
        takes_text, takes_number = (self._takes(path, kind) for kind in (pa.string(), pa.int64()))
        if takes_number and (not takes_text or (path, "number") in self._hints):
            return "number"
        return "text" if takes_text and (not takes_number or (path, "text") in self._hints) else "any"

    def _takes(self, path: FieldPath, kind: pa.DataType) -> bool:
        try:
            self.evaluate(self._table({path: pa.nulls(0, kind)}, 0), "")
        except DataError:
            return False
        return True

    def _resolve(self, names: list[str], place: str) -> list[str]:
        """The columns that its fields stand for."""
        chosen: dict[bytes, str] = {}
        for field in self.fields:
            alike = [name for name in names if fold_case(name) == fold_case(field)]
            if not alike:
                raise DataError(
                    f"{place}: {self.flag} names the field {printable(field)}, which is not there. The fields "
                    f"are: {printable(', '.join(names)) or 'none'}. A text value needs single quotes, as in 'ko'."
                )
            found = [name for name in alike if name == field] or alike
            if len(found) > 1 or chosen.setdefault(fold_case(field), found[0]) != found[0]:
                raise DataError(
                    f"{place}: {self.flag} cannot tell the fields {printable(' and '.join(alike))} apart. "
                    "Name only one of them, spelled exactly."
                )
        return list(chosen.values())


class Condition(Expression):
    """An expression that is true or false. Null is not true."""

    gives = "BOOLEAN"

    def holds(self, batch: TextBatch, chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.asarray(self.column(batch, chosen, pa.bool_()).fill_null(False))


class Edit(Expression):
    """An expression that gives text."""

    gives = "VARCHAR"


@cache
def checked_condition(sql: str, option: str = "--where") -> Condition:
    return Condition(sql, option)


@cache
def field_as(field: str, kind: str, option: str) -> Expression:
    """The field, which may be a path with dots, as a type of DuckDB's. It is null where it cannot be converted."""
    path = ".".join('"' + key.replace('"', '""') + '"' for key in field.split("."))
    return Expression(f"try_cast({path} as {kind})", option)


class FieldUse(NamedTuple):
    """What an option needs of a source's records: some record must have one of these fields."""

    flag: str
    paths: tuple[FieldPath, ...]
    way_out: str


def field_uses(expression: Expression) -> list[FieldUse]:
    way_out = (
        "A text value needs single quotes, as in 'ko'. If it is meant for other sources, "
        "put it in their [sources.NAME] tables."
    )
    return [FieldUse(expression.flag, (path,), way_out) for path in expression.paths]


def _column(batch: TextBatch, path: FieldPath) -> list[Values]:
    column = list(batch.columns.get(path, ()))
    if is_text(path):
        lacks_field = np.full(len(batch.texts), True)
        for values in column:
            lacks_field[values.records] = False
        column.append(Values(np.arange(len(batch.texts)), batch.texts).only(lacks_field))
    return column


def _nested(values: Mapping[FieldPath, pa.Array]) -> dict[str, pa.Array]:
    """The outermost fields, with a struct for each that holds others."""
    columns = {}
    for name in dict.fromkeys(path[0] for path in values):
        if (name,) in values:
            columns[name] = values[name,]
        else:
            inside = {path[1:]: array for path, array in values.items() if path[0] == name}
            columns[name] = pa.table(_nested(inside)).to_struct_array()
    return columns


def _cause(error: Exception) -> str:
    """DuckDB's message, without its copy of the query or its list of a function's signatures."""
    message = str(error).partition("\n\n")[0].partition("Candidate functions")[0]
    return printable(" ".join(message.split())[:500].rstrip("."))


@cache
def _connection() -> "DuckDBPyConnection":
    """A database without tables. Each use takes a cursor, which works on its caller's thread."""
    import duckdb

    connection = duckdb.connect(
        config={
            "threads": 1,
            "temp_directory": "",
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
        }
    )
    # The machine's time zone and calendar would make verdicts differ from one machine to another.
    connection.execute(
        "SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'; "
        "SET enable_external_access = false; SET lock_configuration = true"
    ).fetchall()
    return connection


def _query(sql: str, *parameters: str) -> list[tuple[Any, ...]]:
    with _connection().cursor() as cursor:
        return cursor.execute(sql, parameters).fetchall()


def _parse(expression: str) -> dict[str, Any]:
    parsed = json.loads(_query("SELECT json_serialize_sql(?)", f"SELECT {expression}")[0][0])
    if parsed["error"]:
        raise _Refused(parsed["error_message"])
    tree: dict[str, Any] = parsed["statements"][0]["node"]["select_list"][0]
    return tree


class _Refused(Exception):
    """Says what an expression does that it may not."""


class _Mention(NamedTuple):
    """One place where the expression looks something up."""

    path: FieldPath
    is_field: bool = True  # Otherwise the path starts at something else, such as an item of a list.
    # "text" or "number" if it stands beside such a constant, and "list" if it is used as in a[1].b.
    hints: frozenset[str] = frozenset()

    def inner_keys(self, read: Iterable[FieldPath]) -> FieldPath:
        """The keys that it looks up inside the fields that are read whole."""
        if not self.is_field:
            return self.path
        return next((self.path[len(path) :] for path in read if self.path[: len(path)] == path), ())


def _walk(
    node: _Node, parameters: frozenset[bytes] = frozenset(), hints: frozenset[str] = frozenset()
) -> Iterator[_Mention]:
    """Check a syntax tree, and yield what it looks up. `parameters` are those of the lambdas around it."""

    def mention(path: FieldPath, hints: frozenset[str]) -> _Mention:
        return _Mention(path[1:], False) if fold_case(path[0]) in parameters else _Mention(path, True, hints)

    kind, operands = node["class"], list(_operands(list(node.values())))
    if kind in _REFUSED_SYNTAX:
        raise _Refused(_REFUSED_SYNTAX[kind])
    if path := _path(node):
        if path[0].lower() in _CLOCKS:
            raise _Refused(f"{path[0]} {_CHANGES}. Write the date itself")
        yield mention(path, hints)
    elif kind == "LAMBDA" and node["syntax_type"] == "LAMBDA_KEYWORD":
        yield from _walk(node["expr"], parameters | _names(node["lhs"]))
    elif node["type"] in _LOOKUPS and (key := _key(node)) is not None:
        yield _Mention((key,), False)
        yield from _walk(operands[0], parameters, frozenset({"keyed"}))
    elif node["type"] == "ARRAY_EXTRACT":
        yield from _walk(operands[0], parameters, frozenset({"list"} if "keyed" in hints else ()))
        yield from _walk(operands[1], parameters)
    else:
        if kind == "LAMBDA" and _names(node["lhs"]) & _names(node["expr"]):
            raise _Refused("an arrow only looks into JSON. In place of x -> x > 1, write: lambda x: x > 1")
        if kind == "FUNCTION":
            *owner, function = node["qualified_name"]["path"]
            is_method = bool(owner) and owner[0] != "main"  # As in text.lower(); main is the schema.
            _check_function(function.lower(), len(node["arguments"]) + is_method)
            if is_method:
                yield mention(tuple(owner), frozenset())
        beside = frozenset(filter(None, map(_hint, operands)))
        for operand in operands:
            yield from _walk(operand, parameters, beside)


def _comparisons(node: _Node) -> Iterator[tuple[FieldPath, float | str]]:
    operands = list(_operands(list(node.values())))
    if node["type"].startswith("COMPARE_"):
        constants = [its["literal"] for its in operands if its["class"] == "CONSTANT" and _hint(its)]
        values = [its["text"] if its["kind"] == "STRING" else float(its["text"]) for its in constants]
        yield from ((path, value) for path in filter(None, map(_path, operands)) for value in values)
    for operand in operands:
        yield from _comparisons(operand)


def _names(node: _Node) -> frozenset[bytes]:
    return frozenset(fold_case(mention.path[0]) for mention in _walk(node) if mention.is_field)


def _operands(value: Any) -> Iterator[_Node]:
    """The nearest expressions within a part of the tree."""
    if isinstance(value, dict) and "class" in value:
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _operands(child)


def _path(node: _Node) -> FieldPath:
    """The names, if the node is only a name and keys that follow it."""
    if node["class"] == "COLUMN_REF":
        return tuple(node["column_names"])
    if node["type"] in _LOOKUPS and (key := _key(node)) is not None and (start := _path(node["children"][0])):
        return *start, key
    return ()


def _key(lookup: _Node) -> str | None:
    key = lookup["children"][1]
    return key["literal"]["text"] if key["class"] == "CONSTANT" and _hint(key) == "text" else None


def _hint(node: _Node) -> str | None:
    if node["class"] == "TYPE":
        return "text" if node["type_name"].upper() in ("VARCHAR", "TEXT", "STRING") else None
    return _LITERALS.get(node.get("literal", {}).get("kind"))


@cache
def _functions() -> dict[str, list[tuple[Any, ...]]]:
    """The kind, stability and definition of each overload, by name."""
    found: dict[str, list[tuple[Any, ...]]] = {}
    for name, *overload in _query(
        "SELECT DISTINCT function_name, function_type, stability, macro_definition FROM duckdb_functions()"
    ):
        found.setdefault(name.lower(), []).append(tuple(overload))
    return found


def _check_function(name: str, arguments: int) -> None:
    overloads = _functions().get(name, [])
    kinds = {kind for kind, _, _ in overloads}
    if not kinds:
        raise _Refused(f"DuckDB has no function {name}(), and no extension can be loaded")
    if kinds & {"aggregate", "window"}:
        raise _Refused(f"{name}() {_SEVERAL_RECORDS}")
    if "scalar" in kinds:
        # One steady overload is enough: others, as of + and year(), depend only on the time zone, which is
        # fixed. The exception is age(), which counts from today if it is given one date.
        steady = any(stability == "CONSISTENT" for _, stability, _ in overloads)
        if not steady or name in _ABOUT_DUCKDB or (name == "age" and arguments == 1):
            raise _Refused(f"{name}() {_CHANGES}. Write a date itself, or sample by: hash(text) % 10 = 0")
    elif "macro" in kinds:
        try:
            for definition in (definition for kind, _, definition in overloads if kind == "macro"):
                _names(_parse(definition))
        except _Refused as error:
            raise _Refused(f"in DuckDB's definition of {name}(), {error}") from None
    else:
        raise _Refused(f"{name}() gives a table, and a condition can use only its record's own fields")
