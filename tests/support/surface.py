"""The public surface as plain values. To record a release, run `python -m support.surface` in tests/,
and remove the names that the manual does not show.
"""

import argparse
import dataclasses
import inspect
import json
import tempfile
from importlib import import_module
from pathlib import Path
from subprocess import run
from sys import executable

from corpusmill import Settings, Summary
from corpusmill.cli import commands, tokenize_extra
from corpusmill.encoders import load_encoder

PUBLIC = {
    "corpusmill": ["build", "CorpusmillError"],
    "corpusmill.flows": ["tokenize_corpus"],
    "corpusmill.encoders": ["load_encoder", "Encoder"],
    "corpusmill.loader": ["TokenFile", "TokenLoader"],
    "corpusmill.loader.torch": ["PackedDataset", "TextDataset", "create_train_dataloader", "pack_documents"],
    "corpusmill.hf": ["BinaryLLMTokenizer", "TokenDataset"],
}


def flags():
    """Each spelling of each command's flags: what it takes, its default and its choices."""
    main = commands.make_parser()
    (below,) = [action.choices for action in main._actions if isinstance(action, argparse._SubParsersAction)]
    parsers = {"corpusmill": main, "tokenize-extra": tokenize_extra.make_parser(), **below}
    return {
        f"{command} {spelling}": {
            "takes": f"{type(action).__name__.strip('_')} {action.nargs}",
            "default": repr(action.default),
            "required": action.required,
            "choices": list(action.choices or []),
        }
        for command, parser in parsers.items()
        for action in parser._actions
        for spelling in action.option_strings or [action.dest]
    }


def _choices(schema):
    inner = [*schema.get("anyOf", []), *([schema["items"]] if "items" in schema else [])]
    return schema.get("enum", []) + [choice for each in inner for choice in _choices(each)]


def fields(model):
    """The keys of a model and of those within it, with their defaults and choices."""
    schema = model.model_json_schema()
    return {
        f"{table['title']}.{name}": {
            "default": repr(field.get("default")),
            "required": name in table.get("required", []),
            "choices": _choices(field),
        }
        for table in [schema, *schema.get("$defs", {}).values()]
        for name, field in table["properties"].items()
    }


def _parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def signatures():
    """The parameters of each public function and method. A property or a constant has none."""
    found = {
        f"TokenizerInfo.{field.name}": [] for field in dataclasses.fields(load_encoder("binaryllm").info)
    }
    found["Summary.ok"] = _parameters(Summary.ok.fget)
    for module, names in PUBLIC.items():
        for name in names:
            value = getattr(import_module(module), name)
            if not inspect.isclass(value):
                found[f"{module}.{name}"] = _parameters(getattr(value, "fn", value))
                continue
            ours = [base for base in value.__mro__ if base.__module__.startswith("corpusmill")]
            for key in {key for base in ours for key in vars(base)}:
                member = getattr(value, key)
                if inspect.isfunction(member) and (key.endswith("__") or not key.startswith("_")):
                    found[f"{module}.{name}.{key}"] = _parameters(member)
                elif not key.startswith("_"):
                    found[f"{module}.{name}.{key}"] = []
    return found


def _paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in _paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    return {path for key, item in value.items() for path in {prefix + key, *_paths(item, f"{prefix}{key}.")}}


def printed_keys():
    """The keys of the JSON that a dry run and a run print, and of the manifest."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.jsonl").write_text('{"text": "grain"}\n')
        command = [executable, "-m", "corpusmill", "run", "a.jsonl", "--tokenizer", "binaryllm"]
        command += ["--output", "out", "--no-prefect", "--json"]
        found = {
            name: json.loads(run(command + more, cwd=folder, capture_output=True, check=True).stdout)
            for name, more in (("dry-run", ["--dry-run"]), ("summary", []))
        }
        found["manifest"] = json.loads(Path(folder, "out/a.manifest.json").read_text())
    return sorted(_paths(found))


if __name__ == "__main__":
    surface = {"flags": flags(), "fields": fields(Settings) | fields(Summary), "signatures": signatures()}
    lines = [
        f' "{kind}": {{\n'
        + ",\n".join(f'  "{key}": {json.dumps(table[key])}' for key in sorted(table))
        + "\n }"
        for kind, table in surface.items()
    ]
    print("{\n" + ",\n".join([*lines, f' "keys": {json.dumps(printed_keys(), indent=2)}']) + "\n}")
