"""The compiled engines for Unigram models. docs/encoder.md has the method."""
