"""The built-in signals that a rule can name. docs/reference/rules.md defines each."""

COUNTS = ("words", "sentences", "lines", "stop_words")
STATISTICS = (
    *COUNTS,
    "mean_word_length",
    "letter_words",
    "hash_marks",
    "ellipses",
    "line_breaks",
    "bullet_lines",
    "ellipsis_lines",
    "punctuated_lines",
    "short_lines",
    "repeated_lines",
    "repeated_line_characters",
    "repeated_paragraphs",
    "repeated_paragraph_characters",
    *(f"top_{n}gram" for n in range(2, 5)),
    *(f"repeated_{n}grams" for n in range(5, 11)),
)
# The part's column for each signal that other options use too.
SHARED_COLUMNS = {"tokens": "length", "bytes": "bytes", "repetition": "repetition"}
BUILT_IN = (*SHARED_COLUMNS, "file", "masked_answers", *STATISTICS)


def column_of(signal: str) -> str:
    return SHARED_COLUMNS.get(signal, f"signals.{signal}")
