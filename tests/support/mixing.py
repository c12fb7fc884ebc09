"""Mixing finished sets, and reading a mix without corpusmill's own loader."""

from typing import NamedTuple

from corpusmill import Settings
from corpusmill.assemble.mix import finished_datasets, prepare_mix
from corpusmill.store.destinations import open_destination
from corpusmill.workers.threads import ThreadPool, Workers
from support.building import segments


class Document(NamedTuple):
    source: str
    row: int
    file: str
    hash: int
    ids: list[int]


def prepared(folder, **options):
    settings = Settings(input="none", tokenizer="none", output=folder, **options)
    output = open_destination(folder)
    return prepare_mix(output, finished_datasets(output), settings)


def mix(folder, **options):
    with ThreadPool(2) as pool, Workers(pool) as workers:
        planned = prepared(folder, **options)
        return planned.make(workers, before_writing=lambda: planned.check_leaks(workers))


def mixed_documents(file):
    """In the order of their numbers, with their pieces joined."""
    found = {}
    for row in segments(file):
        if row["doc"] >= 0:
            empty = Document(row["source"], row["row"], row["file"], row["hash"], [])
            found.setdefault(row["doc"], empty).ids.extend(row["tokens"])
    assert list(found) == list(range(len(found)))
    return list(found.values())
