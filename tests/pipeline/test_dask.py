"""A real scheduler and worker processes, on loopback."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
from distributed import Client, rpc

from corpusmill import CorpusmillError, build
from corpusmill.settings.files import read_options
from corpusmill.workers import dask as cluster
from support import unavailable
from support.building import MODEL, built, command, contents, prose, settings_in, write_jsonl
from support.cleaning import write_dirty_corpus
from support.copies import plant_copies

pytestmark = pytest.mark.integration

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
OPTIONS = {"tokenizer": MODEL, "chunk_mb": 0.02, "val_fraction": 0.1}


@contextmanager
def dask(*arguments, cwd, shell=()):
    argv = [*shell, sys.executable, "-m", "dask", *map(str, arguments), *LOOPBACK]
    with subprocess.Popen(argv, cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def until(condition):
    deadline = time.monotonic() + 90
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


@contextmanager
def started(folder, workers, *worker_flags):
    """Yields a client, the scheduler's process and the workers'."""
    card = folder / "scheduler.json"
    with ExitStack() as stack:
        scheduler = stack.enter_context(dask("scheduler", "--port", 0, "--scheduler-file", card, cwd=folder))
        flags = ["--scheduler-file", card, "--nthreads", 1, "--no-nanny", *worker_flags]
        processes = [stack.enter_context(dask("worker", *flags, cwd=folder)) for _ in range(workers)]
        until(card.exists)
        client = stack.enter_context(Client(scheduler_file=str(card), set_as_default=False))
        client.wait_for_workers(workers, timeout=90)
        yield client, scheduler, processes


@pytest.fixture
def local(tmp_path):
    """One file of many chunks, and the bytes that a local run makes of it."""
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(30_000))
    assert built(tmp_path, **OPTIONS, output=tmp_path / "local").chunks > 100
    return contents(tmp_path / "local")


@contextmanager
def midway(tmp_path, address):
    """A run on the cluster that has finished some of its parts."""
    flags = ["--tokenizer", MODEL, "--chunk-mb", 0.02, "--val-fraction", 0.1, "--no-prefect", "--json"]
    argv = command("run", tmp_path / "in", "--output", tmp_path / "out", "--dask", address, *flags)
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            until(lambda: len(list(tmp_path.glob("out/.corpusmill/parts/s/*.part"))) > 10)
            yield process
        finally:
            process.kill()


@pytest.mark.release
def test_a_cluster_gives_the_local_bytes_through_faults(tmp_path, local, monkeypatch):
    with started(tmp_path, 2) as (client, scheduler, workers):
        address = client.scheduler.address
        built(tmp_path, **OPTIONS, dask=tmp_path / "scheduler.json", output=tmp_path / "spread")
        assert contents(tmp_path / "spread") == local
        executed = client.run(lambda dask_worker: dask_worker.state.executed_count)
        assert len(executed) == 2 and min(executed.values()) > 0

        cleaning = write_dirty_corpus(tmp_path / "dirty") | {"where": "hash(text) % 7 > 0"}
        plant_copies(tmp_path / "dirty/in", "c")
        for name, where in (("here", {}), ("there", {"dask": address})):
            assert build(settings_in(tmp_path / "dirty", **cleaning, **where, output=tmp_path / name)).ok
        assert contents(tmp_path / "there") == contents(tmp_path / "here")

        # This path leads to another folder in a process with another working folder, as on another machine.
        monkeypatch.chdir(tmp_path / "local")
        blind = settings_in(
            tmp_path, **OPTIONS, dask=address, output=tmp_path / "blind", cache_dir="/proc/self/cwd/c"
        )
        error = build(blind).sources[0].error
        assert re.match(r"The Dask worker tcp://127.0.0.1:\d+ on .* cannot see /proc/self/cwd/c/", error)

        with midway(tmp_path, address) as process:
            workers[0].send_signal(signal.SIGKILL)
            assert process.poll() is None
            summary = json.loads(process.communicate(timeout=100)[0])
        assert summary["sources"][0]["status"] == "built" and contents(tmp_path / "out") == local

        (tmp_path / "out").rename(tmp_path / "before")
        with midway(tmp_path, address) as process:
            scheduler.send_signal(signal.SIGKILL)
            errors = process.communicate(timeout=100)[1]
        assert (
            process.returncode == 1 and "the Dask scheduler has gone" in errors and "Traceback" not in errors
        )


DIES_WHILE_WRITING = """
import os, pathlib
from corpusmill.store.writer import ArrayFile
from corpusmill.curation import spill

