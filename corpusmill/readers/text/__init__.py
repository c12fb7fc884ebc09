"""Plain text, and the cutting into lines that JSON and CSV share with it."""
