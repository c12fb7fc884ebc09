"""JSON lines, JSON arrays, and lists of records within a JSON document."""
