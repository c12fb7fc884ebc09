"""Tokenize conversations with datasets.map and apply_chat_template on two cores: FOLDER TOKENIZER OUT.

It prints the count of tokens. It makes no mask, since the stock template has no generation tags.
"""

import os
import sys

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Each of the two workers has a core.
os.environ["HF_HUB_OFFLINE"] = "1"

import pyarrow.compute as pc
from datasets import Dataset
from transformers import AutoTokenizer

if __name__ == "__main__":
    folder, name, out = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(name)

    def encode(batch):
        return {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}

    dataset = Dataset.from_json(f"{folder}/*.jsonl", cache_dir=out)
    encoded = dataset.map(encode, batched=True, num_proc=2, remove_columns=dataset.column_names)
    print(pc.sum(pc.list_value_length(encoded.data["input_ids"])).as_py())
