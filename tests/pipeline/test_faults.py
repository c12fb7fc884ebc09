"""Real processes, killed, interrupted and starved at chosen moments."""

import errno
import fcntl
import json
import os
import random
import shutil
import signal
import subprocess
import time

import pytest

from corpusmill.errors import OutputError
from corpusmill.loader import TokenFile
from corpusmill.store.publish import locked
from support import unavailable
from support.building import built, command, contents, corpusmill, prose, verify_folder, write_jsonl
from support.pausing import paused_at, resume

pytestmark = pytest.mark.integration

OPTIONS = {"chunk_mb": 0.01, "val_fraction": 0.2, "workers": 2}
FLAGS = [
    "--tokenizer",
    "binaryllm",
    "--chunk-mb",
    0.01,
    "--val-fraction",
    0.2,
    "--workers",
    2,
    "--no-prefect",
]


@pytest.fixture
def scene(tmp_path):
    """A published output, an input that has changed since, and what an undisturbed run makes of it."""
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(300))
    built(tmp_path, **OPTIONS)
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(1200, seed=1))
    built(tmp_path, **OPTIONS, output=tmp_path / "undisturbed")
    arguments = ["run", tmp_path / "in", "--output", tmp_path / "out", *FLAGS]
    return arguments, contents(tmp_path / "out"), contents(tmp_path / "undisturbed")


def passes(folder):
    return not any(faults for _, faults in verify_folder(folder))


_rng = random.Random(5)
MOMENTS = [
    *((r"/out/.*(\.part|\.draft)", nth) for nth in sorted(_rng.sample(range(1, 45), 8))),
    *((r"/staging/", nth) for nth in sorted(_rng.sample(range(1, 40), 5))),
    *((r"^os.rename .*/publishing/", nth) for nth in range(1, 9)),  # The commit, six files, the manifest.
    (r"^os.rename .*/intact/", 1),
    (r"^os.remove .*\.part$", 2),
]


@pytest.mark.parametrize(
    ("operation", "nth"),
    [pytest.param(*moment, marks=[pytest.mark.release] * (at % 3 > 0)) for at, moment in enumerate(MOMENTS)],
)
def test_a_kill_at_any_moment_loses_nothing(tmp_path, scene, operation, nth):
    arguments, old, new = scene
    folder = tmp_path / "out/.corpusmill/parts/s"
    stale = set(folder.glob("*.part"))
    with paused_at(operation, *arguments, nth=nth) as process:
        process.send_signal(signal.SIGKILL)

    left = contents(tmp_path / "out")
    assert left.keys() == new.keys()
    assert all(data in (old[name], new[name]) for name, data in left.items())
    if "publishing" in operation and nth > 1:
        assert not passes(tmp_path / "out")
        with pytest.raises(OutputError, match="publishing has not finished"):
            TokenFile(tmp_path / "out/s_train.bin")
    else:
        assert passes(tmp_path / "out") and left in (old, new)

    finished = len(set(folder.glob("*.part")) - stale)
    assert built(tmp_path, **OPTIONS).chunks_reused == finished
    assert contents(tmp_path / "out") == new and passes(tmp_path / "out")
    assert not list(folder.glob("*.draft"))


def test_a_mixed_set_fails_even_when_copied_without_its_journal(tmp_path, scene):
    with paused_at(r"^os.rename .*/publishing/", *scene[0], nth=4):
        shutil.copytree(tmp_path / "out", tmp_path / "copy", ignore=shutil.ignore_patterns(".corpusmill"))
    assert corpusmill("verify", tmp_path / "copy").returncode == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("operation", [r"\.draft", r"/staging/s/s_val.bin"])
def test_a_signal_stops_the_run_within_two_seconds(tmp_path, scene, number, operation):
    arguments, old, _ = scene
    with paused_at(operation, *arguments) as process:
        process.send_signal(number)
        started = time.monotonic()
        status, errors = resume(process)
    assert time.monotonic() - started < 2
    assert status == 128 + number and "The run was stopped" in errors and "Traceback" not in errors
    assert contents(tmp_path / "out") == old and passes(tmp_path / "out")


