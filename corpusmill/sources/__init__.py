"""Where data lies, and which files count. Nothing here opens a data file or loads Arrow."""
