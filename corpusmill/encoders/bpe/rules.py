"""The pre-tokenizers of byte-level BPE: their regular expressions, and the parameters that stand for each."""

from enum import IntEnum
from typing import NamedTuple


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


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _like_llama3(digits: str) -> tuple[str]:
    return (rf"{_CONTRACTION}|{_PREFIX}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_WHITESPACE}",)


def _like_o200k(digits: str, ending: str) -> tuple[str]:
    words = f"{_PREFIX}{_UPPER}*{_LOWER}+{ending}|{_PREFIX}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITESPACE}",)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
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
    "o200k": Rule(Shape.O200K, _like_o200k(r"\p{N}{1,3}", f"{_CONTRACTION}?"), digits=3),
    "tekken": Rule(Shape.O200K, _like_o200k(r"\p{N}", ""), digits=1, contractions=False),
    "deepseek": Rule(Shape.DEEPSEEK, _DEEPSEEK, digits=3),
}
SMOLLM = Rule(Shape.GPT2, digits=1)  # A `Digits` step, and then GPT-2's pattern.
# Only for tiktoken: the tokenizers library reads `{1,3}+` and `$` in other ways.
CL100K = Rule(Shape.LLAMA3, (_CL100K,), digits=3, keeps_last_whitespace=True)
