"""`python -m corpusmill.warm`: compile every kernel now, as when building an image."""

import io
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from corpusmill.process import keep_pandas_out, take_over

_LINES = [f"line {number} of the text" for number in range(50)]


def warm_encoder() -> None:
    """Encode with tiny Unigram models of both widths of id."""
    import sentencepiece

    from corpusmill.encoders.sentencepiece import parse_model
    from corpusmill.encoders.unigram import UnigramEncoder

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_LINES),
        model_writer=model,
        vocab_size=30,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    proto = parse_model(model.getvalue(), "warm")
    for controls in (0, 1 << 16):
        for number in range(controls):
            proto.pieces.add(piece=f"<{number}>", type=proto.SentencePiece.CONTROL)
        UnigramEncoder(proto.SerializeToString(), "warm").encode(_LINES)


def warm_pipeline(folder: Path) -> None:
    """Run tiny builds that meet every reader and every stage."""
    from corpusmill import Settings, build

    (folder / "in").mkdir()
    (folder / "in/a.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in _LINES))
    (folder / "in/b.json").write_text(json.dumps([{"text": line} for line in _LINES]))
    (folder / "in/c.txt").write_text("\n\n".join(_LINES))
    (folder / "in/d.csv").write_text("\n".join(["text", *_LINES]))
    for unit in ("line", "paragraph"):
        options = {"text_unit": unit, "keep_script": {"ascii": 0}, "pack": "best-fit", "seq_len": 16}
        places = {"input": folder / "in", "tokenizer": "binaryllm", "output": folder / "out"}
        for source in build(Settings.model_validate(options | places)).sources:
            if source.error:
                raise SystemExit(source.error)


if __name__ == "__main__":
    take_over()
    # Numba compiles one function at a time in a process, and the encoder is half of the work.
    with ProcessPoolExecutor(1) as other, tempfile.TemporaryDirectory() as scratch:
        encoder = other.submit(warm_encoder)
        keep_pandas_out()
        warm_pipeline(Path(scratch))
        encoder.result()
