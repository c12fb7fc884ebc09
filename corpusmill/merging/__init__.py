"""Joining whole token files into one."""