def test_a_second_run_is_told_who_holds_the_source(tmp_path, scene):
    arguments, _, new = scene
    write_jsonl(tmp_path / "in/t/a.jsonl", prose(5))
    with paused_at(r"\.draft", *arguments, "--only", "s") as process:
        second = corpusmill(*arguments, "--json")
        cleaning = corpusmill("clean", tmp_path / "out")
        assert resume(process)[0] == 0
    held, free = json.loads(second.stdout)["sources"]
    assert (second.returncode, held["status"], free["status"]) == (1, "failed", "built")
    assert f"locked by another run (process {process.pid} on " in held["error"]
    assert cleaning.returncode == 1 and "locked by another run" in cleaning.stderr
    assert new.items() <= contents(tmp_path / "out").items()


def test_a_file_system_without_flock_still_keeps_writers_apart(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with (
        locked(tmp_path, "s"),
        pytest.raises(OutputError, match=f"process {os.getpid()}"),
        locked(tmp_path, "s"),
    ):
        pass
    with subprocess.Popen(["true"]) as dead:
        pass
    (tmp_path / "locks/s.corpusmill-lock").write_text(
        f"process {dead.pid} on {os.uname().nodename} since then"
    )
    with locked(tmp_path, "s"):
        assert str(os.getpid()) in (tmp_path / "locks/s.corpusmill-lock").read_text()


@pytest.mark.parametrize("harm", ["vanish", "grow", "shrink"])
def test_an_input_that_vanishes_or_changes_fails_its_source(tmp_path, scene, harm):
    arguments, old, _ = scene
    path = tmp_path / "in/s/a.jsonl"
    with paused_at(r"^open .*\.draft", *arguments, nth=3) as process:
        if harm == "vanish":
            path.unlink()
        else:
            write_jsonl(path, prose(1300 if harm == "grow" else 10, seed=1))
        status, errors = resume(process)
    assert status == 1 and "a.jsonl" in errors and "Traceback" not in errors and "Trying again" not in errors
    assert contents(tmp_path / "out") == old and passes(tmp_path / "out")


def on_own_disk(tmp_path, setup, arguments, size="10m"):
    """Run with `out` on a small file system that only this process sees. What is left goes to `left`."""
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode
    ):
        unavailable("this machine gives no mount namespace, in which to make a small disk")
    script = (
        f"cp -a out kept && mount -t tmpfs -o size={size} disk out && cp -a kept/. out && {setup} || exit 99\n"
        '"$@"; status=$?; cp -a out left; exit $status'
    )
    argv = ["unshare", "-rm", "sh", "-c", script, "sh", *command(*arguments)]
    return subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize("free_kb", [0, 100, 500])  # Full from the start, while encoding, and before writing.
def test_a_full_disk_is_named_and_the_previous_output_stays(tmp_path, scene, free_kb):
    arguments, old, _ = scene
    fill = f"(cat /dev/zero >out/filler 2>/dev/null; truncate -s -{free_kb}K out/filler)"
    result = on_own_disk(tmp_path, fill, arguments)
    assert result.returncode == 1 and "Free some space" in result.stderr, result.stderr
    assert "Traceback" not in result.stderr and "Trying again" not in result.stderr
    assert contents(tmp_path / "left") == old and passes(tmp_path / "left")


def test_an_unwritable_output_is_refused_before_any_work(tmp_path, scene):
    result = on_own_disk(tmp_path, "mount -o remount,ro,bind out", scene[0])
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and "is not writable" in result.stderr
    assert contents(tmp_path / "left") == scene[1]


def test_an_export_folder_that_takes_no_files_fails_the_run_before_any_rename(tmp_path, scene):
    setup = "mkdir out/olmo && mount -t tmpfs -o ro disk out/olmo"
    result = on_own_disk(tmp_path, setup, [*scene[0], "--export", "olmo"])
    assert result.returncode == 1 and "out/olmo: files cannot be moved into this folder" in result.stderr
    assert contents(tmp_path / "left") == scene[1] and passes(tmp_path / "left")
