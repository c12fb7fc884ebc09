"""Mixes and merged files are copies. One is stale when what it copied has changed, since it keeps what was removed."""

from collections.abc import Collection, Iterator
from functools import cache
from pathlib import PurePosixPath

from corpusmill.merging.checks import MERGED
from corpusmill.store.checksums import fingerprint
from corpusmill.store.destinations import Destination
from corpusmill.store.manifest import InputRecord, Manifest
from corpusmill.store.mixes import MIXES_FOLDER, MixRecord


class CopyReview:
    """Judges the copies in an output by their manifests alone."""

    def __init__(self, output: Destination, sources: Collection[str] | None = None) -> None:
        """A run gives the `sources` that it has. Otherwise a set that is missing may just have been left behind."""
        self._output, self._mixes, self._sources = output, output.below(MIXES_FOLDER), sources
        self._owners = cache(self._read_owners)

    def why_stale(self, manifest: Manifest, later: Collection[str] = ()) -> str | None:
        """Takes a mix in the output's mixes, or a merged file in the output. `later` are phases that follow it."""
        causes = list(self._changes(manifest))
        if manifest.mix and manifest.name not in later:
            causes += self._overlap(manifest.mix, later)
        if cause := next(filter(None, causes), None):
            what = f"{MIXES_FOLDER}/{manifest.name}" if manifest.mix else manifest.name
            return f"{what} is stale: {cause}. {'Mix' if manifest.mix else 'Merge'} it again, or delete its files."
        return manifest.stale if causes else None

    def mark(self, built: Collection[str] = ()) -> list[str]:
        """Bring the `stale` of every copy up to date, and warn of those that are. The `built` sets are no copies."""
        mixes = [(self._mixes, its) for its in self._mixes.manifests() if its.mix]
        merges = [(self._output, its) for its in self._output.manifests(but=built) if MERGED in its.settings]
        warnings = []
        for folder, manifest in mixes + merges:
            folder.mark_stale(manifest, why := self.why_stale(manifest))
            warnings += [why] if why else []
        return warnings

    def _changes(self, manifest: Manifest) -> Iterator[str | None]:
        """What has become of its inputs that are not as they were. None stands for one that cannot be judged."""
        for row in manifest.mix.sources if manifest.mix and self._sources is not None else ():
            if row.source not in (self._sources or ()) and row.name not in self._output.names():
                yield f"it holds documents of {row.source}, which is gone"
        for record in manifest.inputs:
            yield from self._change(record)

    def _change(self, record: InputRecord) -> Iterator[str | None]:
        if (
            len(record.version) != 32
        ):  # It is no fingerprint but a time, which a copy of the file would change.
            return
        path = PurePosixPath(record.path)
        if not (owner := self._owners(str(path.parent)).get(path.name)):
            yield None
        elif fingerprint(owner.files[path.name].blocks) != record.version:
            yield f"{record.path} has changed since, so it may hold documents that were removed"
        elif owner.stale:
            yield f"it holds documents of {owner.source}, which is stale"

    def _read_owners(self, folder: str) -> dict[str, Manifest]:
        sets = (self._output if folder == "." else self._output.below(folder)).manifests()
        return {side.file: its for its in sets for side in its.sides.values()}

    def _overlap(self, mix: MixRecord, later: Collection[str]) -> Iterator[str]:
        """A phase must start where the one before it now ends."""
        if not mix.after or not (earlier := self._mixes.published(mix.after)) or not earlier.mix:
            return
        ends = {source: position.tokens for source, position in earlier.mix.positions.items()}
        starts = {source: position.tokens for source, position in mix.positions.items()}
        starts |= {row.source: round(row.epochs * row.available) - row.taken for row in mix.sources}
        if earlier.mix.seed != mix.seed or any(
            starts.get(key, 0) != ends.get(key, 0) for key in starts | ends
        ):
            yield f"{mix.after}, which it follows, has been made anew, so the two may share documents"
        elif self.why_stale(earlier, [*later, mix.name]):
            yield f"it follows {mix.after}, which is stale"
