"""Turn folders of text into exact, memory-mappable token files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from corpusmill.errors import CorpusmillError
    from corpusmill.settings import Settings
    from corpusmill.store.summary import Summary
    from corpusmill.tasks.corpus import build

__version__ = "0.2.0"
__all__ = ["CorpusmillError", "Settings", "Summary", "build"]

# Imported on first use, so that `--help` and the loader do not pay for the pipeline.
_HOMES = {
    "CorpusmillError": "errors",
    "Settings": "settings",
    "Summary": "store.summary",
    "build": "tasks.corpus",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'corpusmill' has no attribute {name!r}")
    return getattr(import_module(f"corpusmill.{_HOMES[name]}"), name)
