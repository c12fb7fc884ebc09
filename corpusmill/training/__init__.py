"""Models that are trained on a sample of a corpus."""
