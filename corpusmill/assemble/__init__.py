"""Making a dataset from documents that are already encoded: for a source, a mix or a merge.

splits       which documents go to validation
order        which documents a token file holds, as arrays of numbers
packing      an order -> a layout of blocks and padding
parts        a source of documents: the cached parts of a build
token_files  a source of documents: published token files
write        a source and an order -> token files, masks and indexes
reorder      how `write` copies when the order is not that of the source
finish       exports, and the validation before publishing
mixing/      an order drawn by weights
merge        the identity order over whole files
checks       what a mix or a merge refuses

`packing`, `reorder` and both sources load Numba. A merge and a mix's plan do without them.
"""
