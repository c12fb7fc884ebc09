"""What a release stored opens in every later one. Fixtures of released formats are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from corpusmill import build
from corpusmill.errors import OutputError
from corpusmill.loader import TokenFile
from corpusmill.settings.layers import load_settings
from corpusmill.store.manifest import FORMAT_VERSION
from corpusmill.store.tables import INDEX_SCHEMA
from corpusmill.store.writer import TokenFileWriter
from support.building import BOS, EOS, pairs, segments, verify_folder

FIXTURES = Path(__file__).parent / "fixtures"
VERSIONS = [FIXTURES / f"format-{version}" for version in range(1, FORMAT_VERSION + 1)]


def test_a_stored_output_opens_whole():
    folder = FIXTURES / "format-1"
    assert list(verify_folder(folder / "out")) == [("notes", [])]
    stored = TokenFile(folder / "out/notes_train.bin")
    found = {stored.origin(n)[2]: stored.document(n).tolist() for n in range(stored.num_documents)}
    assert found == {
        0: [BOS, *pairs("A mill by the river, longer than a block."), EOS],
        2: [BOS, *pairs("방아"), EOS],
        4: [BOS, *pairs("flour"), EOS],
    }
    assert TokenFile(folder / "out/notes_val.bin").document(0).tolist() == [BOS, *pairs("grain"), EOS]


def test_a_stored_output_with_masks_opens_whole():
    out = FIXTURES / "format-2/out"
    assert list(verify_folder(out)) == [("notes", [])]
    found = {}
    for stored in (TokenFile(out / "notes_train.bin"), TokenFile(out / "notes_val.bin")):
        for number in range(stored.num_documents):
            ((start, stop),) = stored._document_bounds(number)
            found[stored.origin(number)[2]] = (
                stored.document(number).tolist(),
                stored.mask[start:stop].tolist(),
            )
    # The 22 bytes of each prompt are 11 tokens.
    assert found == {
        row: (
            [*pairs(f"User: {question} Assistant: {answer}"), EOS],
            [0] * 11 + [1] * (len(pairs(answer)) + 1),
        )
        for row, question, answer in ((0, "mill", "grinds"), (2, "corn", "낟알"), (3, "sack", "flour"))
    }


def test_a_stored_output_of_text_alone_opens_whole():
    out = FIXTURES / "format-3/out"
    assert list(verify_folder(out)) == [("notes", [])]
    stored = {
        path.name: [json.loads(line)["text"] for line in path.open()] for path in out.glob("text/notes/*")
    }
    assert stored == {"train-00000.jsonl": ["mill", "방아"], "validation-00000.jsonl": ["flour"]}


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_stored_config_gives_the_stored_tokens(folder, tmp_path):
    assert build(load_settings({"output": tmp_path}, config=folder / "config.toml")).ok
    for name in (path.name for path in (folder / "out").glob("*.bin")):
        stored = segments(folder / "out" / name)
        assert [{key: row[key] for key in stored[0]} for row in segments(tmp_path / name)] == stored
    for file in (*folder.glob("out/*.mask"), *folder.glob("out/text/notes/*")):
        assert (tmp_path / file.relative_to(folder / "out")).read_bytes() == file.read_bytes()
    manifest = json.loads((tmp_path / "notes.manifest.json").read_text())
    assert f"format-{manifest['format_version']}" == folder.name


def test_a_newer_format_is_refused(tmp_path):
    manifest = shutil.copytree(VERSIONS[0] / "out", tmp_path / "out") / "notes.manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(OutputError, match="Upgrade corpusmill"):
        TokenFile(tmp_path / "out/notes_train.bin")


def test_positions_pass_2_to_the_32(tmp_path):
    def index(length):
        return pa.table([[length], [0], ["s"], ["f"], [0], [0], [1]], schema=INDEX_SCHEMA)

    with TokenFileWriter(tmp_path / "s.bin", np.dtype("<u2"), None) as writer:
        writer.add_segments(index(2**32 + 5))  # Left as a hole in the file.
        writer.write_final(writer.add_segments(index(2)), np.array([7, 8], "<u2"))
        assert np.fromfile(writer.file.path, "<u2", offset=2 * (2**32 + 5)).tolist() == [7, 8]
    assert np.fromfile(tmp_path / "s.offsets", "<u8").tolist() == [0, 2**32 + 5, 2**32 + 7]
