import json
import re
import shutil
import signal
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from datetime import datetime
from pathlib import Path

import httpx
import pytest

from corpusmill.runs.plan import plan_run
from corpusmill.settings.layers import load_settings
from support.browser import browser_page
from support.building import contents
from support.prefect import Api, Command, eventually, free_port, log_in, run_arguments, write_source
from support.prefect_site import DOCUMENTS, SLOW, SLOW_FLAGS

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]


def test_a_run_through_the_api_gets_the_credentials_and_the_server_does_not(served):
    api, posted = served.api, len(served.site.posts)
    served.site.faults = 1000
    run = api.trigger(force=True)
    served.command.says("warning: .* Trying again in 1 s")
    served.site.faults = 0
    state = api.final_state(run)
    assert state["name"] == "Completed"
    assert Path(state["message"].partition("report.html are in ")[2]).samefile(served.folder / "out")
    tasks = api.tasks(run, 3)
    assert {name: row["train_tokens"] for name, row in api.summary(run).items()} == {
        "news": 4936,
        "remote": 3 * DOCUMENTS,
        "wiki": 80,
    }
    assert (served.folder / "out/news_train.bin").stat().st_size == 4936 * 4
    eventually(lambda: any("Finished" in log["message"] and not log["task_run_id"] for log in api.logs(run)))
    lines = [log["message"] for log in api.logs(run) if log["task_run_id"] == tasks["news"]["id"]]
    assert "news: validate: 4,936 train tokens" in lines
    assert [(path, body["ok"]) for path, body in served.site.posts[posted:]] == [("/hook/sesame", True)]
    served.command.says("Completed. Sources: 3 built")

    deployment = api.deployment()
    shown = {
        "input": str(served.folder / "in"),
        "tokenizer": "binaryllm",
        "output": str(served.folder / "out"),
    }
    assert deployment["parameters"] == shown
    assert api.get(f"/flow_runs/{run}")["parameters"] == shown | {"force": True}
    assert f'notify_url: "http://127.0.0.1:{served.site.server_port}/***"' in deployment["description"]
    assert served.site.authorization == "Basic cmVhZGVyOmh1bnRlcjI="  # reader:hunter2
    stored = b"".join(path.read_bytes() for path in served.home.rglob("*") if path.is_file())
    assert b"/remote.jsonl" in stored
    assert b"hunter2" not in stored
    assert b"sesame" not in stored


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"input": "vanished"}, "vanished: the input does not exist"),
        ({"settings": "seed = 1\nretries = 99"}, "Settings: retries: 99 will not do"),
    ],
)
def test_a_run_that_cannot_start_is_one_error_and_is_posted(changes, shown, served, tmp_path):
    before = len(served.site.posts)
    run = served.api.trigger(output=tmp_path / "out", **changes)
    state = served.api.final_state(run)
    assert state["name"] == "Failed"
    assert shown in state["message"]
    ((level, line),) = served.api.problems(run)
    assert level == "ERROR" and shown in line and "\n" not in line
    ((_, body),) = served.site.posts[before:]
    assert not body["ok"]
    assert body["error"] == state["message"]


def test_the_api_refuses_settings_as_an_object(served):
    with pytest.raises(httpx.HTTPStatusError, match="409") as refusal:
        served.api.trigger(settings={"limit": 100})
    assert "Give settings as lines of a config file" in refusal.value.response.text


def test_serve_tells_of_each_result_once_and_of_a_retry(served):
    api, create = served.api, f"/deployments/{served.api.deployment()['id']}/create_flow_run"

    def move(run, kind, line):
        api.post(f"/flow_runs/{run}/set_state", state={"type": kind}, force=True)
        served.command.says(line)

    old = api.post(create, name="old", state={"type": "RUNNING"})["id"]
    move(old, "FAILED", "Run old: Failed")
    later = [api.post(create, name=f"later{n}", state={"type": "COMPLETED"})["id"] for n in range(12)]
    served.command.says("Run later11: Completed")
    api.post(f"/flow_runs/{later[-1]}/set_state", state={"type": "PENDING"}, force=True)
    move(old, "RUNNING", "Run old, attempt 2: Running")
    move(old, "COMPLETED", "Run old, attempt 2: Completed")
    lines = [line for line in served.command.messages if line.startswith(("Run old", "Run later"))]
    assert len(lines) == len(set(lines))


