"""report.html: the last run and the other datasets in its folder, for people."""

from corpusmill.report.page import render_report

__all__ = ["render_report"]
