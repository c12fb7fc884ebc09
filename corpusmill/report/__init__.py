"""report.html: the last run, for people."""

from corpusmill.report.page import write_report

__all__ = ["write_report"]
