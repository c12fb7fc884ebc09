"""Mixes and merged files are copies. One is stale when what it copied has changed, since it keeps what was removed."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import PurePosixPath
from typing import Self

from corpusmill.errors import OutputError
from corpusmill.store.checksums import fingerprint
from corpusmill.store.destinations import Destination
from corpusmill.store.manifest import InputRecord, Manifest, TokenSet
from corpusmill.store.mixes import MIXES_FOLDER, MixRecord


def version_of(manifest: Manifest, side: TokenSet) -> str:
    """A fingerprint of a token file and its mask, by which a copy tells that they have changed."""
    names = (side.file, side.mask_file) if manifest.has_mask else (side.file,)
    return fingerprint(*(manifest.files[name].blocks for name in names))


class CopyReview:
    """Judges the copies in an output by their manifests alone."""

    def __init__(self, output: Destination, sources: Collection[str] | None = None) -> None:
        """A run gives its `sources`, by output name. Otherwise a missing set may just have been left behind."""
        self._output, self._mixes, self._sources = output, output.below(MIXES_FOLDER), sources
        self._token_files = cache(self._read_token_files)

    @classmethod
    def of(cls, folder: Destination, copy: Manifest) -> Self:
        """For a copy that lies in this folder."""
        return cls(folder.below("..") if copy.mix else folder)

    def why_stale(self, manifest: Manifest, later: Collection[Manifest] = ()) -> str | None:
        """Takes a mix in the output's mixes, or a merged file in the output. `later` were made from it."""
        if manifest in later:  # Each of them was made from the other.
            return None
        causes = list(self._changes(manifest, [*later, manifest]))
        causes += self._overlap(manifest.mix, [*later, manifest]) if manifest.mix else []
        if cause := next(filter(None, causes), None):
            what = f"{MIXES_FOLDER}/{manifest.name}" if manifest.mix else manifest.name
            return f"{what} is stale: {cause}. {'Mix' if manifest.mix else 'Merge'} it again, or delete its files."
        return manifest.stale if causes else None

    def mark(self, built: Collection[str] = ()) -> list[str]:
        """Bring the `stale` of every copy up to date, and warn of those that are. The `built` sets are no copies."""
        mixes = [(self._mixes, its) for its in self._mixes.manifests() if its.mix]
        merges = [
            (self._output, its) for its in self._output.manifests(but=built) if its.is_copy and not its.mix
        ]
        warnings = []
        for folder, manifest in mixes + merges:
            folder.mark_stale(manifest, why := self.why_stale(manifest))
            warnings += [why] if why else []
        return warnings

    def _changes(self, manifest: Manifest, later: Collection[Manifest]) -> Iterator[str | None]:
        """What has become of its inputs that are not as they were. None stands for one that cannot be judged."""
        for record in manifest.inputs:
            path = PurePosixPath(record.path)
            if not (found := self._token_files(str(path.parent)).get(path.name)):
                is_gone = self._sources is not None and self._is_gone(record)
                yield f"it holds documents of {record.path}, which is gone" if is_gone else None
                continue
            folder, owner, side = found
            # In a manifest of 0.1.0, a merge's input has its time as its version, and a mix's lacks its mask.
            versions = version_of(owner, side), fingerprint(owner.files[side.file].blocks)
            is_same = record.version in versions or len(record.version) != len(versions[0])
            if not is_same or record.size != owner.files[side.file].size:
                yield f"{record.path} has changed since, so it may hold documents that were removed"
            elif owner.stale or (owner.is_copy and CopyReview.of(folder, owner).why_stale(owner, later)):
                yield f"it holds documents of {owner.source}, which is stale"

    def _is_gone(self, record: InputRecord) -> bool:
        """Whether this missing input was a set in the output, and the run has no source that could make it again."""
        name = record.path.rpartition("_")[0]
        is_sources = "/" not in record.path and len(record.version) == 32 and bool(name)
        return is_sources and name not in (self._sources or ()) and name not in self._output.names()

    def _read_token_files(self, path: str) -> dict[str, tuple[Destination, Manifest, TokenSet]]:
        folder = self._output if path == "." else self._output.below(path)
        with suppress(OutputError, OSError):  # A merged file may have been moved far from its inputs.
            return {
                side.file: (folder, its, side) for its in folder.manifests() for side in its.sides.values()
            }
        return {}

    def _overlap(self, mix: MixRecord, later: Collection[Manifest]) -> Iterator[str]:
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
        elif self.why_stale(earlier, later):
            yield f"it follows {mix.after}, which is stale"