def cancel_at_work(api, run):
    def bars():
        return [bar for bar in api.artifacts(run, "progress") if bar["task_run_id"] and bar["data"] > 0]

    assert eventually(bars)[0]["description"].startswith("` remote ` tokenize: ")
    api.post(f"/flow_runs/{run}/set_state", state={"type": "CANCELLING"})


def test_progress_shows_and_cancel_stops_the_work(served, site, tmp_path):
    site.delay = 0.2
    run = served.api.trigger(
        output=tmp_path, only="remote", settings=f'{SLOW}[sources.remote]\npath = "{site.source}"'
    )
    cancel_at_work(served.api, run)
    eventually(lambda: served.command.descendants() == served.command.servers(), 15)
    assert served.api.final_state(run)["name"] == "Cancelled"
    assert not list(tmp_path.glob("*.bin"))
    assert "stopped" in served.site.posts[-1][1]["error"]


def test_cancel_stops_a_run_from_the_command_line_too(served, site, tmp_path):
    site.delay = 0.2
    with Command(run_arguments(site.source, tmp_path, *SLOW_FLAGS), PREFECT_HOME=served.home) as command:
        command.until(lambda: site.reads)
        cancel_at_work(served.api, run := served.api.latest_run())
        command.process.wait(15)
        command.finish(130)
    assert served.api.final_state(run)["name"] == "Cancelled"


def open_form(page, api, ui):
    page.goto(f"{api.address}{ui}/deployments/deployment/{api.deployment()['id']}/run")
    page.get_by_text("Lines of a config file").wait_for()


def fill(page, title, text):
    label = page.get_by_text(re.compile(rf"^{title}\s*\(Optional\)$"))
    label.locator("xpath=following::*[self::textarea or self::input][1]").fill(text)


def submit(page):
    with page.expect_response("**/create_flow_run") as answer:
        page.get_by_role("button", name="Submit").click()
    return answer.value.json()["id"]


@pytest.fixture(scope="module")
def page(served):
    with browser_page() as page:
        page.goto(served.api.address)
        log_in(page, served.api.password)
        yield page


@pytest.mark.release
@pytest.mark.parametrize("ui", ["/v2", ""])
def test_the_example_of_each_help_text_runs(ui, served, page):
    shutil.rmtree(served.folder / "trials", ignore_errors=True)
    for name in ("news", "wiki", "other"):
        (served.folder / "corpus" / name).mkdir(parents=True, exist_ok=True)
        lines = (json.dumps({"text": f"{word} {n}"}) + "\n" for n in range(80) for word in ("한글", "Latin"))
        (served.folder / "corpus" / name / "a.jsonl").write_text("".join(lines))
    open_form(page, served.api, ui)
    form = page.locator("body").inner_text()
    examples = dict(re.findall(r"(\w+) \(Optional\)\s+.* Example: (.*)", form))
    assert list(examples) == ["Input", "Tokenizer", "Output", "Only", "Limit", "Settings"]
    for title, example in examples.items():
        fill(page, title, example)
    run = submit(page)
    state = served.api.final_state(run)
    assert state["name"] == "Completed", state["message"]
    assert {name: row["documents"] for name, row in served.api.summary(run).items()} == {
        "news": 50,
        "wiki": 50,
    }
    assert len(list(served.folder.glob("trials/20*/*_train.bin"))) == 2
    typed = {title.lower(): example for title, example in examples.items()}
    assert served.api.get(f"/flow_runs/{run}")["parameters"] == typed | {"limit": 100, "force": False}
    page.goto(f"{served.api.address}{ui}/artifacts/artifact/{served.api.artifacts(run, 'table')[0]['id']}")
    assert page.get_by_role("row").filter(has_text="wiki").inner_text().split()[:3] == ["wiki", "built", "50"]


