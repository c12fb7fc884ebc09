"""The compiled BPE engine, for byte-level and SentencePiece vocabularies. docs/encoder.md has the method."""
