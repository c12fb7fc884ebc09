"""Our scores and our training, against the fastText library's."""

import io
import json
import random
import re

import numpy as np
import pyarrow as pa
import pytest

from corpusmill.arrow import string_buffers
from corpusmill.cli import main
from corpusmill.curation.fasttext.model import NotAModel, read_model
from support.building import prose, write_jsonl
from support.web import fasttext, library_scores, web_texts

ODD = [
    "",
    " \t",
    "mill\0river\vgrain\fnight",
    "mill </s> river",
    "__label__0 __label__x mill",
    "a\xa0b 😀",
    "밤" * 3000,
]
SMALL = {"dim": 6, "bucket": 3000, "epoch": 20, "lr": 1}


def load(data):
    return read_model(io.BytesIO(data), len(data))


def scores(model, texts, label=None):
    return model.predict(*string_buffers(pa.array(texts, pa.large_string())), label)


def assert_as_the_library(path, texts, folder):
    model, expected = load(path.read_bytes()), library_scores(path, texts, folder)
    best, score = scores(model, texts)
    assert score == pytest.approx([max(its.values()) for its in expected], abs=1e-4)
    assert score == pytest.approx(
        [its[model.labels[at]] for at, its in zip(best, expected, strict=True)], abs=1e-4
    )
    for number, label in list(enumerate(model.labels))[:4]:
        assert scores(model, texts, number)[1] == pytest.approx(
            [its.get(label, 0) for its in expected], abs=1e-4
        )


def trained(folder, labels, options, *quantize):
    lines = (
        f"__label__{len(text) % labels} {text} w{len(text) % labels}\n" for text in prose(2000, words=90)
    )
    (folder / "train.txt").write_text("".join(lines))
    fasttext("train", folder / "train.txt", folder / "m.bin", *map(json.dumps, (SMALL | options, *quantize)))
    return folder / "m.bin"


def test_the_language_model(shared, tmp_path):
    texts = [*web_texts(shared, "many_languages")[::3], *web_texts(shared, "en_pages")[:20], *ODD]
    assert_as_the_library(shared / "web/lid.176.ftz", texts, tmp_path)


@pytest.mark.parametrize(
    ("labels", "options", "quantize"),
    [
        (2, {"wordNgrams": 2}, []),
        (9, {"wordNgrams": 3, "minn": 1, "maxn": 3}, []),
        (5, {"loss": "hs", "wordNgrams": 2}, []),
        (2, {"loss": "hs"}, []),
        (3, {"loss": "ova", "minn": 2, "maxn": 4}, []),
        (3, {"loss": "ns"}, []),
        (4, {"wordNgrams": 2, "minn": 2, "maxn": 3}, [{"cutoff": 700, "qnorm": True, "dsub": 4}]),
        (280, {"wordNgrams": 2, "epoch": 2}, [{"qout": True}]),
    ],
)
def test_models_that_the_library_trains(tmp_path, labels, options, quantize):
    texts = [f"{text} w{number % 3}" for number, text in enumerate(prose(40, seed=1, words=600))]
    assert_as_the_library(trained(tmp_path, labels, options, *quantize), texts + ODD, tmp_path)


@pytest.mark.parametrize("quantize", [[], [{"cutoff": 300, "qnorm": True}]])
def test_a_damaged_model_is_refused_or_stays_in_bounds(tmp_path, quantize):
    options = {"loss": "hs", "wordNgrams": 2, "maxn": 3, "minn": 2, "minCount": 5, "bucket": 400, "epoch": 1}
    whole, rng, refused = trained(tmp_path, 3, options, *quantize).read_bytes(), random.Random(0), 0
    for trial in range(1500):
        data = bytearray(whole[: rng.randrange(len(whole))] if trial % 5 == 0 else whole)
        for _ in range(rng.randint(1, 2) if data else 0):
            at = rng.randrange(min(len(data), rng.choice([92, 3000, len(data)])))
            data[at] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        try:
            model = load(bytes(data))
        except NotAModel:
            refused += 1
            continue
        features = model.features  # The kernel indexes nothing else with what the file says.
        reached = features.pruned.max() if len(features.pruned) else features.words + features.buckets
        assert features.words <= len(features.rows) >= reached and features.pruned.min(initial=0) >= 0
        assert len(features.pruned) in (0, features.buckets)
        assert np.isfinite(scores(model, [*prose(3), *ODD[:-1]])[1]).all()
    assert 500 < refused < 1400


@pytest.mark.release
def test_a_trained_classifier_is_as_good_as_the_librarys(shared, tmp_path, capsys):
    def pieces(texts):
        return [" ".join(text.split()[at : at + 100]) for text in texts for at in range(0, 500, 100)]

    sides = {"good": pieces(web_texts(shared, "en_c4")), "bad": pieces(web_texts(shared, "en_pages"))}
    sides = {name: [text for text in texts if len(text) > 300][:1500] for name, texts in sides.items()}
    for name, texts in sides.items():
        write_jsonl(tmp_path / name / "a.jsonl", texts[:1100])
    for file in ("ours.bin", "again.bin"):
        flags = ["--good", tmp_path / "good", "--bad", tmp_path / "bad", "--output", tmp_path / file]
        assert main(["train-classifier", *map(str, flags)]) == 0
    assert float(re.search(r"held out: ([\d.]+)%", capsys.readouterr().out)[1]) > 75
    assert (tmp_path / "ours.bin").read_bytes() == (tmp_path / "again.bin").read_bytes()

    lines = [f"__label__{name} {text}\n" for name, texts in sides.items() for text in texts[:1100]]
    (tmp_path / "train.txt").write_text("".join(random.Random(0).sample(lines, len(lines))))
    tuned = {"wordNgrams": 2, "dim": 16, "epoch": 25, "lr": 1}
    fasttext("train", tmp_path / "train.txt", tmp_path / "theirs.bin", json.dumps(tuned))
    tests, is_good = sides["good"][1100:] + sides["bad"][1100:], np.arange(800) < 400
    ours, theirs = (
        np.mean(
            is_good
            == [its["__label__good"] > 0.5 for its in library_scores(tmp_path / file, tests, tmp_path)]
        )
        for file in ("ours.bin", "theirs.bin")
    )
    print(ours, theirs)
    assert ours >= theirs - 0.01
    assert_as_the_library(tmp_path / "ours.bin", tests[::20] + ODD, tmp_path)


def test_training_keeps_other_files_and_needs_enough_documents(tmp_path, capsys):
    same = str(write_jsonl(tmp_path / "a.jsonl", prose(50)))
    train = ["train-classifier", "--good", same, "--bad", same, "--output"]
    assert main([*train, same]) == 2
    assert main([*train, str(tmp_path / "m.bin")]) == 1
    assert "name a local file that is new" in (said := capsys.readouterr().err) and "has 0 documents" in said
