"""`corpusmill show`."""

import argparse
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.chat.display import CLOSE, OPEN, decode_stretches, with_marks
from corpusmill.cli.exits import say
from corpusmill.encoders import Encoder, load_encoder
from corpusmill.errors import SettingsError
from corpusmill.loader import TokenFile
from corpusmill.sources import names
from corpusmill.store.tables import DROPPED_SUFFIX, describe_place
from corpusmill.store.tokenizers import find_copy
from corpusmill.text import legible, printable

_OPEN, _CLOSE = "⟦", "⟧"
_CONTEXT = 200  # Tokens on each side of a position.


def show(arguments: argparse.Namespace) -> int:
    if arguments.file.name.endswith(DROPPED_SUFFIX):
        if arguments.doc is not None or arguments.token is not None:
            raise SettingsError("--doc and --token are for a token file. For dropped records, pass --reason.")
        from corpusmill.cli.show_dropped import show_dropped

        print("\n".join(show_dropped(arguments.file, arguments.reason, arguments.count)), end="")
        return 0
    if arguments.reason is not None:
        raise SettingsError(
            f"--reason is for a list of dropped records. Give a file named NAME{DROPPED_SUFFIX}."
        )
    with warnings.catch_warnings(record=True, action="always") as caught:
        file = TokenFile(arguments.file, arguments.dtype, eos_id=arguments.eos_id)
    for warning in caught:
        say(f"warning: {warning.message}")
    encoder = _encoder(file, arguments.tokenizer)
    if not file.manifest and file.eos_id is None:
        file = TokenFile(arguments.file, arguments.dtype, eos_id=_bare_eos(file, encoder))
    if arguments.token is None:
        lines = _document(file, arguments.doc or 0, encoder)
    else:
        lines = _token(file, arguments.token, encoder)
    print("\n".join(lines))
    return 0


def _bare_eos(file: TokenFile, encoder: Encoder) -> int:
    """Without one, the whole file would be decoded as one document."""
    if encoder.info.eos_id is None:
        raise SettingsError(
            f"{encoder.info.name} has no EOS id to end the documents of {file.path}. Pass --eos-id."
        )
    return encoder.info.eos_id


def _document(file: TokenFile, number: int, encoder: Encoder) -> Iterator[str]:
    _check_range(file, "--doc", number, file.num_documents, "document")
    ids = _ids(file, number, encoder)
    yield from _heading(file, number, len(ids))
    if file.mask is None:
        yield legible(encoder.decode(ids))
        return
    mask = np.concatenate([file.mask[start:stop] for start, stop in file._document_bounds(number)])
    yield legible(with_marks(decode_stretches(encoder, ids, mask)))
    yield f"\nWhat is trained on is marked {OPEN}so{CLOSE}: {np.count_nonzero(mask):,} tokens."


def _token(file: TokenFile, position: int, encoder: Encoder) -> Iterator[str]:
    _check_range(file, "--token", position, len(file), "token")
    number = file.document_at(position)
    use = "" if file.mask is None else ", trained on" if file.mask[position] else ", not trained on"
    title = f"token {position:,} (id {file.tokens[position]}{use})"
    if number is None:
        yield f"{title} is padding, and belongs to no document"
        return
    ids = _ids(file, number, encoder)
    index = _index_in_document(file, number, position)
    yield f"{title} is token {index:,} of its document, and is marked {_OPEN}so{_CLOSE}"
    yield from _heading(file, number, len(ids))
    start, stop = max(index - _CONTEXT, 0), index + 1 + _CONTEXT
    text = legible(_marked(encoder, ids[start:stop], index - start))
    before, after = start > 0, stop < len(ids)
    # A cut may fall inside a character.
    text = "…" + text.lstrip("\ufffd") if before else text
    yield text.rstrip("\ufffd") + "…" if after else text
    if before or after:
        yield f"\n--doc {number} shows the whole document."


def _check_range(file: TokenFile, flag: str, number: int, count: int, unit: str) -> None:
    if not count:
        raise SettingsError(
            f"{file.path} is empty: no document fell into this split, or all were duplicates."
        )
    if not 0 <= number < count:
        raise SettingsError(f"{file.path} has no {unit} {number}. Pass {flag} 0 to {count - 1}.")


def _encoder(file: TokenFile, given: str | None) -> Encoder:
    made_with = file.manifest and file.manifest.tokenizer
    if given is not None:
        encoder = load_encoder(given)
    elif not made_with:
        raise SettingsError(f"{file.path} records no tokenizer. Name the one that made it with --tokenizer.")
    else:
        try:
            encoder = load_encoder(find_copy(file.path, made_with) or made_with.name)
        except SettingsError as error:
            raise SettingsError(
                f"{file.path}: its tokenizer cannot be loaded. If it has moved, pass --tokenizer. {error}"
            ) from None
    if made_with and encoder.info.fingerprint != made_with.fingerprint:
        raise SettingsError(
            f"{encoder.info.name} is not the tokenizer that made {file.path}: its fingerprint is "
            f"{encoder.info.fingerprint[:12]}, not {made_with.fingerprint[:12]}. "
            f"Pass --tokenizer with what was then {made_with.name}."
        )
    return encoder


def _ids(file: TokenFile, number: int, encoder: Encoder) -> NDArray[Any]:
    ids = file.document(number)
    if ids.max(initial=0) >= encoder.info.vocab_size:
        raise SettingsError(
            f"{file.path}: the tokens of document {number} are not all ids of {encoder.info.name}. "
            "Pass another --tokenizer, or check the file with corpusmill verify."
        )
    return ids


def _heading(file: TokenFile, number: int, tokens: int) -> Iterator[str]:
    yield f"document {number:,} of {file.num_documents:,}, {tokens:,} tokens"
    if file.manifest:
        source, path, row = file.origin(number)
        formats = {record.path: record.format for record in file.manifest.inputs}
        # A merged file records no formats, so there the name decides.
        file_format = formats.get(path) or names.FORMATS.get(names.suffix(path), "")
        yield printable(f"source {source}, {describe_place(path, file_format, row)}")
    yield ""


def _index_in_document(file: TokenFile, number: int, position: int) -> int:
    """How many of the document's tokens come before this one. Its pieces lie in order, but maybe apart."""
    return sum(max(min(stop, position) - start, 0) for start, stop in file._document_bounds(number))


def _marked(encoder: Encoder, ids: NDArray[Any], index: int) -> str:
    """The text, with marks around the characters that one token has a part in.

    A token's text depends on its neighbours, so decoding it alone would lose spaces and break characters.
    """
    text = encoder.decode(ids)

    def decoded_to(stop: int) -> tuple[int, bool]:
        """How much of the text the first tokens give, and whether they end inside a character."""
        head = encoder.decode(ids[:stop])
        length = len(os.path.commonprefix([head, text]))  # noqa: RUF071 - they are texts, not paths
        return length, length < len(head)

    (start, _), (stop, is_inside) = decoded_to(index), decoded_to(index + 1)
    stop = max(start, stop + is_inside)
    return f"{text[:start]}{_OPEN}{text[start:stop]}{_CLOSE}{text[stop:]}"
