"""Decontamination: an index of benchmarks' strings, and the search for documents that hold one."""

from corpusmill.curation.contamination.index import BenchmarkIndex, build_index
from corpusmill.curation.contamination.search import Matches, find_matches, find_passage

__all__ = ["BenchmarkIndex", "Matches", "build_index", "find_matches", "find_passage"]
