"""The pipeline. Read `corpus` for a whole run, then `source` for one source, then the stages in this order:

detect     how each file is read (the formats are in corpusmill.readers)
tokenize   text to ids, and a table with a row for each record
filter     which records fail a rule (signals and rules are in corpusmill.curation)
compare    which of the others are duplicates, or have their text in validation
select     one verdict a record: kept, or the reason why not
count      the accounts, and the list of dropped records (`findings` words them)
split      training or validation
pack       order, blocks and padding
write      token files, their indexes, and exports (the formats are in corpusmill.exports)
validate   whether they may be published
mix        one more token file, from the published ones

docs/architecture.md says where a new filter, format or export goes, and has a glossary.
"""
