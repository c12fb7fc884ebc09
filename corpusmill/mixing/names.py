"""Which sources each weight of a mix names."""

import unicodedata
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from corpusmill.errors import SettingsError


def match_sources(patterns: Iterable[str], sources: Mapping[str, str]) -> dict[str, list[str]]:
    """The sets that each name or pattern stands for. `sources` gives each set's source, by the set's name."""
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
                    f"--mix {pattern}: the sets {other} and {name} were both built from the source "
                    f"{sources[name]}. Name just one of the sets."
                )
            if other_pattern != pattern:
                raise SettingsError(
                    f"--mix: the source {sources[name]} is matched twice, by {other_pattern} and by {pattern}. "
                    "Change one of them."
                )
    return matched


def _match(pattern: str, sources: Mapping[str, str]) -> list[str]:
    """A name is tried as it stands before it is taken for a pattern, and a source's name before a set's."""
    pattern = _composed(pattern)
    labels = {name: _composed(source) for name, source in sorted(sources.items())}
    exact = [name for name, label in labels.items() if label == pattern]
    return (
        (exact if len(exact) == 1 else [])
        or [name for name in labels if _composed(name) == pattern]
        or exact
        or [name for name, label in labels.items() if fnmatchcase(label, pattern)]
        or [name for name in labels if fnmatchcase(_composed(name), pattern)]
    )


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
