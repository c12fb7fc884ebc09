"""Read a folder or file through the readers' public door, checking the interface's rules on the way."""

import json
import pickle
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corpusmill.errors import DataError
from corpusmill.readers.encoding import refuse_other_encoding
from corpusmill.readers.plan import plan_reading
from corpusmill.readers.types import BATCH_BYTES, Status
from corpusmill.settings.model import ReadOptions
from corpusmill.sources.listing import list_files
from corpusmill.sources.types import Source

STATUSES = {status.value: status.name.lower() for status in Status}


class Record(NamedTuple):
    text: str
    status: str
    file: str
    row: int


def write(folder, files):
    """Write {path: bytes or text} below a folder, and give the folder."""
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def jsonl(*texts, field="text"):
    return "".join(json.dumps({field: text}, ensure_ascii=False) + "\n" for text in texts)


def listing(location, ignore=(), **options):
    return list_files(Source("source", str(location)), ReadOptions(**options), ignore=ignore)


def plan(location, **options):
    return plan_reading(listing(location, **options), ReadOptions(**options))


def excluded_by(message):
    """The options for the --exclude flags with which a message ends."""
    return {"exclude": shlex.split(re.search(r"pass (--exclude .*)", message)[1])[1::2]}


def advice(location, match, **options):
    """Expect a question, and give the options that it offers."""
    with pytest.raises(DataError, match=match) as asked:
        plan(location, **options)
    return excluded_by(str(asked.value))


def records_of(spans, batch_bytes=BATCH_BYTES):
    found, passed = [], {}
    for span in pickle.loads(pickle.dumps(spans)):
        chunks = list(span.chunks())
        assert sum(chunk.size for chunk in chunks) == span.size
        assert span.sequential or len(chunks) == 1
        for chunk in chunks:
            batches = list(chunk.batches(batch_bytes))
            for batch in batches:
                assert batch.texts.type == pa.large_string()
                batch.texts.validate(full=True)
                numbers = (column.tolist() for column in (batch.status, batch.file, batch.row))
                for text, number, file, row in zip(batch.texts.to_pylist(), *numbers, strict=True):
                    status, path = STATUSES[number], span.files[file].path
                    assert (text == "") == (status in ("empty", "malformed", "not_html"))
                    found.append(Record(text, status, path, row + passed.get(path, 0)))
            last = span.files[-1].path
            passed[last] = passed.get(last, 0) + batches[-1].next_row
    return found


def records(location, batch_bytes=BATCH_BYTES, **options):
    return records_of(plan(location, **options).spans, batch_bytes)


def judge_encodings(location, **options):
    """Read every file to its end, and judge its encoding by the counts as a run does."""
    found = plan(location, **options)
    everything = records_of(found.spans)
    for path, format in found.formats.items():
        own = [record for record in everything if record.file == path]
        if rows := [record.row for record in own if record.status == "garbled"]:
            refuse_other_encoding(path, format, records=len(own), garbled=len(rows), first_row=rows[0])
    return everything


def outcomes(location, **options):
    return [(record.text, record.status, record.row) for record in records(location, **options)]


def texts(location, **options):
    return [record.text for record in records(location, **options)]


def parquet(columns, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, **options)
    return sink.getvalue().to_pybytes()


def arrow(columns, rows=None, new=pa.ipc.new_stream, **options):
    sink, table = pa.BufferOutputStream(), pa.table(columns)
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return sink.getvalue().to_pybytes()


def saved_dataset(folder, **shards):
    """The files of a saved dataset whose shards are {name: texts}, listed in the order given."""
    state = {"_data_files": [{"filename": f"{name}.arrow"} for name in shards]}
    files = {f"{name}.arrow": arrow({"text": texts}) for name, texts in shards.items()}
    files |= {"state.json": json.dumps(state), "dataset_info.json": "{}"}
    return {f"{folder}/{name}".lstrip("/"): content for name, content in files.items()}
