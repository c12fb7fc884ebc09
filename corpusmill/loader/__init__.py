"""Token files to training batches, on NumPy alone. `corpusmill.loader.torch` adds PyTorch datasets."""

from corpusmill.loader.token_file import TokenFile
from corpusmill.loader.token_loader import TokenLoader

__all__ = ["TokenFile", "TokenLoader"]
