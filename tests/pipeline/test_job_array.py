"""Separate processes with `--only`, on one output and one cache at the same time."""

import json
import subprocess
from contextlib import ExitStack

import pytest

from corpusmill import build
from corpusmill.store.publish import locked
from support.building import built, command, contents, prose, settings_in, verify_folder, write_jsonl
from support.copies import ACROSS, plant_copies
from support.pausing import paused_at, resume

pytestmark = pytest.mark.integration

FLAGS = ["--tokenizer", "binaryllm", "--chunk-mb", 0.005, "--val-fraction", 0.1, "--no-prefect", "--json"]


def arguments(folder, source, *more):
    places = [folder / "in", "--output", folder / "out", "--cache-dir", folder / "cache"]
    return ["run", *places, "--only", source, *FLAGS, *more]


def start_jobs(stack, folder, *more):
    jobs = []
    for source in "abc":
        argv = command(*arguments(folder, source, *more))
        jobs.append(stack.enter_context(subprocess.Popen(argv, stdout=-1, stderr=-1, text=True)))
        stack.callback(jobs[-1].kill)
    return jobs


def assert_built(jobs):
    for job in jobs:
        printed, errors = job.communicate(timeout=200)
        assert job.returncode == 0, errors
        summary = json.loads(printed)
        assert ([source["status"] for source in summary["sources"]], summary["warnings"]) == (["built"], [])


def faults(folder):
    return dict(verify_folder(folder / "out"))


@pytest.fixture
def alone(tmp_path):
    """What one run makes of three sources that share documents."""
    plant_copies(tmp_path / "in")
    assert build(settings_in(tmp_path, **ACROSS, output=tmp_path / "alone")).ok
    return contents(tmp_path / "alone")


def test_jobs_encode_side_by_side_and_a_last_run_only_compares(tmp_path, alone):
    with ExitStack() as stack:
        assert_built(start_jobs(stack, tmp_path, "--export", "nanotron"))
    assert faults(tmp_path) == {"a": [], "b": [], "c": []}
    assert len(json.loads((tmp_path / "out/summary.json").read_text())["sources"]) == 1

    last = build(settings_in(tmp_path, **ACROSS, cache_dir=tmp_path / "cache"))
    assert [source.chunks - source.chunks_reused for source in last.sources] == [0, 0, 0]
    assert last.ok and contents(tmp_path / "out") == alone


def test_jobs_that_compare_wait_for_the_sources_that_they_share(tmp_path, alone):
    with ExitStack() as stack:
        with locked(tmp_path / "cache", "a"):
            jobs = start_jobs(stack, tmp_path, "--dedup", "--dedup-scope", "corpus", "--no-keep-parts")
            for job in jobs:
                assert any("a: waiting for another run" in line for line in job.stderr)
        assert_built(jobs)
    assert faults(tmp_path) == {"a": [], "b": [], "c": []} and contents(tmp_path / "out") == alone


def test_a_slow_job_leaves_alone_a_source_that_came_after_it_began(tmp_path):
    write_jsonl(tmp_path / "in/early/a.jsonl", prose(300))
    options = {"only": "late", "cache_dir": tmp_path / "cache", "keep_parts": False}
    with paused_at(r"/staging/early/early_val.bin", *arguments(tmp_path, "early")) as slow:
        write_jsonl(tmp_path / "in/late/a.jsonl", prose(300, seed=1))
        built(tmp_path, **options)
        status, errors = resume(slow)
    assert status == 0 and "no longer in" not in errors
    assert faults(tmp_path) == {"early": [], "late": []}
