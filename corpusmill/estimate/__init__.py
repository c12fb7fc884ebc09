"""What a run would do, judged from a sample of each source."""
