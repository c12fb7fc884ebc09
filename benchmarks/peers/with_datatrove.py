"""Tokenize a folder of JSONL with datatrove on two cores: FOLDER TOKENIZER OUT."""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    folder, tokenizer, out = sys.argv[1:]
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Each of the two workers has a core.
    writer = DocumentTokenizer(
        f"{out}/tokens", tokenizer_name_or_path=tokenizer, eos_token="<|endoftext|>", shuffle_documents=False
    )
    LocalPipelineExecutor([JsonlReader(folder), writer], tasks=2, workers=2, logging_dir=f"{out}/logs").run()
