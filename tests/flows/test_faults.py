import json
import signal
import time

import httpx
import pytest

from corpusmill import Settings, build
from support.prefect import Command, run_arguments, write_source
from support.prefect_site import DOCUMENTS, SLOW_FLAGS

pytestmark = pytest.mark.integration


@pytest.fixture
def previous(site, tmp_path):
    """An output of the site's source, and a way to tell that it is as it was."""
    out = tmp_path / "out"
    assert build(Settings(input=site.source, tokenizer="binaryllm", output=out, val_fraction=0)).ok

    def files():
        return {path.name: path.read_bytes() for path in out.iterdir() if path.is_file()}

    before, site.reads, site.delay = files(), 0, 0.2
    return lambda: files() == before


def interrupt(command, number):
    command.send(number)
    command.process.wait(2)
    assert "The run was stopped" in command.finish(128 + number).stderr


@pytest.mark.parametrize(("number", "after_s"), [(signal.SIGINT, 0), (signal.SIGTERM, 2)])
def test_a_signal_while_the_temporary_server_starts(number, after_s, previous, site, home, tmp_path):
    with Command(
        run_arguments(site.source, tmp_path / "out", "--bos", *SLOW_FLAGS), PREFECT_HOME=home
    ) as command:
        command.until(command.servers)
        time.sleep(after_s)
        interrupt(command, number)
    assert previous()


def test_sigterm_during_the_work_on_a_temporary_server_that_refuses_strangers(previous, site, home, tmp_path):
    with Command(
        run_arguments(site.source, tmp_path / "out", "--bos", *SLOW_FLAGS), PREFECT_HOME=home
    ) as command:
        command.until(lambda: site.reads > 3)
        (port,) = {c.laddr.port for c in command.servers()[0].net_connections() if c.status == "LISTEN"}
        with httpx.Client(base_url=f"http://127.0.0.1:{port}/api", trust_env=False) as stranger:
            assert stranger.post("/flow_runs/filter").status_code == 401
            assert stranger.get("/health", headers={"Host": "evil.example"}).status_code == 403
        interrupt(command, signal.SIGTERM)
    assert previous()


def test_ctrl_c_does_not_wait_for_the_next_attempt(previous, site, served, tmp_path):
    site.faults = 1000
    with Command(
        run_arguments(site.source, tmp_path / "out", "--force"), PREFECT_HOME=served.home
    ) as command:
        command.says("Trying again in 4 s")
        interrupt(command, signal.SIGINT)
    assert previous()
    assert served.api.final_state(served.api.latest_run())["name"] == "Cancelled"


def test_a_killed_run_leaves_no_server(tmp_path):
    write_source(tmp_path / "in", 5)
    with Command(run_arguments(tmp_path / "in", tmp_path / "out"), PREFECT_HOME=tmp_path / "home") as command:
        command.until(command.servers)
        command.send(signal.SIGKILL)
        command.finish(-signal.SIGKILL)


def test_the_files_are_built_though_the_server_dies(site, home, tmp_path):
    for number in range(12):  # Their tasks start after its death.
        write_source(tmp_path / f"in/s{number}", 5)
    (tmp_path / "job.toml").write_text(f'[sources.remote]\npath = "{site.source}"\nchunk_mb = 0.01\n')
    site.delay = 0.5
    flags = ["--config", tmp_path / "job.toml", "--workers", "1", "--json"]
    with Command(run_arguments(tmp_path / "in", tmp_path / "out", *flags), PREFECT_HOME=home) as command:
        command.until(lambda: site.reads)
        command.servers()[0].kill()
        site.delay = 0
        command.process.wait(60)
        command.finish(0)
    _starting, warning, overlap = command.messages
    assert overlap.startswith("warning: s0, s1, s10 and 9 more: about 100% of its tokens are duplicates")
    assert warning.startswith("warning: Prefect's server stopped answering")
    assert [source["status"] for source in json.loads(command.stdout)["sources"]] == ["built"] * 13
    assert (tmp_path / "out/remote_train.bin").stat().st_size == DOCUMENTS * 4 * 4
