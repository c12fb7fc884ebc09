import json
import sqlite3
from contextlib import closing

import pytest

from corpusmill import Settings, build
from corpusmill.sources.locations import RETRY_DELAYS
from support.prefect import Command, free_port, run_arguments, write_bad_source, write_source
from support.prefect_site import DOCUMENTS


def query(home, sql):
    with closing(sqlite3.connect(home / "prefect.db")) as database:
        return database.execute(sql).fetchall()


def test_a_read_only_home_is_no_obstacle_and_json_is_alone_on_stdout(first_run):
    sources = json.loads(first_run.command.stdout)["sources"]
    assert [source["train_tokens"] for source in sources] == list(range(4, 84, 4))
    assert (first_run.folder / "out/s20_train.bin").stat().st_size == 80 * 4
    moved, waiting, *overlaps = first_run.command.messages
    assert len(overlaps) == 14 and all("of its tokens are duplicates" in line for line in overlaps)
    assert "takes no files" in moved
    assert waiting.startswith("Starting a temporary Prefect server")


def test_the_temporary_server_records_everything_before_it_goes(first_run, home):
    assert query(home, "select name from flow") == [("tokenize-corpus",)]
    assert query(home, "select state_name from flow_run") == [("Completed",)]
    tasks = query(home, "select name, state_name from task_run order by name")
    assert tasks == [(f"s{number:02}", "Completed") for number in range(1, 21)]
    assert query(home, "select count(*) from log where message like 's__: validate: %'") == [(20,)]
    assert query(home, "select key from artifact") == [("corpusmill-summary",)]


FROM_PYTHON = """
import json, os, shutil, sys

class TelemetryAtImport:
    def find_spec(self, name, *_):
        if name == "prefect":
            print(os.environ.get("DO_NOT_TRACK"), os.environ.get("PREFECT_SERVER_ANALYTICS_ENABLED"))

sys.meta_path.insert(0, TelemetryAtImport())
from corpusmill import CorpusmillError, Settings
from corpusmill.flows import tokenize_corpus
from prefect import Flow

settings = Settings(input="in", tokenizer="binaryllm", output="out", val_fraction=0)
print(isinstance(tokenize_corpus, Flow), [source.status for source in tokenize_corpus(settings).sources])
renamed = tokenize_corpus.with_options(name="renamed")
state = renamed(settings.model_copy(update={"notify_url": sys.argv[1]}), return_state=True)
print(state.result().sources[0].status)
try:
    tokenize_corpus(settings.model_copy(update={"input": "absent"}))
except CorpusmillError as error:
    print(type(error).__name__)
"""


@pytest.mark.integration
def test_the_flow_from_python(home, site, tmp_path):
    write_source(tmp_path / "in/news", 5)
    unset = {"DO_NOT_TRACK": None, "PREFECT_SERVER_ANALYTICS_ENABLED": None}
    with Command(
        [site.webhook], program=["-c", FROM_PYTHON], cwd=tmp_path, PREFECT_HOME=home, **unset
    ) as command:
        command.finish(0)
    assert command.stdout.splitlines() == ["1 false", "True ['built']", "cached", "SettingsError"]
    states = query(home, "select state_name from task_run where name = 'news' order by start_time")
    assert states == [("Completed",), ("Cached",)]
    renamed = "select parameters from flow_run join flow on flow.id = flow_id where flow.name = 'renamed'"
    ((parameters,),) = query(home, renamed)
    assert json.loads(parameters)["settings"]["notify_url"] == site.webhook.replace("hook/sesame", "***")
    assert [path for path, _ in site.posts] == ["/hook/sesame"]


@pytest.mark.integration
def test_the_manifest_decides_what_is_cached(served, tmp_path):
    for name in ("same", "gone", "damaged", "grown"):
        write_source(tmp_path / "in" / name, 5)
    out = tmp_path / "out"
    build(Settings(input=tmp_path / "in", tokenizer="binaryllm", output=out, val_fraction=0))
    right = (out / "same_train.bin").read_bytes()
    (out / "gone_train.bin").unlink()
    (out / "damaged_train.bin").write_bytes(bytes(len(right)))
    write_source(tmp_path / "in/grown", 6)

    def states(*flags):
        with Command(run_arguments(tmp_path / "in", out, *flags), PREFECT_HOME=served.home) as command:
            assert served.api.url in command.finish(0).stderr  # Found without PREFECT_API_URL.
        return served.api.task_states(served.api.latest_run(), 4)

    assert states() == {"same": "Cached", "gone": "Completed", "damaged": "Completed", "grown": "Completed"}
    assert (out / "gone_train.bin").read_bytes() == (out / "damaged_train.bin").read_bytes() == right
    assert served.api.tasks(served.api.latest_run(), 4)["same"]["state"]["message"] == "20 tokens"
    assert set(states().values()) == {"Cached"}
    # Prefect replayed them all: a task that runs leaves a message.
    assert not any(task["state"]["message"] for task in served.api.tasks(served.api.latest_run(), 4).values())
    assert {its["status"] for its in json.loads((out / "summary.json").read_text())["sources"]} == {"cached"}
    (out / "same_train.bin").unlink()  # Prefect's cache still has its outcome.
    assert states() == {"same": "Completed", "gone": "Cached", "damaged": "Cached", "grown": "Cached"}
    assert (out / "same_train.bin").read_bytes() == right


