"""Signals, the rules that drop records by them, and the searches for duplicates, leaks and benchmarks."""
