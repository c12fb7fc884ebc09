"""What all families read alike in a `tokenizer.json`: its lists of steps, and its added tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from corpusmill.encoders.base import UnsupportedError
from corpusmill.encoders.compiled.rewriting import Pass, Replacement, replacing, rewrite, token_marker
from corpusmill.encoders.compiled.stream import DEFER, PADDING_BYTES, Buffers, spell_marker

Step = dict[str, Any]


class Description(NamedTuple):
    """A `tokenizer.json` that the library has loaded, and that is therefore well-formed."""

    config: dict[str, Any]
    ids: Mapping[str, int]  # Of the added tokens that are matched in text.

    @property
    def normalizers(self) -> list[Step]:
        return _steps(self.config.get("normalizer"), "normalizers")

    @property
    def splitters(self) -> list[Step]:
        return _steps(self.config.get("pre_tokenizer"), "pretokenizers")


def _steps(step: Step | None, key: str) -> list[Step]:
    if step is None:
        return []
    return [each for part in step[key] for each in _steps(part, key)] if key in step else [step]


def prepend_scheme(metaspace: Step) -> str:
    """Older files have `add_prefix_space` in its place, which the library takes only if it is true."""
    return str(metaspace.get("prepend_scheme", "always"))


def with_added_tokens(
    description: Description, normalizers: Sequence[Pass], *, changes_spaces: bool = False
) -> list[Pass]:
    """The normalisers, with a pass before them and one after them for the tokens that are matched there.

    `changes_spaces` says that the file's normaliser also does what a later pass does here.
    """
    tokens = description.config["added_tokens"]
    raw, normal = ([token for token in tokens if token["normalized"] == flag] for flag in (False, True))
    after = _cutting(normal, description.ids, normalizers)
    if after and changes_spaces:
        raise UnsupportedError("its added tokens are matched after its spaces are rewritten")
    return [*_cutting(raw, description.ids, []), *normalizers, *after]


def _cutting(tokens: list[Step], ids: Mapping[str, int], normalizers: Sequence[Pass]) -> list[Pass]:
    if not any(token["content"] in ids for token in tokens):
        return []
    spellings = [_normalised(token["content"], normalizers) for token in tokens]
    if not all(spellings) or len(set(spellings)) < len(spellings):
        raise UnsupportedError("an added token is empty, or is spelled like another")
    # The library looks for the next token inside the whitespace that one has stripped.
    overlap = any(spelling[:4].decode(errors="ignore")[:1].isspace() for spelling in spellings)
    replacements = {}
    for token, spelling in zip(tokens, spellings, strict=True):
        if token["content"] not in ids:  # It stays text, but no other token is found inside it.
            replacements[spelling] = Replacement(spelling)
        elif token["single_word"] or (token["rstrip"] and overlap):
            replacements[spelling] = Replacement(spell_marker(int(DEFER)))
        else:
            marker = token_marker(ids[token["content"]])
            replacements[spelling] = Replacement(marker, token["lstrip"], token["rstrip"])
    return [replacing(replacements)]


def _normalised(text: str, normalizers: Sequence[Pass]) -> bytes:
    if not normalizers:
        return text.encode()
    stream = rewrite(pa.array([text], pa.large_string()), normalizers, Buffers())
    return stream[: -PADDING_BYTES - 4].tobytes()  # Without the marker of its end.
