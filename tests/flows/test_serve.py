import json
import signal
from datetime import datetime
from pathlib import Path

import pytest

from corpusmill import Settings
from corpusmill.runs.plan import plan_run
from corpusmill.settings.layers import load_settings
from support.browser import browser_page
from support.prefect import Api, Command, eventually, free_port, run_arguments, write_bad_source, write_source
from support.prefect_site import DOCUMENTS, SLOW, SLOW_FLAGS


def test_a_run_through_the_api_gets_the_credentials_and_the_server_does_not(served):
    api, posted = served.api, len(served.site.posts)
    run = api.trigger(force=True)
    assert api.final_state(run)["name"] == "Completed"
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

    settings = api.deployment()["parameters"]["settings"]
    assert settings["input"] == str(served.folder / "in")
    assert settings["notify_url"].endswith("/***")
    assert served.site.authorization == "Basic cmVhZGVyOmh1bnRlcjI="  # reader:hunter2
    stored = b"".join(path.read_bytes() for path in served.home.rglob("*") if path.is_file())
    assert b"/remote.jsonl" in stored
    assert b"hunter2" not in stored
    assert b"sesame" not in stored


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": "bad"}, "part.parquet"),
        ({"input": "vanished"}, "vanished"),
        ({"pack": "blocks"}, "--seq-len"),
    ],
)
def test_a_failed_run_is_posted_too(changes, message, served, tmp_path):
    write_bad_source(tmp_path / "bad")
    changes = {key: tmp_path / value if key == "input" else value for key, value in changes.items()}
    posted = len(served.site.posts)
    state = served.api.final_state(served.api.trigger(output=tmp_path / "out", sources={}, **changes))
    assert state["name"] == "Failed"
    assert message in state["message"]
    ((_, body),) = served.site.posts[posted:]
    assert not body["ok"]
    assert message in json.dumps(body)


def cancel_at_work(api, run):
    def bars():
        return [bar for bar in api.artifacts(run, "progress") if bar["task_run_id"] and bar["data"] > 0]

    assert eventually(bars)[0]["description"].startswith("` remote ` tokenize: ")
    api.post(f"/flow_runs/{run}/set_state", state={"type": "CANCELLING"})


def test_progress_shows_and_cancel_stops_the_work(served, site, tmp_path):
    site.delay = 0.2
    run = served.api.trigger(input=site.source, output=tmp_path, sources={}, **SLOW)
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


def submit(page):
    with page.expect_response("**/create_flow_run") as answer:
        page.get_by_role("button", name="Submit").click()
    return answer.value


def test_a_run_from_the_form(served, tmp_path):
    api = served.api
    with browser_page() as page:
        page.goto(f"{api.address}/v2/deployments/deployment/{api.deployment()['id']}/run")
        page.get_by_role("textbox", name="Output").fill(str(tmp_path))
        form = page.locator("body").inner_text()
        assert [name for name, field in Settings.model_fields.items() if field.description not in form] == []
        while submit(page).status == 503:  # SQLite is busy.
            pass
        run = page.get_by_role("link", name="View run").get_attribute("href").rpartition("/")[2]
        assert api.final_state(run)["name"] == "Completed"
        page.goto(f"{api.address}/v2/artifacts/artifact/{api.artifacts(run, 'table')[0]['id']}")
        for source, tokens in (("news", 4936), ("remote", 3 * DOCUMENTS), ("wiki", 80)):
            cells = page.get_by_role("row").filter(has_text=source).inner_text().replace(",", "").split()
            assert cells[:2] == [source, "built"]
            assert str(tokens) in cells
    assert (tmp_path / "wiki_train.bin").stat().st_size == 80 * 4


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
    with Command(arguments, PREFECT_HOME=served.home, PREFECT_API_URL=served.api.url) as command:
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
    with Command(arguments, PREFECT_HOME=home) as command:
        command.says("Completed")
        site.delay = 0.2
        command.says("(?s)Completed.*Running")
        command.servers()[0].kill()
        command.says("Starting it again")
        api = Api(port)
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
    assert not (home / "corpusmill-server.json").exists()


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
    settings = load_settings({}, config=Path(__file__).parents[2] / "examples/nightly.toml")
    assert [job.name for job in plan_run(settings).jobs] == ["en_recipes", "ko_weather", "walks"]
