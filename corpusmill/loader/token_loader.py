"""Training batches from a weighted mix of token files."""

import mmap
import sys
import warnings
from collections.abc import Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from corpusmill.errors import OutputError, SettingsError
from corpusmill.loader.order import Mix, shuffled
from corpusmill.loader.sources import Files, open_sources
from corpusmill.loader.token_file import Tokenizer, same_content
from corpusmill.loader.windows import Batch, Plan

STATE_VERSION = 1
_PLAN_WINDOWS, _PLAN_TOKENS = 4096, 1 << 22  # A plan ends at whichever limit comes first.


class TokenLoader:
    """Batches of `input_ids`, `targets` and `position_ids`, each int64 of `(batch_size, seq_len)`.

    `files` is a path or `TokenFile`, several, or a mapping from them to weights. They make one
    sequence of samples, which depends on neither batch size nor world size. A step takes the next
    `batch_size * world_size` samples, and each rank its own slice of them.

    The sequence is endless unless `epochs` is given. An epoch has as many samples as the files have
    windows. A last step that cannot be filled is dropped, or with `drop_last=False` completed with
    rows whose targets are all ignored.

    Iteration goes on where it last stopped, and starts over once it has run to the end. Indexing,
    which is how `DataLoader(loader, batch_size=None)` reads, counts from the loaded state.
    """

    _start: int  # The sample of the loaded state.
    _taken: int  # Batches that iteration has given since.
    _finished: bool
    _planned: tuple[range, Plan] | None
    _read_elsewhere: mmap.mmap  # A flag that forked workers share.

    def __init__(
        self,
        files: Files,
        seq_len: int,
        batch_size: int,
        *,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        shuffle: bool = True,
        epochs: int | None = None,
        drop_last: bool = True,
        tokenizer: "Tokenizer | None" = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.seq_len = _whole("seq_len", seq_len, 1)
        self.batch_size = _whole("batch_size", batch_size, 1)
        self.world_size = _whole("world_size", world_size, 1)
        self.rank = _whole("rank", rank, 0, world_size - 1)
        self.seed = _whole("seed", seed, 0, 2**64 - 1)
        self.shuffle, self.drop_last = bool(shuffle), drop_last
        sources = open_sources(files, self.seq_len, dtype=dtype, tokenizer=tokenizer)
        self.files = [source.file for source in sources]
        self._windows = np.array([source.windows for source in sources], np.int64)
        weights = [source.weight for source in sources]
        self._mix, total = Mix(weights), sum(weights)
        self._shares = [float(weight / total) for weight in weights]
        self._step = self.batch_size * self.world_size
        self.samples_per_epoch = int(self._windows.sum())
        self._end = None if epochs is None else _whole("epochs", epochs, 1) * self.samples_per_epoch
        self._seek(0)
        if sources and not len(self):
            warnings.warn(
                f"{self._end} samples do not fill one step of {self._step}. Pass drop_last=False.",
                stacklevel=2,
            )

    def __len__(self) -> int:
        """The batches from the loaded state to the end, the same on all ranks; `sys.maxsize` if endless."""
        if self._end is None:
            return sys.maxsize if self.files else 0
        samples = max(self._end - self._start, 0)
        return samples // self._step if self.drop_last else -(-samples // self._step)

    def __getitem__(self, number: int) -> Batch:
        if not 0 <= number < len(self):
            raise IndexError(f"There is no batch {number}: count from 0 to below len(loader).")
        self._read_elsewhere[0] = 1
        return self._batch(int(number))

    def __iter__(self) -> Iterator[Batch]:
        torch_data = sys.modules.get("torch.utils.data")
        if torch_data and (worker := torch_data.get_worker_info()):  # Wrapped in an IterableDataset.
            yield from (self[n] for n in range(self._taken + worker.id, len(self), worker.num_workers))
            return
        if self._finished:
            self._seek(0)
        self._read_elsewhere[0] = 0
        while self._taken < len(self):
            batch = self._batch(self._taken)
            self._taken += 1
            yield batch
        self._finished = True

    def state_dict(self, *, batches: int | None = None) -> dict[str, Any]:
        """What resumes at the next batch: plain values, the same on every rank.

        A DataLoader reads ahead, on copies of the loader. With one, pass the number of `batches`
        that were used since the loader was made or its state was loaded.
        """
        if batches is None and self._read_elsewhere[0]:
            raise SettingsError(
                "This loader was read through a DataLoader or by index, so it cannot know how far training "
                "is. Call state_dict(batches=N), with the batches used since it was made or last resumed."
            )
        samples = self._start + self._step * (
            self._taken if batches is None else _whole("batches", batches, 0)
        )
        return {
            "version": STATE_VERSION,
            "samples": samples if self._end is None else min(samples, max(self._end, self._start)),
            "files": [{"name": file.path.name, "identity": list(file.identity)} for file in self.files],
            "weights": list(self._shares),
            "seq_len": self.seq_len,
            "seed": self.seed,
            "shuffle": self.shuffle,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume, in constant time. Ranks, batch size and epochs may differ; nothing else may."""
        own = self.state_dict(batches=0)
        if (
            not isinstance(state, Mapping)
            or state.get("version") != STATE_VERSION
            or own.keys() - state.keys()
        ):
            raise SettingsError(f"This is not a TokenLoader state of version {STATE_VERSION}.")
        if changed := _absent(state["files"], own["files"]) | _absent(own["files"], state["files"]):
            raise OutputError(
                f"The files have changed since this state was saved: {', '.join(sorted(changed))}. "
                "Restore them, or start without the state."
            )
        for key in ("seq_len", "seed", "shuffle", "weights"):
            if not np.array_equal(state[key], own[key]):
                raise SettingsError(
                    f"The state was saved with {key}={state[key]}, and this loader has {own[key]}. "
                    "Use the same, or start without the state."
                )
        self._seek(_whole("The state's samples", state["samples"], 0))

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen():  # A worker that is not forked cannot set the flag itself.
            self._read_elsewhere[0] = 1
        return {**self.__dict__, "_planned": None, "_read_elsewhere": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _read_elsewhere=mmap.mmap(-1, 1))

    def _seek(self, sample: int) -> None:
        self._start, self._taken, self._finished = sample, 0, False
        self._planned = None
        self._read_elsewhere = mmap.mmap(-1, 1)

    def _batch(self, number: int) -> Batch:
        planned = self._planned
        if planned is None or number not in planned[0]:
            count = max(min(_PLAN_WINDOWS, _PLAN_TOKENS // self.seq_len) // self.batch_size, 1)
            numbers = range(number, min(number + count, len(self)))
            self._planned = planned = numbers, self._plan(numbers)
        return planned[1].batch(number - planned[0].start)

    def _plan(self, numbers: range) -> Plan:
        firsts = (
            self._start + self.rank * self.batch_size + np.arange(numbers.start, numbers.stop) * self._step
        )
        samples = np.add.outer(firsts, np.arange(self.batch_size)).ravel()
        choices, turns = self._mix.deal(samples)
        sizes = self._windows[choices]
        windows = shuffled(turns, sizes, choices, self.seed) if self.shuffle else turns % sizes
        if self._end is not None:
            choices[samples >= self._end] = -1
        return Plan(self.files, choices, windows, (self.batch_size, self.seq_len))


def _absent(files: list[dict[str, Any]], others: list[dict[str, Any]]) -> set[str]:
    """The names of the files whose content none of the others has."""
    return {
        file["name"]
        for file in files
        if not any(same_content(file["identity"], other["identity"]) for other in others)
    }


def _whole(name: str, value: object, lowest: int, highest: int | None = None) -> int:
    if (
        not isinstance(value, Integral)
        or int(value) < lowest
        or (highest is not None and int(value) > highest)
    ):
        allowed = f"of at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise SettingsError(f"{name} is {value!r}. Give a whole number {allowed}.")
    return int(value)
