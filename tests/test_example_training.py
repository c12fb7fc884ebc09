"""The training examples, and the loader's benchmark, on the pipeline's output."""

import runpy
import sys
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import pytest
import torch
from transformers import Trainer

from corpusmill import Settings, build
from support.token_sets import make_set

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def token_files(tmp_path_factory):
    out = tmp_path_factory.mktemp("example")
    build(Settings(input=ROOT / "examples/corpus", tokenizer=ROOT / "examples/tokenizer.model", output=out))
    return sorted(out.glob("*_train.bin"))


@pytest.fixture
def one_thread():
    """PyTorch's threads spin while they wait for each other, which is very slow on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def run(script, *arguments):
    """Run an example as from the command line, but in this process, which has imported PyTorch already."""
    with patch.object(sys, "argv", [script, *map(str, arguments)]):
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")


def test_the_loss_falls_and_a_resumed_run_sees_the_same_batches(token_files, tmp_path, capsys, one_thread):
    checkpoint = f"--checkpoint={tmp_path / 'tiny.pt'}"

    def steps(count, *more):
        run("train_tiny.py", *token_files, f"--steps={count}", "--seq-len=32", *more)
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    whole, joined = steps(80), steps(15, checkpoint) + steps(80, checkpoint)
    losses, batches = [float(line[3]) for line in whole], [line[5] for line in whole]
    assert mean(losses[-5:]) < mean(losses[:5]) / 2
    assert len(set(batches)) == 80
    assert [line[5] for line in joined] == batches
    assert [float(line[3]) for line in joined] == pytest.approx(losses, abs=0.001)


def test_trainer_trains_resumes_and_evaluates(token_files, tmp_path, capsys, one_thread):
    val = token_files[0].with_name("walks_val.bin")

    def train(output, steps):
        """The validation loss, and the batches that were trained on."""
        arguments = ["--output", tmp_path / output, "--steps", steps, "--seq-len", 32]
        with patch.object(Trainer, "training_step", autospec=True, side_effect=Trainer.training_step) as step:
            run("train_with_trainer.py", "--train", *token_files, "--val", val, *arguments)
        batches = [call.args[2]["input_ids"].tolist() for call in step.call_args_list]
        return float(capsys.readouterr().out.split()[-1]), batches

    loss, batches = train("whole", 20)
    (early_loss, first), (resumed_loss, rest) = train("resumed", 3), train("resumed", 20)
    assert (len(first), len(rest)) == (3, 17)
    assert first + rest == batches
    assert resumed_loss == pytest.approx(loss, abs=0.001)
    assert loss < early_loss - 1


def test_under_trainer_one_document_cannot_move_the_logits_of_another(tmp_path, one_thread):
    make_trainer = runpy.run_path(str(ROOT / "examples/train_with_trainer.py"))["make_trainer"]
    one, other = (
        make_set(tmp_path, name, [[first, 11, 2], [12, 13, 14, 15, 2]])
        for name, first in [("a", 10), ("b", 99)]
    )
    trainer = make_trainer([one, other], [one, other], tmp_path / "model", steps=1, seq_len=8)
    batch = next(iter(trainer.get_train_dataloader()))

    def difference(logits):
        """In the second document, which the two rows share."""
        return float(abs(logits[0, 3:] - logits[1, 3:]).max())

    with torch.no_grad():
        assert difference(trainer.predict(trainer.eval_dataset).predictions) < 1e-6
        assert difference(trainer.model.train()(**batch).logits) < 1e-6
        # The manual warns of these two.
        assert difference(trainer.model.eval()(**batch, use_cache=True).logits) > 1e-3
        assert difference(trainer.model(**batch, attention_mask=torch.ones(2, 8)).logits) > 1e-3


def test_the_benchmark_measures_both_loaders(token_files):
    measure = runpy.run_path(str(ROOT / "benchmarks/loading.py"))["measure"]
    rates = measure(token_files[0], 2, seq_len=32, tokens=10_000)
    assert {name: len(values) for name, values in rates.items()} == {"corpusmill": 2, "memmap": 2}
    assert min(rates["corpusmill"] + rates["memmap"]) > 0
