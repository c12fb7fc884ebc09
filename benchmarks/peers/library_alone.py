"""Print the seconds that a library needs for text already in memory, on all cores: LIBRARY TOKENIZER FOLDER."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path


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
    files = sorted(Path(folder).glob("*.jsonl"))
    batches = [[json.loads(line)["text"] for line in file.read_bytes().splitlines()] for file in files]
    encode = load(library, tokenizer)
    encode(["warm"])
    started = time.perf_counter()
    for batch in batches:
        encode(batch)
    print(time.perf_counter() - started)
