"""Train a tiny GPT on the CPU from corpusmill's token files. Run it again to go on from the checkpoint.

python examples/train_tiny.py out/*_train.bin --steps 50 --checkpoint tiny.pt
"""

import argparse
import zlib
from itertools import islice
from pathlib import Path

import torch
from torch import nn

from corpusmill import CorpusmillError
from corpusmill.loader import TokenLoader


class TinyGPT(nn.Module):
    def __init__(self, vocab_size: int, seq_len: int, width: int = 64) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(seq_len, width)
        self.block = nn.TransformerEncoderLayer(width, 1, 4 * width, 0.0, batch_first=True, norm_first=True)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        # A token sees only its own document: the `position_ids` tokens before it, and itself.
        columns = torch.arange(input_ids.shape[1])
        distance = columns[:, None] - columns
        hidden = (distance < 0) | (distance > position_ids[:, :, None])
        return self.head(self.block(self.tokens(input_ids) + self.positions(position_ids), hidden))


def train(files: list[Path], *, steps: int, seq_len: int, batch_size: int, checkpoint: Path | None) -> None:
    loader = TokenLoader(files, seq_len=seq_len, batch_size=batch_size, seed=0)
    tokenizers = [
        file.manifest.tokenizer for file in loader.files if file.manifest and file.manifest.tokenizer
    ]
    if not tokenizers:
        raise SystemExit("No tokens with a known vocabulary. Give files that `corpusmill run` wrote.")
    torch.manual_seed(0)
    model = TinyGPT(tokenizers[0].vocab_size, seq_len)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts, step = {"loader": loader, "model": model, "optimizer": optimizer}, 0
    if checkpoint and checkpoint.exists():
        saved = torch.load(checkpoint)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for arrays in islice(loader, max(steps - step, 0)):
        batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
        logits = model(batch["input_ids"], batch["position_ids"])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        print(f"step {step} loss {loss.item():.4f} batch {zlib.crc32(arrays['input_ids']):08x}", flush=True)
        if checkpoint and (step % 100 == 0 or step == steps):
            draft = checkpoint.with_name(f"{checkpoint.name}.draft")
            torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, draft)
            draft.replace(checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a tiny GPT on the CPU from corpusmill's token files.")
    parser.add_argument("files", nargs="+", type=Path, help="token files, such as out/*_train.bin")
    parser.add_argument("--steps", type=int, default=50, help="the step to stop after")
    parser.add_argument("--seq-len", type=int, default=64, help="for packed files, their block length")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--checkpoint", type=Path, help="resume from this file if it exists, and save to it")
    try:
        train(**vars(parser.parse_args()))
    except CorpusmillError as error:
        raise SystemExit(str(error)) from None
