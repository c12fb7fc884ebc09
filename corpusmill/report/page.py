"""Rendering the report."""

from html import escape
from pathlib import Path

from corpusmill.store.manifest import Manifest
from corpusmill.store.publish import write_atomically
from corpusmill.store.summary import Summary


def write_report(path: Path, summary: Summary, manifests: dict[str, Manifest]) -> None:
    write_atomically(path, f"<!doctype html><pre>{escape(summary.model_dump_json(indent=1))}</pre>")
