"""The plan of a mix: how many tokens each source gives. It is arithmetic on fractions, and so exact."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from fractions import Fraction
from math import floor
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.assemble.write import dataset_bytes
from corpusmill.errors import OutputError, SettingsError
from corpusmill.settings.model import Packing, Settings
from corpusmill.store.destinations import Destination
from corpusmill.store.manifest import Manifest
from corpusmill.store.mixes import MixPosition, MixRecord, MixShare
from corpusmill.store.tables import PADDING


def match_sources(patterns: Iterable[str], sources: Mapping[str, str]) -> dict[str, list[str]]:
    """The datasets that each name or pattern stands for. `sources` gives each one's source, by its name."""
    matched = {pattern: _match(pattern, sources) for pattern in patterns}
    seen: dict[str, tuple[str, str]] = {}
    for pattern, names in matched.items():
        if not names:
            known = sorted(set(sources.values()))
            raise SettingsError(
                f"--mix {pattern}: this matches no source. "
                f"Use one of: {', '.join(known[:20])}{', ...' * (len(known) > 20)}."
            )
        for name in names:
            other_pattern, other = seen.setdefault(sources[name], (pattern, name))
            if other != name:
                raise SettingsError(
                    f"--mix {pattern}: the datasets {other} and {name} were both built from the source "
                    f"{sources[name]!r}. Name just one of the datasets."
                )
            if other_pattern != pattern:
                raise SettingsError(
                    f"--mix: the source {sources[name]!r} is matched twice, by {other_pattern} and by {pattern}. "
                    "Change one of them."
                )
    return matched


def _match(pattern: str, sources: Mapping[str, str]) -> list[str]:
    """A name is tried as it stands before it is taken for a pattern, and a source's name before a dataset's."""
    pattern = _nfc(pattern)
    labels = {name: _nfc(source) for name, source in sorted(sources.items())}
    exact = [name for name, label in labels.items() if label == pattern]
    return (
        (exact if len(exact) == 1 else [])
        or [name for name in labels if _nfc(name) == pattern]
        or exact
        or [name for name, label in labels.items() if fnmatchcase(label, pattern)]
        or [name for name in labels if fnmatchcase(_nfc(name), pattern)]
    )


def _nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)


class Supply(NamedTuple):
    """What a source offers. Tokens count with their delimiters and without padding."""

    source: str
    tokens: int
    documents: int
    val_tokens: int
    val_documents: int
    too_long: int = 0  # Conversations that are longer than the mix's block, and are not counted above.
    has_mask: bool = False

    @classmethod
    def of(cls, manifest: Manifest) -> "Supply":
        if not manifest.sides:
            raise SettingsError(
                f"{manifest.source!r} is written as text alone, so it cannot be mixed. Leave it out."
            )
        train, val = manifest.sides["train"], manifest.sides.get("val")
        held_out = (val.tokens - val.padding, val.documents) if val else (0, 0)
        return cls(
            manifest.source,
            train.tokens - train.padding,
            train.documents,
            *held_out,
            has_mask=manifest.has_mask,
        )


def longest_conversation(packing: Packing) -> int | None:
    """A mix has only a conversation's tokens, so it cannot shorten one. Best fit must not cut one."""
    return packing.seq_len if packing.pack == "best-fit" else None


def supply_of(output: Destination, manifest: Manifest, settings: Settings) -> Supply:
    """What a dataset offers, less the conversations that are longer than the mix's block."""
    supply = Supply.of(manifest)
    if not manifest.has_mask or not (longest := longest_conversation(settings._packing(conversations=True))):
        return supply
    for split_name, split in manifest.sides.items():
        try:
            with pq.ParquetFile(pa.BufferReader(output.read(split.index_file))) as file:
                index = file.read(["length", "doc"], use_threads=False)
        except (OSError, pa.ArrowInvalid) as error:
            raise OutputError(
                f"{manifest.source!r} cannot be mixed: {split.index_file} is missing or damaged. Build it again."
            ) from error
        lengths = index["length"].to_numpy()[index["doc"].to_numpy() != PADDING]
        fitting = lengths[lengths <= longest]
        supply = supply._replace(too_long=supply.too_long + len(lengths) - len(fitting))
        if split_name == "train":
            supply = supply._replace(tokens=int(fitting.sum()), documents=len(fitting))
        else:
            supply = supply._replace(val_tokens=int(fitting.sum()), val_documents=len(fitting))
    return supply


