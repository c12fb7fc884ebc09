"""Clean a folder of JSONL with datatrove, on one core.

rules FOLDER                                  prints the seconds that the filters of web-en take
whole FOLDER OUT LANGUAGES CLASSIFIER GPT2    also personal data, both models, MinHash and tokenizing
It needs `xxhash<4`, spacy and fasttext-numpy2-wheel beside datatrove[processing].
"""

import sys
import time

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import filters
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.formatters import PIIFormatter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter

WEB_EN = [
    filters.C4QualityFilter(filter_no_terminal_punct=False),
    filters.GopherRepetitionFilter(),
    filters.GopherQualityFilter(),
    filters.FineWebQualityFilter(),
]


def time_rules(folder):
    first, *documents = JsonlReader(folder).run()
    for step in WEB_EN:  # Loads spaCy.
        step.filter(first)
    started = time.process_time()
    for document in documents:
        all(step.filter(document) is True for step in WEB_EN)
    print(time.process_time() - started)


def run_whole(folder, out, languages, classifier, tokenizer):
    models = [
        filters.FastTextClassifierFilter(languages, keep_labels=[("en", 0.65)], newline_replacement=" "),
        filters.FastTextClassifierFilter(classifier, keep_labels=[("good", 0.01)], newline_replacement=" "),
    ]
    config, clean = minhash.MinhashConfig(), f"{out}/clean"
    cleaning = [JsonlReader(folder), *models, *WEB_EN, PIIFormatter(), JsonlWriter(clean, compression=None)]
    tokens = DocumentTokenizer(f"{out}/tokens", tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)
    stages = [  # Each with its number of tasks.
        ([*cleaning, minhash.MinhashDedupSignature(f"{out}/signatures", config)], 1),
        (
            [minhash.MinhashDedupBuckets(f"{out}/signatures", f"{out}/pairs", config=config)],
            config.num_buckets,
        ),
        ([minhash.MinhashDedupCluster(f"{out}/pairs", f"{out}/duplicates", config)], 1),
        ([JsonlReader(clean), minhash.MinhashDedupFilter(f"{out}/duplicates"), tokens], 1),
    ]
    for number, (steps, tasks) in enumerate(stages):
        LocalPipelineExecutor(steps, tasks=tasks, workers=1, logging_dir=f"{out}/logs/{number}").run()


if __name__ == "__main__":
    {"rules": time_rules, "whole": run_whole}[sys.argv[1]](*sys.argv[2:])
