"""The script that runs Prefect's server on an inherited socket: server_process.py SOCKET temporary|full.

It opens the database once a line has come on its standard input. It ends as soon as that input closes,
so it never outlives its parent, however that one dies.
compose.yaml runs `guarded_app` by itself.
"""

import asyncio
import gc
import os
import re
import socket
import sqlite3
import sys
import tempfile
import threading
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_REFUSAL = (
    "This request's Host or Origin is not this server's. Open it as 127.0.0.1 or localhost. "
    "Behind a proxy, set PREFECT_SERVER_UI_API_URL to the API's public address."
)
_USED_BY_A_RUN = {"/admin", "/artifacts", "/events", "/flow_runs", "/flows", "/logs", "/task_runs"}


def guarded_app(*, temporary: bool = False) -> ASGIApp:
    """Prefect's app, closed to other sites' pages (Origin) and to names that were rebound to this machine (Host).

    Prefect checks the password itself, on the API and on its websockets, but neither of these headers.
    """
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    app, settings = create_app(ephemeral=temporary), get_current_settings()
    public, internal = urlsplit(settings.server.ui.api_url or ""), urlsplit(settings.api.url or "")
    hosts = {"127.0.0.1", "localhost", "::1", public.hostname, internal.hostname} - {None}
    origins = {f"{public.scheme}://{public.netloc}", *settings.server.api.cors_allowed_origins.split(",")}

    def is_foreign(request: HTTPConnection) -> bool:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        name = re.sub(r":\d+$", "", host).strip("[]").lower()  # A tunnel may have any port.
        return name not in hosts or origin not in {None, f"http://{host}", *origins}

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not is_foreign(HTTPConnection(scope)):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})  # Before the handshake, this is status 403.
        else:
            await PlainTextResponse(_REFUSAL, 403)(scope, receive, send)

    return guarded


def _route_a_run_first() -> None:
    """FastAPI prepares each router that a request passes on its way. A run then passes a third of the routes."""
    from prefect.server.api import server

    routers: Any = sorted(server.API_ROUTERS, key=lambda router: router.prefix not in _USED_BY_A_RUN)
    server.API_ROUTERS = routers


def _follow_parent(wanted: threading.Event) -> None:
    while os.read(sys.stdin.fileno(), 1):
        wanted.set()
    os._exit(0)


def _create_database() -> None:
    """Make a new SQLite database aside, so that an interruption or a second run never finds half of one."""
    from prefect.server.database.configurations import AioSqliteConfiguration
    from prefect.server.database.dependencies import provide_database_interface, temporary_database_config
    from prefect.settings import PREFECT_SERVER_DATABASE_CONNECTION_URL

    scheme, url = "sqlite+aiosqlite:///", PREFECT_SERVER_DATABASE_CONNECTION_URL.value()
    path = Path(url.removeprefix(scheme))
    if not url.startswith(scheme + "/") or "?" in url or path.exists():
        return
    with tempfile.TemporaryDirectory(dir=path.parent, prefix="new-database-") as folder:
        draft = Path(folder, path.name)
        with temporary_database_config(AioSqliteConfiguration(connection_url=f"{scheme}{draft}")):
            asyncio.run(provide_database_interface().create_db())
        whole = draft.with_suffix(".whole")
        with closing(sqlite3.connect(draft)) as database:
            database.execute("VACUUM INTO ?", [str(whole)])  # With what is still in its write-ahead log.
        # This fails if another run was first, or if there are no links here. Prefect then makes its own.
        with suppress(OSError):
            path.hardlink_to(whole)


def _waiting_for_sqlite() -> AbstractContextManager[None]:
    """Begin each transaction with SQLite's write lock.

    Most of Prefect's read first. SQLite cannot then wait for another writer, and the request gets status 503.
    """
    from prefect.server.database.configurations import AioSqliteConfiguration
    from prefect.server.database.dependencies import temporary_database_config
    from prefect.settings import PREFECT_SERVER_DATABASE_CONNECTION_URL

    class Immediate(AioSqliteConfiguration):
        def begin_transaction(self, session: Any, with_for_update: bool = False) -> Any:
            return super().begin_transaction(session, with_for_update=True)

    url = PREFECT_SERVER_DATABASE_CONNECTION_URL.value()
    return (
        temporary_database_config(Immediate(connection_url=url))
        if url.startswith("sqlite")
        else nullcontext()
    )


def main() -> None:
    wanted = threading.Event()
    threading.Thread(target=_follow_parent, args=[wanted], daemon=True).start()
    gc.disable()  # Starting makes many objects and little garbage.
    import uvicorn

    if temporary := sys.argv[2] == "temporary":
        _route_a_run_first()
    app = guarded_app(temporary=temporary)
    wanted.wait()
    _create_database()
    gc.freeze()
    gc.enable()
    config = uvicorn.Config(app, log_level="error", lifespan="on", timeout_graceful_shutdown=1)
    with _waiting_for_sqlite():
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
