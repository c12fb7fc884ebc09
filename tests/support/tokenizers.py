"""Small tokenizers made on the spot, hard texts to try them on, and real ones from Hugging Face."""

import functools
import io
import json
import random
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import sentencepiece

from support import unavailable

CORPUS_DOCUMENTS = 62_364
FRAGMENTS = [
    *(" ", " ", " ", "  ", "    ", " " * 15, " " * 33, "\n", "\n\n", "\r\n", "\r", "\t", " \n"),
    *"\0\x01\x0b\x0c\x1c\x1f\x7f\x85\xa0\xad\u1680\u180e\u2003\u200b\u200d\u2028\u2029\u3000\ufeff\ufffd▁",
    *("a", "b", "ab", "aba", "the", "The", "ing", "token", "HELLO", "x" * 40, "ſ", "\u212a", "İ", "ß"),
    *("'", "'s", "'S", "'ll", "'LL", "'t", "'re", "'Ve", "'m", "'d", "'ſ", "’s"),
    *("0", "7", "12", "12345", "٣", "²", "Ⅷ", "½"),
    *("-", "--", "-----", "=", "====", ".", "...", ",", "!", "?", "*", '"', ")", ";", ":", "/", "_", "\\"),
    *("<s>", "</s>", "<unk>", "<pad>", "<|endoftext|>", "<0x41>", "<0x0A>", "<tool>", "<", ">", "Ġ"),
    *("한", "국어", "습니다", "\u1112\u1161\u11ab", "\u11a8", "中", "文字", "の", "я", "привет", "ال", "कि"),
    *(
        "é",
        "e\u0301",
        "\u0301",
        "\u0323",
        "\u0345",
        "\u212b",
        "ﬁ",
        "🙂",
        "👩‍👩‍👧",
        "❤️",
        "🇰🇷",
        "𝐀",
        "\U0010ffff",
    ),
]


def hard_texts(count, seed=0):
    """Mixtures of few fragments each, so that repeats and overlaps are common, and stray code points."""
    rng = random.Random(seed)
    texts = ["", *FRAGMENTS]
    while len(texts) < count:
        stray = chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x34000)]))
        palette = rng.sample([*FRAGMENTS, *[stray] * 4], rng.choice([2, 3, 5, 20]))
        texts.append("".join(rng.choices(palette, k=rng.choice([2, 4, 10, 40]))))
    return texts


def rows(encoded):
    ids, offsets = encoded
    return [ids[start:stop].tolist() for start, stop in pairwise(offsets)]


def train_sentencepiece(**options):
    """The content of a `.model`; by default BPE in the manner of Llama."""
    llama = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "character_coverage": 0.99,
        "vocab_size": 900,
        "hard_vocab_limit": False,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for text in hard_texts(600, seed=1) if "\0" not in text),
        model_writer=model,
        minloglevel=2,
        num_threads=1,
        **llama | options,
    )
    return model.getvalue()


@functools.cache
def hub_file(repository, name="tokenizer.json"):
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except OSError as error:
        return unavailable(f"{repository} cannot be downloaded: {error}")


def added_token(content, token_id, *, special=False, **flags):
    off = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, "special": special, **off, **flags}


def byte_level(**options):
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
        **options,
    }


def split_then_bytes(pattern, behavior="Isolated"):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, byte_level(use_regex=False)]}


def tokenizer_config(model, **parts):
    """The content of a `tokenizer.json`."""
    absent = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder"))
    return {"version": "1.0", "added_tokens": [], **absent, "model": model, **parts}


def byte_pairs_config(pairs, **parts):
    """Byte-level BPE in which byte n has id n, and these pairs of bytes merge, from id 256 on."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in plain]
    letters = {byte: chr(byte) for byte in plain} | {byte: chr(256 + i) for i, byte in enumerate(others)}
    merges = [[letters[left], letters[right]] for left, right in pairs]
    tokens = [letters[byte] for byte in range(256)] + ["".join(merge) for merge in merges]
    model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges}
    return tokenizer_config(model, **{"pre_tokenizer": byte_level(), "decoder": byte_level(), **parts})


def save_json(path, content):
    path.write_text(json.dumps(content))
    return path


def corpus_batches(shared):
    """Every document of the real corpus, in Arrow arrays of about 2 MB."""
    for path in sorted((shared / "corpus").glob("*/*")):
        if path.suffix == ".parquet":
            texts = pq.read_table(path)["text"]
        elif path.suffix == ".arrow":
            texts = pa.ipc.open_stream(path).read_all()["content"]
        elif path.suffix == ".jsonl":
            texts = pa.array([json.loads(line)["text"] for line in path.read_bytes().splitlines()])
        else:
            continue
        step = len(texts) * 2_000_000 // texts.nbytes + 1
        yield from (texts[start : start + step] for start in range(0, len(texts), step))


def library_encode(path):
    """Texts to lists of ids, by either version of the tokenizers library and none of our code."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):
        encode = functools.partial(tokenizer.compile().encode_batch, encode_special_tokens=True)
    else:
        tokenizer.encode_special_tokens = True
        encode = tokenizer.encode_batch_fast
    return lambda texts: [encoding.ids for encoding in encode(texts, add_special_tokens=False)]
