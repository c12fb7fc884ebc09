"""The options of a run, each declared once. Flags, variables, config keys and build keys derive from these fields."""

import re
from dataclasses import dataclass
from enum import Flag, auto
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, cast, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic.fields import FieldInfo

from corpusmill.errors import Diagnostic, SettingsError
from corpusmill.settings import values

Export = Literal["megatron", "datatrove", "olmo", "nanogpt", "llmc", "nanotron"]
TextFormat = Literal["parquet", "jsonl"]
Pack = Literal["stream", "blocks", "best-fit"]
Format = Literal[
    "parquet", "arrow", "jsonl", "json", "csv", "tsv", "tsv-unquoted", "text", "wikiextractor", "html"
]
TrainOn = Literal["assistant", "last", "all"]
TextUnit = Literal["file", "paragraph", "line"]
Location = Annotated[str, Field(min_length=1), BeforeValidator(values.location)]
Names = Annotated[list[str], BeforeValidator(values.as_list)]
ByName = Annotated[dict[str, str], BeforeValidator(values.by_name)]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Share = Annotated[float, Field(ge=0, le=1)]
# With Path first, pydantic would take a URL in JSON for a path.
Output = Annotated[str | Path, BeforeValidator(values.folder_or_url), AfterValidator(values.path_unless_url)]
Weights = Annotated[dict[str, Annotated[float, Field(gt=0, le=1e18)]], BeforeValidator(values.mix_weights)]
Budget = Annotated[Count | None, BeforeValidator(values.token_count)]
MixName = Annotated[str, AfterValidator(values.mix_name)]


class Trait(Flag):
    """How an option is treated, beyond what its type says."""

    NONE = 0
    PATH = auto()  # Or a URL. In a config file, a relative one starts from the file's folder.
    PATH_OR_NAME = auto()  # Likewise, if there is such a file.
    TRIMMED = auto()  # Space around it is an accident, as it is around a path.
    FROM_DATA = auto()  # Spaces around it stay, since a column may be named ` text`. Line breaks do not.
    SECRET = auto()  # A URL of which only the host is ever shown or stored.
    CUMULATIVE = auto()  # It removes data, so a flag or the form adds to its value, and never replaces it.
    RECORDED = auto()  # A manifest keeps it, as it does every per-source and layout option.
    INDIRECT = auto()  # It is no part of a build key, since the files that it selects are.
    IMMATERIAL = auto()  # It changes no dataset, so it is neither in a build key nor a reason to build again.
    BY_NAME = auto()  # A table whose entries add up through all layers. An empty value removes one.
    OF_MIX = auto()  # It applies to a mix too.


class Need(NamedTuple):
    """Another option, which must differ from its default for this one to have an effect."""

    option: str
    advice: str  # Follows "has no effect".


@dataclass(frozen=True)
class Option:
    """A field's metadata."""

    placeholder: str = "N"  # For its value, in --help.
    traits: Trait = Trait.NONE
    need: Need | None = None

    @classmethod
    def of(cls, field: FieldInfo) -> Self:
        return next(each for each in field.metadata if isinstance(each, cls))


def _option(
    default: Any,
    description: str,
    placeholder: str = "N",
    traits: Trait = Trait.NONE,
    need: Need | None = None,
    **limits: Any,
) -> Any:
    field = Field(default, description=description, **limits)
    field.metadata.append(Option(placeholder, traits, need))
    return field


def add_up(key: str, tables: Any) -> dict[str, Any]:
    """The entries of an option that goes by name. One field can have several blocklists."""
    return dict((values.lists_by_name if key == "blocklist" else values.by_name)(tables))


def choices_of(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in choices_of(inner)]


def takes_several(field: FieldInfo) -> bool:
    return get_origin(field.annotation) in (list, dict)


def is_scheduler_file(dask: str) -> bool:
    """Whether a value of --dask is a path. An address has a scheme or ends with a port."""
    return dask not in ("", "local") and not re.search(r"://|:\d+$", dask)


class _Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _trim(cls, value: Any, info: ValidationInfo) -> Any:
        traits = Option.of(cls.model_fields[str(info.field_name)]).traits
        if traits & (Trait.PATH | Trait.PATH_OR_NAME | Trait.TRIMMED) and Trait.BY_NAME not in traits:
            return values.each_text(value, values.trimmed_path)
        if Trait.FROM_DATA in traits:
            return values.each_text(value, lambda name: name.strip("\r\n"))
        return value

    def _is_changed(self, key: str) -> bool:
        """By value, since settings that were stored hold every default as if it were given."""
        return bool(getattr(self, key) != type(self).model_fields[key].default)


