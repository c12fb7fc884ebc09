"""The script that runs Prefect's server on an inherited socket: server_process.py SOCKET temporary|full.

It ends as soon as its standard input closes, so it never outlives its parent, however that one dies.
"""

import asyncio
import gc
import os
import socket
import sqlite3
import sys
import tempfile
import threading
from contextlib import closing, suppress
from pathlib import Path


def _follow_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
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


def main() -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
    gc.disable()  # Starting makes many objects and little garbage.
    import uvicorn
    from prefect.server.api.server import create_app

    _create_database()
    app = create_app(ephemeral=sys.argv[2] == "temporary")
    gc.freeze()
    gc.enable()
    config = uvicorn.Config(app, log_level="error", lifespan="on", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
