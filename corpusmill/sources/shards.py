"""Numbered shards, such as `train-00001-of-00042.parquet` and `part-7.jsonl`."""

import re
from collections import defaultdict
from collections.abc import Iterable

from corpusmill.errors import Diagnostic
from corpusmill.sources import names

_OF_TOTAL = re.compile(r"[._-]?(\d{1,7})-of-(\d{1,7})(?:-[0-9a-f]{8,})?")  # Hugging Face once added a hash.
_NUMBERED = re.compile(r"(?:part|shard|chunk)[._-]?(\d{1,6})(?!\d)")
_MOST_TOLD = 10


def split_total(path: str) -> tuple[str, int]:
    """The path without its `-1-of-42`, and the 42. A file without one is a series of 1."""
    found = "-of-" in path and _OF_TOTAL.search(path)
    return (path[: found.start()] + path[found.end() :], int(found[2])) if found else (path, 1)


def warn_of_missing(read: Iterable[str], present: Iterable[str]) -> list[str]:
    """Of each series that is read and has gaps. A shard that is present and left out is not missing."""
    series: dict[tuple[str, str, int], dict[int, str]] = defaultdict(dict)
    for path in present:
        if found := ("-of-" in path and _OF_TOTAL.search(path)) or _NUMBERED.search(
            path, path.rfind("/") + 1
        ):
            total = int(found[2]) if found.re is _OF_TOTAL else 0
            series[path[: found.start()], names.stem("_" + path[found.end() :]), total][int(found[1])] = path
    is_read, warnings = set(read if series else ()), list[str]()
    for (_, _, total), shards in series.items():
        first = int(0 not in shards and total in shards) if total else min(shards)
        count = total or max(shards) - first + 1
        if len(shards) < count and not is_read.isdisjoint(shards.values()):
            missing = next(number for number in range(first, first + count) if number not in shards)
            warnings.append(
                Diagnostic(
                    "shards_missing",
                    f"shards missing: {count - len(shards):,} of the {count:,} like {shards[min(shards)]}, first "
                    f"number {missing}. The download may be incomplete.",
                )
            )
    return warnings[:_MOST_TOLD]
