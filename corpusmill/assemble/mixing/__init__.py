"""One token file from many, by weights and a budget of tokens. In the order of the work:

plan      which sources each weight names, and how many tokens each gives
mix       a mix of published datasets: what it refuses, whether it is current, and publishing it
draw      which documents are drawn, and in which order
stage     writing and validating its files
describe  the plan in words, for the terminal, the report and Prefect

`draw` and `stage` load Numba, so they are imported late.
"""
