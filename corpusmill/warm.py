"""`python -m corpusmill.warm`: compile every kernel now, as when building an image."""

import base64
import io
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from corpusmill.process import keep_pandas_out, take_over

_LINES = [f"line {number} of the text" for number in range(50)]


def warm_encoder() -> None:
    """Encode with a tiny tokenizer of each family, so that every pass and both widths of id are met."""
    import sentencepiece

    from corpusmill.encoders.compiled.nfc import nfc_passes
    from corpusmill.encoders.sentencepiece import SentencePieceEncoder, parse_model

    def train(**options: object) -> bytes:
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(_LINES),
            model_writer=model,
            hard_vocab_limit=False,
            minloglevel=2,
            **options,
        )
        return model.getvalue()

    like_llama = {
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    bpe = train(model_type="bpe", vocab_size=300, user_defined_symbols=["the"], **like_llama)
    SentencePieceEncoder(bpe, "warm").encode(_LINES)
    proto = parse_model(train(vocab_size=30), "warm")
    for controls in (0, 1 << 16):
        for number in range(controls):
            proto.pieces.add(piece=f"<{number}>", type=proto.SentencePiece.CONTROL)
        encoder = SentencePieceEncoder(proto.SerializeToString(), "warm")
        encoder.encode(_LINES)

    # What only a tokenizer.json needs is compiled without the tokenizers library, which may be absent.
    import numpy as np
    import pyarrow as pa

    from corpusmill.encoders.compiled.rewriting import JsonConfig
    from corpusmill.encoders.unigram.tokenizer_json import from_json
    from corpusmill.encoders.unknown import UnknownCharacters
    from corpusmill.native.slices import count_in_slices

    charmap = base64.b64encode(proto.normalizer_spec.precompiled_charsmap)
    config = {
        "added_tokens": [],
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": charmap},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "\u2581"},
        "model": {"unk_id": 0, "vocab": [["an unknown", 0.0], ["\u2581", -1.0]]},
    }
    engine = from_json(encoder, JsonConfig(config, {}))
    replace(engine, passes=[*nfc_passes(), *engine.passes]).encode(pa.array(_LINES, pa.large_string()))
    counts = count_in_slices(np.ones(len(_LINES)), np.arange(len(_LINES) + 1), 1)
    UnknownCharacters(encoder).add(pa.array(_LINES, pa.large_string()), counts)


def warm_pipeline(folder: Path) -> None:
    """Run tiny builds that meet every reader and every stage."""
    from corpusmill import Settings, build
    from corpusmill.training.classifier import train

    (folder / "in").mkdir()
    (folder / "in/a.jsonl").write_text(
        "".join(json.dumps({"text": line, "score": score}) + "\n" for score, line in enumerate(_LINES))
    )
    (folder / "in/b.json").write_text(json.dumps([{"text": line} for line in _LINES]))
    (folder / "in/c.txt").write_text("\n\n".join(_LINES))
    (folder / "in/d.csv").write_text("\n".join(["text", *_LINES]))
    # The search for near-duplicates has kernels of its own for those that come late.
    late = [*map(str, range(5000)), *(f"{' '.join(_LINES)} {number}" for number in range(3))]
    (folder / "in/e.txt").write_text("\n\n".join(late))
    filters = {
        "keep_script": {"ascii": 0},
        "near_dedup": True,
        "max_repetition": 1,
        "where": "coalesce(score, 1) > 0",
        "scores": {"quality": f"{folder}/quality.bin"},
        "rules": {"short": "signals.words > 0 and signals.quality_score > 0"},
    }
    (folder / "quality.bin").write_bytes(train(_LINES[::2], _LINES[1::2], seed=0).model)
    (folder / "items.txt").write_text(
        "An item of a benchmark, which is long enough to be searched for in any text."
    )
    stages = {"decontaminate": folder / "items.txt", "pack": "best-fit", "seq_len": 16, "mix": {"in": 1}}
    places = {"input": folder / "in", "tokenizer": "binaryllm", "output": folder / "out"}
    # A run that reads no field but the text has a JSON kernel of its own.
    for options in ({"text_unit": "line"}, {"text_unit": "paragraph"} | filters | stages):
        if not (summary := build(Settings.model_validate(options | places))).ok:
            raise SystemExit(summary.model_dump_json())


if __name__ == "__main__":
    take_over()
    # Numba compiles one function at a time in a process, and the encoder is half of the work.
    with ProcessPoolExecutor(1) as other, tempfile.TemporaryDirectory() as scratch:
        encoder = other.submit(warm_encoder)
        keep_pandas_out()
        warm_pipeline(Path(scratch))
        encoder.result()
