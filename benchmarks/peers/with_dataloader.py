"""Print the seconds to a first batch from create_train_dataloader: MODULE_FOLDER MODULE TEXT_FOLDER CACHE."""

import importlib
import os
import sys
import time

if __name__ == "__main__":
    path, module, folder, cache = sys.argv[1:]
    os.environ["HF_DATASETS_CACHE"] = cache
    sys.path.append(path)
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    create = importlib.import_module(module).create_train_dataloader
    options = {"cache_dir": cache} if module.startswith("corpusmill") else {}
    started = time.perf_counter()
    next(iter(create(folder, tokenizer, num_workers=0, **options)))
    print(time.perf_counter() - started)
