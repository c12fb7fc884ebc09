"""A condition on a record's fields: one DuckDB expression, and never more than that.

DuckDB parses the expression, and its syntax tree is checked against what is allowed: fields,
constants, operators, and functions of one record whose value is the same on every run. Apart from
that check, the connection can reach no file, network or extension.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.curation.condition_fields import find_mentions, outermost_paths
from corpusmill.errors import DataError, SettingsError
from corpusmill.readers.where.types import FieldPath, Use
from corpusmill.text import printable

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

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


class Condition:
    """A checked expression. It can be pickled, and used from any thread."""

    def __init__(self, sql: str) -> None:
        import duckdb

        self.sql = sql
        try:
            sql.encode()
            duckdb.SQLExpression(sql)  # Refuses a second statement, a second expression and any clause.
            tree = _parse(sql)
            if tree.get("alias"):
                raise _Refused(f"{tree['alias']} follows it without an operator. {_TYPICAL}")
            # The top-level fields that it names, as it spells them.
            self.fields = tuple(dict.fromkeys(_check(tree, frozenset())))
            mentions = list(find_mentions(tree))
        except duckdb.Error as error:
            raise SettingsError(f"{self.flag} cannot be read: {_cause(error)}. {_TYPICAL}") from None
        except UnicodeError:
            raise SettingsError(f"{self.flag} is not valid UTF-8. Check the terminal's encoding.") from None
        except RecursionError:
            raise SettingsError(f"{self.flag} is nested too deeply. Use IN for a list of values.") from None
        except _Refused as error:
            raise SettingsError(f"{self.flag} cannot be used: {printable(str(error))}.") from None
        self.identity = f"DuckDB {duckdb.__version__}: {sql}"
        self.paths = outermost_paths(mentions)
        inside = (each.inner_keys(self.paths) for each in mentions)
        self.inner_keys = tuple(dict.fromkeys(key for keys in inside for key in keys))
        self._hints = {(mention.path, hint) for mention in mentions for hint in mention.hints}

    @property
    def flag(self) -> str:
        return f'--where "{printable(self.sql)}"'

    @cached_property
    def uses(self) -> Mapping[FieldPath, Use]:
        """What it takes each field for. In CSV and JSON, that settles whether 3 and "3" are numbers."""
        return {path: self._use(path) for path in self.paths}

    def _use(self, path: FieldPath) -> Use:
        takes_text, takes_number = (self._takes(path, kind) for kind in (pa.string(), pa.int64()))
        if takes_number and (not takes_text or (path, "number") in self._hints):
            return "number"
        return "text" if takes_text and (not takes_number or (path, "text") in self._hints) else "any"

    def _takes(self, path: FieldPath, kind: pa.DataType) -> bool:
        try:
            self.keeps_values({path: pa.nulls(0, kind)}, 0, "")
        except DataError:
            return False
        return True

    def keeps_values(self, values: Mapping[FieldPath, pa.Array], rows: int, place: str) -> NDArray[np.bool_]:
        """As `keeps`, for fields that are given by their paths. One that is not given is null."""
        nulls = {
            path: pa.nulls(rows, pa.list_(pa.null()) if (path, "list") in self._hints else pa.null())
            for path in self.paths
            if not any(path[: len(given)] == given for given in values)
        }
        return self.keeps(pa.table(_nested({**values, **nulls}) or {"none": pa.nulls(rows)}), place)

    def resolve(self, available: Iterable[str], place: str) -> list[str]:
        """Which of a source's fields to read. As in DuckDB, case matters only outside ASCII."""
        names = list(available)
        chosen: dict[bytes, str] = {}
        for field in self.fields:
            alike = [name for name in names if _fold(name) == _fold(field)]
            if not alike:
                raise DataError(
                    f"{place}: {self.flag} names the field {printable(field)}, which is not there. The fields "
                    f"are: {printable(', '.join(names)) or 'none'}. A text value needs single quotes, as in 'ko'."
                )
            found = [name for name in alike if name == field] or alike
            if len(found) > 1 or chosen.setdefault(_fold(field), found[0]) != found[0]:
                raise DataError(
                    f"{place}: {self.flag} cannot tell the fields {printable(' and '.join(alike))} apart. "
                    "Name only one of them, spelled exactly."
                )
        return list(chosen.values())

    def keeps(self, table: pa.Table, place: str) -> NDArray[np.bool_]:
        """For each row in order, whether the condition is true. Null is not true."""
        import duckdb

        names = self.resolve(table.column_names, place)
        records = table.select(names) if names else pa.table({"none": pa.nulls(table.num_rows)})
        try:
            with _connection().cursor() as cursor:
                relation = cursor.from_arrow(records).select(duckdb.SQLExpression(self.sql))
                kind, verdicts = str(relation.types[0]), relation.to_arrow_table().column(0)
        except (duckdb.Error, pa.ArrowException) as error:
            types = printable(", ".join(f"{field.name} is {field.type}" for field in records.schema if names))
            raise DataError(
                f"{place}: {self.flag} fails: {_cause(error)}. {f'Here {types}. ' if types else ''}"
                "Where a value may have another type, convert it with try_cast(FIELD as TYPE)."
            ) from None
        if verdicts.null_count == len(verdicts) and kind != "BOOLEAN":
            return np.zeros(len(verdicts), np.bool_)  # A field that is null throughout has no type.
        if kind != "BOOLEAN":
            raise DataError(
                f"{place}: {self.flag} gives {printable(kind)}, not true or false. "
                "Compare it with something, as in: int_score >= 3"
            )
        return np.array(verdicts.fill_null(False), np.bool_)


@cache
def checked_condition(sql: str) -> Condition:
    return Condition(sql)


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


class _Refused(Exception):
    """Says what an expression does that a condition may not."""


def _fold(name: str) -> bytes:
    return name.encode().lower()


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


def _check(node: Any, parameters: frozenset[bytes]) -> Iterator[str]:
    """Check a syntax tree, and yield the fields that it names. `parameters` are those of lambdas around it."""
    if isinstance(node, list):
        for child in node:
            yield from _check(child, parameters)
    if not isinstance(node, dict):
        return
    kind, names = node.get("class"), []
    if kind in _REFUSED_SYNTAX:
        raise _Refused(_REFUSED_SYNTAX[kind])
    if kind == "LAMBDA":
        left = frozenset(map(_fold, _check(node["lhs"], frozenset())))
        if node["syntax_type"] == "LAMBDA_KEYWORD":
            yield from _check(node["expr"], parameters | left)
            return
        if left.intersection(map(_fold, _check(node["expr"], frozenset()))):
            raise _Refused("an arrow only looks into JSON. In place of x -> x > 1, write: lambda x: x > 1")
    if kind == "COLUMN_REF":
        names = node["column_names"][:1]
        if names[0].lower() in _CLOCKS:
            raise _Refused(f"{names[0]} {_CHANGES}. Write the date itself")
    if kind == "FUNCTION":
        *owner, function = node["qualified_name"]["path"]
        names = [name for name in owner[:1] if name != "main"]  # As in text.lower(); main is the schema.
        _check_function(function.lower(), len(node["arguments"]) + len(names))
    yield from (name for name in names if _fold(name) not in parameters)
    yield from _check(list(node.values()), parameters)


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
                list(_check(_parse(definition), frozenset()))
        except _Refused as error:
            raise _Refused(f"in DuckDB's definition of {name}(), {error}") from None
    else:
        raise _Refused(f"{name}() gives a table, and a condition can use only its record's own fields")
