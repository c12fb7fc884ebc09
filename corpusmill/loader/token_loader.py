"""Training batches from a weighted mix of token files."""

import ctypes
import math
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawValue
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from corpusmill.errors import SettingsError
from corpusmill.loader.sampling import Numbers, WeightedSampler, shuffled_windows
from corpusmill.loader.state import Blend, KnownFile, Position, State, resume
from corpusmill.loader.token_file import Tokenizer
from corpusmill.loader.windows import EXTRAS, FILLER, Arrays, BatchRows, Files, open_files, window_stride

# Rows are prepared for many batches at once, up to whichever of these limits comes first.
_PREPARED_ROWS, _PREPARED_TOKENS = 4096, 1 << 22


class _Default(int):
    """Tells an argument that was left out from the same number when it is given."""


DEFAULT_RANK, DEFAULT_WORLD_SIZE = _Default(0), _Default(1)


class Location(NamedTuple):
    """Where a row of a batch came from. A filler row, which fills a last batch, has no path or start."""

    path: Path | None
    start: int | None
    documents: list[int]


class _Shared(ctypes.Structure):
    """Memory that a loader shares with its copies in a DataLoader's workers, which may outlive a pass."""

    _fields_ = (
        ("owner", ctypes.c_int64),  # The id of the process that the workers follow.
        ("loads", ctypes.c_int64),  # How many states it has loaded.
        ("epoch", ctypes.c_int64),  # What it last gave to `set_epoch`, or -1.
        # Of the remainder of a pass: the batch that was read first, or -1, and whether the last has been read.
        # The owner and the workers each have their own, since the owner may only have looked at a batch.
        ("first_read", ctypes.c_int64 * 2),
        ("read_last", ctypes.c_bool * 2),
        ("read_by_index", ctypes.c_bool),
    )


