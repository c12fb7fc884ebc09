"""Which `tokenizer.json` files gigatoken may encode.

gigatoken passes over options that it does not know, so only the forms listed here, each tested
against the tokenizers library, are given to it.
"""

from typing import Any

from corpusmill.encoders.gigatoken import Plan, UnsupportedError, literal

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLIT_PATTERNS = {
    "llama3": _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}" + _REST,
    "qwen2": _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}" + _REST,
}

# gigatoken follows Unicode 17, while tokenizers splits by Unicode 16 and composes by Unicode 9.
# These hold every letter and digit, and every combining mark, on which they disagree.
_NEWER_LETTERS = (
    r"[\x{88f}\x{c5c}\x{cdc}\x{a7ce}-\x{a7f1}\x{10940}-\x{10959}\x{10ec5}-\x{10ec7}\x{11db0}-\x{11de9}"
    r"\x{16ea0}-\x{16ff6}\x{187f8}-\x{18df2}\x{1e6c0}-\x{1e6ff}"
    r"\x{2b73a}-\x{2b73f}\x{2cea2}-\x{2cead}\x{323b0}-\x{3347f}]"
)
_NEWER_MARKS = (
    r"[\x{7fd}\x{890}-\x{8d3}\x{9fe}\x{c3c}\x{d3b}\x{d3c}\x{eba}\x{1715}\x{1abf}-\x{1aeb}"
    r"\x{1df6}-\x{1dfa}\x{a82c}\x{10000}-\x{1cfff}\x{1e000}-\x{1efff}]"
)
_NEWER_SIEVE = ((0x7FD, 0x1DFA), (0xA7CE, 0xA82C), (0x10000, 0x3347F))
# The characters in which byte-level vocabularies spell bytes.
_BYTE_LETTERS = frozenset(map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)]))
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}
_PREPEND_MARK = {"type": "Prepend", "prepend": "\u2581"}

Step = dict[str, Any]


def merge_pairs(model: dict[str, Any]) -> list[tuple[str, ...]]:
    """A model's merges, which older files write with a space between the two sides."""
    return [tuple(m.split(" ") if isinstance(m, str) else m) for m in model.get("merges") or []]


def plan(config: dict[str, Any], *, match_special: bool) -> Plan:
    """Raises `UnsupportedError` for any other form."""
    model, merges = config["model"], merge_pairs(config["model"])
    if not merges or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise UnsupportedError("the model is not plain BPE")
    if len(set(merges)) < len(merges):
        raise UnsupportedError("a merge is listed twice")
    normalizers = _steps(config.get("normalizer"), "normalizers")
    splitters = _steps(config.get("pre_tokenizer"), "pretokenizers")
    matched = [token for token in config["added_tokens"] if match_special or not token["special"]]
    if normalizers and any(token["normalized"] for token in matched):
        raise UnsupportedError("added tokens are matched after normalising")

    avoid = [literal(token["content"]) for token in matched]
    if _is_like_sentencepiece(model, normalizers, splitters):
        vocab = model["vocab"]
    elif _is_byte_level(model, normalizers, splitters):
        vocab = {token: i for token, i in model["vocab"].items() if _BYTE_LETTERS.issuperset(token)}
        # Each library has its own way to mix up such an entry with the token for the same bytes.
        if model["vocab"].keys() - vocab.keys() - {token["content"] for token in config["added_tokens"]}:
            raise UnsupportedError("the vocabulary has entries that are not spelled as bytes")
        avoid += [_NEWER_LETTERS, _NEWER_MARKS] if normalizers else [_NEWER_LETTERS]
    else:
        raise UnsupportedError("it is not known to be exact with this normalizer and pre-tokenizer")
    steps = {key: config.get(key) for key in ("normalizer", "pre_tokenizer")}
    return Plan(steps | {"model": model | {"vocab": vocab}}, avoid, () if matched else _NEWER_SIEVE)


def _steps(step: Step | None, key: str) -> list[Step]:
    if step is None:
        return []
    steps: list[Step] = step[key] if step.get("type") == "Sequence" else [step]
    return steps


def _is_byte_level(model: dict[str, Any], normalizers: list[Step], splitters: list[Step]) -> bool:
    if model.get("byte_fallback") or normalizers not in ([], [{"type": "NFC"}]):
        return False
    match splitters:
        case [{"type": "ByteLevel"} as only]:
            return bool(only.get("use_regex", True))
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
        ]:
            return pattern in SPLIT_PATTERNS.values()
    return False


def _is_like_sentencepiece(model: dict[str, Any], normalizers: list[Step], splitters: list[Step]) -> bool:
    if not model.get("byte_fallback") or model.get("ignore_merges"):
        return False
    if any(f"<0x{byte:02X}>" not in model["vocab"] for byte in range(256)):
        return False
    match splitters:
        case []:
            return normalizers in ([_PREPEND_MARK, _MARK_SPACES], [_MARK_SPACES])
        case [{"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": _}]:
            return not normalizers
    return False
