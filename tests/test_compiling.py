"""Kernels compile once for each version of their code, wherever there is room to keep them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import corpusmill
from corpusmill.native.jit import ContentLocator

pytestmark = pytest.mark.integration

# The kernel takes a step from a second module, which takes a constant from a third.
MODULES = {
    "answer.py": """
from corpusmill.native import (
    doubling,
)
from corpusmill.native.jit import kernel

@kernel
def answer():
    return doubling.doubled()
""",
    "doubling.py": """from corpusmill.native.constant import NUMBER
from corpusmill.native.jit import step

@step
def doubled():
    return 2 * NUMBER
""",
    "constant.py": "NUMBER = 21\n",
}
PROGRAM = """
from corpusmill.native.answer import answer

print(answer(), len(answer.stats.cache_misses), answer.stats.cache_path, sep="\\n")
"""


def install(site):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(corpusmill.__file__).parent, site / "corpusmill", ignore=ignored)
    for name, text in MODULES.items():
        (site / "corpusmill/native" / name).write_text(text)
    return site / "corpusmill/native"


def run(site, **variables):
    """The kernel's result, whether it had to be compiled, and where it is kept."""
    environment = {k: v for k, v in os.environ.items() if k not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    environment |= {name: str(value) for name, value in variables.items()}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=site, env=environment, text=True)
    result, misses, folder = output.splitlines()
    return int(result), misses != "0", Path(folder)


@pytest.mark.release
def test_installs_share_the_kernels_whose_code_is_the_same(tmp_path):
    old, new, kernels = tmp_path / "old", tmp_path / "new", tmp_path / "kernels"
    install(old)
    assert run(old, NUMBA_CACHE_DIR=kernels) == (42, True, kernels / "corpusmill")

    native = install(new)
    (native / "slices.py").write_text("# The kernel takes nothing from this module.")
    assert run(new, NUMBA_CACHE_DIR=kernels)[:2] == (42, False)

    (native / "constant.py").write_text("NUMBER = 500\n")
    assert run(new, NUMBA_CACHE_DIR=kernels)[:2] == (1000, True)
    assert run(old, NUMBA_CACHE_DIR=kernels)[:2] == (42, False)


def test_a_kernel_that_checks_bounds_is_kept_apart(monkeypatch):
    def name():
        return ContentLocator(install, __file__).get_disambiguator()

    unchecked = name()
    monkeypatch.setattr("numba.config.BOUNDSCHECK", 1)
    assert name() != unchecked


@pytest.mark.release
@pytest.mark.parametrize("kept_in", ["home", "temporary"])
def test_an_install_folder_that_takes_no_files(tmp_path, kept_in):
    # Permissions would not stop root, but a file in the folder's place does.
    (install(tmp_path / "site") / "__pycache__").touch()
    if kept_in == "temporary":
        (tmp_path / "home").touch()
    (tmp_path / "temporary").mkdir()

    for compiled in (True, False):
        *outcome, folder = run(tmp_path / "site", HOME=tmp_path / "home", TMPDIR=tmp_path / "temporary")
        assert outcome == [42, compiled]
        assert folder.is_relative_to(tmp_path / kept_in)
