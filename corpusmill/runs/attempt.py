"""One attempt at a source, with its locks held: it keeps the source's dataset as it is, or replaces it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from corpusmill.errors import Diagnostic, OutputError, Stopped
from corpusmill.runs.inputs import Inputs, list_inputs, refreshed, warn_of_other_settings
from corpusmill.runs.other_datasets import refuse_to_replace_whole
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.runs.run import Run
from corpusmill.runs.survey import SourceStatus
from corpusmill.runs.trust import EngineTrust, TokenizerMismatch
from corpusmill.sources.locations import public_location
from corpusmill.store.cache import PartCache, parts_folder
from corpusmill.store.checksums import fingerprint
from corpusmill.store.manifest import Manifest
from corpusmill.store.publish import STATE_FOLDER, locked
from corpusmill.store.status import note_comparison
from corpusmill.store.summary import SourceSummary
from corpusmill.workers.progress import Progress
from corpusmill.workers.threads import Workers

log = logging.getLogger(__name__)
_LOCK_POLL_S = 0.2
_FRESH_S = 60  # A source whose turn comes later than this is listed again.


@dataclass(frozen=True)
class Attempt:
    run: Run
    job: Job
    trust: EngineTrust
    inputs: Inputs
    previous: Manifest | None  # What is published now.
    workers: Workers
    started: float

    @property
    def plan(self) -> RunPlan:
        return self.run.plan

    @property
    def progress(self) -> Progress:
        return self.run.progress[self.job.name]

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self.started, 3)

    def enter(self, stage: str, detail: str) -> None:
        self.raise_if_stopped()
        self.progress.enter(stage, detail)

    def advance(self, size: int) -> None:
        self.raise_if_stopped()
        self.progress.advance(size)

    def raise_if_stopped(self) -> None:
        self.workers.raise_if_stopped()
        if self.run.mismatch.is_set() and not self.trust.needs_reference:
            raise TokenizerMismatch

    def draft(self, **facts: Any) -> Manifest:
        """The manifest of a new dataset, from what the stages found."""
        job, plan, build = self.job, self.plan, self.inputs.build
        manifest = Manifest(
            name=job.name,
            source=job.label,
            key=build.key,
            partial=plan.is_trial,
            dtype="uint32" if plan.encoder.info.dtype.itemsize == 4 else "uint16",
            tokenizer=build.tokenizer,
            bos_id=plan.specials.bos,
            eos_id=plan.specials.eos,
            pad_id=plan.specials_of(job).pad,
            delimiters="" if job.chat else plan.delimiters,
            pack=job.packing.pack,
            seq_len=job.packing.seq_len,
            split=self.inputs.split_rule.method,
            settings=dict(build.settings),
            exports=list(plan.settings.export),
            **facts,
        )
        manifest = manifest.with_mask() if job.chat else manifest
        return refreshed(manifest if manifest.sides else manifest.as_text(), self.inputs, plan.settings)

    def keep(self, previous: Manifest, dependencies: str | None) -> SourceSummary:
        """Leave the token files as they are, and bring the manifest up to date if it has to be."""
        if (manifest := refreshed(previous, self.inputs, self.plan.settings)) != previous:
            self.plan.output.write_manifest(manifest)
        note_comparison(self.plan.output, manifest, dependencies)
        return SourceSummary.of(manifest)

    def replace(self, staged: Path, manifest: Manifest, dependencies: str | None) -> SourceSummary:
        """Publish a staged dataset."""
        output, outcome = self.plan.output, SourceSummary.of(manifest)
        warnings = list(outcome.warnings)
        removed = output.publish(staged, manifest, self.raise_if_stopped, force=self.plan.settings.force)
        note_comparison(output, manifest, dependencies)
        if gone := [name for name in removed if not name.endswith(".dropped.parquet")]:
            warning = f"removed what these settings no longer make: {', '.join(gone)}."
            warnings.append(Diagnostic("files_removed", warning))
        if self.previous and self.previous.location != manifest.location:
            warning = f"replaced an output that was built from {self.previous.location}."
            warnings.append(Diagnostic("other_location", warning))
        warnings += warn_of_other_settings(self.previous, self.inputs)
        warnings += output.leftovers(manifest)
        return outcome.model_copy(update={"status": "built", "warnings": warnings})

    def refuse_others_files(self) -> None:
        """A build replaces only its own earlier output: not a merged file, or one that another name made."""
        output, files, previous = self.plan.output, self.job.token_files, self.previous
        new = [file for file in files.values() if not previous or file not in previous.files]
        owners = list(filter(None, map(output.owner, new)))
        train = previous.sides.get("train") if previous and files else None
        if previous and (not previous.key or (train and train.file != files["train"])):
            owners.append(previous)
        if owners:
            raise OutputError(
                f"{output.place(next(iter(owners[0].files)))}, which this source did not make, would be harmed. "
                "Move it away with the files of its manifest, or choose another --name."
            )


@contextmanager
def attempt_at(
    run: Run, source: SourceStatus, inputs: Inputs | None = None, spent_s: float = 0
) -> Iterator[Attempt]:
    """Work on these inputs, or on the source's files as they are now."""
    job, plan, started = source.job, run.plan, time.monotonic() - spent_s
    if inputs is None:
        run.progress[job.name].stage = "detect"
        is_fresh = (
            not run.is_retry((job.name, source.listed_at)) and time.time() < source.listed_at + _FRESH_S
        )
        inputs = source.inputs if source.inputs and is_fresh else list_inputs(job, plan, source.trust)
    with ExitStack() as stack:
        wait_until = run.stop if plan.shares_sources else None
        _take_lock(stack, plan.output.writing, job.name, wait_until)
        # Other outputs may share such a cache.
        if plan.cache.resolve() != (plan.output.folder / STATE_FOLDER).resolve():
            _take_lock(stack, partial(locked, plan.cache), job.name, wait_until)
        workers = stack.enter_context(run.workers())  # They end before the locks go.
        attempt = Attempt(run, job, source.trust, inputs, plan.output.published(job.name), workers, started)
        attempt.refuse_others_files()
        attempt.raise_if_stopped()
        if plan.writes(job):  # Again, since a whole run may have ended meanwhile.
            refuse_to_replace_whole(plan, [job])
        try:
            yield attempt
        except TokenizerMismatch:
            source.trust.disable_fast_path()
            run.mismatch.set()
            raise


