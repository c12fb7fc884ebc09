"""Near copies: a sketch of each document, and the search for documents whose sketches agree."""

from corpusmill.curation.near.pages import SketchPage
from corpusmill.curation.near.search import NearCopies, find_near_copies
from corpusmill.curation.near.sketches import SKETCH_BYTES, sketch

__all__ = ["SKETCH_BYTES", "NearCopies", "SketchPage", "find_near_copies", "sketch"]
