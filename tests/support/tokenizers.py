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
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from corpusmill.encoders import load_encoder
from support import unavailable

CORPUS_DOCUMENTS = 62_364
BPE, UNIGRAM = "the compiled BPE encoder", "the compiled Unigram encoder"
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPEND_MARK = {"type": "Prepend", "prepend": "▁"}
FRAGMENTS = [
    *(" ", " ", " ", "  ", "    ", " " * 15, " " * 33, "\n", "\n\n", "\r\n", "\r", "\t", " \n"),
    *"\0\x01\x0b\x0c\x1c\x1f\x7f\x85\xa0\xad\u1680\u180e\u2003\u200b\u200d\u2028\u2029\u3000\ufeff\ufffd▁",
    *("a", "b", "ab", "aba", "the", "The", "ing", "token", "HELLO", "x" * 40, "ſ", "\u212a", "İ", "ß"),
    *("'", "'s", "'S", "'ll", "'LL", "'t", "'re", "'Ve", "'m", "'d", "'ſ", "’s"),
    *("0", "7", "12", "12345", "٣", "²", "Ⅷ", "½"),
    *("-", "--", "-----", "=", "====", ".", "...", ",", "!", "?", "*", '"', ")", ";", ":", "/", "_", "\\"),
    *("<s>", "</s>", "<unk>", "<pad>", "<|endoftext|>", "<0x41>", "<0x0A>", "<tool>", "<", ">", "Ġ"),
    *(
        "ǅ",
        "ʰ",
        "Я",
        "ゝ",
        "・",
        "゛",
        "\u3099",
        "\u3040",
        "\u9fa6",
        "\uabff",
        "\ud7a3",
        "\ud7a4",
        "\u0600",
        "ª",
        "™",
    ),
    *"\u3005\u3007\u2e80\U00016fe2\U00016ff0\U00020000",  # Han of each category.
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


def every_character():
    """All but surrogates, private use beyond the first plane, and planes 4 to 13, which are empty."""
    return [
        chr(point) for point in (*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE1000), 0x10FFFF)
    ]


def assert_rows(texts, found, expected):
    wrong = [text for text, ours, theirs in zip(texts, found, expected, strict=True) if ours != theirs]
    assert not wrong, f"{len(wrong)} texts differ; the shortest is {min(wrong, key=len)[:300]!a}"


def check_json(folder, config, engine, texts, *, defers=False):
    """Assert that this engine encodes a `tokenizer.json` to the library's ids.

    The library helps it with no text; or, if it `defers`, with at most a third.
    """
    path = save_json(folder / "tokenizer.json", config)
    encoder, deferred = load_encoder(path), []
    reference = encoder.encode_reference
    encoder.encode_reference = lambda some: deferred.extend(some) or reference(some)
    assert encoder.engine == engine
    assert_rows(texts, rows(encoder.encode(texts)), library_encode(path)(texts))
    assert len(deferred) <= defers * len(texts) / 3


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


def in_turn(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


def split_then_bytes(*patterns, behavior="Isolated", invert=False):
    splits = (
        {"type": "Split", "pattern": {"Regex": p}, "behavior": behavior, "invert": invert} for p in patterns
    )
    return in_turn(*splits, byte_level(use_regex=False))


def metaspace(scheme="always", *, split=True):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def normalizers(*steps):
    return {"type": "Sequence", "normalizers": list(steps)}


def like_llama_2(model):
    """A BPE `.model` as the `tokenizer.json` that transformers 4 made of it."""
    pieces = ModelProto.FromString(model).pieces
    vocab = {piece.piece: i for i, piece in enumerate(pieces)}
    merges = [
        [text[:cut], text[cut:]]
        for text in (piece.piece for piece in pieces if piece.type == piece.NORMAL)
        for cut in range(1, len(text))
        if text[:cut] in vocab and text[cut:] in vocab
    ]
    bpe = {"type": "BPE", "byte_fallback": True, "unk_token": "<unk>", "vocab": vocab, "merges": merges}
    special = [added_token(token, vocab[token], special=True) for token in ("<unk>", "<s>", "</s>")]
    return tokenizer_config(bpe, added_tokens=special, normalizer=normalizers(PREPEND_MARK, MARK_SPACES))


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


def library_decode(path, ids):
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    return (tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer).decode(
        ids, skip_special_tokens=False
    )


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
