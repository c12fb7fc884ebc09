"""From a tokenizer's name to the encoder of its kind."""

import os
from pathlib import Path

from corpusmill.encoders.base import Encoder
from corpusmill.encoders.binaryllm import BinaryLLMEncoder
from corpusmill.encoders.sentencepiece import SentencePieceEncoder, parse_model


def load_encoder(spec: str | os.PathLike[str]) -> Encoder:
    """Load a `.model`, a `tokenizer.json`, a folder or Hugging Face name that holds one, or `binaryllm`."""
    if spec == "binaryllm":
        return BinaryLLMEncoder()
    path = Path(spec).absolute()
    model, name = path.read_bytes(), str(path)
    trainer = parse_model(model, name).trainer_spec
    if (
        trainer.model_type == trainer.UNIGRAM
        and Path(__file__).with_name("unigram").joinpath("__init__.py").exists()
    ):
        from corpusmill.encoders.unigram import UnigramEncoder

        return UnigramEncoder(model, name)
    return SentencePieceEncoder(model, name)
