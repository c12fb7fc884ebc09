"""Files to batches of text: `sources`, then `listing`, then `plan`. The first two load no Arrow."""
