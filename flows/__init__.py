"""The Prefect flow, its artifacts and its deployment."""

from typing import TYPE_CHECKING, Any

from corpusmill.flows.environment import prepare_environment

if TYPE_CHECKING:
    from corpusmill.flows.corpus import tokenize_corpus

__all__ = ["tokenize_corpus"]

prepare_environment()


def __getattr__(name: str) -> Any:
    """Prefect is imported on first use, so that a server can be starting meanwhile."""
    if name != "tokenize_corpus":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from corpusmill.flows.corpus import tokenize_corpus

    return tokenize_corpus
