"""Print a library's bytes a second on text already in memory, on all cores: LIBRARY TOKENIZER FOLDER.

The folder's files are alike, so a slow library is stopped after the file in which it passes a few seconds.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

ENOUGH_SECONDS = 4


def load(library: str, path: str) -> Callable[[list[str]], object]:
    if library == "gigatoken":
        import awkward  # noqa: F401 - gigatoken would import it while timed
        import gigatoken

        load = gigatoken.Tokenizer.from_sentencepiece if path.endswith(".model") else gigatoken.Tokenizer
        return load(path).encode_batch
    if library == "tokenizers":
        import tokenizers

        compiled = tokenizers.Tokenizer.from_file(path).compile()
        return lambda texts: compiled.encode_batch(texts, add_special_tokens=False)
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(path).encode_as_numpy


if __name__ == "__main__":
    library, tokenizer, folder = sys.argv[1:]
    encode, size, seconds = load(library, tokenizer), 0, 0.0
    encode(["warm"])
    for file in sorted(Path(folder).glob("*.jsonl")):
        batch = [json.loads(line)["text"] for line in file.read_bytes().splitlines()]
        size += sum(len(text.encode()) for text in batch)
        started = time.perf_counter()
        encode(batch)
        seconds += time.perf_counter() - started
        if seconds > ENOUGH_SECONDS:
            break
    print(size / seconds)
