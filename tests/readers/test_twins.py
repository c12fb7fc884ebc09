"""One file that a source holds twice is asked about. Files that only share a name are read."""

import gzip

import pytest

from support.building import built
from support.reading import advice, jsonl, parquet, texts, write

A, B, C = "The tide came in early.", "버스가 늦게 왔다.", "Bread needs time to rise."


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": jsonl(A, B), "a.jsonl.gz": gzip.compress(jsonl(A, B).encode())},
        {"a.csv": f"text\n{A}\n{B}\n", "a.parquet": parquet({"text": [A, B]})},
        {"a.jsonl": jsonl(A, B), "a.txt": f"{B}\n{A}\n"},
        {"json/a.jsonl": jsonl(A, B), "parquet/a.parquet": parquet({"text": [A, B]})},
        {"a.jsonl": jsonl(A, B), "a-0-of-2.csv": f"text\n{A}\n", "a-1-of-2.csv": f"text\n{B}\n"},
        {"a.jsonl": jsonl(A, B), "a-0-of-2.jsonl": jsonl(A)},
        {"a-0-of-1.jsonl": jsonl(A, B), "a-0-of-2.jsonl": jsonl(A), "a-1-of-2.jsonl": jsonl(B)},
        {"a.jsonl": jsonl(A, B), "a-00.csv": f"text\n{A}\n", "a-01.csv": f"text\n{B}\n"},
        {"a.jsonl": jsonl(A, B), "a_part_1.jsonl": jsonl(A), "a_part_2.jsonl": jsonl(B)},
        {"a.jsonl": jsonl(A, B), "a.jsonl.parquet": parquet({"text": [A, B]})},
        {"a.jsonl": jsonl(A, B), "a (1).jsonl": jsonl(A, B)},
        {"a.jsonl": jsonl(A, B), "a - Copy.jsonl": jsonl(A, B)},
    ],
    ids=range(12),
)
def test_one_file_in_two_forms(tmp_path, files):
    folder = write(tmp_path / "in", files)
    assert texts(folder, **advice(folder, "would be read twice.*--dedup")) == [A, B]
    assert built(tmp_path, single=True, dedup=True).documents == 2


def test_the_advice_for_many_pairs_spares_a_file_that_has_no_twin(tmp_path):
    for n in range(5):
        write(tmp_path, {f"{n}.jsonl": jsonl(str(n)), f"{n}.jsonl.gz": gzip.compress(jsonl(str(n)).encode())})
    assert advice(tmp_path, "4 more") == {"exclude": [f"{tmp_path}/*.jsonl.gz"]}
    write(tmp_path, {"5/0.jsonl.gz": gzip.compress(jsonl("5").encode())})
    assert texts(tmp_path, **advice(tmp_path, "4 more")) == list("012345")


def test_a_link_to_a_file_that_is_read(tmp_path):
    (write(tmp_path, {"2024/a.jsonl": jsonl(A)}) / "latest").symlink_to("2024")
    assert texts(
        tmp_path, **advice(tmp_path, "latest/a.jsonl starts with the same text as 2024/a.jsonl")
    ) == [A]


def test_equal_files_of_a_hugging_face_snapshot_are_both_read(tmp_path):
    (snapshot := write(tmp_path, {"blobs/1f": jsonl(A)}) / "snapshots/1").mkdir(parents=True)
    for name in ("a.jsonl", "b.jsonl"):
        (snapshot / name).symlink_to("../../blobs/1f")
    assert texts(snapshot) == [A, A]


def test_files_that_only_share_a_name_are_read(tmp_path):
    write(
        tmp_path,
        {"a.csv": f"text\n{A}\n", "a.json": '{"rows": 1}', "a.jsonl": jsonl(B), "b/a.jsonl": jsonl(C)},
    )
    assert texts(tmp_path) == [A, B, C]


def test_numbered_files_that_go_on_from_a_file_are_read(tmp_path):
    write(tmp_path, {"a.jsonl": jsonl(A), "a_1.jsonl": jsonl(B), "a (1).jsonl": jsonl(C)})
    assert texts(tmp_path) == [C, A, B]