_TOKENS = Need("tokenizer", "on text alone: pass --tokenizer")


class Locations(_Options):
    """Sources and names"""

    input: Location = _option(
        ..., "A folder of sources, one source, or a URL such as s3://bucket/corpus.", "INPUT", Trait.PATH
    )
    tokenizer: Location | None = _option(
        None,
        "A .model, a tokenizer.json, a folder or Hugging Face name that holds one, or binaryllm. "
        "A text export needs none.",
        "T",
        Trait.PATH_OR_NAME,
    )
    tiktoken: str | None = _option(
        None,
        "For a tiktoken rank file: its pre-tokenizer (gpt2, cl100k, o200k, llama3, llama4, qwen or kimi; "
        "RULE:SIZE for a vocabulary of your own), then any special tokens of its own, with commas between.",
        "RULE",
        Trait.FROM_DATA,
        _TOKENS,
    )
    output: Output = _option(
        ...,
        "The folder for the token files, or a URL such as s3://bucket/tokens. {date} is the day of the run.",
        "OUT",
        Trait.PATH,
    )
    single: bool = _option(
        False,
        "Treat the input as one source, not as a folder of sources.",
        traits=Trait.RECORDED | Trait.IMMATERIAL,
    )
    only: Names = _option([], "Build just the sources with these names.", "NAME", Trait.FROM_DATA)
    limit: Count | None = _option(
        None,
        "A trial run: read only so many records of each source. The output is partial.",
        traits=Trait.RECORDED,
    )
    loose_files: bool = _option(
        True,
        "Data files directly in the input are one more source.",
        traits=Trait.RECORDED | Trait.IMMATERIAL,
    )
    name: Annotated[str, AfterValidator(values.name_pattern)] = _option(
        "{source}", "The pattern for output names, as in NAME_train.bin.", "PATTERN", Trait.TRIMMED
    )
    train_file: Annotated[str, AfterValidator(values.file_name)] | None = _option(
        None,
        "With one source: the exact name of its training file, in place of NAME_train.bin.",
        "FILE",
        Trait.TRIMMED,
        _TOKENS,
    )


_CHAT = Need("chat", "on text: pass --chat")


class ShapeOptions(_Options):
    """Finding conversations"""

    chat: bool = _option(False, "The records are conversations. A loss mask is written too.")
    chat_field: Annotated[
        list[str], BeforeValidator(values.role_pairs), AfterValidator(values.known_roles)
    ] = _option(
        [],
        "For a schema that is not detected: the field of a role, as in user=Q, assistant=A or "
        "system=context. messages=FIELD names a list of messages, and ignore=FIELD leaves a field out.",
        "ROLE=FIELD",
        need=_CHAT,
    )


class ChatOptions(ShapeOptions):
    """Conversations"""

    chat_template: Location | None = _option(
        None,
        "A Jinja file, or the bundled chatml or plain. By default the tokenizer's own.",
        "T",
        Trait.PATH_OR_NAME,
        _CHAT,
    )
    chat_system: str | None = _option(
        None, "The system message for conversations that have none.", "TEXT", need=_CHAT
    )
    chat_arg: Annotated[dict[str, Any], BeforeValidator(values.template_variables)] = _option(
        {},
        "A variable for the template, as in enable_thinking=false. The value is JSON, or text.",
        "KEY=VALUE",
        need=_CHAT,
    )
    train_on: TrainOn = _option(
        "assistant", "What the loss mask covers: every answer, the last answer, or all tokens.", need=_CHAT
    )
    chat_check: bool = _option(
        True, "Stop if the template leaves out a message, or ends an answer with no stop token.", need=_CHAT
    )


