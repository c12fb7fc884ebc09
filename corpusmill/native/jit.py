"""The decorators that compile kernels.

Kernels release the GIL, never use fast math, and allocate nothing: callers pass every array in.
That lets Numba's reference counting be switched off, which otherwise costs an atomic operation
each time an array is passed to a function.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from corpusmill.folders import is_writable, private_temp_folder
from corpusmill.process import keep_numba_extensions_out

keep_numba_extensions_out()
F = TypeVar("F", bound=Callable[..., Any])
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: F) -> F:
    """Compile a function that Python calls, once a machine.

    Numba notices edits to the kernel's own file only. After editing a step that lives in another
    file, delete the `*.nbi` files under `__pycache__`.
    """
    compile_cached = numba.njit(cache=True, **_OPTIONS)
    try:
        compiled = compile_cached(function)
        if is_writable(compiled.stats.cache_path):
            return cast(F, compiled)
    except RuntimeError:
        pass  # Neither the install folder nor the home folder takes files.
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(private_temp_folder("kernels"))
    try:
        return cast(F, compile_cached(function))
    finally:
        numba.config.CACHE_DIR = previous


def step(function: F) -> F:
    """Compile a function that only kernels call."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inline(function: F) -> F:
    """Compile a small step into its callers, for use in their inner loops."""
    return cast(F, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))
