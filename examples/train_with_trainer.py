"""Train and evaluate a tiny Llama with the Trainer of transformers. Run it again to go on from its checkpoint.

python examples/train_with_trainer.py --train out/*_train.bin --val out/walks_val.bin --output tiny-llama
"""

import argparse
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, default_data_collator
from transformers.trainer_utils import get_last_checkpoint

from corpusmill import CorpusmillError
from corpusmill.hf import TokenDataset


def make_trainer(train: list[Path], val: list[Path], output: Path, *, steps: int, seq_len: int) -> Trainer:
    train_set = TokenDataset(train, seq_len, predict_across_documents=False)
    val_set = TokenDataset(val, seq_len, predict_across_documents=False)
    if not train_set or not val_set:
        raise SystemExit("Both --train and --val need a file with tokens.")
    manifest = train_set.files[0].manifest
    if not manifest or not manifest.tokenizer:
        raise SystemExit("No tokens with a known vocabulary. Give files that `corpusmill run` wrote.")
    config = LlamaConfig(
        vocab_size=manifest.tokenizer.vocab_size,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        use_cache=False,  # With a cache, attention would cross from one document into the next.
    )
    arguments = TrainingArguments(
        output,
        max_steps=steps,
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        logging_steps=10,
        save_steps=100,
        use_cpu=True,
        report_to="none",
    )
    return Trainer(
        model_init=lambda: LlamaForCausalLM(config),
        args=arguments,
        train_dataset=train_set,
        eval_dataset=val_set,
        # Given a tokenizer, Trainer would choose a collator that adds an attention_mask, with the same effect.
        data_collator=default_data_collator,
    )


def train_and_evaluate(trainer: Trainer) -> float:
    """The validation loss after training, which starts from the newest checkpoint if there is one."""
    trainer.train(resume_from_checkpoint=get_last_checkpoint(trainer.args.output_dir))
    return trainer.evaluate()["eval_loss"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description="Train and evaluate a tiny Llama on corpusmill's token files."
    )
    parser.add_argument("--train", nargs="+", type=Path, required=True, help="such as out/*_train.bin")
    parser.add_argument("--val", nargs="+", type=Path, required=True, help="such as out/*_val.bin")
    parser.add_argument("--output", type=Path, required=True, help="the folder for checkpoints")
    parser.add_argument("--steps", type=int, default=50, help="the step to stop after")
    parser.add_argument("--seq-len", type=int, default=64, help="for packed files, their block length")
    try:
        print(f"validation loss {train_and_evaluate(make_trainer(**vars(parser.parse_args()))):.4f}")
    except CorpusmillError as error:
        raise SystemExit(str(error)) from None