class ReadOptions(ShapeOptions):
    """Reading"""

    text_column: Names = _option(
        [],
        "The field that holds the text, or a path such as meta.body; several are joined by "
        "line breaks. By default it is detected.",
        "FIELD",
        Trait.FROM_DATA,
    )
    text_fallback: bool = _option(False, "Where the text column is absent, detect one instead of failing.")
    records: str | None = _option(
        None,
        "In JSON, the path of the list whose elements are the records, such as data.paragraphs.",
        "PATH",
        Trait.FROM_DATA,
        min_length=1,
    )
    format: Format | None = _option(None, "The format of every file. By default its content and suffix tell.")
    separator: str | None = _option(None, "In text files, the text between documents.", "TEXT", min_length=1)
    text_unit: TextUnit | None = _option(
        None, "What makes a document in text files. By default a sample decides."
    )
    encoding: Annotated[str, AfterValidator(values.text_encoding)] | None = _option(
        None, "The encoding of text, JSON and CSV files that are not UTF-8, such as cp949.", "NAME"
    )
    include: Names = _option(
        [],
        "Read only files that match these globs, even ones left out by rule.",
        "GLOB",
        Trait.TRIMMED | Trait.INDIRECT,
    )
    exclude: Names = _option(
        [],
        "Leave out files that match these globs.",
        "GLOB",
        Trait.TRIMMED | Trait.INDIRECT | Trait.CUMULATIVE,
    )
    keep_field: Names = _option(
        [],
        "A field for the text export's metadata. By default all go there, but none from a source with edits.",
        "FIELD",
        Trait.FROM_DATA,
        Need("export", "without a text export: pass --export parquet"),
    )
    max_malformed: Share = _option(0.01, "Fail a source when more than this share is malformed.", "SHARE")
    max_record_mb: float = _option(256, "Fail a source that has a larger record.", gt=0, le=2000)
    chunk_mb: float = _option(
        32,
        "Megabytes of text in a unit of work. Never changes the output.",
        traits=Trait.IMMATERIAL,
        gt=0,
        le=1e9,
    )


_BENCHMARK = Need("decontaminate", "without a benchmark: pass --decontaminate")


class FilterOptions(_Options):
    """Filters"""

    where: str | None = _option(
        None,
        "Keep the records of which this SQL condition is true, such as: int_score >= 3.",
        "SQL",
        Trait.CUMULATIVE,
        min_length=1,
    )
    preset: Annotated[list[Location], BeforeValidator(values.as_list)] = _option(
        [],
        "A TOML file of options that the others add to, or a bundled one: web-en, pii or korean-extra.",
        "NAME",
        Trait.PATH_OR_NAME | Trait.CUMULATIVE,
    )
    edits: ByName = _option(
        {},
        "An SQL expression that gives a document's new text, as in: markers=replace(text, '</s>', '').",
        "NAME=SQL",
        Trait.BY_NAME,
    )
    scores: ByName = _option(
        {},
        "Define signals.NAME by a fastText model, as MODEL or MODEL::LABEL, or by a table, as TABLE::FIELD.",
        "NAME=PATH",
        Trait.BY_NAME | Trait.PATH,
    )
    rules: ByName = _option(
        {},
        "An SQL condition on signals and fields that a document must meet, as in: short=signals.words >= 50.",
        "NAME=SQL",
        Trait.BY_NAME,
    )
    blocklist: Annotated[dict[str, list[str]], BeforeValidator(values.lists_by_name)] = _option(
        {},
        "Drop the records whose field is listed in this file. A host covers its URLs and subdomains.",
        "FIELD=PATH",
        Trait.BY_NAME | Trait.PATH,
    )
    keep_script: Annotated[dict[str, Share], BeforeValidator(values.script_shares)] = _option(
        {},
        "Keep a document if any named script has this share of its characters, as in "
        "hangul=0.1. ascii means ASCII letters; other Unicode scripts go by name.",
        "NAME=SHARE",
    )
    min_doc_tokens: Count = _option(1, "Drop documents with fewer tokens, before BOS and EOS.", need=_TOKENS)
    max_doc_tokens: Count | None = _option(
        None, "Truncate documents to this many tokens, before BOS and EOS.", need=_TOKENS
    )
    max_repetition: Share | None = _option(
        None, "Drop documents that repeat more than this share of themselves, such as 0.3.", "SHARE"
    )
    decontaminate: Annotated[list[Location], BeforeValidator(values.as_list)] = _option(
        [],
        "Drop documents that contain an item of this benchmark. PATH::FIELD searches for one field.",
        "PATH",
        Trait.PATH | Trait.INDIRECT | Trait.CUMULATIVE,
    )
    overlap: int = _option(
        60, "Length of the character n-grams used for decontamination.", need=_BENCHMARK, ge=12, le=10_000
    )
    drop_contaminated: bool = _option(
        True, "Drop contaminated documents. Otherwise they are only counted.", need=_BENCHMARK
    )
    dedup: bool = _option(False, "Drop exact duplicates, keeping the first.")
    near_dedup: bool = _option(False, "Drop exact duplicates and near-duplicates, keeping the first.")


