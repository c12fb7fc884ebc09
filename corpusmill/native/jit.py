"""The decorators that compile kernels, and the disk cache of the results.

Kernels release the GIL, never use fast math, and allocate nothing: callers pass every array in.
That lets Numba's reference counting be switched off, which otherwise costs an atomic operation
each time an array is passed to a function.

Numba's own cache notices changes to a kernel's file only, yet steps, intrinsics and constants from
other files are compiled into it. Here the cache key is the content of the kernel's module and of every
corpusmill module that this imports at its top, directly or through others. Paths and times play no
part, so any number of installs, of the same code or not, can share one NUMBA_CACHE_DIR.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import numba
from numba.core.registry import cpu_target
from numba.misc.appdirs import user_cache_dir

from corpusmill.folders import is_writable, private_temp_folder
from corpusmill.process import keep_numba_extensions_out

keep_numba_extensions_out()
# Numba registers types when it first loads a kernel, which breaks a call that another thread is making then.
cpu_target.target_context.refresh()
F = TypeVar("F", bound=Callable[..., Any])
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_SITE = Path(__file__).parents[2]
# Parsing the modules instead would add tens of milliseconds to every start. Ruff forbids relative imports.
_IMPORT = re.compile(r"\n(?:from|import) (corpusmill[\w.]*)(?: import (\([^)]*\)|.*))?")


def kernel(function: F) -> F:
    """Compile a function that Python calls, once for each machine and version of its code."""
    # The setting is the whole process's, so it is put back for other users of Numba.
    previous = numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = "corpusmill.native.jit.ContentLocator"
    try:
        return cast(F, numba.njit(cache=True, **_OPTIONS)(function))
    finally:
        numba.config.CACHE_LOCATOR_CLASSES = previous


def step(function: F) -> F:
    """Compile a function that only kernels call."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inline(function: F) -> F:
    """Compile a small step into its callers, for use in their inner loops."""
    return cast(F, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


class ContentLocator:
    """A Numba cache locator whose key is the content of the source files."""

    def __init__(self, function: Callable[..., Any], file: str) -> None:
        self._py_file = file
        self._line = function.__code__.co_firstlineno
        made_from = (function.__module__, _digests(Path(file)), numba.__version__, numba.config.BOUNDSCHECK)
        self._key = hashlib.sha256(repr(made_from).encode()).hexdigest()

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> Self:
        return cls(function, file)

    def get_source_stamp(self) -> str:
        return self._key

    def get_disambiguator(self) -> str:
        return f"{self._line}-{self._key[:16]}"

    def get_cache_path(self) -> str:
        return str(_cache_folder(Path(self._py_file).parent))

    def ensure_cache_path(self) -> None:
        Path(self.get_cache_path()).mkdir(parents=True, exist_ok=True)


@cache
def _cache_folder(beside: Path) -> Path:
    """The first of Numba's usual places that takes files, or else a temporary one."""
    chosen = [Path(numba.config.CACHE_DIR, "corpusmill")] if numba.config.CACHE_DIR else []
    usual = [*chosen, beside / "__pycache__", Path(user_cache_dir("numba"), "corpusmill")]
    return next(filter(is_writable, usual), None) or private_temp_folder("kernels")


def _digests(module: Path) -> list[str]:
    """The digests of a module and of all the corpusmill modules that it depends on."""
    found: dict[Path, str] = {}
    waiting = [module]
    while waiting:
        if (file := waiting.pop()) not in found:
            found[file], imported = _read(file)
            waiting += imported
    return list(found.values())


@cache
def _read(module: Path) -> tuple[str, list[Path]]:
    text = module.read_text(encoding="utf-8")
    return hashlib.sha256(text.encode()).hexdigest(), list(_imported_files(text))


def _imported_files(text: str) -> Iterator[Path]:
    for module, names in _IMPORT.findall("\n" + text):
        path = _SITE.joinpath(*module.split("."))
        # What is imported from a package may itself be a module or a package.
        members = [path / name for name in re.findall(r"\w+", names)] if path.is_dir() else []
        for stem in (path, *members):
            yield from filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py"))
