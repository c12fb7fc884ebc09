"""The manifest: what a dataset holds, and what it was made from. See docs/reference/formats.md."""

import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

import xxhash
from pydantic import (
    BaseModel,
    ConfigDict,
    SerializerFunctionWrapHandler,
    WrapValidator,
    computed_field,
    model_serializer,
    model_validator,
)

from corpusmill.errors import Diagnostic, OutputError
from corpusmill.settings.model import Pack, TextUnit
from corpusmill.store.mixes import MixRecord

# A dataset has the oldest version that can hold it: 2 if it has a mask, and 3 if it is text alone.
FORMAT_VERSION = 3
TEXT_FOLDER, TEXT_SPLITS = "text", {"train": "train", "val": "validation"}
SUFFIX = ".manifest.json"
Array = Literal["ids", "mask"]  # The arrays that have a value for every token.
MERGED = "merged_from"  # The key in a manifest's settings that marks a merge.
# Stored as a string. Pydantic would make a plain one of a diagnostic at once.
Message = Annotated[
    str, WrapValidator(lambda text, check: text if isinstance(text, Diagnostic) else check(text))
]


class DamagedManifest(OutputError):
    pass


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class SpecialIds(NamedTuple):
    """The ids that are written before a document, after it, and as padding. None where none is written."""

    bos: int | None
    eos: int | None
    pad: int | None

    @property
    def per_document(self) -> int:
        return (self.bos is not None) + (self.eos is not None)


class SplitRule(NamedTuple):
    """How a source's documents are divided between training and validation."""

    method: str  # As --split. It is "given" only if the source has validation files.
    fraction: float
    seed: int

    def leaks_into(self, other: "SplitRule") -> bool:
        """Whether a text that this rule holds out can be in training under the other one."""
        # The random split reproduces tokenize_extra.py, which ignores the text.
        if "random" in (self.method, other.method):
            return False
        if self.method == "given":
            return True
        is_covered = other.method == "hash" and other.seed == self.seed and other.fraction >= self.fraction
        return bool(self.fraction) and not is_covered


class FileRecord(Record):
    size: int
    blocks: list[tuple[int, str]]  # (bytes, XXH3-64) of each range in turn. The name is the stored key.

    def ranges(self) -> Iterator[tuple[int, int, str]]:
        """Each range's first byte, size and checksum."""
        start = 0
        for size, digest in self.blocks:
            yield start, size, digest
            start += size


class TokenizerRecord(Record):
    name: str
    fingerprint: str
    vocab_size: int
    versions: dict[str, str] = {}


class SplitRecord(Record):
    """One token file. Its companions' names follow from its own."""

    file: str
    tokens: int  # With BOS, EOS and padding.
    documents: int
    segments: int
    padding: int = 0
    documents_cut: int = 0  # Documents that lie in more than one block.
    text_bytes: int | None = None  # Of its documents as UTF-8. None unless that is known for all of them.
    trained_tokens: int | None = None  # The ones in its mask. None if it has no mask.

    @property
    def stem(self) -> str:
        return Path(self.file).stem

    @property
    def offsets_file(self) -> str:
        return f"{self.stem}.offsets"

    @property
    def index_file(self) -> str:
        return f"{self.stem}.index.parquet"

    @property
    def mask_file(self) -> str:
        """Masked files only: a byte for each token, 1 where it is to be predicted."""
        return f"{self.stem}.mask"

    @property
    def fill_file(self) -> str:
        """Packed files only: a u32 for each block, the number of tokens before its padding."""
        return f"{self.stem}.fill"


class InputRecord(Record):
    path: str
    size: int
    version: str
    format: str


class Accounts(Record):
    """Where every record went: `records == documents + sum(dropped.values())`."""

    records: int = 0
    documents: int = 0
    dropped: dict[str, int] = {}
    repaired: int = 0  # Records in which invalid bytes were replaced.
    truncated: int = 0  # Documents shortened by max_doc_tokens.
    truncated_tokens: int = 0
    dropped_tokens: dict[str, int] = {}  # By reason.
    # By reason, the records that fail no other condition, and their tokens.
    dropped_alone: dict[str, int] = {}
    dropped_alone_tokens: dict[str, int] = {}
    edited: dict[str, int] = {}  # By edit, the records that it changed,
    edited_bytes: dict[str, int] = {}  # and the bytes by which they grew. Most edits give a negative number.
    unscored: dict[str, int] = {}  # By table of scores, the records that it does not list.
    copies_of: dict[str, int] = {}  # The dropped duplicates, by the source of the document that stayed.
    in_validation_of: dict[str, int] = {}  # The drops as in_validation, by that validation's source.
    # The next three describe the kept documents whole: before truncation, BOS and EOS.
    text_bytes: int = 0
    text_tokens: int = 0
    unknown_tokens: int = 0
    typed_specials: int = 0  # Special tokens that were typed inside messages, and stay text.


