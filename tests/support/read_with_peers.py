"""Print what Megatron and datatrove read from exported sets. Runs in the peers' environment."""

import json
import sys
from pathlib import Path

import humanize
from datatrove.utils.dataset import DatatroveFileDataset
from megatron.core.datasets.indexed_dataset import IndexedDataset


def read(prefix):
    megatron = IndexedDataset(str(prefix))
    found = {
        "sequences": [megatron[n].tolist() for n in range(len(megatron))],
        "document_indices": megatron.document_indices.tolist(),
    }
    path = prefix.parent / "datatrove" / f"{prefix.name}.ds"
    if path.exists():
        tokenizer, count, words = Path(f"{path}.metadata").read_text().splitlines()
        windows = DatatroveFileDataset(str(path), 3, int(tokenizer.split("|")[1]), return_positions=True)
        for key in ("input_ids", "positions"):
            found[key] = [windows[n][key].tolist() for n in range(len(windows))]
        found["words_as_its_own"] = words == humanize.metric(int(count), unit="T")
    return found


if __name__ == "__main__":
    print(json.dumps([read(Path(prefix)) for prefix in sys.argv[1:]]))
