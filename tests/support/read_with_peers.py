"""Say what Megatron, datatrove and OLMo-core read from exports. Runs in the peers' environment.

Each line of input is the JSON of a function's name and its arguments, and each line of output its result.
"""

import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import humanize
import numpy as np
from datatrove.utils.dataset import DatatroveFileDataset, DatatroveFolderDataset
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split
from olmo_core.data import NumpyFSLDataset, NumpyPaddedFSLDataset
from olmo_core.data.utils import iter_document_indices


def read(prefix):
    megatron, prefix = IndexedDataset(prefix), Path(prefix)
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


def megatron_samples(prefix):
    """One epoch of the windows that Megatron trains on, by the indices that it caches."""
    tokenizer = SimpleNamespace(eod=2, vocab_size=60000, unique_identifiers={})
    off = dict.fromkeys(["reset_position_ids", "reset_attention_mask", "eod_mask_loss"], False)
    config = GPTDatasetConfig(0, 2, blend=([prefix], None), split="1,0,0", tokenizer=tokenizer, **off)
    indexed = IndexedDataset(prefix)
    documents = np.arange(len(indexed), dtype=np.int32)
    return column(GPTDataset(indexed, prefix, documents, None, Split.train, config), "tokens")


def olmo_documents(paths, masks, eos):
    """Each instance of OLMo-core's padded dataset, without its padding, and the ids in it that are trained on."""
    ids = {"pad_token_id": 0, "eos_token_id": eos, "vocab_size": 60000}
    dataset = NumpyPaddedFSLDataset(*paths, sequence_length=128, label_mask_paths=masks, **ids)
    with tempfile.TemporaryDirectory() as dataset.work_dir:
        dataset.prepare()
        items = [dataset[n] for n in range(len(dataset))]
    return [
        [ids[ids != 0].tolist(), ids[item["label_mask"]].tolist()]
        for item in items
        for ids in [item["input_ids"]]
    ]


def column(dataset, key):
    return [dataset[n][key].tolist() for n in range(len(dataset))]


if __name__ == "__main__":
    for name, *arguments in map(json.loads, sys.stdin):
        with redirect_stdout(sys.stderr):
            result = globals()[name](*arguments)
        print("result:", json.dumps(result), flush=True)