@pytest.mark.release
def test_a_failed_run_from_the_older_form_keeps_text_as_text_in_both_uis(served, page, tmp_path):
    api, posted, names = (
        served.api,
        len(served.site.posts),
        ["__raw__", "# H ![i](x.png)", "`<img src=x.png>&lt;"],
    )
    for name in names:
        write_source(tmp_path / "in" / name, 5)
    (tmp_path / "in/undecided").mkdir()
    (tmp_path / "in/undecided/a.jsonl").write_text('{"![j](x.png)": "a", "**b**": "c"}\n' * 3)
    open_form(page, api, "")
    fill(page, "Input", f"{tmp_path}/in ")
    fill(page, "Output", f" {tmp_path}/*out*\n")
    fill(page, "Settings", 'name = "my_{source}"\n[sources.remote]\nskip = true')
    run = submit(page)
    assert api.final_state(run)["name"] == "Failed"
    assert (tmp_path / "*out*/my___raw___train.bin").stat().st_size == 20 * 4
    assert [body["ok"] for _, body in served.site.posts[posted:]] == [False]
    problems = api.problems(run)
    assert {level for level, line in problems if "of its tokens are duplicates" in line} == {"WARNING"}
    errors = [line for level, line in problems if level == "ERROR"]
    assert len(errors) == 2  # The task's, and the run's.
    assert all("with --text-column" in line and "\n" not in line for line in errors)

    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    for ui in ("", "/v2"):
        page.goto(f"{api.address}{ui}/artifacts/artifact/{api.artifacts(run, 'table')[0]['id']}")
        assert "'![j](x.png)', '**b**'" in page.get_by_role("row").filter(has_text="undecided").inner_text()
        table = page.get_by_role("table").inner_text()
        assert [name for name in names if name not in table] == []
        page.get_by_text(f"{tmp_path}/*out*", exact=True).wait_for()
        box = page.locator("code", has_text="'![j](x.png)', '**b**'").first.bounding_box()
        assert box["x"] + box["width"] <= 1280 and box["y"] + box["height"] <= 900
    assert [url for url in fetched if url.endswith("x.png")] == []