class Example(Record):
    """A document that a rule drops or nearly drops, with what it matched; or one before and after an edit."""

    reason: str  # Or "edit NAME".
    place: str
    text: str
    match_place: str | None = None
    match_text: str | None = None
    measure: float | None = None  # Its similarity.
    values: dict[str, float] = {}  # The numbers that the rule has a threshold on.
    is_kept: bool = False
    marked: tuple[int, int] = (0, 0)  # The characters of `text` that matter,
    match_marked: tuple[int, int] = (0, 0)  # and those of `match_text`.


class Scale(Record):
    """A number that a rule has thresholds on, and the range of its histogram. The outer bins have no bound."""

    reason: str
    column: str
    thresholds: list[float]
    low: float = 0
    high: float = 1


class BenchmarkField(Record):
    """What was found of one field of one benchmark."""

    benchmark: str
    field: str
    items: int  # Of the benchmark.
    unsearched_items: int  # Those with no string, in any field, that could be found.
    found: str  # A hexadecimal number with a bit set for each item whose field some document holds.
    # The documents whose first match is in this field, and their tokens.
    documents: int
    tokens: int


class Findings(Record):
    """What the report shows beyond the counts."""

    text_fields: list[str] = []
    text_unit: TextUnit | None = (
        None  # What made a document in its text files, if that had to be said or guessed.
    )
    notes: list[str] = []
    warnings: list[Message] = []
    left_out: list[tuple[str, str]] = []  # (path, why)
    from_listing: list[str] = []  # The notes and warnings that can change while the tokens stay.
    places: dict[str, list[str]] = {}  # By reason for a drop, and "repaired": the first few places.
    lengths: list[int] = []  # Entry k counts the documents of 2**k to 2**(k + 1) - 1 tokens.
    unknown_characters: list[tuple[str, int]] = []  # The commonest, in all records read.
    conditions: dict[str, str] = {}  # By reason, what a document must meet.
    histograms: dict[str, list[int]] = {}  # The documents in each twentieth of a scale's range.
    scales: dict[str, Scale] = {}  # Of those, by the same names.
    examples: list[Example] = []
    benchmarks: list[BenchmarkField] = []
    conversation: list[str] = []  # The first that is kept, cut so that every second stretch is trained on.

    @computed_field  # type: ignore[prop-decorator]
    @property
    def warning_codes(self) -> list[str]:
        return [Diagnostic.of(warning).code for warning in self.warnings]

    @model_validator(mode="before")
    @classmethod
    def _restore(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Earlier releases stored no codes or scales, and the text unit only within a note."""
        found = dict(stored)
        if codes := found.pop("warning_codes", None):
            found["warnings"] = list(map(Diagnostic, codes, found["warnings"]))
        shares = found.get("histograms", ())
        found.setdefault("scales", {name: Scale(reason=name, column=name, thresholds=[]) for name in shares})
        for unit in get_args(TextUnit):
            if any(f"Text files give a document for each {unit}" in note for note in found.get("notes", ())):
                found.setdefault("text_unit", unit)
        return found


class Manifest(Record):
    format_version: int = 1
    name: str
    source: str
    location: str = ""  # Where the source lay, without credentials.
    input: str = ""  # The run's input, likewise.
    license: str = ""  # These two are as its table gives them.
    url: str = ""
    key: str = ""  # Of the settings, the tokenizer, and the names, sizes and times of the input files.
    stamp: str = ""  # Of those files' inodes or addresses. If it differs, their text is read and compared.
    text_digest: str = ""  # Of every record's text and place.
    copies_digest: str = ""  # Of which records were dropped for the sake of other documents, and of which.
    stale: str | None = None  # Why it no longer stands for its source, if so.
    partial: bool = False  # It was made with --limit, or from a dataset that was.
    dtype: Literal["uint16", "uint32"]
    tokenizer: TokenizerRecord | None  # None when merged from bare files alone.
    bos_id: int | None = None  # The ids that were written, or None.
    eos_id: int | None = None
    pad_id: int | None = None
    delimiters: str = ""  # Says in words what stands before and after each document.
    pack: Pack = "stream"
    seq_len: int | None = None
    split: str | None = None  # How a source was split. It is "given" only if it had validation files.
    settings: dict[str, Any] = {}
    inputs: list[InputRecord] = []
    chunks: int = 0
    counts: Accounts = Accounts()
    findings: Findings = Findings()
    sides: dict[
        str, SplitRecord
    ]  # "train", and "val" unless the fraction was 0. A merge has one, and text none.
    exports: list[str] = []
    exported_text: dict[str, int] = {}  # By split, the documents in the text export.
    mix: MixRecord | None = None  # Its plan, if the dataset is a mix.
    files: dict[str, FileRecord]  # Every file of the dataset but the manifest, by path from its folder.

    @model_serializer(mode="wrap", when_used="json")
    def _with_checksum(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        content: dict[str, Any] = dump(self)
        return content | {"checksum": _checksum(content)}

    @property
    def specials(self) -> SpecialIds:
        return SpecialIds(self.bos_id, self.eos_id, self.pad_id)

    @property
    def is_derived(self) -> bool:
        """Whether it was mixed or merged from other datasets."""
        return bool(self.mix) or MERGED in self.settings

    @property
    def split_rule(self) -> SplitRule | None:
        """None for a mix, a merge or text alone."""
        if "split" not in (settings := self.settings) or not self.sides:
            return None
        return SplitRule(self.split or settings["split"], settings["val_fraction"], settings["seed"])

    @property
    def has_mask(self) -> bool:
        return self.format_version == 2

    @property
    def trained_tokens(self) -> int | None:
        return sum(split.trained_tokens or 0 for split in self.sides.values()) if self.has_mask else None

    def arrays(self, split: SplitRecord) -> dict[Array, tuple[str, str]]:
        """The file and the dtype of each array that has a value for every token of a split."""
        mask: dict[Array, tuple[str, str]] = {"mask": (split.mask_file, "uint8")} if self.has_mask else {}
        return {"ids": (split.file, self.dtype), **mask}

    def with_mask(self) -> "Manifest":
        """For a dataset that holds conversations. Their delimiters are a template's, so no BOS or EOS is promised."""
        return self.model_copy(update={"format_version": 2, "bos_id": None, "eos_id": None})

    def as_text(self) -> "Manifest":
        """For a dataset that has no token files, and so counts no tokens."""
        counts = {name: its for name, its in self.counts if "token" not in name and name != "truncated"}
        findings = self.findings.model_copy(update={"lengths": [], "unknown_characters": []})
        kept = {"format_version": 3, "counts": Accounts(**counts), "findings": findings}
        of_tokens = {"tokenizer", "bos_id", "eos_id", "pad_id", "seq_len"}
        return self.model_copy(update=kept | dict.fromkeys(of_tokens) | {"delimiters": "", "pack": "stream"})


def manifest_path(folder: Path, name: str) -> Path:
    return folder / f"{name}{SUFFIX}"


def manifest_paths(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob(f"*{SUFFIX}") if not path.name.startswith("."))


def read_manifest(path: Path) -> Manifest:
    return parse_manifest(path.read_bytes(), path)


def parse_manifest(stored: bytes, path: Path | str) -> Manifest:
    try:
        manifest = _parse(stored)
    except _NewerFormat as newer:
        raise OutputError(
            f"{path}: format version {newer} is newer than this release. Upgrade corpusmill."
        ) from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedManifest(f"{path}: the manifest is damaged. Build the source again.") from error
    if not all(map(lies_within, manifest.files)):
        raise OutputError(f"{path}: the manifest lists a file outside its folder. Build the source again.")
    return manifest


def lies_within(file: str) -> bool:
    """Listed files are deleted when they are replaced, so none may lie outside the folder."""
    return not Path(file).is_absolute() and ".." not in Path(file).parts


class _NewerFormat(Exception):
    pass


@lru_cache(4)  # A run reads each manifest several times, and one can list a million files.
def _parse(text: bytes) -> Manifest:
    content = json.loads(text)
    if content["format_version"] > FORMAT_VERSION:
        raise _NewerFormat(content["format_version"])
    if (stored := content.pop("checksum", None)) is None:
        # The first release wrote neither a checksum nor a stamp, so only its keys can be checked.
        manifest = Manifest.model_validate(content, extra="forbid")
        is_whole = "stamp" not in content and all(
            split.file in manifest.files for split in manifest.sides.values()
        )
    else:
        manifest, is_whole = Manifest.model_validate(content), stored == _checksum(content)
    if (
        not is_whole
        or bool(manifest.sides) == (manifest.format_version == 3)
        or manifest.sides.keys() - {"train", "val"}
    ):
        raise ValueError("it is not as it was written")
    return manifest


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def find_manifest(token_file: Path) -> tuple[Manifest, SplitRecord] | None:
    """The manifest beside a token file that lists it, and the file's entry. None for a bare file."""
    folder, stem = token_file.parent, token_file.stem
    likely = {manifest_path(folder, name) for name in (stem, stem.rpartition("_")[0])}
    for path in sorted(manifest_paths(folder), key=lambda path: path not in likely):
        try:
            manifest = read_manifest(path)
        except OutputError:
            if path in likely:
                raise
            continue  # Another source's damage must not block this one.
        for split in manifest.sides.values():
            if split.file == token_file.name:
                return manifest, split
    return None
