"""From a source's files to record batches.

`plan.plan_reading` probes each file and splits the source into spans. A span gives chunks, and a chunk gives batches:
each record's text, place and status, and the fields that were asked for as Arrow columns.

All that is particular to a format is in its `reader.Reader`, and `formats.READERS` lists them.
"""
