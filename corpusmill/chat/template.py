"""Rendering a chat template as transformers does, with a mark wherever a turn begins.

The marks come from the template's own run, so it does not matter what it does to a message, or whether two
messages hold the same words. A statement is added to its outermost loops, which writes a mark for the message
at hand. Those loops write straight to the output, so no mark can change what the template does.
"""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from corpusmill.chat import blanks
from corpusmill.errors import SettingsError

# Lone surrogates, which no valid text holds. What follows ANSWER is an answer's turn, up to the next mark.
MARK = "\ud800"
ANSWER = "\ud801"
CONTEXT = "\ud804"  # In the place of ANSWER, for an answer that is not trained on.
PASS = "\ud805"  # The loops' mark in a template with generation tags, which write MARK and ANSWER themselves.
_TODAY = datetime(2024, 7, 26)  # Llama 3's templates fall back on this date.
_CAPTURING = (nodes.Macro, nodes.CallBlock, nodes.FilterBlock, nodes.AssignBlock, nodes.Block)
_LOOP_ATTRIBUTES = frozenset(("first", "last", "index", "index0", "length"))
_DICT_ATTRIBUTES = frozenset(dir(dict))


class Rejected(Exception):
    """The template raised an error for this conversation."""


class Template:
    def __init__(self, source: str, name: str = "the chat template", *, for_blanks: bool = False) -> None:
        environment = _Sandbox()
        if for_blanks:
            environment.finalize = blanks.write
            environment.filters["trim"], environment.tests["string"] = blanks.trim, blanks.is_string
        try:
            tree = environment.parse(source)
            self.has_generation_tags = any(node.value == MARK for node in tree.find_all(nodes.Const))
            # Such a template could look at a blank after writing it.
            self.reads_own_output = any(tree.find_all(_CAPTURING)) or any(
                loop.recursive for loop in tree.find_all(nodes.For)
            )
            tree.body = _with_marks(tree.body, PASS if self.has_generation_tags else MARK)
            tree.set_environment(environment)
            self._compiled = environment.from_string(tree)
        except TemplateSyntaxError as error:
            raise SettingsError(
                f"{name}: line {error.lineno} is not valid Jinja ({error.message}). Mend it, or pass "
                "another --chat-template."
            ) from None
        self.globals = dict(environment.globals)

    def render(self, variables: dict[str, Any]) -> str:
        """The text with its marks. The variables must include `globals`."""
        # Jinja's own `render` would spend as long on copying them as a simple template takes to run.
        compiled = self._compiled
        context = Context(compiled.environment, variables, None, compiled.blocks)
        try:
            return "".join(compiled.root_render_func(context))
        except MemoryError:
            raise
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise Rejected(str(error)) from None


def _with_marks(body: list[nodes.Node], mark: str) -> list[nodes.Node]:
    marked: list[nodes.Node] = []
    for node in body:
        marked.append(node)
        if isinstance(node, nodes.For) and isinstance(node.target, nodes.Name):
            item, given = nodes.Name(node.target.name, "load"), [nodes.Const(mark), *_indexed_list(node)]
            marking = nodes.Filter(item, "mark_turn", given, [], None, None)
            node.body.insert(0, nodes.Output([marking]).set_lineno(node.lineno))
            if mark == MARK:  # Tags after the loop still belong to its last pass.
                marked.append(_writing(MARK, node.lineno))
        elif isinstance(node, nodes.If):
            for branch in (node, *node.elif_):
                branch.body = _with_marks(branch.body, mark)
            node.else_ = _with_marks(node.else_, mark)
    return marked


def _indexed_list(loop: nodes.For) -> list[nodes.Name]:
    """`messages`, in a loop such as `for i in range(messages | length)` that looks up `messages[i]`."""
    for lookup in loop.find_all(nodes.Getitem):
        index, listed = lookup.arg, lookup.node
        if (
            isinstance(index, nodes.Name)
            and isinstance(listed, nodes.Name)
            and loop.target == nodes.Name(index.name, "store")
        ):
            return [nodes.Name(listed.name, "load")]
    return []


def _writing(text: str, line: int) -> nodes.Node:
    return nodes.Output([nodes.Const(text)]).set_lineno(line)


class _GenerationTags(Extension):
    """transformers' `{% generation %}`, by which a template says itself what is trained on."""

    tags = {"generation"}  # noqa: RUF012 - as Jinja declares it

    def parse(self, parser: Parser) -> list[nodes.Node]:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return [_writing(MARK + ANSWER, line), nodes.Scope(body, lineno=line), _writing(MARK, line)]


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTags, loopcontrols])
        self.filters.update(tojson=_to_json, mark_turn=_mark_turn)
        self.globals.update(raise_exception=_raise_exception, strftime_now=_TODAY.strftime)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """The sandbox's answers for `message.role` and `loop.first`. Its checks would take half the time."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _mark_turn(item: Any, mark: str, indexed: Any = None) -> str:
    if type(item) is int and type(indexed) is list and 0 <= item < len(indexed):
        item = indexed[item]
    if type(item) is not dict or item.get("role") != "assistant":
        return mark
    return mark + (CONTEXT if "weight" in item else ANSWER * (mark == MARK))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
