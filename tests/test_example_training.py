"""The training example, and the loader's benchmark, on the pipeline's output."""

import runpy
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest
import torch

from corpusmill import Settings, build

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def token_files(tmp_path_factory):
    out = tmp_path_factory.mktemp("example")
    build(Settings(input=ROOT / "examples/corpus", tokenizer=ROOT / "examples/tokenizer.model", output=out))
    return sorted(out.glob("*_train.bin"))


@pytest.fixture
def one_thread(monkeypatch):
    """PyTorch's threads spin while they wait for each other, which is very slow on a busy machine."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def test_the_loss_falls_and_a_resumed_run_sees_the_same_batches(token_files, tmp_path, capsys, one_thread):
    script, checkpoint = ROOT / "examples/train_tiny.py", tmp_path / "tiny.pt"
    train = runpy.run_path(str(script))["train"]

    def steps(count, checkpoint=None):
        train(token_files, steps=count, seq_len=32, batch_size=8, checkpoint=checkpoint)
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    whole, first = steps(80), steps(15, checkpoint)
    command = [
        sys.executable,
        script,
        *token_files,
        "--steps=80",
        "--seq-len=32",
        f"--checkpoint={checkpoint}",
    ]
    joined = first + [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    losses, batches = [float(line[3]) for line in whole], [line[5] for line in whole]
    assert mean(losses[-5:]) < mean(losses[:5]) / 2
    assert len(set(batches)) == 80
    assert [line[5] for line in joined] == batches
    assert [float(line[3]) for line in joined] == pytest.approx(losses, abs=0.001)


def test_the_benchmark_measures_both_loaders(token_files):
    measure = runpy.run_path(str(ROOT / "benchmarks/loading.py"))["measure"]
    rates = measure(token_files[0], 2, seq_len=32, tokens=10_000)
    assert {name: len(values) for name, values in rates.items()} == {"corpusmill": 2, "memmap": 2}
    assert min(rates["corpusmill"] + rates["memmap"]) > 0
