"""The manual's commands work, its links resolve, and its list of options is current.

Blocks marked `sh` and `python` are run. Those marked `bash` need a server, so their commands are only parsed.
A `toml` block is saved under the name in its first line.
"""

import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from corpusmill.cli.commands import main, make_parser
from corpusmill.loader import TokenFile
from support.building import ROOT

GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SET_UP = ("make", "source", "pip")  # The `example` fixture stands for these.


def commands(block):
    return filter(None, (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()))


def run(words):
    """In this process, with file patterns expanded as a shell would."""
    program, *arguments = [
        str(its) for word in words for its in (sorted(Path().glob(word)) if "/*" in word else [word])
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(signal, "signal", lambda *_: None)
        if program == "python":
            patch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
        else:
            assert program == "corpusmill"
            assert main(arguments + ["--no-prefect"] * (arguments[0] == "run")) == 0, shlex.join(words)


def follow(page):
    """Returns the names that its Python defines."""
    names = {}
    for language, block in BLOCK.findall(page.read_text()):
        if language == "toml":
            with Path(re.match(r"# (\S+\.toml)", block)[1]).open("a") as config:
                config.write(block)
        elif language == "python":
            exec(block, names)
        elif language == "sh":
            for words in commands(block):
                if words[0] not in SET_UP:
                    run(words)
        elif language == "bash":
            for line in re.findall(r"^corpusmill (.*)", block, re.MULTILINE):
                assert make_parser().parse_args(shlex.split(line, comments=True)).command
    return names


@pytest.fixture(scope="module")
def readmes_run(tmp_path_factory):
    """The README's command as it is written, with Prefect, whose server starts while the other tests run."""
    folder = tmp_path_factory.mktemp("readme")
    (folder / "examples").symlink_to(ROOT / "examples")
    blocks = "".join(block for _, block in BLOCK.findall((ROOT / "README.md").read_text()))
    (words,) = (words for words in commands(blocks) if words[0] not in SET_UP)
    environment = os.environ | {"PREFECT_HOME": str(folder / "prefect")}
    with subprocess.Popen([sys.executable, "-m", *words], cwd=folder, env=environment) as process:
        yield process, folder


@pytest.fixture(scope="module")
def example(tmp_path_factory, readmes_run):
    """A checkout after `make example`."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "examples", folder / "examples")
    with chdir(folder):
        for line in re.findall(r"\$\(BIN\)/(corpusmill .*)", (ROOT / "Makefile").read_text()):
            run(shlex.split(line))
    return folder


@pytest.fixture
def checkout(example, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example, tmp_path / "checkout"))


def test_the_example_has_something_to_clean(example):
    counts = TokenFile(example / "out/en_web_train.bin").manifest.counts
    assert {"few_words", "duplicate", "near_duplicate"} <= counts.dropped.keys()
    assert counts.edited["boilerplate_lines"] and counts.edited["email"]
    assert (
        f"Of the {counts.records} pages, {counts.documents} stay" in (ROOT / "docs/tutorial.md").read_text()
    )


def test_the_tutorial_ends_in_a_training_step(checkout):
    names = follow(ROOT / "docs/tutorial.md")
    assert len(names["mix"]) == 100_000
    assert 0 < names["loss"].item() < 20
    assert names["model"][0].weight.grad.abs().sum() > 0


@pytest.mark.integration
@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guides_commands_succeed(guide, checkout, request):
    if "lid.176.ftz" in guide.read_text():
        Path("lid.176.ftz").symlink_to(request.getfixturevalue("shared") / "web/lid.176.ftz")
    follow(guide)
    assert f"(docs/guides/{guide.name})" in (ROOT / "README.md").read_text()


def test_the_readmes_command_succeeds(readmes_run):
    process, folder = readmes_run
    assert process.wait() == 0
    assert TokenFile(folder / "my-tokens/ko_web_train.bin").manifest.counts.dropped["duplicate"]


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_anchors_resolve():
    broken = []
    for page in PAGES:
        for link in re.findall(r"]\((?!https?:)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []


def test_the_list_of_options_is_current():
    script = runpy.run_path(str(ROOT / "docs/write_options.py"))
    assert script["PAGE"].read_text() == script["render"](), "Run python docs/write_options.py"