class SplitOptions(_Options):
    """Validation"""

    val_fraction: float = _option(0.002, "The share of documents kept for validation.", "SHARE", ge=0, lt=1)
    split: Literal["hash", "random", "given"] = _option(
        "hash",
        "hash: a document's text decides its split. random: one draw a document, in order. "
        "given: a source's own validation split, or hash if it has none.",
    )


class SourceOptions(SplitOptions, FilterOptions, ChatOptions, ReadOptions):
    """The options that may differ from source to source."""


class SourceTable(SourceOptions):
    """Overrides for one source. Only the keys that were given count, so only those are stored."""

    path: Location | None = _option(None, "Where this source is, if not in the input.", traits=Trait.PATH)
    skip: bool = _option(False, "Leave this source out.")
    license: str = _option("", "This source's licence, for the data card.")
    url: str = _option("", "Where this source came from, for the data card.")

    @model_serializer(mode="wrap")
    def _given_only(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}


class CompareOptions(_Options):
    """Deduplication"""

    similarity: float = _option(
        0.8,
        "The Jaccard similarity from which documents are near-duplicates.",
        "S",
        Trait.RECORDED,
        Need("near_dedup", "on exact duplicates: pass --near-dedup"),
        ge=0.5,
        le=1,
    )
    dedup_scope: Literal["source", "corpus"] = _option(
        "source",
        "Look for duplicates within each source, or among all sources.",
        need=Need("dedup", "unless duplicates are dropped: pass --dedup"),
    )
    prefer: Names = _option(
        [],
        "The sources whose document is kept among duplicates, best first. The others follow, by name.",
        "NAME",
        Trait.FROM_DATA,
        Need("dedup_scope", "within a source: pass --dedup-scope corpus"),
    )


class Packing(NamedTuple):
    """How one token file is packed. A stream has no `seq_len`."""

    pack: Pack
    seq_len: int | None


class LayoutOptions(_Options):
    """Layout of the token files"""

    eos: bool = _option(True, "Put the end-of-sequence id after every document.", need=_TOKENS)
    bos: bool = _option(False, "Put the beginning-of-sequence id before every document.", need=_TOKENS)
    eos_token: str | None = _option(
        None, "The token to use as EOS, in place of the tokenizer's.", "TOKEN", need=_TOKENS
    )
    bos_token: str | None = _option(
        None,
        "The token to use as BOS, in place of the tokenizer's.",
        "TOKEN",
        need=Need("bos", "unless BOS is written: pass --bos"),
    )
    seed: int = _option(42, "The seed of the split and the shuffle.", traits=Trait.OF_MIX, ge=0, lt=2**63)
    shuffle: bool = _option(False, "Shuffle the documents of each token file.", need=_TOKENS)
    pack: Pack | None = _option(
        None,
        "stream: end to end. blocks: the same, with the last block padded. best-fit: no document "
        "that fits a block is cut. By default, stream for text and best-fit for conversations.",
        traits=Trait.OF_MIX,
        need=_TOKENS,
    )
    seq_len: int | None = _option(
        None, "Tokens in a block, for blocks and best-fit.", traits=Trait.OF_MIX, need=_TOKENS, ge=2, le=2**24
    )
    export: Annotated[list[Literal[Export, TextFormat]], BeforeValidator(values.as_list)] = _option(
        [],
        "Also write the files that these trainers read, or the text as parquet or jsonl.",
        traits=Trait.OF_MIX,
    )

    @property
    def _token_exports(self) -> list[Export]:
        return [cast(Export, name) for name in self.export if name in get_args(Export)]

    @property
    def _text_format(self) -> str | None:
        return next((name for name in self.export if name in get_args(TextFormat)), None)

    def _packing(self, *, conversations: bool) -> Packing:
        """A conversation stays whole in a training row, unless the user names another packing."""
        if self.pack:
            return Packing(self.pack, self.seq_len)
        if not conversations:
            return Packing("stream", None)
        if not self.seq_len:
            raise SettingsError(
                "Conversations need the length of a training row, so that none is cut in two: pass --seq-len, "
                "such as 4096. If your trainer reads one conversation at a time, pass --pack stream."
            )
        return Packing("best-fit", self.seq_len)


