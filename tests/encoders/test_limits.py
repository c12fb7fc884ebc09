"""What no compiled engine may do: leave its arrays, or need much memory for one long document."""

import ctypes
import os
import random
import subprocess
import sys
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from corpusmill.encoders import load_encoder
from corpusmill.errors import SettingsError
from support.tokenizers import hub_file, train_sentencepiece

FAMILIES = ["EleutherAI/pythia-70m", "google-t5/t5-small", "bpe", "unigram"]


@pytest.fixture(scope="module", params=FAMILIES)
def encoder(request, tmp_path_factory):
    if "/" in request.param:
        return load_encoder(hub_file(request.param))
    path = tmp_path_factory.mktemp("model") / "tiny.model"
    path.write_bytes(train_sentencepiece(model_type=request.param))
    return load_encoder(path)


def memory(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


@pytest.fixture
def small_pages():
    """Transparent huge pages add to the resident size in steps of 2 MB, also in the background."""
    set_thp_disable, prctl = 41, ctypes.CDLL(None).prctl
    prctl(set_thp_disable, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    yield
    prctl(set_thp_disable, *map(ctypes.c_ulong, (0, 0, 0, 0)))


@pytest.mark.usefixtures("small_pages")
@pytest.mark.parametrize("unit", ["x", "한국어", "the token, "])
def test_a_long_document_needs_little_more_memory_than_its_ids(encoder, unit):
    """A quadratic step would also pass the test's time limit at this size."""
    texts = pa.array([unit * (8_000_000 // len(unit.encode()))], pa.large_string())
    words = map("".join, product("abcdefghijklmnopq", repeat=4))
    encoder.encode([unit, " ".join(words)])  # So many words bring every page of the word cache into memory.
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present size.
    before = memory("VmRSS")
    ids, _ = encoder.encode(texts)
    assert memory("VmHWM") - before < ids.nbytes + 4 * texts.nbytes
    assert len(ids) > 100_000 or ids[-1] == encoder.info.unk_id


def test_bytes_that_are_not_utf8_harm_no_later_text(encoder):
    rng = random.Random(0)
    parts = [
        b"a",
        b" ",
        b"\x80",
        b"\xcc",
        b"\xe2\x96",
        b"\xea",
        b"\xf0",
        b"\xf4\x90\x80\x80",
        b"\xf7\xbf",
        b"\xff",
    ]
    for _ in range(300):
        broken = [b"".join(rng.choices(parts, k=rng.randrange(80))) for _ in range(rng.randrange(1, 4))]
        with suppress(SettingsError):  # From the library, if a kernel leaves a text to it.
            encoder.encode(pa.array(broken, pa.large_binary()).view(pa.large_string()))
    assert np.array_equal(encoder.encode(["a a"])[0], encoder.encode_reference(["a a"])[0])


@pytest.mark.release
def test_kernels_stay_in_bounds():
    """Numba checks no bounds, so the tests of the kernels run once more with the checks compiled in."""
    here = Path(__file__).parent
    tests = [
        f"{here}/test_unigram.py::test_ids_are_sentencepieces",
        f"{here}/test_unigram_json.py::test_forms",
        f"{here}/test_bpe.py::test_splitting_rules",
        f"{here}/test_bpe.py::test_byte_level_forms",
        f"{here}/test_bpe.py::test_long_words_under_merges_in_any_order",
        f"{here}/test_sentencepiece.py::test_an_edited_vocabulary",
        f"{here}/test_limits.py::test_bytes_that_are_not_utf8_harm_no_later_text",
        here.parent / "pipeline/test_kernels.py",
    ]
    # A kernel is cached under the content of its source, so only those that changed are compiled again.
    kernels = Path(os.environ.get("NUMBA_CACHE_DIR") or here / "__pycache__", "bounds-checked")
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "1", "NUMBA_CACHE_DIR": str(kernels)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    result = subprocess.run(command, env=checked, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
    assert list(kernels.rglob("engine._encode*.nbi")), "the kernels were not compiled with the checks"
