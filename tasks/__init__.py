"""The pipeline. Read `corpus` for a whole run, `work` for its tasks, `source` for one source, and then the stages:

detect       how each file is read (the formats are in corpusmill.readers)
tokenize     each chunk to a part: `where` and `edit`, then its ids and a row of signals for each record
filter       which records fail a rule (signals and rules are in corpusmill.curation)
compare      which of the others are duplicates, or have their text in validation (`across_sources` for several)
select       one verdict a record: kept, or the reason why not
count        the accounts, and the list of dropped records (`findings` and `examples` word them)
split        training or validation
export_text  the text as Parquet or JSON lines, from what `text_records` stored
pack         order, blocks and padding, for the writer in corpusmill.assemble
validate     whether the staged files may be published
finish       after any mixes: the summary, the report and the cards

CONTRIBUTING.md says where a new signal, format or output goes.
"""
