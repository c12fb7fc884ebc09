"""One source's output while a run holds its locks: keeping it as it is, or replacing it."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from corpusmill.errors import Diagnostic, OutputError, Stopped
from corpusmill.runs.inputs import Inputs, warn_of_other_settings
from corpusmill.runs.orphans import input_label
from corpusmill.runs.plan import Job, RunPlan
from corpusmill.settings import Settings
from corpusmill.sources.locations import public_location
from corpusmill.store.cache import PartCache, parts_folder
from corpusmill.store.checksums import fingerprint
from corpusmill.store.lock import locked
from corpusmill.store.manifest import Manifest
from corpusmill.store.publish import STATE_FOLDER
from corpusmill.store.status import Build, Status, note_comparison, status
from corpusmill.store.summary import SourceSummary
from corpusmill.text import storable
from corpusmill.workers.threads import Workers

log = logging.getLogger(__name__)
_LOCK_POLL_S = 0.2


@dataclass(frozen=True)
class Output:
    job: Job
    plan: RunPlan
    inputs: Inputs
    previous: Manifest | None  # What is published now.

    def draft(self, **facts: Any) -> Manifest:
        """The manifest of a new set, from what the stages found."""
        job, plan, build = self.job, self.plan, self.inputs.build
        manifest = Manifest(
            name=job.name,
            source=job.label,
            key=build.key,
            partial=plan.is_trial,
            dtype="uint16" if plan.encoder.info.dtype.itemsize == 2 else "uint32",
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
        return refreshed(manifest.with_mask() if job.chat else manifest, self.inputs, plan.settings)

    def keep(self, previous: Manifest, dependencies: str) -> SourceSummary:
        """Leave the token files as they are, and bring the manifest up to date if it has to be."""
        if (manifest := refreshed(previous, self.inputs, self.plan.settings)) != previous:
            self.plan.output.write_manifest(manifest)
        note_comparison(self.plan.output, manifest, dependencies)
        return SourceSummary.of(manifest)

    def replace(
        self, staged: Path, manifest: Manifest, dependencies: str, check_stop: Callable[[], object]
    ) -> SourceSummary:
        """Publish a staged set."""
        output, outcome = self.plan.output, SourceSummary.of(manifest)
        warnings = list(outcome.warnings)
        removed = output.publish(staged, manifest, check_stop, force=self.plan.settings.force)
        note_comparison(output, manifest, dependencies)
        if gone := [name for name in removed if not name.endswith(".dropped.parquet")]:
            warnings.append(
                Diagnostic("files_removed", f"removed what these settings no longer make: {', '.join(gone)}.")
            )
        if self.previous and self.previous.location != manifest.location:
            warnings.append(
                Diagnostic(
                    "other_location", f"replaced an output that was built from {self.previous.location}."
                )
            )
        warnings += warn_of_other_settings(self.previous, self.inputs)
        warnings += output.leftovers(manifest)
        return outcome.model_copy(update={"status": "built", "warnings": warnings})

    def refuse_others_files(self) -> None:
        """A build replaces only its own earlier output: not a merged file, or one that another name made."""
        output, files, previous = self.plan.output, self.job.token_files, self.previous
        new = [file for file in files.values() if not previous or file not in previous.files]
        owners = list(filter(None, map(output.owner, new)))
        if previous and (not previous.key or previous.sides["train"].file != files["train"]):
            owners.append(previous)
        if owners:
            raise OutputError(
                f"{output.place(next(iter(owners[0].files)))}, which this source did not make, would be harmed. "
                "Move it away with the files of its manifest, or choose another --name."
            )


def status_in_run(build: Build, plan: RunPlan, workers: Workers) -> Status:
    return status(
        plan.output, build, partial(plan.output.is_intact, map=workers.map), force=plan.settings.force
    )


@contextmanager
def locked_output(job: Job, plan: RunPlan, inputs: Inputs, stop: threading.Event) -> Iterator[Output]:
    """Take the output's lock, and the cache's if it lies elsewhere: runs with other outputs may share it."""
    with ExitStack() as stack:
        wait_until = stop if plan.shares_sources else None
        _take_lock(stack, plan.output.writing, job.name, wait_until)
        if plan.cache.resolve() != (plan.output.folder / STATE_FOLDER).resolve():
            _take_lock(stack, partial(locked, plan.cache), job.name, wait_until)
        output = Output(job, plan, inputs, plan.output.published(job.name))
        output.refuse_others_files()
        yield output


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


def refreshed(manifest: Manifest, inputs: Inputs, settings: Settings) -> Manifest:
    """The manifest with what can change while the tokens stay: where the source lies, what it leaves out."""
    listing = inputs.listing
    read = {storable(file.path) for file in listing.files}
    left_out = [(storable(path), storable(why)) for path, why in listing.left_out]
    left_out += [(path, why) for path, why in manifest.findings.left_out if path in read]
    old = manifest.findings
    notes, warnings = list(map(storable, listing.notes)), list(map(storable, listing.warnings))
    findings = {
        "left_out": left_out,
        "notes": [text for text in old.notes if text not in old.from_listing] + notes,
        "warnings": [text for text in old.warnings if text not in old.from_listing] + warnings,
        "from_listing": notes + warnings,
    }
    return manifest.model_copy(
        update={
            "location": storable(public_location(listing.source.location)),
            "input": input_label(settings),
            "stamp": inputs.build.stamp,
            "settings": manifest.settings | {"decontaminate": inputs.build.settings["decontaminate"]},
            "stale": None,
            "findings": old.model_copy(update=findings),
        }
    )
