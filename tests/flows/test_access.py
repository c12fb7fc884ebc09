"""Who may use the server that `serve` starts. A foreign name is only ever a header sent to loopback."""

import asyncio
import json
import re
import socket
import stat
from contextlib import closing, contextmanager, suppress

import httpx
import psutil
import pytest
from anyio.from_thread import start_blocking_portal
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from support.browser import browser_page
from support.prefect import Command, eventually, log_in, password_path, run_arguments, write_source

pytestmark = pytest.mark.integration

SOCKETS = ["events/in", "events/out", "logs/out", "task_runs/subscriptions/scheduled"]
FOREIGN_ORIGINS = ["https://evil.example", "null", "http://127.0.0.1:1", "http://localhost.evil.example"]
FOREIGN_HOSTS = ["evil.example", "127.0.0.1.evil.example", "localhost:80@evil.example"]


def start_run(api, password=None, **headers):
    """As a web page can: with no content type, and so with no preflight. The run is born finished."""
    return httpx.post(
        f"{api.url}/deployments/{api.deployment()['id']}/create_flow_run",
        content=json.dumps({"state": {"type": "COMPLETED"}}),
        auth=password and tuple(password.split(":")),
        headers=headers,
        trust_env=False,
    )


def greeting(api, path, password, host="127.0.0.1", origin=None):
    link = socket.create_connection(("127.0.0.1", api.port))
    with (
        link,
        connect(f"ws://{host}/api/{path}", sock=link, origin=origin, subprotocols=["prefect"]) as websocket,
    ):
        websocket.send(json.dumps({"type": "auth", "token": password}))
        return json.loads(websocket.recv(60))["type"]


def test_a_run_needs_the_password_and_our_own_origin_and_host(served):
    api, before = served.api, len(served.api.runs())
    for password in (None, "admin:", "for:another"):
        assert start_run(api, password).status_code == 401
    for origin in FOREIGN_ORIGINS:
        assert start_run(api, api.password, Origin=origin).status_code == 403
    for host in FOREIGN_HOSTS:
        assert start_run(api, api.password, Host=host, Origin=f"http://{host}").status_code == 403
        page = httpx.get(api.address, headers={"Host": host}, trust_env=False)
        assert page.status_code == 403 and "Open it as 127.0.0.1 or localhost" in page.text
    assert len(api.runs()) == before
    for host in ("127.0.0.1:4200", "localhost:8080", "[::1]:8080"):
        assert start_run(api, api.password, Host=host, Origin=f"http://{host}").status_code == 201


@pytest.mark.parametrize("path", SOCKETS)
def test_so_does_a_websocket(path, served):
    api = served.api
    assert greeting(api, path, api.password, origin="http://127.0.0.1") == "auth_success"
    for password in (None, "admin:"):
        with pytest.raises(ConnectionClosed, match="policy violation"):
            greeting(api, path, password)
    for foreign in ({"origin": "https://evil.example"}, {"host": "evil.example"}):
        with pytest.raises(InvalidStatus, match="403"):
            greeting(api, path, api.password, **foreign)
    link = socket.create_connection(("127.0.0.1", api.port))
    with link, pytest.raises(InvalidStatus, match="403"):  # An old client, which never logs in.
        connect(f"ws://127.0.0.1/api/{path}", sock=link)


@pytest.mark.release
def test_prefects_own_command_starts_a_run_and_the_password_is_in_one_private_file(served, tmp_path):
    api, path = served.api, password_path(served.home, served.api.port)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and str(path) in served.command.stderr
    assert re.fullmatch("admin:[0-9a-f]{32}", api.password)
    secret = api.password.removeprefix("admin:")

    server = {"PREFECT_API_URL": api.url, "PREFECT_API_AUTH_STRING": api.password, "PREFECT_HOME": tmp_path}
    with Command(
        ["deployment", "run", "tokenize-corpus/default"], program=["-m", "prefect"], **server
    ) as cli:
        run = re.search(r"UUID: (\S+)", cli.finish(0).stdout)[1]
    eventually(lambda: len(served.command.descendants()) > 1)
    arguments = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
    assert api.final_state(run)["name"] == "Completed"

    shown = [arguments, served.command.stdout, served.command.stderr, api.get("/admin/settings")]
    assert secret not in json.dumps(shown)
    files = [file for file in served.folder.rglob("*") if file.is_file()]
    assert [file for file in files if secret.encode() in file.read_bytes()] == [path]


def test_the_password_goes_to_no_other_server_and_to_no_proxy(served, site, tmp_path):
    """The site stands for another user's listener, on the port of a `serve` that was killed."""
    write_source(tmp_path / "in", 5)
    site.refuses, address = True, f"http://127.0.0.1:{site.server_port}"
    arguments = run_arguments(tmp_path / "in", tmp_path / "out")
    left = password_path(served.home, site.server_port)
    left.write_text("admin:left-behind\n")
    try:
        with Command(arguments, PREFECT_HOME=served.home, PREFECT_API_URL=f"{address}/api") as command:
            assert "status 401" in command.finish(1).stderr
        assert site.authorization is None

        del site.authorization
        proxy = {"http_proxy": address, "no_proxy": "127.0.0.10"}
        with Command(arguments, PREFECT_HOME=served.home, **proxy) as command:
            assert served.api.url in command.finish(0).stderr
        assert not hasattr(site, "authorization")
    finally:
        left.unlink()


@contextmanager
def tunnel(port):
    """Yields another port that leads to this one, as `ssh -L` gives."""

    async def copy(reader, writer):
        with suppress(ConnectionError), closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def forward(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    with start_blocking_portal() as portal:
        server = portal.call(asyncio.start_server, forward, "127.0.0.1", 0)
        yield server.sockets[0].getsockname()[1]
        portal.call(server.close)


@pytest.mark.release
@pytest.mark.parametrize(("ui", "host"), [("/v2", "localhost"), ("", "127.0.0.1")])
def test_both_uis_log_in_through_a_tunnel_and_ask_again_for_an_outdated_password(ui, host, served):
    with tunnel(served.api.port) as port, browser_page() as page:
        asked = []
        page.on("request", lambda request: "authorization" in request.headers and asked.append(request.url))
        page.goto(f"http://{host}:{port}{ui}/deployments")
        log_in(page, served.api.password)
        page.get_by_text("tokenize-corpus").first.wait_for()

        page.evaluate("localStorage['prefect-password'] = btoa('admin:of-the-last-serve')")
        page.reload()
        log_in(page, served.api.password)
        page.get_by_text("tokenize-corpus").first.wait_for()
        assert ("/v2/" in page.url) == bool(ui)
        assert {url.split("/")[2] for url in asked} == {f"{host}:{port}"}
