"""The options of a run. Flags, variables and config keys all derive from these fields."""

import codecs
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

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

from corpusmill.errors import SettingsError
from corpusmill.settings.mix import mix_name, token_count, weights
from corpusmill.settings.strays import trimmed_names, trimmed_places

Export = Literal["megatron", "datatrove", "olmo", "nanogpt", "llmc", "nanotron"]
Pack = Literal["stream", "blocks", "best-fit"]
Format = Literal["parquet", "arrow", "jsonl", "json", "csv", "tsv", "tsv-unquoted", "text", "wikiextractor"]
TrainOn = Literal["assistant", "last", "all"]
TextUnit = Literal["file", "paragraph", "line"]
_URL = re.compile(r"[A-Za-z][\w+.-]*://")


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_location(value: Any) -> Any:
    for method in ("save_to_disk", "save_pretrained"):  # Those of datasets and of transformers.
        if hasattr(value, method):
            raise ValueError(
                f"a {type(value).__name__} cannot be read from memory: call its {method}(folder), "
                "and give that folder"
            )
    return _as_text(value)


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _json_or_text(text: str) -> Any:
    """Python's True, False and None count too: as text, all three would be true to a template."""
    with suppress(ValueError):
        return json.loads(
            {"True": "true", "False": "false", "None": "null"}.get(text, text), parse_constant=str
        )
    return text


def is_scheduler_file(dask: str) -> bool:
    """Whether a value of --dask is a path. An address has a scheme or ends with a port."""
    return dask not in ("", "local") and not re.search(r"://|:\d+$", dask)


Location = Annotated[str, Field(min_length=1), BeforeValidator(_as_location)]
Names = Annotated[list[str], BeforeValidator(as_list)]
TokenCount = Annotated[int, Field(ge=1, lt=2**63)]
Share = Annotated[float, Field(ge=0, le=1)]


class _Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    _trim_places = field_validator(
        *("input", "tokenizer", "output", "path", "decontaminate", "cache_dir", "dask", "notify_url"),
        *("name", "train_file", "mix_name", "mix_after", "include", "exclude"),
        mode="before",
        check_fields=False,
    )(trimmed_places)
    _trim_names = field_validator(
        "only", "prefer", "text_column", "records", "tiktoken", mode="before", check_fields=False
    )(trimmed_names)

    def _is_changed(self, key: str) -> bool:
        """By value, since settings that were stored hold every default as if it were given."""
        return bool(getattr(self, key) != type(self).model_fields[key].default)


class Locations(_Options):
    """What to build"""

    input: Location = Field(
        description="A folder of sources, one source, or a URL such as s3://bucket/corpus."
    )
    tokenizer: Location = Field(
        description="A .model, a tokenizer.json, a folder or Hugging Face name that holds one, or binaryllm."
    )
    tiktoken: str | None = Field(
        None,
        description="For a tiktoken rank file: its splitting rule (gpt2, cl100k, o200k, llama3, llama4 or qwen; "
        "RULE:SIZE for a vocabulary of your own), then any special tokens of its own, with commas between.",
    )
    # With Path first, pydantic would take a URL in JSON for a path.
    output: str | Path = Field(
        description="The folder for the token files, or a URL such as s3://bucket/tokens. "
        "{date} stands for the day of the run."
    )
    single: bool = Field(False, description="Treat the input as one source, not as a folder of sources.")
    only: Names = Field([], description="Build just the sources with these names.")
    limit: int | None = Field(
        None,
        ge=1,
        lt=2**63,
        description="A trial run: read only so many records of each source. The output is partial.",
    )
    loose_files: bool = Field(True, description="Data files directly in the input are one more source.")
    name: str = Field("{source}", description="The pattern for output names, as in NAME_train.bin.")
    train_file: str | None = Field(
        None, description="With one source: the exact name of its training file, in place of NAME_train.bin."
    )

    @field_validator("output", "cache_dir", mode="before", check_fields=False)
    @classmethod
    def _folder_or_url(cls, place: Any, field: ValidationInfo) -> Any:
        """Only the output can be a URL."""
        if isinstance(place, str):
            place = place.removeprefix("file://")
            if field.field_name == "output" and _URL.match(place):
                return place
        # A Path has already made s3://bucket into s3:/bucket, whose parent is s3:.
        if re.match(r"\s*[A-Za-z][\w+.:-]+:(/|$)", str(place)):
            url = ", or a URL such as s3://bucket/tokens as a plain string" * (field.field_name == "output")
            raise ValueError(f"give a local folder{url}")
        return place

    @field_validator("output")
    @classmethod
    def _folder_as_path(cls, output: Path | str) -> Path | str:
        return output if _URL.match(str(output)) else Path(output)

    @field_validator("name")
    @classmethod
    def _plain_pattern(cls, name: str) -> str:
        if not name or name.startswith(".") or re.search(r"[{}/\\]", name.replace("{source}", "")):
            raise ValueError("use a file name without folders, in which {source} is the only placeholder")
        return name

    @field_validator("train_file")
    @classmethod
    def _plain_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[^./\\][^/\\]*", name):
            raise ValueError("use a file name without folders, such as wiki_train.bin")
        return name