_WEIGHTS = Need("mix", "without weights: pass --mix NAME=WEIGHT")


class MixOptions(_Options):
    """Mixing sources into one token file"""

    mix: Weights = _option(
        {},
        "A source's share of the mix's tokens, on any scale, as in wiki=10. "
        "A pattern such as web_* shares its weight among its sources, by their tokens.",
        "NAME=WEIGHT",
        need=_TOKENS,
    )
    mix_tokens: Budget = _option(
        None,
        "The mix's token budget, such as 500M or 10B. By default, the most that repeats nothing.",
        need=_WEIGHTS,
    )
    max_epochs: float = _option(4, "How often the mix may use a source.", need=_WEIGHTS, gt=0, le=1e6)
    mix_name: MixName = _option("mix", "NAME in OUT/mixes/NAME_train.bin.", "NAME", Trait.TRIMMED, _WEIGHTS)
    mix_after: MixName | None = _option(
        None, "Start each source where this earlier mix stopped.", "NAME", Trait.TRIMMED, _WEIGHTS
    )

    @field_validator("mix", mode="before")
    @classmethod
    def _only_sources(cls, table: Any) -> Any:
        for name in table if isinstance(table, dict) else ():
            if name != "mix" and str(name).replace("-", "_") in MixOptions.model_fields:
                raise ValueError(f"{name} is an option, not a source; move it above the first [table]")
        return table


class MixTable(_Options):
    """One of several mixes."""

    weights: Weights = _option(..., "As --mix.", min_length=1)
    tokens: Budget = _option(None, "As --mix-tokens.")
    after: MixName | None = _option(None, "As --mix-after.")
    max_epochs: float | None = _option(None, "As --max-epochs, which is its default.", gt=0, le=1e6)


class RunOptions(_Options):
    """Running"""

    workers: int | None = _option(
        None, "Threads that encode. By default, the usable cores.", traits=Trait.OF_MIX, ge=1, le=65_536
    )
    dask: Annotated[str | None, BeforeValidator(values.location)] = _option(
        None,
        "Encode on a Dask cluster: its scheduler's address or scheduler file, or 'local'.",
        "ADDRESS",
        Trait.PATH,
    )
    cache_dir: Annotated[Path | None, BeforeValidator(values.local_folder)] = _option(
        None,
        "The cache of encoded parts. By default OUTPUT/.corpusmill; an output at a URL needs it.",
        "DIR",
        Trait.PATH | Trait.OF_MIX,
    )
    keep_parts: bool = _option(True, "Keep encoded parts after publishing, for the next run.")
    force: bool = _option(False, "Ignore every cache and build anew.", traits=Trait.OF_MIX)
    retries: int = _option(3, "How often a source is retried after an I/O fault.", ge=0, le=10)
    notify_url: str | None = _option(
        None,
        "Post the summary as JSON to this URL after every run.",
        "URL",
        Trait.TRIMMED | Trait.SECRET,
        pattern=r"^https?://(\[[0-9A-Fa-f:]+\]|[^\s\[\]/])[^\s\[\]/]*(/\S*)?$",
    )


