"""Noticing a distributed job, in which a loader without its rank would give every process the same batches."""

import os
import sys

from corpusmill.errors import SettingsError


class _Default(int):
    """Tells an argument that was left out from the same number when it is given."""


DEFAULT_RANK, DEFAULT_WORLD_SIZE = _Default(0), _Default(1)


def lacks_rank(rank: int, world_size: int) -> bool:
    return isinstance(world_size, _Default) or (isinstance(rank, _Default) and world_size > 1)


def refuse_if_distributed(loader: str) -> None:
    """For a loader that lacks its rank. The rank is not guessed: only some of a job's groups divide the data."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        processes = distributed.get_world_size()
    else:  # torchrun, accelerate and DeepSpeed set this before the group exists.
        launched = os.environ.get("WORLD_SIZE", "")
        processes = int(launched) if launched.isdecimal() else 1
    if processes > 1:
        raise SettingsError(
            f"This is one of {processes} processes, and without rank and world_size {loader} would give them "
            "all the same batches. Pass those of the data-parallel group, as in rank=dist.get_rank(), "
            "world_size=dist.get_world_size(). If the process is to read everything, or something else "
            "divides the batches, pass rank=0, world_size=1."
        )
