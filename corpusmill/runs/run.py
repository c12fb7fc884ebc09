"""What the tasks of a run share: its plan, its threads and its progress, also when a task runs in another process."""

import fcntl
import os
import pickle
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from corpusmill.runs.plan import RunPlan
from corpusmill.store.manifest import Manifest
from corpusmill.workers.progress import Progress
from corpusmill.workers.threads import ThreadPool, Workers

T = TypeVar("T")
_POLL_S, _CORE_POLL_S = 0.2, 0.005
_active: list["Run"] = []
_saving = threading.Lock()


class Shared(Generic[T]):
    """A large value on its way between tasks. For another process it is written once, and only its path travels."""

    def __init__(self, path: Path, value: T | None = None) -> None:
        self._path, self._value = path, value

    @property
    def value(self) -> T:
        return cast(T, _load(self._path)) if self._value is None else self._value

    def save(self) -> Path:
        with _saving:
            if self._value is not None and not self._path.exists():
                # Whoever writes a pickle runs code.
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with self._path.open("wb") as file:
                    pickle.dump(self._value, file)
        return self._path

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared, (self.save(),)


@lru_cache(maxsize=2)
def _load(path: Path) -> object:
    with path.open("rb") as file:
        return pickle.load(file)


class Run:
    def __init__(self, plan: RunPlan, pool: ThreadPool, workers: Callable[[], Workers], folder: Path) -> None:
        self.plan, self.stop, self.workers = plan, pool.stop, workers
        self.started = time.monotonic()
        self.progress = {job.name: Progress(job.label) for job in plan.consulted}
        self.mismatch = threading.Event()  # The fast engine has disagreed with the reference.
        self._folder, self._plan = folder, Shared(folder / "plan", plan)
        self._begun: set[object] = set()

    def share(self, value: T) -> Shared[T]:
        return Shared(self._folder / os.urandom(16).hex(), value)

    def is_retry(self, work: object) -> bool:
        """Whether this work has been begun before. All attempts at a task are made in one process."""
        was_begun = work in self._begun
        self._begun.add(work)
        return was_begun

    def is_intact(self, manifest: Manifest) -> bool:
        with self.workers() as workers:
            return self.plan.output.is_intact(manifest, map=workers.map)

    def __reduce__(self) -> tuple[Any, ...]:
        return _join, (self._plan.save(),)


def active_runs() -> list[Run]:
    """The runs of this process, for whoever shows their progress or stops them."""
    return list(_active)


@contextmanager
def open_run(plan: RunPlan) -> Iterator[Run]:
    """Start the workers. Leaving stops whatever still runs, in any process."""
    folder = plan.cache / f"run-{os.urandom(8).hex()}"  # Made only if a task goes to another process.
    with ExitStack() as stack:
        workers = _workers_on(plan.settings.dask, plan, stack)
        plan.output.prepare()
        pool = stack.enter_context(ThreadPool(plan.settings.workers))
        _active.append(run := Run(plan, pool, partial(workers, pool), folder))
        stack.callback(_active.remove, run)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.callback(run.stop.set)
        yield run


def _workers_on(dask: str | None, plan: RunPlan, stack: ExitStack) -> Callable[[ThreadPool], Workers]:
    if not dask:
        return Workers
    from corpusmill.workers.dask import DaskWorkers, connect

    return partial(DaskWorkers, client=stack.enter_context(connect(dask, plan.settings.workers)))


@cache
def _join(saved_plan: Path) -> Run:
    """The run as a task runner's process sees it. It stops when the run's own process removes the folder."""
    plan, folder, stack = Shared[RunPlan](saved_plan).value, saved_plan.parent, ExitStack()
    # A local cluster in each process would multiply --workers.
    workers = _workers_on(None if plan.settings.dask == "local" else plan.settings.dask, plan, stack)
    pool = stack.enter_context(ThreadPool(plan.settings.workers, turn=partial(_take_core, folder)))

    def follow() -> None:
        with stack:
            while saved_plan.exists():
                time.sleep(_POLL_S)
            pool.stop.set()

    threading.Thread(target=follow, daemon=True).start()
    return Run(plan, pool, partial(workers, pool), folder)


@contextmanager
def _take_core(folder: Path, cores: int) -> Iterator[None]:
    """Hold one of so many lock files, which keeps --workers the total of all processes."""
    while True:
        for number in range(cores):
            with (folder / f"core-{number}").open("a") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                yield
                return
        time.sleep(_CORE_POLL_S)
