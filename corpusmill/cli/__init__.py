"""The command line. A command imports what it needs when it runs, so that --help and errors are quick."""

from corpusmill.cli.commands import main

__all__ = ["main"]
