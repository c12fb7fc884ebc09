"""Which fields a condition names, at any depth, and what it puts beside them. This walks DuckDB's syntax tree."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from corpusmill.readers.where.types import FieldPath

Node = dict[str, Any]
_LOOKUPS = ("STRUCT_EXTRACT", "ARRAY_EXTRACT")  # As in a.b and a['b'], or a[1].
_LITERALS = {"STRING": "text", "INTEGER": "number", "NUMERIC": "number"}


class Mention(NamedTuple):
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


def outermost_paths(mentions: Iterable[Mention]) -> tuple[FieldPath, ...]:
    """The fields that lie inside no other."""
    paths = dict.fromkeys(mention.path for mention in mentions if mention.is_field)
    return tuple(path for path in paths if not any(path[:depth] in paths for depth in range(len(path))))


def find_mentions(
    node: Node, parameters: frozenset[str] = frozenset(), hints: frozenset[str] = frozenset()
) -> Iterator[Mention]:
    """`parameters` are those of the lambdas around the node, in lower case."""

    def mention(path: FieldPath, hints: frozenset[str]) -> Mention:
        return Mention(path[1:], False) if path[0].lower() in parameters else Mention(path, True, hints)

    operands = list(_operands(list(node.values())))
    if path := _path(node):
        yield mention(path, hints)
    elif node["class"] == "LAMBDA" and node["syntax_type"] == "LAMBDA_KEYWORD":
        names = {each.path[0].lower() for each in find_mentions(node["lhs"])}
        yield from find_mentions(node["expr"], parameters | names)
    elif node["type"] in _LOOKUPS and (key := _key(node)) is not None:
        yield Mention((key,), False)
        yield from find_mentions(operands[0], parameters, frozenset({"keyed"}))
    elif node["type"] == "ARRAY_EXTRACT":
        yield from find_mentions(operands[0], parameters, frozenset({"list"} if "keyed" in hints else ()))
        yield from find_mentions(operands[1], parameters)
    else:
        owner = node["qualified_name"]["path"][:-1] if node["class"] == "FUNCTION" else []
        if owner and owner[0] != "main":  # As in text.lower(); main is the schema.
            yield mention(tuple(owner), frozenset())
        beside = frozenset(filter(None, map(_hint, operands)))
        for operand in operands:
            yield from find_mentions(operand, parameters, beside)


def _operands(value: Any) -> Iterator[Node]:
    """The nearest expressions within a part of the tree."""
    if isinstance(value, dict) and "class" in value:
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _operands(child)


def _path(node: Node) -> FieldPath:
    """The names, if the node is only a name and keys that follow it."""
    if node["class"] == "COLUMN_REF":
        return tuple(node["column_names"])
    if node["type"] in _LOOKUPS and (key := _key(node)) is not None and (start := _path(node["children"][0])):
        return *start, key
    return ()


def _key(lookup: Node) -> str | None:
    key = lookup["children"][1]
    return key["literal"]["text"] if key["class"] == "CONSTANT" and _hint(key) == "text" else None


def _hint(node: Node) -> str | None:
    if node["class"] == "TYPE":
        return "text" if node["type_name"].upper() in ("VARCHAR", "TEXT", "STRING") else None
    return _LITERALS.get(node.get("literal", {}).get("kind"))
