"""The pipeline. Read `corpus` for a whole run, then `source` for one source, then the stages in this order:

detect     how each file is read
tokenize   text to ids, and a row that describes each record
select     one verdict a record: kept, or the reason why not
compare    which documents are copies
split      training or validation
pack       order, blocks and padding
write      token files and their companions
validate   whether they may be published
mix        one more token file, from the published ones

docs/architecture.md says where a new filter, format or export goes, and has a glossary.
"""
