"""corpusmill beside its peers. docs/performance.md has the command, the method and the figures."""