def plan_mix(
    supplies: Mapping[str, Supply],
    settings: Settings,
    positions: dict[str, MixPosition],
    token_bytes: Callable[[str], int],
) -> MixRecord:
    """`supplies` and `token_bytes` go by the names of datasets. `positions` are where an earlier phase stopped."""
    matched = match_sources(settings.mix, {name: supply.source for name, supply in supplies.items()})
    groups = [_shares(pattern, names, supplies, settings) for pattern, names in sorted(matched.items())]
    shares = {name: share for group in groups for name, share in group.items()}
    used = {name: positions.get(supplies[name].source, MixPosition()).tokens for name in shares}

    def limit(epochs: Fraction) -> tuple[int, str]:
        """The largest budget at which no source passes so many epochs, and the source that comes closest."""
        budget, source = min(
            (max(floor(epochs * supplies[name].tokens) - used[name], 0) / share, supplies[name].source)
            for name, share in shares.items()
            if share
        )
        return floor(budget), source

    max_epochs = _exact_decimal(settings.max_epochs)
    largest, limited_by = limit(max_epochs)
    budget = settings.mix_tokens or limit(min(max_epochs, Fraction(1)))[0]
    if not 0 < budget <= largest:
        error = _budget_error(settings, largest, limited_by, limit(Fraction(1))[1])
        keys = f" Under [mixes.{settings.mix_name}], those options are the keys tokens and max_epochs."
        raise SettingsError(f"{error}{keys * (settings.mix_name in settings.mixes)}")
    taken = _apportion(budget, groups)
    rows = [
        MixShare(
            source=supply.source,
            name=name,
            available=supply.tokens,
            taken=taken[name],
            too_long=supply.too_long,
            share=float(shares[name]),
            epochs=(used[name] + taken[name]) / max(supply.tokens, 1),
        )
        for name, supply in sorted(supplies.items(), key=lambda item: item[1].source)
        if name in shares
    ]
    return MixRecord(
        name=settings.mix_name,
        tokens=budget,
        seed=settings.seed,
        max_epochs=settings.max_epochs,
        after=settings.mix_after,
        sources=rows,
        left_out=sorted(name for name in supplies if name not in shares),
        limited_by=limited_by,
        largest_budget=largest,
        used_up=None if settings.mix_tokens or max_epochs <= 1 else limit(Fraction(1))[1],
        bytes_needed=_bytes_needed(
            [(supplies[name], taken[name]) for name in shares], settings, token_bytes(rows[0].name)
        ),
        positions=positions,
    )


def _exact_decimal(number: float) -> Fraction:
    """So that 0.35 is 35/100, and weights on any scale give the same mix."""
    return Fraction(str(number))


def _shares(
    pattern: str, names: list[str], supplies: Mapping[str, Supply], settings: Settings
) -> dict[str, Fraction]:
    """One weight's share of the mix, divided among its sources by their tokens."""
    if not (tokens := sum(supplies[name].tokens for name in names)):
        raise SettingsError(f"--mix {pattern}: this has no training tokens. Leave it out of the mix.")
    share = _exact_decimal(settings.mix[pattern]) / sum(map(_exact_decimal, settings.mix.values()))
    return {name: share * supplies[name].tokens / tokens for name in names}


def _apportion(budget: int, groups: list[dict[str, Fraction]]) -> dict[str, int]:
    """Whole numbers that add up to the budget. Each source and each pattern is within a token of its share."""
    totals = _largest_remainder([budget * sum(group.values(), Fraction()) for group in groups], budget)
    return {
        name: tokens
        for group, total in zip(groups, totals, strict=True)
        for name, tokens in zip(
            group, _largest_remainder([budget * share for share in group.values()], total), strict=True
        )
    }


def _largest_remainder(exact: list[Fraction], total: int) -> list[int]:
    """Round down, and give what is left of the total to the largest remainders."""
    whole = [floor(number) for number in exact]
    for at in sorted(range(len(exact)), key=lambda at: whole[at] - exact[at])[: total - sum(whole)]:
        whole[at] += 1
    return whole


def _budget_error(settings: Settings, largest: int, limited_by: str, used_up: str) -> SettingsError:
    epochs = f"--max-epochs {settings.max_epochs:g}"
    if settings.mix_after:
        epochs += f", with what {settings.mix_after} took"
    if not largest:
        return SettingsError(
            f"--mix: the source {limited_by!r} has no tokens left within {epochs}. "
            "Raise --max-epochs, or leave it out of the mix."
        )
    if not settings.mix_tokens:
        return SettingsError(
            f"--mix-after {settings.mix_after}: that mix used up the source {used_up!r}, so more would repeat it. "
            f"Allow that with --mix-tokens; the largest budget that fits is {largest:,}."
        )
    return SettingsError(
        f"--mix-tokens {settings.mix_tokens:,}: the source {limited_by!r} would pass {epochs}. "
        f"The largest budget that fits is {largest:,}. Pass --mix-tokens {largest}, "
        "lower that source's weight, or raise --max-epochs."
    )


def _bytes_needed(taken: list[tuple[Supply, int]], settings: Settings, token_bytes: int) -> int:
    """Roughly, with the validation split."""
    tokens = sum(count + supply.val_tokens for supply, count in taken)
    segments = sum(
        supply.documents * count // max(supply.tokens, 1) + supply.val_documents for supply, count in taken
    )
    masked = any(supply.has_mask for supply, _ in taken)
    return dataset_bytes(tokens, segments, token_bytes, settings._token_exports, masked=masked)
