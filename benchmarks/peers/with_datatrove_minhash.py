"""Remove near copies from a folder of JSONL with datatrove's four MinHash stages, on two cores.

FOLDER OUT [LANGUAGE]. The documents that stay are written to OUT/kept. Its settings are the defaults:
shingles of five words, and 14 bands of 8. Words are split as in English unless LANGUAGE says otherwise.
It needs `xxhash<4` and spacy beside datatrove[processing].
"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup.minhash import (
    MinhashConfig,
    MinhashDedupBuckets,
    MinhashDedupCluster,
    MinhashDedupFilter,
    MinhashDedupSignature,
)
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

if __name__ == "__main__":
    folder, out, language = [*sys.argv[1:], "en"][:3]
    config = MinhashConfig()
    signatures, pairs, copies = f"{out}/signatures", f"{out}/pairs", f"{out}/copies"
    stages = [  # Each with its number of tasks.
        ([JsonlReader(folder), MinhashDedupSignature(signatures, config, language)], 2),
        ([MinhashDedupBuckets(signatures, pairs, config=config)], config.num_buckets),
        ([MinhashDedupCluster(pairs, copies, config)], 1),
        ([JsonlReader(folder), MinhashDedupFilter(copies), JsonlWriter(f"{out}/kept", compression=None)], 2),
    ]
    for number, (steps, tasks) in enumerate(stages):
        LocalPipelineExecutor(
            steps, tasks=tasks, workers=min(tasks, 2), logging_dir=f"{out}/logs/{number}"
        ).run()
