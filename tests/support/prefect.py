"""corpusmill's commands as real processes, and Prefect's API to judge them by."""

import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import httpx
import psutil

FINAL = {"COMPLETED", "FAILED", "CANCELLED", "CRASHED"}


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.2)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def write_source(folder, documents):
    """With binaryllm, each document is three ids and EOS."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({"text": f"{number:06}"}) + "\n" for number in range(documents))
    (folder / "part.jsonl").write_text("".join(lines))


def write_bad_source(folder):
    folder.mkdir(parents=True)
    (folder / "part.parquet").write_bytes(b"PAR1 cut short")


def run_arguments(source, output, *flags):
    return ["run", source, "--tokenizer", "binaryllm", "--output", output, "--val-fraction", "0", *flags]


class Command:
    """A Python process in a process group of its own, as a shell starts it."""

    def __init__(self, arguments, *, program=("-m", "corpusmill"), cwd=None, **variables):
        self._mark = str(uuid.uuid4())  # Inherited by whatever it starts.
        self._folder = tempfile.TemporaryDirectory()
        environment = os.environ | {"TEST_MARK": self._mark} | variables
        with Path(self._folder.name, "out").open("w") as out, Path(self._folder.name, "err").open("w") as err:
            self.process = subprocess.Popen(
                [sys.executable, *program, *map(str, arguments)],
                cwd=cwd,
                env={name: str(value) for name, value in environment.items() if value is not None},
                stdout=out,
                stderr=err,
                process_group=0,
            )

    @property
    def stdout(self):
        return Path(self._folder.name, "out").read_text()

    @property
    def stderr(self):
        return Path(self._folder.name, "err").read_text()

    @property
    def messages(self):
        """Without the progress lines that a slow machine adds."""
        return [line for line in self.stderr.splitlines() if " s left; " not in line]

    def until(self, condition):
        eventually(lambda: condition() or self.process.poll() is not None)
        assert condition(), self.stderr

    def says(self, pattern):
        self.until(lambda: re.search(pattern, self.stderr))

    def descendants(self):
        """All that it started and that still runs, orphans included."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TEST_MARK") == self._mark
            and process.pid != self.process.pid
        ]

    def servers(self):
        children = psutil.Process(self.process.pid).children()
        return [c for c in children if "server_process.py" in str(c.as_dict(["cmdline"])["cmdline"])]

    def send(self, number):
        """Ctrl-C reaches the whole group; other signals, the process alone."""
        (os.killpg if number == signal.SIGINT else os.kill)(self.process.pid, number)

    def finish(self, status):
        assert self.process.wait(150) == status, self.stderr
        assert "Traceback" not in self.stderr
        eventually(lambda: not self.descendants(), 3)
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (self.process, *self.descendants()):
            process.kill()
        self.process.wait()


def log_in(page, password):
    """On the login page of either UI."""
    field = page.locator("input[type=password]")
    field.fill(password)
    field.press("Enter")
    field.wait_for(state="detached")


def password_path(home, port):
    return home / f"corpusmill-{port}@{socket.gethostname()}.password"


class Api:
    def __init__(self, port, home):
        self.port, self.address = port, f"http://127.0.0.1:{port}"
        self.url = f"{self.address}/api"
        self.password = password_path(home, port).read_text().strip()
        auth = tuple(self.password.split(":"))
        self._client = httpx.Client(base_url=self.url, auth=auth, timeout=60, trust_env=False)

    def get(self, path):
        return self._client.get(path).raise_for_status().json()

    def post(self, path, **body):
        return self._client.post(path, json=body).raise_for_status().json()

    def deployment(self):
        return self.get("/deployments/name/tokenize-corpus/default")

    def trigger(self, **changes):
        parameters = json.loads(json.dumps(changes, default=str))
        return self.post(f"/deployments/{self.deployment()['id']}/create_flow_run", parameters=parameters)[
            "id"
        ]

    def runs(self):
        return self.post("/flow_runs/filter", sort="EXPECTED_START_TIME_DESC")

    def latest_run(self):
        return next(run["id"] for run in self.runs() if run["start_time"])

    def final_state(self, run):
        eventually(lambda: self.get(f"/flow_runs/{run}")["state_type"] in FINAL)
        return self.get(f"/flow_runs/{run}")["state"]

    def tasks(self, run, count):
        """By name, once that many have ended."""

        def ended():
            found = self.post("/task_runs/filter", flow_runs={"id": {"any_": [run]}})
            return sum(task["state_type"] in FINAL for task in found) >= count and found

        return {task["name"]: task for task in eventually(ended)}

    def task_states(self, run, count):
        return {name: task["state_name"] for name, task in self.tasks(run, count).items()}

    def logs(self, run):
        return self.post("/logs/filter", logs={"flow_run_id": {"any_": [run]}})

    def problems(self, run):
        """The level and text of each line that is more than information, once the run's error has come."""

        def found():
            lines = [log for log in self.logs(run) if log["level"] > logging.INFO]
            return any(log["level"] == logging.ERROR and not log["task_run_id"] for log in lines) and lines

        return [(logging.getLevelName(log["level"]), log["message"]) for log in eventually(found)]

    def artifacts(self, run, kind):
        return self.post(
            "/artifacts/filter", artifacts={"flow_run_id": {"any_": [run]}, "type": {"any_": [kind]}}
        )

    def summary(self, run):
        """By source. A name that Markdown would change is stored as a list of one."""
        (table,) = self.artifacts(run, "table")
        return {"".join(row["source"]): row for row in json.loads(table["data"])}
