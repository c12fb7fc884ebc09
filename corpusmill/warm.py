"""`python -m corpusmill.warm`: compile every kernel now, as when building an image."""

import io
import json
import tempfile
from pathlib import Path

import sentencepiece

from corpusmill import Settings, build
from corpusmill.cli.process import keep_pandas_out, take_over
from corpusmill.encoders.sentencepiece import parse_model


def warm(folder: Path) -> None:
    """Run tiny builds that meet every reader, both widths of id, and every stage."""
    lines = [f"line {number} of the text" for number in range(50)]
    (folder / "in").mkdir()
    (folder / "in/a.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    (folder / "in/b.json").write_text(json.dumps([{"text": line} for line in lines]))
    (folder / "in/c.txt").write_text("\n\n".join(lines))
    (folder / "in/d.csv").write_text("\n".join(["text", *lines]))
    for unit, controls in (("line", 0), ("paragraph", 1 << 16)):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            vocab_size=30,
            hard_vocab_limit=False,
            minloglevel=2,
        )
        proto = parse_model(model.getvalue(), "warm")
        for number in range(controls):
            proto.pieces.add(piece=f"<{number}>", type=proto.SentencePiece.CONTROL)
        (folder / "warm.model").write_bytes(proto.SerializeToString())
        options = {"text_unit": unit, "keep_script": {"ascii": 0}, "pack": "best-fit", "seq_len": 16}
        places = {"input": folder / "in", "tokenizer": folder / "warm.model", "output": folder / "out"}
        for source in build(Settings.model_validate(options | places)).sources:
            if source.error:
                raise SystemExit(source.error)


if __name__ == "__main__":
    take_over()
    keep_pandas_out()
    with tempfile.TemporaryDirectory() as scratch:
        warm(Path(scratch))
