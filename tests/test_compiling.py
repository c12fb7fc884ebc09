"""Kernels compile once, wherever there is room to keep them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import corpusmill

PROGRAM = """
import numpy as np
from corpusmill.native import xxh64

print(xxh64.hash_slices(np.zeros(0, np.uint8), np.zeros(2, np.int64))[0])
print(len(xxh64._hash_slices.stats.cache_misses), xxh64._hash_slices.stats.cache_path, sep="\\n")
"""


@pytest.mark.parametrize("kept_in", ["home", "temporary"])
def test_an_install_folder_that_takes_no_files(tmp_path, kept_in):
    package = tmp_path / "site/corpusmill"
    shutil.copytree(Path(corpusmill.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions would not stop root, but a file in the folder's place does.
    (package / "native/__pycache__").touch()
    if kept_in == "temporary":
        (tmp_path / "home").touch()
    (tmp_path / "temporary").mkdir()
    environment = {k: v for k, v in os.environ.items() if k not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    environment |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "temporary")}

    for compiled in ("1", "0"):
        command = [sys.executable, "-c", PROGRAM]
        output = subprocess.check_output(command, cwd=package.parent, env=environment, text=True)
        digest, misses, folder = output.splitlines()
        assert (int(digest), misses) == (0xEF46DB3751D8E999, compiled)
        assert Path(folder).is_relative_to(tmp_path / kept_in)
