"""The benchmarks' inputs, made from the real corpus."""

import json
import shutil
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download

from benchmarks.harness import Bench

COPIES = 10


def hub_file(repository: str, name: str) -> Path:
    return Path(hf_hub_download(repository, name))


def gpt2() -> Path:
    hub_file("openai-community/gpt2", "config.json")  # It names the EOS.
    return hub_file("openai-community/gpt2", "tokenizer.json")


@cache
def texts(bench: Bench) -> dict[str, list[str]]:
    """Each source's documents, read without corpusmill."""

    def read(path: Path) -> list[str]:
        if path.suffix == ".parquet":
            return pq.read_table(path)["text"].to_pylist()
        if path.suffix == ".arrow":
            return pa.ipc.open_stream(path).read_all()["content"].to_pylist()
        return [
            json.loads(line)["text"] for line in path.read_bytes().splitlines() if path.suffix == ".jsonl"
        ]

    sources = sorted((bench.shared / "corpus").iterdir())
    return {
        source.name: [text for path in sorted(source.iterdir()) for text in read(path)] for source in sources
    }


@cache
def text_bytes(bench: Bench) -> int:
    return sum(len(text.encode()) for source in texts(bench).values() for text in source)


def made(bench: Bench, name: str, fill: Callable[[Path], object]) -> Path:
    """A folder under the scratch folder, filled the first time that it is asked for."""
    folder, draft = bench.scratch / name, bench.scratch / "draft"
    if not folder.exists():
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        fill(draft)
        draft.rename(folder)
    return folder


def jsonl(documents: list[str]) -> bytes:
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents).encode()


def variants(documents: list[str]) -> Iterator[list[str]]:
    """The documents, and then again and again with other rare words, in as many bytes.

    Fresh text would repeat the common words, and bring new ones about as often as a word occurs just once
    here (Good-Turing). So each such word gets the second half of another, and of a different one each time.
    """
    yield documents
    split = pc.split_pattern(pa.array(documents, pa.large_string()), " ")
    pieces = split.values.dictionary_encode()
    around = pc.extract_regex(pieces.dictionary, r"(?s)^(?P<before>\PL*)(?P<word>\pL*)(?P<after>.*)$")
    before, words, after = around.flatten()
    numbers = words.dictionary_encode().indices.to_numpy()
    is_rare = pa.array(np.bincount(numbers[pieces.indices.to_numpy()])[numbers] == 1)
    rare = words.filter(is_rare).to_pylist()
    heads, tails = [word[: len(word) // 2] for word in rare], [word[len(word) // 2 :] for word in rare]
    nothing, space = (pa.scalar(text, pa.large_string()) for text in ("", " "))
    while True:
        tails = tails[1:] + tails[:1]
        spliced = pa.array(map(str.__add__, heads, tails), pa.large_string())
        varied = pc.binary_join_element_wise(
            before, pc.replace_with_mask(words, is_rare, spliced), after, nothing
        )
        yield pc.binary_join(
            pa.ListArray.from_arrays(split.offsets, varied.take(pieces.indices)), space
        ).to_pylist()


def copied_texts(bench: Bench) -> Iterator[list[str]]:
    """The documents of each copy of the corpus."""
    for sources in islice(zip(*map(variants, texts(bench).values()), strict=True), COPIES):
        yield list(chain.from_iterable(sources))


def copies(bench: Bench, count: int = COPIES) -> Path:
    """So many variants of every source, in its own format, one whole copy of the corpus after another."""

    def fill(folder: Path) -> None:
        for name, documents in texts(bench).items():
            for copy, varied in enumerate(map(iter, islice(variants(documents), count))):
                (target := folder / f"{copy:02}_{name}").mkdir()
                for file in sorted((bench.shared / "corpus" / name).iterdir()):
                    _copy_with_texts(file, target / file.name, varied)

    return made(bench, f"variants-{count}", fill)


def _copy_with_texts(file: Path, target: Path, documents: Iterator[str]) -> None:
    """The file with the next documents in the place of its own. Its other fields and its layout stay."""

    def replaced(table: pa.Table | pa.RecordBatch, column: str) -> pa.Table | pa.RecordBatch:
        values = pa.array(islice(documents, len(table)), table[column].type)
        return table.set_column(table.schema.get_field_index(column), table.field(column), values)

    if file.suffix == ".parquet":
        rows = pq.read_metadata(file).row_group(0).num_rows
        pq.write_table(replaced(pq.read_table(file), "text"), target, compression="zstd", row_group_size=rows)
    elif file.suffix == ".arrow":
        with pa.ipc.open_stream(file) as batches, pa.ipc.new_stream(target, batches.schema) as writer:
            for batch in batches:
                writer.write(replaced(batch, "content"))
    elif file.suffix == ".jsonl":
        with target.open("w", encoding="utf-8") as lines:
            for line in file.read_bytes().splitlines():
                record = json.loads(line) | {"text": next(documents)}
                print(json.dumps(record, ensure_ascii=line.isascii()), file=lines)
    else:
        shutil.copyfile(file, target)


def as_jsonl(bench: Bench) -> Path:
    """The corpus once, as eight files that are alike, since datatrove gives each file to one worker."""
    documents = [text for source in texts(bench).values() for text in source]
    return made(
        bench, "jsonl", lambda at: [(at / f"{n}.jsonl").write_bytes(jsonl(documents[n::8])) for n in range(8)]
    )


def one_file(bench: Bench) -> Path:
    """The copies as one JSONL file."""

    def fill(folder: Path) -> None:
        with (folder / "all.jsonl").open("wb") as file:
            file.writelines(map(jsonl, copied_texts(bench)))

    return made(bench, "one-file", fill)


def lines(bench: Bench) -> list[str]:
    """The corpus's lines that hold text."""
    documents = (text for source in texts(bench).values() for text in source)
    return [line for text in documents for line in text.splitlines() if line.strip()]
