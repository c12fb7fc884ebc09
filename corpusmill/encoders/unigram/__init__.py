"""A compiled encoder that gives SentencePiece's ids for Unigram models. docs/encoder.md has the method."""

from corpusmill.encoders.unigram.encoder import UnigramEncoder

__all__ = ["UnigramEncoder"]
