"""Savings that only a process of our own may make. They take a second off every command."""

import atexit
import ctypes
import gc
import os
import sys

_ours = False
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def take_over() -> None:
    global _ours
    _ours = True
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads are never used, and spin at first.
    # Arrow's own allocator keeps freed batches, about 170 MB on two cores.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    gc.set_threshold(100_000, 100)  # Imports and listings make many objects and no garbage.
    atexit.register(gc.freeze)  # Nor need they be searched when the process ends.
    _reuse_freed_memory()


def _reuse_freed_memory() -> None:
    """By default glibc returns each batch's buffers to the kernel, which clears them for the next batch."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, megabytes in ((_M_MMAP_THRESHOLD, 32), (_M_TRIM_THRESHOLD, 128), (_M_TOP_PAD, 64)):
            mallopt(option, megabytes << 20)


def return_freed_memory() -> None:
    """Give the kernel back the buffers that glibc has kept, before a large array that could not reuse them."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def keep_numba_extensions_out() -> None:
    """Numba imports every installed package that extends it, such as awkward. No kernel uses one."""
    if _ours:
        from numba.core import entrypoints

        entrypoints._already_initialized = True


class _NoPandas:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ImportError(name)


def keep_pandas_out() -> None:
    """Arrow imports pandas, if it is installed, when it first makes an array, and remembers a failure."""
    if _ours and "pandas" not in sys.modules:
        import pyarrow as pa

        sys.meta_path.insert(0, _NoPandas)
        try:
            pa.array([0]).to_numpy()
        finally:
            sys.meta_path.remove(_NoPandas)