class TokenLoader:
    """Batches of `input_ids`, `targets` and `position_ids`, each int64 of `(batch_size, seq_len)`.

    `files` is a path or `TokenFile`, several, or a mapping from them to weights. They make one
    sequence of samples, which depends on neither batch size nor world size. A step takes the next
    `batch_size * world_size` samples, and each rank its own slice of them. In a distributed job,
    `rank` and `world_size` must be given.

    The sequence is endless unless `epochs` is given. An epoch has as many samples as the files have
    windows. A last step that cannot be filled is dropped, or with `drop_last=False` completed with
    rows whose targets are all ignored.

    Iteration goes on where it last stopped, and begins another pass once it has run to the end.
    Indexing, which is how `DataLoader(loader, batch_size=None)` reads, counts from the loaded state
    or from where `set_epoch` moved.

    `extra` names more keys for each batch: `file` has each row's index in `loader.files`, `source` has
    each input token's index in `loader.sources` or -1 for padding, and `cu_seqlens` has the bounds of
    the documents in the flattened batch.
    """

    _state: State  # As it was made or loaded.
    _start: Position  # Where indexing and `batches` count from.
    _taken: int  # Batches that iteration has given since.
    _finished: bool
    _prepared: tuple[range, BatchRows] | None

    def __init__(
        self,
        files: Files,
        seq_len: int,
        batch_size: int,
        *,
        seed: int = 0,
        rank: int = DEFAULT_RANK,
        world_size: int = DEFAULT_WORLD_SIZE,
        shuffle: bool = True,
        epochs: int | None = None,
        drop_last: bool = True,
        tokenizer: "Tokenizer | None" = None,
        dtype: DTypeLike | None = None,
        extra: Iterable[str] = (),
    ) -> None:
        self.seq_len = whole_number("seq_len", seq_len, 1)
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.world_size = whole_number("world_size", world_size, 1)
        self._lacks_rank = lacks_rank(rank, world_size)
        if self._lacks_rank:
            refuse_if_distributed("TokenLoader")
        self.rank = whole_number("rank", rank, 0, world_size - 1)
        self.seed = whole_number("seed", seed, 0, 2**64 - 1)
        self.shuffle, self.drop_last = bool(shuffle), drop_last
        self._extra = (extra,) if isinstance(extra, str) else tuple(extra)
        if unknown := [name for name in self._extra if name not in EXTRAS]:
            raise SettingsError(f"extra has {unknown[0]!r}. Choose from {', '.join(map(repr, EXTRAS))}.")
        opened = open_files(files, self.seq_len, dtype=dtype, tokenizer=tokenizer)
        self.files = [each.file for each in opened]
        names = self.sources if "source" in self._extra else []
        self._source_numbers = [np.searchsorted(names, file.sources) for file in self.files if names]
        self._windows = np.array([each.windows for each in opened], np.int64)
        self.samples_per_epoch = int(self._windows.sum())
        total = sum(each.weight for each in opened)
        weights = [each.weight / total for each in opened]
        self._sampler = WeightedSampler(weights)
        pass_length = None if epochs is None else whole_number("epochs", epochs, 1) * self.samples_per_epoch
        start = Position(
            pass_length=pass_length,
            step_size=self.batch_size * self.world_size,
            drop_last=bool(drop_last),
            blend=Blend(files=list(range(len(opened))), weights=weights, used_before=[0] * len(opened)),
        )
        self._fresh = State(
            files=[KnownFile(name=file.path.name, identity=file.identity) for file in self.files],
            seq_len=self.seq_len,
            seed=self.seed,
            shuffle=self.shuffle,
            position=start,
        )
        self._loads, self._epoch = 0, -1  # This copy's values of the fields of `_Shared`.
        self._shared = self._new_shared()
        self._begin(self._fresh)
        if opened and not start.steps_left:
            warnings.warn(
                f"{start.pass_length} samples do not fill one step of {start.step_size}. Pass drop_last=False.",
                stacklevel=2,
            )

    @property
    def sources(self) -> list[str]:
        """The names of the sources in all of its files, sorted."""
        return sorted({name for file in self.files for name in file.sources})

    def __len__(self) -> int:
        """The batches that indexing can give, the same on all ranks; `sys.maxsize` if endless."""
        is_interrupted = self._start.pass_length is not None and self._start.samples > self._start.pass_start
        if is_interrupted and _called_from("torch.utils.data.distributed"):
            raise SettingsError(
                "This loader was resumed within a pass, and a DistributedSampler would give every pass the length "
                f"of its remainder, {self._length} batches. Give the loader rank and world_size, and use no sampler."
            )
        # Of an empty pass, a DataLoader asks for nothing else.
        if not self._length and self._is_remainder and _called_from("torch.utils.data"):
            raise self._short_pass_error()
        return self._length

    def __getitem__(self, number: int) -> Arrays:
        self._sync_with_main_process()
        if not 0 <= number < self._length:
            raise IndexError(f"There is no batch {number}: count from 0 to below len(loader).")
        if self._is_remainder:
            self._refuse_second_pass(int(number))
        self._shared.read_by_index = True
        return self._batch(int(number))

    def __iter__(self) -> Iterator[Arrays]:
        torch_data = sys.modules.get("torch.utils.data")
        if torch_data and (worker := torch_data.get_worker_info()):  # Wrapped in an IterableDataset.
            self._sync_with_main_process()
            if not self._length and self._is_remainder:
                raise self._short_pass_error()
            yield from (self[n] for n in range(self._taken + worker.id, self._length, worker.num_workers))
            return
        if self._finished:
            self._seek(self._start.start_of(self._start.epoch + 1))
        self._shared.read_by_index = False
        while self._taken < self._length:
            batch = self._batch(self._taken)
            self._taken += 1
            yield batch
        self._finished = True

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of this pass, counted from 0, or to the loaded state if that lies within it.

        As with PyTorch's samplers, call it before each pass. Each pass then has an order of its own.
        """
        epoch = whole_number("epoch", epoch, 0)
        if epoch and self._start.pass_length is None:
            raise SettingsError(f"This loader is endless, so it has no pass {epoch}. Make it with epochs=1.")
        self._move_to_pass(epoch)
        self._notify_workers()

    def locate(self, step: int) -> list[Location]:
        """Where each row of this rank's batch comes from, at a step counted from 0 since training began.

        It does not move the loader. `documents` numbers those in the row's `input_ids`, in their order.
        """
        state = self._state.moved_to(self._start)
        position = state.before_step(whole_number("step", step, 0))
        if not position.steps_left:
            raise IndexError(f"There is no step {step}: the files do not fill one.")
        samples = np.array_split(position.samples + np.arange(position.step_size), self.world_size)[self.rank]
        real = samples[samples < position.pass_end]
        numbers, ordinals = position.blend.sample(real)
        choices = np.array([self._index_of(number, step) for number in numbers.tolist()], np.int64)
        rows, windows = [], self._windows_at(choices, numbers, ordinals).tolist()
        for choice, window in zip(choices, windows, strict=True):
            file = self.files[choice]
            start = window * window_stride(file, self.seq_len)
            rows.append(Location(file.path, start, file._documents_between(start, start + self.seq_len)))
        return rows + [Location(None, None, []) for _ in samples[len(real) :]]

    def usage(self, *, batches: int | None = None) -> dict[Path, dict[str, float]]:
        """How much of each file all ranks have used: its `samples`, and how many `epochs` of it they are.

        `batches` is as for `state_dict`.
        """
        position = self._position(batches, "usage")
        used = position.blend.used(position.samples)
        return {
            file.path: {"samples": used[number], "epochs": used[number] / windows}
            for file, number, windows in zip(
                self.files, position.blend.files, self._windows.tolist(), strict=True
            )
        }

    def state_dict(self, *, batches: int | None = None) -> dict[str, Any]:
        """What resumes at the next batch: plain values, the same on every rank.

        A DataLoader reads ahead, on copies of the loader. With one, pass the number of `batches` that
        were used since the loader was made, its state was loaded, or `set_epoch` was last called.
        torchdata's StatefulDataLoader keeps that count itself, and is given the point that it counts from.
        """
        if _called_from("torchdata."):
            self._sync_with_main_process()
            return self._state.moved_to(self._start).as_dict()
        return self._state.moved_to(self._position(batches, "state_dict")).as_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, remix: bool = False) -> None:
        """Resume, in constant time. Ranks, batch size and epochs may differ.

        With `remix`, so may the weights and the files: each file that stays goes on where it was.
        """
        if _called_from("torchdata."):
            self._resume_under_torchdata(state)
            return
        self._begin(resume(state, self._fresh, remix=remix))
        self._loads, self._epoch = self._loads + 1, -1
        self._notify_workers()

    def __getstate__(self) -> dict[str, Any]:
        # Only a process that is being started can share the memory. Any other copy is a loader of its own.
        return {**self.__dict__, "_prepared": None, "_shared": self._shared if get_spawning_popen() else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._shared = state["_shared"] or self._new_shared()

    def _begin(self, state: State) -> None:
        at = state.position
        self._state = state
        self._indexes = np.full(len(state.files), FILLER)  # In `self.files`, by a file's number.
        self._indexes[at.blend.files] = np.arange(len(self.files))
        self._seek(at)

    def _move_to_pass(self, epoch: int) -> None:
        loaded = self._state.position.replace(passes_differ=True)
        self._state = self._state.replace(position=loaded)
        self._epoch = epoch
        self._seek(loaded.in_pass(epoch))

    def _seek(self, position: Position) -> None:
        self._start, self._length = position, position.steps_left
        self._taken, self._finished, self._prepared = 0, False, None

    def _position(self, batches: int | None, method: str) -> Position:
        since = "since set_epoch" if self._epoch >= 0 else "since it was made or last resumed"
        if batches is None:
            if self._shared.read_by_index:
                raise SettingsError(
                    "This loader was read through a DataLoader or by index, so it cannot know how far "
                    f"training is. Call {method}(batches=N), with the batches used {since}."
                )
            return self._start.after(self._taken)
        if whole_number("batches", batches, 0) > self._length and self._epoch >= 0:
            raise SettingsError(
                f"batches is {batches}, but this pass has only {self._length}. Count the batches used {since}."
            )
        return self._start.after(int(batches))

    @property
    def _is_remainder(self) -> bool:
        """Whether indexing gives only the rest of an interrupted pass, and nobody says when the next begins."""
        start = self._start
        return self._epoch < 0 and start.pass_length is not None and start.samples > start.pass_start

    def _refuse_second_pass(self, number: int) -> None:
        shared = self._shared
        if any(
            first == number and last for first, last in zip(shared.first_read, shared.read_last, strict=True)
        ):
            raise self._short_pass_error()
        reader = int(os.getpid() != shared.owner)
        if shared.first_read[reader] < 0:
            shared.first_read[reader] = number
        if number == self._length - 1:
            shared.read_last[reader] = True

    def _short_pass_error(self) -> SettingsError:
        return SettingsError(
            f"This loader was resumed in pass {self._start.epoch}, and a DataLoader does not say when the next "
            f"begins, so every pass would have only the {self._length} batches that were left of that one. "
            f"Call loader.set_epoch(n) before each pass, starting with {self._start.epoch}."
        )

    def _resume_under_torchdata(self, saved: Mapping[str, Any]) -> None:
        """StatefulDataLoader skips the batches that it has given, so indexing must count from where it did.

        It loads the state late, after the loop's `set_epoch`, and with workers only into their copies. Its
        sampler and later workers go by the user's loader, so a loader with passes cannot be moved freely.
        """
        state = resume(saved, self._fresh, remix=False)
        origin = state.position
        if saved["step_size"] != origin.step_size:
            raise SettingsError(
                f"StatefulDataLoader has counted steps of {saved['step_size']} samples, and this loader's have "
                f"{origin.step_size}. Use the same batch_size * world_size."
            )
        if origin.pass_length is None:
            self._begin(state)
            return
        self._sync_with_main_process()
        epoch = origin.epoch if self._epoch < 0 else self._epoch
        own, wanted = self._state.position.in_pass(epoch), origin.in_pass(epoch)
        if epoch not in (origin.epoch, origin.epoch + 1) or own.steps_left != self._length:
            raise SettingsError(
                f"The StatefulDataLoader was saved in pass {origin.epoch}. "
                f"Call loader.set_epoch({origin.epoch}), or with the next number if that pass had ended."
            )
        if (own.samples, own.blend) != (wanted.samples, wanted.blend):
            raise SettingsError(
                "The StatefulDataLoader was saved over a loader that had other epochs or another state. Make "
                "this one in the same way, and give loader.load_state_dict what that one was given."
            )
        if epoch != self._start.epoch:
            self._shared.epoch = epoch  # So the user's loader follows too, if this is a worker's copy.
            self._move_to_pass(epoch)

    def _new_shared(self) -> _Shared:
        shared: _Shared = RawValue(_Shared, os.getpid(), self._loads, self._epoch, (-1, -1))
        return shared

    def _notify_workers(self) -> None:
        if self._shared.owner != os.getpid():  # A copy that is moved by its own process stops following.
            self._shared = self._new_shared()
        shared = self._shared
        shared.loads, shared.epoch = self._loads, self._epoch
        shared.first_read, shared.read_last, shared.read_by_index = (-1, -1), (False, False), False

    def _sync_with_main_process(self) -> None:
        shared = self._shared
        if (shared.loads, shared.epoch) == (self._loads, self._epoch):
            return
        if shared.loads != self._loads:
            raise SettingsError(
                "A state was loaded after this DataLoader's workers had started, and they cannot see it. "
                "Make a new DataLoader after load_state_dict."
            )
        self._move_to_pass(shared.epoch)

    def _index_of(self, number: int, step: int) -> int:
        """Where a known file is in `self.files`."""
        if (index := int(self._indexes[number])) == FILLER:
            raise SettingsError(
                f"Step {step} read {self._state.files[number].name}, which a remix has removed since. "
                "Ask a loader that has the files and a state of that time."
            )
        return index

    def _windows_at(self, choices: Numbers, numbers: Numbers, ordinals: Numbers) -> Numbers:
        sizes = self._windows[choices]
        return shuffled_windows(ordinals, sizes, numbers, self.seed) if self.shuffle else ordinals % sizes

    def _batch(self, number: int) -> Arrays:
        prepared = self._prepared
        if prepared is None or number not in prepared[0]:
            count = max(min(_PREPARED_ROWS, _PREPARED_TOKENS // self.seq_len) // self.batch_size, 1)
            batches = range(number, min(number + count, self._length))
            self._prepared = prepared = batches, self._prepare(batches)
        return prepared[1].batch(number - prepared[0].start, self._extra, self._source_numbers)

    def _prepare(self, batches: range) -> BatchRows:
        if self._lacks_rank:  # The process group may be younger than the loader.
            refuse_if_distributed("TokenLoader")
        start = self._start
        firsts = start.samples + np.arange(batches.start, batches.stop) * start.step_size
        samples = np.add.outer(firsts, self.rank * self.batch_size + np.arange(self.batch_size)).ravel()
        numbers, ordinals = start.blend.sample(samples, self._sampler)
        choices = self._indexes[numbers]
        windows = self._windows_at(choices, numbers, ordinals)
        choices[samples >= start.pass_end] = FILLER
        return BatchRows(self.files, choices, windows, (self.batch_size, self.seq_len))


def _called_from(package: str) -> bool:
    """Whether this package called the method that asks. PyTorch's loaders have no other way to be known."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith(package)


def whole_number(name: str, value: object, lowest: int, highest: int | None = None) -> int:
    most = math.inf if highest is None else highest
    if not isinstance(value, Integral) or not lowest <= int(value) <= most:
        allowed = f"of at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise SettingsError(f"{name} is {value!r}. Give a whole number {allowed}.")
    return int(value)


def lacks_rank(rank: int, world_size: int) -> bool:
    return isinstance(world_size, _Default) or (isinstance(rank, _Default) and world_size > 1)


def refuse_if_distributed(loader: str) -> None:
    """Without its rank, a loader gives every process the same batches.

    The rank is not guessed, since only some of a job's process groups divide the data.
    """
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
