"""The compiled BPE engine, for byte-level and SentencePiece vocabularies. CONTRIBUTING.md has the method."""
