"""Several workers render conversations in several processes."""

import json
import subprocess
import time

import psutil
import pytest

from support.building import built, command, contents, prose

pytestmark = pytest.mark.integration

OPTIONS = {"chat": True, "chat_template": "plain", "pack": "stream", "single": True}
FLAGS = ["--chat", "--chat-template", "plain", "--pack", "stream", "--single", "--val-fraction", 0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two files that are each worth a process, and in `out` what one worker makes of them."""
    folder = tmp_path_factory.mktemp("conversations")
    (folder / "in").mkdir()
    for seed in (1, 2):
        records = ({"prompt": text[:30], "completion": text} for text in prose(9000, seed, words=100))
        (folder / f"in/{seed}.jsonl").write_text("\n".join(map(json.dumps, records)))
    built(folder, workers=1, **OPTIONS)
    return folder


def start(folder, output):
    """The command, and its child as soon as it has one."""
    places = [folder / "in", "--tokenizer", "binaryllm", "--output", output]
    run = psutil.Popen(
        command("run", *places, *FLAGS, "--workers", 2, "--no-prefect"), stderr=subprocess.PIPE
    )
    while not (found := [its for its in run.children() if "corpusmill.children" in its.cmdline()]):
        assert run.poll() is None, run.stderr.read()
        time.sleep(0.01)
    return run, found[0]


def test_the_bytes_are_the_same_and_no_process_is_left(folder, tmp_path):
    run, child = start(folder, tmp_path)
    assert run.wait() == 0 and not child.is_running()
    assert contents(tmp_path) == contents(folder / "out")


def test_a_killed_child_is_replaced(folder, tmp_path):
    run, child = start(folder, tmp_path)
    child.kill()
    assert b"a worker's process ended with status -9" in run.communicate()[1] and run.returncode == 0
    assert contents(tmp_path) == contents(folder / "out")


@pytest.mark.parametrize("end", [psutil.Popen.kill, psutil.Popen.terminate])
def test_the_child_ends_with_the_run(folder, tmp_path, end):
    run, _ = start(folder, tmp_path)
    end(run)
    assert b"Traceback" not in run.communicate(timeout=60)[1]  # The child holds this pipe too.
