"""The flow on Prefect's process task runner. All other tests of the flow use its default, the thread runner."""

import json

import pytest

from corpusmill import build
from support.building import MODEL, contents, settings_in
from support.copies import ACROSS, plant_copies
from support.prefect import Command, write_bad_source

pytestmark = pytest.mark.integration

PROGRAM = """
import sys
from corpusmill import CorpusmillError, Settings
from corpusmill.flows import tokenize_corpus
from prefect.task_runners import ProcessPoolTaskRunner

flow = tokenize_corpus.with_options(task_runner=ProcessPoolTaskRunner(max_workers=2))
try:
    flow(Settings.model_validate_json(sys.argv[1]))
except CorpusmillError as error:
    print(error)
"""


def on_processes(settings, served):
    given = settings.model_dump_json(exclude_unset=True)
    return Command([given], program=["-c", PROGRAM], PREFECT_HOME=served.home)


@pytest.mark.release
def test_processes_give_the_bytes_of_a_run_without_prefect(served, tmp_path):
    plant_copies(tmp_path / "in")
    write_bad_source(tmp_path / "in/z")
    options = ACROSS | {
        "tokenizer": MODEL,
        "near_dedup": True,
        "shuffle": True,
        "preset": "pii",
        "rules": {"shortest": "signals.words_rank > 0.05"},
        "sources": {"b": {"val_fraction": 0.3, "where": "length(text) > 10"}},
        "mix": {"a": 1, "c": 2},
    }
    plain = build(settings_in(tmp_path, output=tmp_path / "plain", **options))
    with on_processes(settings_in(tmp_path, **options), served) as command:
        assert "1 of 4 sources failed" in command.finish(0).stdout

    out = tmp_path / "out"
    assert contents(out) == contents(tmp_path / "plain") and "c_train.bin" in contents(out)
    assert contents(out / "mixes") == contents(tmp_path / "plain/mixes") != {}
    errors = [source["error"] for source in json.loads((out / "summary.json").read_text())["sources"]]
    assert errors == [source.error for source in plain.sources]
    holder = (out / ".corpusmill/locks/a.corpusmill-lock").read_text()
    assert holder.startswith("process ") and not holder.startswith(f"process {command.process.pid} ")
    assert not list(out.glob(".corpusmill/run-*"))
    run = served.api.latest_run()
    assert served.api.task_states(run, 10)["write z"] == "Failed"
    assert any(line["message"].startswith("a: validate") for line in served.api.logs(run))


@pytest.mark.release
def test_processes_share_the_workers_and_stop_on_cancel(served, site, tmp_path):
    options = {
        "input": site.source,
        "sources": {"two": {"path": site.source}},
        "chunk_mb": 0.002,
        "workers": 1,
    }
    site.delay = 0.1
    with on_processes(settings_in(tmp_path, **options), served) as command:
        command.until(lambda: len(list(tmp_path.glob("out/.corpusmill/parts/*/*.claim"))) == 2)
        site.most_at_once, reads = 0, site.reads
        command.until(lambda: site.reads > reads + 10)
        assert site.most_at_once == 1
        run = served.api.latest_run()
        served.api.post(f"/flow_runs/{run}/set_state", state={"type": "CANCELLING"})
        assert "The run was stopped" in command.finish(0).stdout
    assert served.api.final_state(run)["name"] == "Cancelled"
    assert not list(tmp_path.glob("out/*.bin")) and not list(tmp_path.glob("out/.corpusmill/run-*"))
