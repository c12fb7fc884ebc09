"""The work for one source, a module a stage: detect, tokenize, pack, split, write, validate.

`source` strings the stages together, and `run` does that for every source.
"""