@pytest.mark.integration
def test_a_passing_fault_is_retried_and_bad_data_is_not(served, site, tmp_path):
    odd = "a|b *{c}* <i>&%"
    write_source(tmp_path / "in" / odd, 5)
    write_bad_source(tmp_path / "in/bad")
    (tmp_path / "job.toml").write_text(f'[sources.remote]\npath = "{site.source}"\n')
    site.faults = len(RETRY_DELAYS) + 1  # One more than a request outlasts by itself.
    flags = ["--config", tmp_path / "job.toml", "--notify-url", site.webhook]
    arguments = run_arguments(tmp_path / "in", tmp_path / "out", *flags)
    server = {"PREFECT_API_URL": served.api.url, "PREFECT_API_AUTH_STRING": served.api.password}
    with Command(arguments, PREFECT_HOME=tmp_path / "home", **server) as command:
        command.finish(1)
    assert "Trying again in 1 s" in command.stderr
    assert "error: 'bad' failed" in command.stderr

    api, run = served.api, served.api.latest_run()
    attempts = {name: (task["state_name"], task["run_count"]) for name, task in api.tasks(run, 3).items()}
    assert attempts == {odd: ("Completed", 1), "bad": ("Failed", 1), "remote": ("Completed", 2)}
    assert api.final_state(run)["name"] == "Failed"
    table = api.summary(run)
    assert {name: row["train_tokens"] for name, row in table.items()} == {
        odd: 20,
        "bad": 0,
        "remote": 4 * DOCUMENTS,
    }
    assert "part.parquet" in table["bad"]["error"]
    assert [(path, body["ok"]) for path, body in site.posts] == [("/hook/sesame", False)]
    stored = json.dumps(
        [api.get(f"/flow_runs/{run}"), api.tasks(run, 3), api.logs(run), table, command.stderr]
    )
    assert "hunter2" not in stored
    assert "sesame" not in stored


@pytest.mark.integration
def test_a_configured_server_that_is_down_is_one_line(site, tmp_path):
    write_source(tmp_path / "in", 5)
    url = f"http://127.0.0.1:{free_port()}/api"
    arguments = run_arguments(tmp_path / "in", tmp_path / "out", "--notify-url", site.webhook)
    with Command(arguments, PREFECT_HOME=tmp_path / "home", PREFECT_API_URL=url) as command:
        (line,) = command.finish(1).messages
    assert url in line
    assert "unset PREFECT_API_URL" in line
    assert [url in body["error"] for _, body in site.posts] == [True]


@pytest.mark.integration
def test_prefect_cloud_and_a_server_with_a_password_get_their_own_advice(site, tmp_path):
    program = """
import sys
from corpusmill.flows.connection import probe, unreachable, using

for url in sys.argv[1:]:
    with using(url):
        print(unreachable(url, probe()))
"""
    site.refuses, address = True, f"http://127.0.0.1:{site.server_port}"
    urls = [f"{address}/cloud/api/accounts/1/workspaces/2", f"{address}/api"]
    variables = {"PREFECT_HOME": tmp_path, "PREFECT_CLOUD_API_URL": f"{address}/cloud/api"}
    with Command(urls, program=["-c", program], **variables) as command:
        cloud, own = command.finish(0).stdout.splitlines()
    assert "status 401" in cloud and "PREFECT_API_KEY" in cloud and "AUTH_STRING" not in cloud
    assert "status 401" in own and "PREFECT_API_AUTH_STRING" in own


@pytest.mark.integration
def test_a_server_in_the_profile_leaves_the_home_without_a_database(tmp_path):
    write_source(tmp_path / "in", 5)
    url, home = f"http://127.0.0.1:{free_port()}/api", tmp_path / "home"
    home.mkdir()
    (home / "profiles.toml").write_text(f'active = "a"\n[profiles.a]\nPREFECT_API_URL = "{url}"\n')
    with Command(run_arguments(tmp_path / "in", tmp_path / "out"), PREFECT_HOME=home) as command:
        (line,) = command.finish(1).messages
    assert url in line
    assert [path.name for path in home.iterdir()] == ["profiles.toml"]
