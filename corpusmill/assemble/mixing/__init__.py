"""A mix in words."""
