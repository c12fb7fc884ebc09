"""One token file from many, by weights and a budget of tokens. In the order of the work:

names      which sources each weight names
shares     the plan: how many tokens each source gives
conversations  what is left of a source of conversations, which are never cut
mix        a mix of published sets: what it refuses, whether it is current, and publishing it
documents  the sources' documents, read from their token files
order      which documents are drawn, and where each goes
write      the token files and their index
describe   the plan in words, for the terminal, the report and Prefect

The plan needs only manifests. `documents`, `order` and `write` load Numba, so they are imported late.
"""
