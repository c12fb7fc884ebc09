"""Write `corpusmill/encoders/compiled/unicode.toml` by asking tokenizers 0.2x about every character.

Run it when that library moves to a newer Unicode. The tests of every character then judge the result.
"""

import io
import tempfile
import textwrap
import unicodedata
from itertools import groupby
from pathlib import Path

import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import normalizers, pre_tokenizers

import corpusmill.encoders

CHARACTERS = [chr(point) for point in range(0x110000) if not 0xD800 <= point <= 0xDFFF]
PATTERNS = {
    "upper": r"\p{Lu}\p{Lt}",
    "lower": r"\p{Ll}",
    "caseless": r"\p{Lm}\p{Lo}",
    "mark": r"\p{M}",
    "number": r"\p{N}",
    "punctuation_or_symbol": r"\p{P}\p{S}",
    "whitespace": r"\s",
    "han": r"\p{Han}",
    "unassigned": r"\p{Cn}",
}


def matching(pattern):
    others = tokenizers.Regex(f"[^{pattern}]+")
    return normalizers.Replace(others, "").normalize_str("".join(CHARACTERS))


def digits():
    split = pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str
    return [c for c in CHARACTERS[:0x20000] if len(split(c + c)) == 2]


def normal_forms():
    decompose = normalizers.NFD().normalize_str
    decomposing = [c for c in CHARACTERS if unicodedata.decomposition(c) and decompose(c) != c]
    # Any other combining character changes places with one of these two, the first and the last in order.
    probes = {c: f"\u0345{c}\u0334" for c in CHARACTERS if unicodedata.combining(c)}
    combining = [c for c, probe in probes.items() if decompose(probe)[0] != "\u0345"]
    return {"decomposing": decomposing, "combining": combining}


def graphemes():
    """A character map that has a rule for a short grapheme's first character drops the others."""
    model = io.BytesIO()
    with tempfile.NamedTemporaryFile("w") as rules:
        print("AA\t61\n340\t62", file=rules, flush=True)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a b"]),
            model_writer=model,
            model_type="char",
            normalization_rule_tsv=rules.name,
            minloglevel=2,
        )
    charmap = ModelProto.FromString(model.getvalue()).normalizer_spec.precompiled_charsmap
    normalize = normalizers.Precompiled(charmap).normalize_str
    extending = [c for c in CHARACTERS if normalize(f"\xaa\u0301{c}").startswith("a\u0301")]
    others = sorted(set(CHARACTERS) - set(extending))
    return {
        "grapheme_extending": extending,
        "grapheme_prepended": [c for c in others if normalize(f"{c}\xaa\u0301").endswith("\u0301")],
        "grapheme_control": [c for c in others if normalize(f"{c}\u0340\u0301") == f"{c}b"],
    }


def ranges(characters):
    for _, run in groupby(enumerate(map(ord, characters)), lambda pair: pair[1] - pair[0]):
        first, *rest = (point for _, point in run)
        yield f"{first:X}-{rest[-1]:X}" if rest else f"{first:X}"


if __name__ == "__main__":
    classes = {name: matching(pattern) for name, pattern in PATTERNS.items()}
    classes |= {"digit": digits()} | normal_forms() | graphemes()
    lines = [f"# Written by tests/encoders/write_unicode.py, from tokenizers {tokenizers.__version__}."]
    for name, characters in classes.items():
        lines += [
            f'{name} = """',
            *textwrap.wrap(" ".join(ranges(characters)), 110, break_on_hyphens=False),
            '"""',
        ]
    Path(corpusmill.encoders.__file__).with_name("compiled").joinpath("unicode.toml").write_text(
        "\n".join([*lines, ""])
    )
