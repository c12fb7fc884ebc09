"""Text to token ids: an `Encoder` for each kind of tokenizer file."""

import os

from corpusmill.encoders.base import NO_TOKENIZER, Encoder, Untokenized
from corpusmill.encoders.binaryllm import BinaryLLMEncoder
from corpusmill.encoders.files import RULE_SEPARATOR, is_json, locate, read_tokenizer_file
from corpusmill.encoders.sentencepiece import SentencePieceEncoder
from corpusmill.encoders.tiktoken import is_rank_file, is_tekken, load_rank_file, load_tekken
from corpusmill.encoders.tokenizer_json import TokenizerJsonEncoder
from corpusmill.errors import SettingsError

__all__ = ["Encoder", "load_encoder"]


def load_encoder(spec: str | os.PathLike[str], *, tiktoken: str | None = None) -> Encoder:
    """Load a tokenizer's file, a folder or Hugging Face name that holds one, or `binaryllm`.

    For a tiktoken rank file, `tiktoken` names its splitting rule and special tokens, such as `llama3`.
    Raises `SettingsError` if there is no usable tokenizer there.
    """
    if RULE_SEPARATOR in os.fspath(spec):
        spec, _, named = os.fspath(spec).partition(RULE_SEPARATOR)
        tiktoken = tiktoken or named
    if spec == NO_TOKENIZER:
        return Untokenized()
    if spec == "binaryllm":
        return BinaryLLMEncoder()
    path, name = locate(spec)
    content = read_tokenizer_file(path)
    if is_rank_file(content):
        return load_rank_file(content, name, tiktoken, path.parent)
    if tiktoken:
        raise SettingsError(
            f"{name}: not a tiktoken rank file. Pass the path of one, or leave out --tiktoken."
        )
    if is_tekken(content):
        return load_tekken(content, name)
    if is_json(content):
        return TokenizerJsonEncoder(content, name, folder=path.parent)
    return SentencePieceEncoder(content, name)
