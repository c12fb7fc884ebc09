"""The compiled engines for Unigram models. CONTRIBUTING.md has the method."""
