"""The order of documents and their blocks, as arithmetic on lengths, and the copying that follows it."""
