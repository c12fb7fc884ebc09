"""Small published token files with literal content."""

import numpy as np
import pyarrow as pa

from corpusmill.exports import add_exports
from corpusmill.store.manifest import Accounts, Manifest, TokenizerRecord
from corpusmill.store.publish import publish, staging
from corpusmill.store.tables import INDEX_SCHEMA, PADDING
from corpusmill.store.writer import TokenFileWriter

EOS, PAD = 2, 0
FINGERPRINT = "ab" * 16


def numbered_documents(lengths, first=10):
    """Documents of these lengths, EOS included, in which no other id occurs twice."""
    ids = iter(range(first, 2**32))
    return [[*(next(ids) for _ in range(length - 1)), EOS] for length in lengths]


def make_set(folder, name, segments, *, docs=None, val=None, file=None, exports=(), block=1 << 20, **fields):
    """Publish a set and return its training file. `docs` numbers the segments; -1 is padding."""
    tokenizer = TokenizerRecord(
        name="toy", fingerprint=fields.pop("fingerprint", FINGERPRINT), vocab_size=60000
    )
    fields = {"dtype": "uint16", "eos_id": EOS, "tokenizer": tokenizer} | fields
    if "seq_len" in fields:
        fields = {"pack": "best-fit", "pad_id": PAD} | fields
    contents = {"train": (file or f"{name}_train.bin", segments, docs)}
    if val is not None:
        contents["val"] = (f"{name}_val.bin", val, None)
    sides, files = {}, {}
    with staging(folder, name) as staged:
        for role, (file_name, pieces, numbers) in contents.items():
            ids = np.concatenate([[], *pieces]).astype(fields["dtype"])
            with TokenFileWriter(staged / file_name, ids.dtype, fields.get("seq_len")) as writer:
                writer.add_segments(_index(name, pieces, numbers or range(len(pieces))))
                for start in range(0, len(ids), block):
                    writer.write_final(start, ids[start : start + block])
                sides[role], records = writer.finish()
            files |= records
        documents = sum(side.documents for side in sides.values())
        counts = Accounts(records=documents, documents=documents)
        manifest = Manifest(name=name, source=name, sides=sides, files=files, counts=counts, **fields)
        manifest = add_exports(staged, manifest, exports)
        publish(staged, folder, manifest.model_copy(update={"exports": list(exports)}))
    return folder / sides["train"].file


def make_best_fit_set(folder, name="packed", first=10):
    """Three blocks of four. Document 0 is cut, and its pieces are not neighbours."""
    a, b, c = numbered_documents([6, 3, 2], first)
    return make_set(folder, name, [a[:4], b, [PAD], c, a[4:]], docs=[0, 1, PADDING, 2, 0], seq_len=4)


def _index(source, pieces, docs):
    rows = [
        {"length": len(ids), "doc": doc, "row": PADDING, "hash": 0}
        | (
            {"source": source, "file": "a.jsonl", "row": 10 * doc, "hash": hash(tuple(ids)) % 2**64}
            if doc >= 0
            else {}
        )
        for ids, doc in zip(pieces, docs, strict=True)
    ]
    return pa.Table.from_pylist(rows, INDEX_SCHEMA)
