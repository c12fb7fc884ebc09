"""All that surrounds the pipeline in a run: its jobs, its locks, what is already built, and its summary."""
