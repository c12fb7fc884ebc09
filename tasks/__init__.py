"""The pipeline. Read `corpus` for a whole run, then `source` for one source, then the stages in this order:

detect     how each file is read (the formats are in corpusmill.readers)
tokenize   text to ids, and a row that describes each record
filter     which records fail by themselves (the filters are in corpusmill.curation)
compare    which of the others are copies
select     one verdict a record: kept, or the reason why not
split      training or validation
pack       order, blocks and padding
write      token files, their indexes, and exports (the formats are in corpusmill.exports)
validate   whether they may be published
mix        one more token file, from the published ones

docs/architecture.md says where a new filter, format or export goes, and has a glossary.
"""
