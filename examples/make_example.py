"""Rebuild corpus/, raw/ and tokenizer.model beside this script: python examples/make_example.py [FOLDER]

The documents are drawn from sentences.toml with a fixed seed. Each source is just large enough for
`--val-fraction 0.1` to fill a training window with validation tokens. raw/ imitates two web crawls,
with menus, addresses, junk pages and duplicates to clean away.
"""

import json
import random
import re
import sys
import tomllib
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import sentencepiece

HERE = Path(__file__).parent
DOCUMENTS = {"ko_weather": 330, "en_recipes": 250, "walks": 300}
PAGES = {"en_web": 400, "ko_web": 200}


def compose(slots: list[list[str]], count: int, rng: random.Random) -> list[str]:
    """So many different documents, each with a sentence from every slot."""
    documents: dict[str, None] = {}
    while len(documents) < count:
        draft = " ".join(rng.choice(sentences) for sentences in slots)
        documents[re.sub("<(.*?)>", lambda choice: rng.choice(choice[1].split("|")), draft)] = None
    return list(documents)


def write_corpus(corpus: Path, texts: dict[str, list[str]]) -> None:
    for source in texts:
        (corpus / source).mkdir(parents=True, exist_ok=True)
    table = pa.table({"id": range(len(texts["ko_weather"])), "text": texts["ko_weather"]})
    pq.write_table(table, corpus / "ko_weather/forecasts.parquet", compression="zstd")
    lines = (json.dumps({"id": number, "text": text}) for number, text in enumerate(texts["en_recipes"]))
    (corpus / "en_recipes/recipes.jsonl").write_bytes("".join(f"{line}\n" for line in lines).encode())
    for part in range(2):
        paragraphs = (text.replace(". ", ".\n") for text in texts["walks"][part::2])
        (corpus / f"walks/part-{part}.txt").write_bytes(("\n\n".join(paragraphs) + "\n").encode())


def crawl(site: dict[str, list], count: int, rng: random.Random) -> list[dict[str, str]]:
    """Articles of any length inside a site's menus. Some are junk instead, and some repeat an earlier page."""
    pages: list[dict[str, str]] = []
    for number in range(count):
        host, kind = rng.choice(["www", "blog", "news", "forum", "mirror"]), rng.random()
        if pages and kind < 0.12:
            text = rng.choice(pages)["text"] + rng.choice(["", f"\n{site['reposted'][0]}"])
        else:
            slots = site["article"][: round(rng.triangular(3, len(site["article"]), 9))]
            lines = [compose([slot], 1, rng)[0] for slot in slots]
            if kind > 0.9:
                lines += compose([site["junk"]], 1, rng) * rng.randint(3, 9)
            elif kind > 0.7:
                lines += compose([site["contact"]], 1, rng)
            text = "\n".join([*site["header"], *lines, *site["footer"]])
        pages.append({"url": f"https://{host}.example.org/{number}", "text": text})
    return pages


def write_crawl(path: Path, pages: list[dict[str, str]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for part in range(2):
            lines = "".join(json.dumps(page, ensure_ascii=False) + "\n" for page in pages[part::2])
            archive.writestr(zipfile.ZipInfo(f"pages-{part}.jsonl"), lines, zipfile.ZIP_DEFLATED)


def train_tokenizer(path: Path, documents: list[str]) -> None:
    with path.open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(documents),
            model_writer=model,
            model_type="unigram",
            vocab_size=640,
            byte_fallback=True,
            character_coverage=1.0,
            normalization_rule_name="identity",  # Decoding gives the text back, line breaks included.
            remove_extra_whitespaces=False,
            pad_id=0,
            bos_id=1,
            eos_id=2,
            unk_id=3,
            num_threads=1,
            minloglevel=2,
        )


def main(folder: Path) -> None:
    sentences = tomllib.loads((HERE / "sentences.toml").read_text(encoding="utf-8"))
    rng = random.Random(0)
    texts = {source: compose(sentences[source], count, rng) for source, count in DOCUMENTS.items()}
    write_corpus(folder / "corpus", texts)
    train_tokenizer(folder / "tokenizer.model", [text for source in texts.values() for text in source])
    for source, count in PAGES.items():
        write_crawl(folder / "raw" / source / "crawl.zip", crawl(sentences[source], count, rng))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else HERE)
