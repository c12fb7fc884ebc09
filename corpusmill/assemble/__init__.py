"""Making a dataset from documents that are already encoded: for a source, a mix or a merge.

splits       which documents go to validation
order        which documents a token file holds, as arrays of numbers
packing      an order -> a layout of blocks and padding
parts        a source of documents: the cached parts of a build
token_files  a source of documents: published token files
write        a source and an order -> token files, masks and indexes; and their validation
reorder      how `write` copies when the order is not that of the source
merge        the identity order over whole files
mix          an order drawn by weights. `mix_plan` gives each source's tokens, and `mix_draw` its documents

`packing`, `reorder`, `mix_draw` and both sources load Numba, so they are imported late.
"""
