"""The decorators that compile kernels.

Kernels release the GIL, never use fast math, and allocate nothing: callers pass every array in.
That lets Numba's reference counting be switched off, which otherwise costs an atomic operation
each time an array is passed to a function.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core.registry import cpu_target

from corpusmill.process import keep_numba_extensions_out

keep_numba_extensions_out()
# Numba registers types when it first loads a kernel, which breaks a call that another thread is making then.
cpu_target.target_context.refresh()
F = TypeVar("F", bound=Callable[..., Any])
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: F) -> F:
    """Compile a function that Python calls, once for each machine and version of its code."""
    # The setting is the whole process's, so it is put back for other users of Numba.
    previous = numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = "corpusmill.native.cache.ContentLocator"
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
