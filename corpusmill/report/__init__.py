"""report.html: the last run, for people."""

from corpusmill.report.page import render_report

__all__ = ["render_report"]
