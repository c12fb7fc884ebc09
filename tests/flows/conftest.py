import shutil
import signal
from types import SimpleNamespace

import pytest

from support.prefect import Api, Command, free_port, run_arguments, write_source
from support.prefect_site import running_site


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    """A run on a new machine, whose home takes no files. Its database spares other tests the making of one."""
    folder = tmp_path_factory.mktemp("first")
    for number in range(1, 21):
        write_source(folder / f"in/s{number:02}", number)
    (folder / "file").touch()
    (folder / "tmp").mkdir()
    arguments = run_arguments("in", "out", "--json")
    with Command(arguments, cwd=folder, HOME=folder / "file/home", TMPDIR=folder / "tmp") as command:
        command.finish(0)
    return SimpleNamespace(command=command, folder=folder, home=next(folder.glob("tmp/corpusmill-*-prefect")))


@pytest.fixture
def home(first_run, tmp_path):
    return shutil.copytree(first_run.home, tmp_path / "home")


@pytest.fixture
def site():
    with running_site() as site:
        yield site


@pytest.fixture(scope="package")
def served(first_run, tmp_path_factory):
    """`corpusmill serve`, on demand only, with relative paths and with credentials."""
    folder, port = tmp_path_factory.mktemp("served"), free_port()
    home = shutil.copytree(first_run.home, folder / "home")
    write_source(folder / "in/news", 1234)
    write_source(folder / "in/wiki", 20)
    with running_site() as site:
        (folder / "job.toml").write_text(
            f'input = "in"\ntokenizer = "binaryllm"\noutput = "out"\nval_fraction = 0\n'
            f'notify_url = "{site.webhook}"\n[sources.remote]\npath = "{site.source}"\nmax_doc_tokens = 2\n'
        )
        (folder / "cwd").mkdir()
        arguments = ["serve", "../in", "--config", "../job.toml", "--port", port]
        with Command(
            arguments, cwd=folder / "cwd", PREFECT_HOME=home, PREFECT_API_AUTH_STRING="for:another"
        ) as command:
            command.says("Serving tokenize-corpus/default")
            yield SimpleNamespace(command=command, api=Api(port, home), folder=folder, home=home, site=site)
            command.send(signal.SIGTERM)
            command.finish(0)
