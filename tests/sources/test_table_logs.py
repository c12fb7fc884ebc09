import json

import pytest

from corpusmill.errors import DataError
from corpusmill.sources.find import find_sources
from support.reading import listing, write

FILES = {"data/day=1/0.parquet": "", "data/day=2/1.parquet": ""}
ADD = [{"add": {"path": path}} for path in FILES]


def delta(*actions, first=0):
    log = {
        f"_delta_log/{version:020}.json": json.dumps(action) for version, action in enumerate(actions, first)
    }
    return FILES | log | {"_delta_log/00000000000000000001.checkpoint.parquet": ""}


def iceberg(data_files, delete_files=0):
    summary = {"total-data-files": str(data_files), "total-delete-files": str(delete_files)}
    table = {"current-snapshot-id": 7, "snapshots": [{"snapshot-id": 7, "summary": summary}]}
    return FILES | {"metadata/v9.metadata.json": "{}", "metadata/v10.metadata.json": json.dumps(table)}


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        (delta(*ADD, {"remove": {"path": "data/day=1/0.parquet"}}), "Delta Lake"),
        (delta(ADD[0], {"add": {"deletionVector": {"cardinality": 1}}}), "Delta Lake"),
        (delta(*ADD, first=5), "Delta Lake"),
        (delta(ADD[0]), "Delta Lake"),  # A write that failed left the other file.
        (iceberg(1), "Iceberg"),
        (iceberg(2, delete_files=1), "Iceberg"),
        (FILES | {"metadata/00001-9c12d441-03fe.gz.metadata.json": b"\x1f\x8b"}, "Iceberg"),
    ],
)
def test_a_table_that_may_hold_deleted_rows_is_refused_by_name(tmp_path, files, kind):
    table = write(tmp_path / "table", files)
    assert [source.name for source in find_sources(str(table), single=False, ignore=[])] == ["table"]
    for place in (tmp_path, table, table / "data/day=1"):
        for include in ([], ["*.parquet"]):
            with pytest.raises(DataError, match=f"table: this is an? {kind} table.*as Parquet"):
                listing(place, include=include)
    assert len(listing(write(tmp_path, {"a.txt": "a"}), exclude=["table"]).files) == 1


@pytest.mark.parametrize("files", [delta(*ADD), iceberg(2)])
def test_a_table_whose_files_are_all_live_is_read(tmp_path, files):
    for include in ([], ["*"]):
        found = listing(write(tmp_path, files), include=include)
        assert [file.path for file in found.files] == list(FILES) and not found.warnings


def test_a_folder_named_metadata_makes_no_table(tmp_path):
    assert len(listing(write(tmp_path, FILES | {"metadata/books.metadata.json": "{}"})).files) == 3