write_range, add = ArrayFile.write_range, spill.Spill.add

def dying_once(self, position, values):
    if not pathlib.Path("died").exists():
        pathlib.Path("died").touch()
        write_range(self, position, values[: len(values) // 2])
        os._exit(1)
    pathlib.Path("wrote-" + self.path.parents[3].name).touch()
    return write_range(self, position, values)

def noted(*arguments, **options):
    pathlib.Path("compared").touch()
    return add(*arguments, **options)

def dask_setup(worker):
    ArrayFile.write_range, spill.Spill.add = dying_once, noted
"""


def test_workers_compare_write_and_mix_though_one_dies_in_the_middle_of_a_write(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(3000) + prose(50))
    options = OPTIONS | {"chunk_mb": 0.1, "shuffle": True, "near_dedup": True, "mix": {"s": 1}}
    (tmp_path / "dying.py").write_text(DIES_WHILE_WRITING)
    with started(tmp_path, 2, "--preload", tmp_path / "dying.py") as (client, _, workers):
        for name, where in (("here", {}), ("there", {"dask": client.scheduler.address})):
            assert build(settings_in(tmp_path, **options, **where, output=tmp_path / name)).ok
        assert [worker.poll() for worker in workers].count(1) == 1

        # The workers share the cache, but to them this output is another folder.
        (tmp_path / "private").mkdir()
        monkeypatch.chdir(tmp_path / "private")
        where |= {"output": "/proc/self/cwd/out", "cache_dir": tmp_path / "cache"}
        assert build(settings_in(tmp_path, **options, **where)).ok
    assert all((tmp_path / note).exists() for note in ("compared", "wrote-there", "wrote-mixes"))
    for folder in ("", "mixes"):
        here, there, private = (
            contents(tmp_path / name / folder) for name in ("here", "there", "private/out")
        )
        assert here == there == private


@pytest.mark.release
def test_paused_and_frozen_workers_never_hang_a_run(tmp_path, local):
    with started(tmp_path, 2) as (client, _, workers):
        options = OPTIONS | {"dask": client.scheduler.address}
        with ThreadPoolExecutor(1) as thread:
            run = thread.submit(built, tmp_path, **options)
            until(lambda: run.done() or len(list(tmp_path.glob("out/.corpusmill/parts/s/*.part"))) > 10)
            workers[0].send_signal(signal.SIGSTOP)
            run.result()
        assert contents(tmp_path / "out") == local

        workers[0].send_signal(signal.SIGCONT)
        # Every worker is now past its share of the memory limit, at which Dask pauses it.
        client.run(lambda dask_worker: setattr(dask_worker.memory_manager, "memory_pause_fraction", 1e-9))
        until(
            lambda: {worker["status"] for worker in client.scheduler_info()["workers"].values()} == {"paused"}
        )
        (outcome,) = build(settings_in(tmp_path, **options, force=True)).sources
        assert "Every Dask worker is paused" in outcome.error and "--memory-limit" in outcome.error


def test_a_worker_with_another_version_is_refused(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(5))
    (tmp_path / "older.py").write_text("import corpusmill\ncorpusmill.__version__ = '0.0.1'\n")
    with (
        started(tmp_path, 1, "--preload", tmp_path / "older.py") as (client, _, _),
        pytest.raises(CorpusmillError, match=r"has corpusmill 0\.0\.1.*Install the same version"),
    ):
        build(settings_in(tmp_path, dask=client.scheduler.address))


def refuses_strangers(processes, but=()):
    """Tries each port that these processes listen on. Returns how many speak TLS, and how many HTTP."""
    sockets = {found for process in processes for found in process.net_connections()} - set(but)
    listeners = [found.laddr for found in sockets if found.status == "LISTEN"]
    assert {listener.ip for listener in listeners} == {"127.0.0.1"}
    # A client that trusts any server, so that a refusal is the server's.
    keyless = ssl.create_default_context()
    keyless.check_hostname, keyless.verify_mode = False, ssl.CERT_NONE

    async def identity(address):
        async with rpc(address, connection_args={"ssl_context": keyless}, timeout=0.5) as server:
            return await server.identity()

    kinds = Counter()
    for _, port in listeners:
        try:
            for path in ("health", "metrics", "json/identity.json", "info/main/logs.html"):
                assert httpx.get(f"http://127.0.0.1:{port}/{path}", trust_env=False).status_code == 404
            kinds["http"] += 1
        except (httpx.ReadError, httpx.RemoteProtocolError):
            for scheme in ("tcp", "tls"):
                with pytest.raises(OSError):
                    asyncio.run(identity(f"{scheme}://127.0.0.1:{port}"))
            kinds["tls"] += 1
    return kinds


def test_a_local_cluster_takes_no_other_client():
    before = psutil.Process().net_connections()
    with cluster.connect("local", 1) as client:
        ((worker, imports_from),) = client.run(lambda: (os.getpid(), sys.path[0])).values()
        processes = [psutil.Process(), psutil.Process(worker)]
        assert refuses_strangers(processes, but=before) == {
            "tls": 3,
            "http": 2,
        }  # Scheduler, nanny and worker.
        assert Path(imports_from).parents[1].stat().st_mode & 0o077 == 0


@pytest.mark.release
def test_the_cluster_of_the_manual_takes_no_other_client(tmp_path):
    """Its lines for TLS, as they are written."""
    if not shutil.which("openssl"):
        unavailable("openssl is not installed")
    manual = (Path(__file__).parents[2] / "docs/guides/clusters.md").read_text()
    lines = re.search(r"```bash\n(.*?)```", manual, re.DOTALL)[1]
    shell = ["env", f"HOME={tmp_path}", "bash", "-ec", f'{lines}exec "$@"', "bash"]
    card = tmp_path / "scheduler.json"
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(5))
    with dask("scheduler", "--port", 0, "--scheduler-file", card, cwd=tmp_path, shell=shell) as scheduler:
        until(card.exists)
        with dask("worker", "--scheduler-file", card, "--no-nanny", cwd=tmp_path, shell=shell) as worker:
            with pytest.raises(CorpusmillError, match="that this run has its TLS settings"):
                build(settings_in(tmp_path, dask=card))
            flags = ["--tokenizer", "binaryllm", "--no-prefect", "--dask", card]
            argv = command("run", tmp_path / "in", "--output", tmp_path / "out", *flags)
            subprocess.run([*shell, *argv], check=True)
            processes = [psutil.Process(process.pid) for process in (scheduler, worker)]
            assert refuses_strangers(processes) == {"tls": 2, "http": 2}


def test_a_local_cluster(tmp_path, local):
    flags = ["--tokenizer", MODEL, "--val-fraction", 0.1, "--no-prefect", "--dask", "local", "--workers", 2]
    result = subprocess.run(command("run", tmp_path / "in", "--output", tmp_path / "out", *flags))
    assert result.returncode == 0 and contents(tmp_path / "out") == local


@pytest.mark.release  # Each case waits ten seconds for the scheduler.
def test_an_absent_scheduler_is_a_clear_error(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(5))
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        (tmp_path / "old.json").write_text(json.dumps({"address": address}))
        for value, message in {
            address: "no Dask scheduler answers there",
            tmp_path / "old.json": f"old.json: no Dask scheduler answers at {address}",
            tmp_path / "absent.json": r"absent.json: this is no Dask scheduler file \(No such file",
            tmp_path / "in/s/a.jsonl": "it names no address",
        }.items():
            with pytest.raises(CorpusmillError, match=message):
                build(settings_in(tmp_path, dask=value))


@pytest.mark.parametrize(
    ("value", "is_path"), [("card.json", True), ("local", False), ("node:8786", False), ("tls://node", False)]
)
def test_a_scheduler_file_in_a_config_lies_beside_it(tmp_path, value, is_path):
    (tmp_path / "c.toml").write_text(f'dask = "{value}"')
    assert read_options(tmp_path / "c.toml") == {"dask": str(tmp_path / value) if is_path else value}
