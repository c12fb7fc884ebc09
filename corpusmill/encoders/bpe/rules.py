"""The pre-tokenizers of byte-level BPE: their regular expressions, and the parameters that stand for each."""

from enum import IntEnum
from typing import NamedTuple

from corpusmill.encoders.base import UnsupportedError


class Shape(IntEnum):
    """Each has its function in `splitting.py`."""

    SPACES = 0
    GPT2 = 1
    LLAMA3 = 2
    O200K = 3
    DEEPSEEK = 4


class Rule(NamedTuple):
    shape: Shape
    patterns: tuple[str, ...] = ()  # Each splits the words of the one before.
    digits: int = 0  # The most in a word. If 0, there is no limit, and they take a space before them.
    contractions: bool = True
    keeps_last_whitespace: bool = False  # At the end of a text it is one word, even with line breaks in it.
    marks_are_letters: bool = False
    isolates_han: bool = False  # A run of Chinese characters is a word.
    trailing: bytes = b"\r\n"  # What a run of symbols takes after it.


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _like_llama3(digits: str) -> tuple[str]:
    return (rf"{_CONTRACTION}|{_PREFIX}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_WHITESPACE}",)


def _cased_words(ending: str, condition: str = "") -> str:
    upper, lower = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{condition}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    return f"{_PREFIX}{upper}*{lower}+{ending}|{_PREFIX}{upper}+{lower}*{ending}"


def _like_o200k(digits: str, ending: str) -> tuple[str]:
    return (rf"{_cased_words(ending)}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITESPACE}",)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
_QWEN_3_5 = (
    rf"{_CONTRACTION}|{_PREFIX}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_WHITESPACE}"
)
_KIMI_WORDS = _cased_words(f"{_CONTRACTION}?", r"&&[^\p{Han}]")
_KIMI = rf"[\p{{Han}}]+|{_KIMI_WORDS}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_WHITESPACE}"
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_WHITESPACE}",
)

RULES = {
    "gpt2": Rule(Shape.GPT2, (_GPT2,)),
    "llama3": Rule(Shape.LLAMA3, _like_llama3(r"\p{N}{1,3}"), digits=3),
    "qwen": Rule(Shape.LLAMA3, _like_llama3(r"\p{N}"), digits=1),
    "qwen3.5": Rule(Shape.LLAMA3, (_QWEN_3_5,), digits=1, marks_are_letters=True),
    "o200k": Rule(Shape.O200K, _like_o200k(r"\p{N}{1,3}", f"{_CONTRACTION}?"), digits=3, trailing=b"\r\n/"),
    "tekken": Rule(Shape.O200K, _like_o200k(r"\p{N}", ""), digits=1, contractions=False, trailing=b"\r\n/"),
    "kimi": Rule(Shape.O200K, (_KIMI,), digits=3, isolates_han=True),
    "deepseek": Rule(Shape.DEEPSEEK, _DEEPSEEK, digits=3),
}
SMOLLM = Rule(Shape.GPT2, digits=1)  # A `Digits` step, and then GPT-2's pattern.
# Only for tiktoken: the tokenizers library reads `{1,3}+` and `$` in other ways.
CL100K = Rule(Shape.LLAMA3, (_CL100K,), digits=3, keeps_last_whitespace=True)


def find_rule(patterns: tuple[str | None, ...], *more: Rule) -> Rule:
    for rule in (*RULES.values(), *more):
        if rule.patterns == patterns:
            return rule
    raise UnsupportedError("it splits text into words by a rule of its own")