def keep_current(run: Run, source: SourceStatus) -> SourceSummary:
    """The outcome of a current source. A lock is needed only if its manifest has to be brought up to date."""
    assert source.current
    if source.is_untouched:
        return SourceSummary.of(source.current)
    with attempt_at(run, source, source.inputs) as attempt:
        if attempt.previous != source.current:
            raise OutputError("another run has just replaced its output. Run again.", source=source.label)
        return attempt.keep(source.current, source.dependencies)


def _take_lock(
    stack: ExitStack,
    lock: Callable[[str], AbstractContextManager[None]],
    name: str,
    wait_until: threading.Event | None,
) -> None:
    """Raises `OutputError` if another run holds the lock, unless there is an event to end the wait for it."""
    has_waited = False
    while True:
        try:
            return stack.enter_context(lock(name))
        except OutputError:
            if wait_until is None:
                raise
            if not has_waited:
                log.info("%s: waiting for another run, which is working on it.", name)
            has_waited = True
            if wait_until.wait(_LOCK_POLL_S):
                raise Stopped from None


def part_cache(job: Job, plan: RunPlan) -> PartCache:
    """An output's own cache has one user. In a shared one, each output and tokenizer is another."""
    given = plan.settings.output  # With {date} in it, so all days are one user.
    output = (
        public_location(given).rstrip("/") if isinstance(given, str) else str(given.expanduser().resolve())
    )
    user = [output, plan.encoder.info.fingerprint] if plan.settings.cache_dir else []
    return PartCache(parts_folder(plan.cache, job.name), fingerprint(user))
