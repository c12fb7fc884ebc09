"""Text to token ids."""

from corpusmill.encoders.base import Encoder
from corpusmill.encoders.load import load_encoder

__all__ = ["Encoder", "load_encoder"]
