"""Print what Megatron, datatrove and OLMo-core read from exported sets. Runs in the peers' environment."""

import json
import sys
from pathlib import Path

import humanize
import numpy as np
from datatrove.utils.dataset import DatatroveFileDataset, DatatroveFolderDataset
from megatron.core.datasets.indexed_dataset import IndexedDataset
from olmo_core.data import NumpyFSLDataset
from olmo_core.data.utils import iter_document_indices


def read(prefix):
    megatron = IndexedDataset(str(prefix))
    found = {
        "sequences": [megatron[n].tolist() for n in range(len(megatron))],
        "document_indices": megatron.document_indices.tolist(),
    }
    path = prefix.parent / "datatrove" / f"{prefix.name}.ds"
    if not path.exists():
        return found
    tokenizer, count, words = Path(f"{path}.metadata").read_text().splitlines()
    width = int(tokenizer.split("|")[1])
    windows = DatatroveFileDataset(str(path), 3, width, return_positions=True)
    found |= {key: column(windows, key) for key in ("input_ids", "positions")}
    found["words_as_its_own"] = words == humanize.metric(int(count), unit="T")

    # nanotron's loader is this class, with these arguments.
    folder = str(prefix.parent / "nanotron/train")
    windows = DatatroveFolderDataset(
        folder, 3, "*.ds", recursive=False, token_size=width, return_positions=True
    )
    found["nanotron"] = {key: column(windows, key) for key in ("input_ids", "positions")}

    path, dtype = prefix.parent / "olmo" / f"{prefix.name}.npy", np.dtype(f"u{width}").type
    olmo = NumpyFSLDataset(
        path, sequence_length=4, pad_token_id=0, eos_token_id=2, vocab_size=2**18, dtype=dtype
    )
    found["olmo"] = {
        "input_ids": column(olmo, "input_ids"),
        "documents": list(iter_document_indices(path, use_array_if_local=False, dtype=dtype)),
    }
    return found


def column(dataset, key):
    return [dataset[n][key].tolist() for n in range(len(dataset))]


if __name__ == "__main__":
    print(json.dumps([read(Path(prefix)) for prefix in sys.argv[1:]]))
