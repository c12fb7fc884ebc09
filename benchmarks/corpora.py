"""The benchmarks' inputs, made from the real corpus."""

import json
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path

import pyarrow as pa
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


def copies(bench: Bench, count: int = COPIES) -> Path:
    """Every source so many times over, one whole copy after another."""

    def fill(folder: Path) -> None:
        for copy in range(count):
            for source in (bench.shared / "corpus").iterdir():
                (target := folder / f"{copy:02}_{source.name}").mkdir()
                for file in source.iterdir():
                    shutil.copyfile(file, target / file.name)

    return made(bench, f"copies-{count}", fill)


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
            file.writelines([b"".join(map(jsonl, texts(bench).values()))] * COPIES)

    return made(bench, "one-file", fill)


def lines(bench: Bench) -> list[str]:
    """The corpus's lines that hold text."""
    documents = (text for source in texts(bench).values() for text in source)
    return [line for text in documents for line in text.splitlines() if line.strip()]