@pytest.mark.release
def test_a_work_pool_gives_the_bytes_of_a_run_without_prefect(served, tmp_path):
    api = served.api
    shutil.copy(ROOT / "prefect.yaml", tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    client = {
        "program": ["-m", "prefect", "--no-prompt"],
        "PREFECT_HOME": tmp_path / "home",
        "PREFECT_API_URL": api.url,
        "PREFECT_API_AUTH_STRING": api.password,
        "DO_NOT_TRACK": 1,
    }
    start = ["worker", "start", "--pool", "corpusmill", "--type", "process", "--limit", 1]
    plain = [
        "run",
        "--config",
        "examples/nightly.toml",
        "--output",
        "plain",
        "--cache-dir",
        "cache",
        "--no-prefect",
    ]
    with Command(start, PREFECT_WORKER_QUERY_SECONDS=1, **client) as worker:
        with Command([*plain, "--seed", 7], cwd=tmp_path) as command:
            command.finish(0)
        worker.until(lambda: api.post("/work_pools/filter"))
        with Command(["deploy", "--all"], cwd=tmp_path, PWD=tmp_path, **client) as command:
            command.finish(0)
        pool = api.get("/deployments/name/tokenize-corpus/pool")
        assert pool["parameter_openapi_schema"] == api.deployment()["parameter_openapi_schema"]
        run = api.post(f"/deployments/{pool['id']}/create_flow_run", parameters={"settings": "seed = 7"})[
            "id"
        ]
        assert api.final_state(run)["name"] == "Completed", worker.stderr
    (output,) = tmp_path.glob("out/20*")
    assert contents(output) == contents(tmp_path / "plain") != {}


def test_serve_joins_a_configured_server(served):
    arguments = [
        "serve",
        "--config",
        served.folder / "job.toml",
        "--cron",
        "0 3 1 1 *",
        "--timezone",
        "Asia/Seoul",
    ]
    url = served.api.url.replace("127.0.0.1", "localhost")
    with Command(arguments, PREFECT_HOME=served.home, PREFECT_API_URL=url) as command:
        command.says("Serving")
        assert not command.descendants()
        ticks = eventually(lambda: [run for run in served.api.runs() if run["auto_scheduled"]])
        assert datetime.fromisoformat(ticks[0]["expected_start_time"]).strftime("%m-%d %H") == "12-31 18"
        command.send(signal.SIGTERM)
        command.finish(0)
    assert served.api.deployment()["paused"]


def test_cron_runs_one_at_a_time_skips_missed_ticks_and_outlives_its_server(site, home, tmp_path):
    port = free_port()
    arguments = run_arguments(
        site.source, tmp_path / "out", "--force", "--notify-url", site.webhook, *SLOW_FLAGS
    )
    arguments = ["serve", *arguments[1:], "--port", port, "--cron", "* * * * * *"]  # Every second.
    own = {
        "PREFECT_SERVER_API_AUTH_STRING": "me:my own",
        "PREFECT_SERVER_UI_API_URL": "https://our.example/api",
    }
    with Command(arguments, PREFECT_HOME=home, **own) as command:
        command.says("Completed")
        site.delay = 0.2
        command.says("(?s)Completed.*Running")
        (server,) = command.servers()
        server.kill()
        eventually(lambda: server not in command.servers())
        with pytest.raises(OSError, match="already in use"):  # Nobody can take its place meanwhile.
            socket.create_server(("127.0.0.1", port))
        command.says("Starting it again")
        api = Api(port, home)
        assert api.password == "me:my own"
        by_proxy = {"Host": "our.example", "Origin": "https://our.example"}
        assert httpx.get(f"{api.url}/health", headers=by_proxy, timeout=60, trust_env=False).is_success
        ticks = [run for run in api.runs() if run["auto_scheduled"]]
        done, running = sorted((run for run in ticks if run["run_count"]), key=lambda run: run["start_time"])
        assert (done["state_name"], running["state_name"]) == ("Completed", "Running")
        assert done["end_time"] < running["start_time"]
        between = [
            run["state_name"]
            for run in ticks
            if done["expected_start_time"] < run["expected_start_time"] < running["expected_start_time"]
        ]
        assert set(between) == {"Skipped"}

        command.send(signal.SIGINT)
        command.finish(0)
    assert [body["ok"] for _, body in site.posts] == [True, False]
    assert not list(home.glob("*.password"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--only", "absent"], "no such source"),
        (["--cron", "nightly"], "is no schedule"),
        (["--cron", "0 3 * * *", "--timezone", "Mars/Olympus"], "no such zone"),
        (["--port", "taken"], "already in use"),
    ],
)
def test_serve_refuses_bad_settings(flags, message, site, tmp_path):
    write_source(tmp_path / "in", 5)
    flags = [site.server_port if flag == "taken" else flag for flag in flags]
    arguments = ["serve", *run_arguments(tmp_path / "in", tmp_path / "out", *flags)[1:]]
    with Command(arguments, PREFECT_HOME=tmp_path / "home") as command:
        (line,) = command.finish(2).stderr.splitlines()
    assert message in line


def test_the_nightly_example_is_valid():
    settings = load_settings({}, config=ROOT / "examples/nightly.toml")
    assert [job.name for job in plan_run(settings).jobs] == ["en_recipes", "ko_weather", "walks"]


def test_a_submit_waits_for_another_writer_to_the_database(served):
    api = served.api
    create = f"/deployments/{api.deployment()['id']}/create_flow_run"
    with closing(sqlite3.connect(served.home / "prefect.db", 60)) as database, ThreadPoolExecutor() as thread:
        database.execute("BEGIN IMMEDIATE")
        submitted = thread.submit(api.post, create, state={"type": "COMPLETED"})
        wait([submitted], 1)  # For the request to meet the lock.
        database.rollback()
    assert submitted.result()["state_type"] == "COMPLETED"
