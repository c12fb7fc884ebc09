"""Three sources in three formats that share some of their documents."""

import csv

import pyarrow as pa
import pyarrow.parquet as pq

from support.building import prose, write_jsonl

ACROSS = {"dedup": True, "dedup_scope": "corpus", "chunk_mb": 0.005, "val_fraction": 0.1}
_A, _B, _C = (prose(200, seed) for seed in (1, 2, 3))
PLANTED = {"a": _A + _A[:5], "b": _A[10:40] + _B, "c": _C + _B[150:] + _A[30:50] + _C[:1]}
FILES = {"a": "a.jsonl", "b": "b.parquet", "c": "c.csv"}


def plant_copies(folder, names="abc"):
    for name in names:
        path, texts = folder / name / FILES[name], PLANTED[name]
        path.parent.mkdir(parents=True, exist_ok=True)
        if name == "a":
            write_jsonl(path, texts)
        elif name == "b":
            pq.write_table(pa.table({"text": texts}), path, row_group_size=50)
        else:
            with path.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("text", "n"), *((text, 1) for text in texts)])


def expected_drops(ranked):
    """By source, {row: the source, file and row of the copy that stays}."""
    firsts, drops = {}, {name: {} for name in ranked}
    for name in ranked:
        for row, text in enumerate(PLANTED[name], start=name == "c"):
            if (first := firsts.setdefault(text, place := (name, FILES[name], row))) != place:
                drops[name][row] = first
    return drops


def dropped_rows(folder, name):
    path = folder / f"{name}.dropped.parquet"
    return pq.read_table(path).to_pylist() if path.exists() else []


def found_drops(folder, names):
    return {
        name: {
            row["row"]: (row["match_source"], row["match_file"], row["match_row"])
            for row in dropped_rows(folder, name)
        }
        for name in names
    }