class Settings(RunOptions, MixOptions, LayoutOptions, CompareOptions, SourceOptions, Locations):
    """Everything that a run needs to know."""

    sources: dict[str, SourceTable] = _option(
        {}, "Reading, chat, filter and split options, a path or skip, for single sources by name."
    )
    mixes: dict[MixName, MixTable] = _option({}, "Mixes by name, which are made in this order.", need=_TOKENS)

    @property
    def _each_mix(self) -> list[Self]:
        """The settings of each mix, with its table in the place of the mix options."""
        tables = [
            {"mix_name": name, "mix": its.weights, "mix_tokens": its.tokens, "mix_after": its.after}
            | {"max_epochs": its.max_epochs or self.max_epochs}
            for name, its in self.mixes.items()
        ]
        return [self] * bool(self.mix) + [self.model_copy(update=table) for table in tables]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        resolved = {name: self._options_for(name) for name in (None, *self.sources)}
        if self.tokenizer is None and (self._token_exports or not self._text_format):
            raise ValueError(
                "--tokenizer is missing. Give it on the command line, or as tokenizer in a --config file"
            )
        if len(set(self.export) - set(self._token_exports)) > 1:
            raise ValueError("--export parquet and --export jsonl would hold the text twice: choose one")
        is_stream = self.pack == "stream" if self.pack else not any(its.chat for its in resolved.values())
        if self.pack and not is_stream and self.seq_len is None:
            raise ValueError(f"--pack {self.pack} needs a block length: pass --seq-len")
        if is_stream and self.seq_len is not None:
            raise ValueError(self._no_effect("seq_len", "on a stream: pass --pack blocks or --pack best-fit"))
        self._refuse_unmet_needs(resolved)
        self._refuse_disordered_mixes()
        for name, options in resolved.items():
            if options.max_doc_tokens is not None and options.max_doc_tokens < options.min_doc_tokens:
                where = "" if name is None else f" for source {name!r}"
                raise ValueError(f"--max-doc-tokens is below --min-doc-tokens{where}: change one of them")
        return self

    def _refuse_disordered_mixes(self) -> None:
        names = [mix.mix_name for mix in self._each_mix]
        for at, (name, after) in enumerate((mix.mix_name, mix.mix_after) for mix in self._each_mix):
            if name in names[:at]:
                raise ValueError(f"[mixes.{name}] has the name of the [mix]: rename one of them")
            if after == name:
                raise ValueError(
                    f"--mix-after {name} would replace the mix that it follows: pass another --mix-name"
                )
            if after in names[at:]:
                raise ValueError(
                    f"the mix {name} follows {after}, which is made later: move [mixes.{after}] above it"
                )

    def _refuse_unmet_needs(self, resolved: dict[str | None, SourceOptions]) -> None:
        """An option of the run must have an effect on some source, and one in a table on that source."""
        for key, field in Settings.model_fields.items():
            if not (need := Option.of(field).need) or (key == "max_epochs" and self.mixes):
                continue
            holders = resolved.values() if need.option in SourceOptions.model_fields else [self]
            if self._is_changed(key) and not any(its._is_changed(need.option) for its in holders):
                raise ValueError(self._no_effect(key, need.advice))
            for name, table in self.sources.items() if key in SourceOptions.model_fields else ():
                holder = resolved[name] if need.option in SourceOptions.model_fields else self
                if table._is_changed(key) and not holder._is_changed(need.option):
                    raise ValueError(self._no_effect(key, need.advice, name))

    @classmethod
    def _no_effect(cls, key: str, advice: str, source: str | None = None) -> Diagnostic:
        option = f"no_{key}" if cls.model_fields[key].default is True else key
        return Diagnostic("no_effect", "{option} has no effect {}", advice, source=source, option=option)

    def _options_for(self, source: str | None) -> SourceOptions:
        """The run's reading, filter and split options, with one source's table laid over them."""
        table = self.sources.get(source or "", SourceTable())
        given = table.model_fields_set
        found = {key: getattr(table if key in given else self, key) for key in SourceOptions.model_fields}
        if "dedup" in given and "near_dedup" not in given and not table.dedup:
            found["near_dedup"] = False  # `dedup = false` switches all deduplication off.
        if found["near_dedup"] or (self.near_dedup and "dedup" not in given):
            found["dedup"] = True
        found["preset"] = list(dict.fromkeys(self.preset + table.preset))
        layers = [*map(self._read_preset, found["preset"]), vars(self), vars(table)]
        for key in BY_NAME:
            entries = add_up(key, [layer.get(key, {}) for layer in layers])
            if key == "blocklist":
                entries = {name: list(dict.fromkeys(filter(None, paths))) for name, paths in entries.items()}
            found[key] = {name: its for name, its in entries.items() if its}
        return SourceOptions(**found)

    def _read_preset(self, preset: str) -> dict[str, Any]:
        from corpusmill.settings.files import read_preset  # Which reads keys by this module's fields.

        # `load_settings` has laid the other options of the run's presets under the given ones.
        return read_preset(preset, allowed=self.model_fields_set if preset in self.preset else ())


FIELDS = Settings.model_fields | SourceTable.model_fields


def options_with(traits: Trait, among: type[BaseModel] | None = None) -> list[str]:
    """The names of the options that have any of these traits, in the order of their declaration."""
    fields = among.model_fields if among else FIELDS
    return [name for name, field in fields.items() if Option.of(field).traits & traits]


BY_NAME = options_with(Trait.BY_NAME)
LAYOUT_OF_MIX = options_with(Trait.OF_MIX, LayoutOptions)