class ShapeOptions(_Options):
    """Finding conversations"""

    chat: bool = Field(False, description="The records are conversations. A loss mask is written too.")
    chat_field: Names = Field(
        [],
        description="For a shape that is not found: the field of a role, as in user=Q, assistant=A or "
        "system=context. messages=FIELD names a list of messages, and ignore=FIELD leaves a field out.",
    )

    @field_validator("chat_field", mode="before")
    @classmethod
    def _table_of_roles(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        listed = {role: its if isinstance(its, list) else [its] for role, its in value.items()}
        return [f"{role}={field}" for role, fields in listed.items() for field in fields]

    @field_validator("chat_field")
    @classmethod
    def _known_roles(cls, pairs: list[str]) -> list[str]:
        if not all(re.match(r"(system|user|assistant|messages|ignore)=.", pair) for pair in pairs):
            raise ValueError("write ROLE=FIELD, where ROLE is system, user, assistant, messages or ignore")
        roles = [pair.partition("=")[0] for pair in pairs if not pair.startswith(("system=", "ignore="))]
        if roles not in ([], ["messages"]) and set(roles) != {"user", "assistant"}:
            raise ValueError("name the fields of both user and assistant, or one field of messages")
        return pairs


class ChatOptions(ShapeOptions):
    """Conversations"""

    chat_template: Location | None = Field(
        None, description="A Jinja file, or the bundled chatml or plain. By default the tokenizer's own."
    )
    chat_system: str | None = Field(None, description="The system message for conversations that have none.")
    chat_arg: dict[str, Any] = Field(
        {},
        description="A variable for the template, as in enable_thinking=false. The value is JSON, or text.",
    )
    train_on: TrainOn = Field(
        "assistant", description="What the mask covers: every answer, the last answer, or all tokens."
    )
    chat_check: bool = Field(
        True, description="Stop if the template leaves out a message, or ends an answer with no stop token."
    )

    @field_validator("chat_arg", mode="before")
    @classmethod
    def _variables(cls, value: Any) -> Any:
        if isinstance(value := as_list(value), list | tuple):
            if not all(isinstance(pair, str) and "=" in pair for pair in value):
                raise ValueError("write KEY=VALUE, such as enable_thinking=false")
            value = {key.strip(): _json_or_text(text) for key, text in (pair.split("=", 1) for pair in value)}
        if isinstance(value, dict) and (taken := {"messages", "add_generation_prompt"} & value.keys()):
            raise ValueError(f"{min(taken)} is set by the run; leave it out")
        return json.loads(json.dumps(value, default=str))  # A date in TOML becomes text.


class ReadOptions(ShapeOptions):
    """Reading"""

    text_column: Names = Field(
        [],
        description="The field that holds the text, or a path such as meta.body; several are joined by "
        "line breaks. By default it is found.",
    )
    text_fallback: bool = Field(
        False, description="Where the text column is absent, find one instead of failing."
    )
    records: str | None = Field(
        None,
        min_length=1,
        description="In JSON, the path of the list whose elements are the records, such as data.paragraphs.",
    )
    format: Format | None = Field(
        None, description="The format of every file. By default its content and suffix tell."
    )
    separator: str | None = Field(
        None, min_length=1, description="In text files, the text that stands between documents."
    )
    text_unit: TextUnit | None = Field(
        None, description="What makes a document in text files. By default a sample decides."
    )
    encoding: str | None = Field(
        None, description="The encoding of text, JSON and CSV files that are not UTF-8, such as cp949."
    )
    include: Names = Field(
        [], description="Read only files that match these globs, even ones left out by rule."
    )
    exclude: Names = Field([], description="Leave out files that match these globs.")
    max_malformed: Share = Field(0.01, description="Fail a source when more than this share is malformed.")
    max_record_mb: float = Field(256, gt=0, le=2000, description="Fail a source that has a larger record.")
    chunk_mb: float = Field(
        32, gt=0, le=1e9, description="Megabytes of text in a unit of work. Never changes the output."
    )

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError("not a text encoding; try cp949, shift_jis, utf-16 or latin-1") from None
        return codecs.lookup(name).name


class FilterOptions(_Options):
    """Filters"""

    where: str | None = Field(
        None,
        min_length=1,
        description="Keep the records of which this SQL condition is true, such as: int_score >= 3.",
    )
    keep_script: dict[str, Share] = Field(
        {},
        description="Keep a document if any named script has this share of its characters, as in "
        "hangul=0.1. ascii means ASCII letters; other Unicode scripts go by name.",
    )
    min_doc_tokens: int = Field(
        1, ge=1, lt=2**63, description="Drop documents with fewer tokens, before BOS and EOS."
    )
    max_doc_tokens: int | None = Field(
        None, ge=1, lt=2**63, description="Cut documents to this many tokens, before BOS and EOS."
    )
    max_repetition: Share | None = Field(
        None, description="Drop documents that repeat more than this share of themselves, such as 0.3."
    )
    decontaminate: Annotated[list[Location], BeforeValidator(as_list)] = Field(
        [],
        description="Drop documents that hold an item of this benchmark. PATH::FIELD searches for one field.",
    )
    overlap: int = Field(
        60, ge=12, le=10_000, description="The letters of a benchmark's item that count as holding it."
    )
    drop_contaminated: bool = Field(True, description="Drop such documents. Otherwise they are only counted.")
    dedup: bool = Field(False, description="Keep only the first of identical documents.")
    near_dedup: bool = Field(
        False, description="Keep only the first of identical or nearly identical documents."
    )

    @field_validator("keep_script", mode="before")
    @classmethod
    def _pairs(cls, value: Any) -> Any:
        value = as_list(value)
        if isinstance(value, list | tuple):
            if not all(isinstance(pair, str) and "=" in pair for pair in value):
                raise ValueError("write NAME=SHARE, such as hangul=0.1")
            value = dict(pair.split("=", 1) for pair in value)
        if isinstance(value, dict):
            return {str(name).strip().lower(): share for name, share in value.items()}
        return value


class SplitOptions(_Options):
    """Validation"""

    val_fraction: float = Field(0.002, ge=0, lt=1, description="The share of documents kept for validation.")
    split: Literal["hash", "random", "given"] = Field(
        "hash",
        description="hash: a document's text decides its side. random: one draw a document, in order. "
        "given: a source's own validation split, or hash if it has none.",
    )


class SourceOptions(SplitOptions, FilterOptions, ChatOptions, ReadOptions):
    """The options that may differ from source to source."""


class SourceTable(SourceOptions):
    """Overrides for one source. Only the keys that were given count, so only those are stored."""

    path: Location | None = Field(None, description="Where this source lies, if not in the input folder.")
    skip: bool = Field(False, description="Leave this source out.")

    @model_serializer(mode="wrap")
    def _given_only(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}


class CompareOptions(_Options):
    """Comparing documents"""

    similarity: float = Field(0.8, ge=0.5, le=1, description="The Jaccard similarity that makes a near copy.")
    dedup_scope: Literal["source", "corpus"] = Field(
        "source", description="Look for copies within each source, or among all sources."
    )
    prefer: Names = Field(
        [], description="The sources whose copy stays, best first. The others follow, by name."
    )


class Packing(NamedTuple):
    """How one token file is packed. A stream has no `seq_len`."""

    pack: Pack
    seq_len: int | None


class LayoutOptions(_Options):
    """Layout of the token files"""

    eos: bool = Field(True, description="Put the end-of-sequence id after every document.")
    bos: bool = Field(False, description="Put the beginning-of-sequence id before every document.")
    eos_token: str | None = Field(None, description="The token to use as EOS, in place of the tokenizer's.")
    bos_token: str | None = Field(None, description="The token to use as BOS, in place of the tokenizer's.")
    seed: int = Field(42, ge=0, lt=2**63, description="The seed of the split and the shuffle.")
    shuffle: bool = Field(False, description="Shuffle the documents of each token file.")
    pack: Pack | None = Field(
        None,
        description="stream: end to end. blocks: the same, with the last block padded. best-fit: no document "
        "that fits a block is cut. By default, stream for text and best-fit for conversations.",
    )
    seq_len: int | None = Field(
        None, ge=2, le=2**24, description="Tokens in a block, for blocks and best-fit."
    )
    export: Annotated[list[Export], BeforeValidator(as_list)] = Field(
        [], description="Also write the files that these trainers read."
    )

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


LAYOUT_OF_MIX = ("seed", "pack", "seq_len", "export")  # The layout options that apply to a mix too.
MixName = Annotated[str, AfterValidator(mix_name)]


class MixOptions(_Options):
    """Mixing sources into one token file"""

    mix: Annotated[dict[str, Annotated[float, Field(gt=0, le=1e18)]], BeforeValidator(weights)] = Field(
        {},
        description="A source's share of the mix's tokens, on any scale, as in wiki=10. "
        "A pattern such as web_* shares its weight among its sources, by their tokens.",
    )
    mix_tokens: Annotated[TokenCount | None, BeforeValidator(token_count)] = Field(
        None,
        description="The size of the mix, such as 500M or 10B. By default, the most that repeats nothing.",
    )
    max_epochs: float = Field(4, gt=0, le=1e6, description="How often the mix may use a source.")
    mix_name: MixName = Field("mix", description="NAME in OUT/mixes/NAME_train.bin.")
    mix_after: MixName | None = Field(None, description="Start each source where this earlier mix stopped.")

    @model_validator(mode="after")
    def _has_weights(self) -> Self:
        for name, field in MixOptions.model_fields.items():
            if not self.mix and getattr(self, name) != field.default:
                raise ValueError(
                    f"--{name.replace('_', '-')} has no effect without weights: pass --mix NAME=WEIGHT"
                )
        if self.mix_after == self.mix_name:
            raise ValueError(
                f"--mix-after {self.mix_after} would replace the mix that it follows: pass another --mix-name"
            )
        return self


class RunOptions(_Options):
    """Running"""

    workers: int | None = Field(
        None, ge=1, le=65_536, description="Threads that encode. By default, the usable cores."
    )
    dask: Annotated[str | None, BeforeValidator(_as_text)] = Field(
        None, description="Encode on a Dask cluster: its scheduler's address or scheduler file, or 'local'."
    )
    cache_dir: Path | None = Field(
        None,
        description="Where encoded parts lie. By default OUTPUT/.corpusmill; an output at a URL needs it.",
    )
    keep_parts: bool = Field(True, description="Keep encoded parts after publishing, for the next run.")
    force: bool = Field(False, description="Ignore every cache and build anew.")
    retries: int = Field(3, ge=0, le=10, description="How often a source is tried again after an I/O fault.")
    notify_url: str | None = Field(
        None,
        pattern=r"^https?://(\[[0-9A-Fa-f:]+\]|[^\s\[\]/])[^\s\[\]/]*(/\S*)?$",
        description="Post the summary as JSON to this URL after every run.",
    )


class Settings(RunOptions, MixOptions, LayoutOptions, CompareOptions, SourceOptions, Locations):
    """Everything that a run needs to know."""

    sources: dict[str, SourceTable] = Field(
        {}, description="Reading, chat, filter and split options, a path or skip, for single sources by name."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        every = [self._options_for(name) for name in (None, *self.sources)]
        is_stream = self.pack == "stream" if self.pack else not any(options.chat for options in every)
        if self.pack and not is_stream and self.seq_len is None:
            raise ValueError(f"--pack {self.pack} needs a block length: pass --seq-len")
        if is_stream and self.seq_len is not None:
            raise ValueError("--seq-len has no effect on a stream: pass --pack blocks or --pack best-fit")
        if self.bos_token is not None and not self.bos:
            raise ValueError("--bos-token has no effect unless BOS is written: pass --bos")
        if self.dedup_scope == "corpus" and not any(options.dedup for options in every):
            raise ValueError("--dedup-scope corpus has no effect unless copies are dropped: pass --dedup")
        if self._is_changed("similarity") and not any(options.near_dedup for options in every):
            raise ValueError("--similarity has no effect on exact copies: pass --near-dedup")
        for key, flag in (("overlap", "--overlap"), ("drop_contaminated", "--no-drop-contaminated")):
            in_table = any(
                table._is_changed(key) and not options.decontaminate
                for table, options in zip(self.sources.values(), every[1:], strict=True)
            )
            if in_table or (self._is_changed(key) and not any(options.decontaminate for options in every)):
                raise ValueError(f"{flag} has no effect without a benchmark: pass --decontaminate")
        for key in ChatOptions.model_fields.keys() - {"chat"}:
            in_table = any(
                table._is_changed(key) and not options.chat
                for table, options in zip(self.sources.values(), every[1:], strict=True)
            )
            if in_table or (self._is_changed(key) and not any(options.chat for options in every)):
                flag = "no-chat-check" if key == "chat_check" else key.replace("_", "-")
                raise ValueError(f"--{flag} has no effect on text: pass --chat")
        if self.prefer and self.dedup_scope != "corpus":
            raise ValueError("--prefer has no effect within a source: pass --dedup-scope corpus")
        for name in (None, *self.sources):
            options = self._options_for(name)
            if options.max_doc_tokens is not None and options.max_doc_tokens < options.min_doc_tokens:
                where = "" if name is None else f" for source {name}"
                raise ValueError(f"--max-doc-tokens is below --min-doc-tokens{where}: change one of them")
        return self

    def _options_for(self, source: str | None) -> SourceOptions:
        """The run's reading, filter and split options, with one source's table laid over them."""
        table = self.sources.get(source or "", SourceTable())
        given = table.model_fields_set
        values = {key: getattr(table if key in given else self, key) for key in SourceOptions.model_fields}
        if "dedup" in given and "near_dedup" not in given and not table.dedup:
            values["near_dedup"] = False  # `dedup = false` switches all deduplication off.
        if values["near_dedup"] or (self.near_dedup and "dedup" not in given):
            values["dedup"] = True
        return SourceOptions(**values)
