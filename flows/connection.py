"""Which server a run reports to: the configured one, that of `corpusmill serve`, or a temporary one."""

import atexit
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import httpx
from prefect import settings as names
from prefect.settings import get_current_settings, temporary_settings

from corpusmill.flows.server import Server, ServerError, listen, served_passwords
from corpusmill.sources.locations import public_location

log = logging.getLogger(__package__)
_temporary: list[Server] = []  # At most one, which all runs of this process share.
_starting = threading.Lock()


def find_server() -> str | Server:
    """A running server's API, or else the temporary server, which may still be starting."""
    if configured := get_current_settings().api.url:
        return configured
    with _starting:
        if _temporary and _temporary[0].alive:
            return _temporary[0]
        for served in served_passwords():
            with using(served):
                if not isinstance(probe(), httpx.TransportError):
                    return served
        stop_temporary_server()
        log.info("Starting a temporary Prefect server. `corpusmill serve` or --no-prefect saves this wait.")
        with listen(0) as listener:
            _temporary.append(Server(listener, temporary=True))
        return _temporary[0]


@atexit.register
def stop_temporary_server() -> None:
    while _temporary:
        _temporary.pop().stop()


def is_temporary() -> bool:
    """Whether the server in use is the temporary one, which nobody watches."""
    return any(server.api_url == get_current_settings().api.url for server in _temporary)


def using(api_url: str, *, retries: int = 3) -> AbstractContextManager[Any]:
    """Point Prefect at a server, with its password if it is one of ours.

    Three retries of a request take 14 s, and five a minute.
    """
    settings = get_current_settings()
    updates: dict[Any, Any] = {names.PREFECT_API_URL: api_url}
    passwords = served_passwords() | {server.api_url: server.password for server in _temporary}
    # Our servers are not addressed as localhost, since another user can listen on the same port of ::1.
    numeric = api_url.replace("//localhost:", "//127.0.0.1:").rstrip("/")
    if numeric in passwords:
        updates = {names.PREFECT_API_URL: numeric, names.PREFECT_API_AUTH_STRING: passwords[numeric]}
    if "max_retries" not in settings.client.model_fields_set:
        updates[names.PREFECT_CLIENT_MAX_RETRIES] = retries
    return temporary_settings(updates)


@contextmanager
def without_retries(retries: int = 0) -> Iterator[None]:
    """For requests that the work must not wait for."""
    with temporary_settings(
        {names.PREFECT_CLIENT_MAX_RETRIES: retries, names.PREFECT_API_REQUEST_TIMEOUT: 10}
    ):
        yield


def probe(patience_s: float = 0) -> Exception | None:
    """What keeps the server in use from answering, if anything does."""
    from prefect.client.orchestration import get_client

    deadline = time.monotonic() + patience_s
    while True:
        try:
            # Settings of its own make it a new client; the flow's would wait for a minute.
            with without_retries(), get_client({"timeout": 10}, sync_client=True) as client:
                client.read_flows(limit=1)
            return None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            if time.monotonic() >= deadline:
                return error
        time.sleep(0.5)


def unreachable(api_url: str, error: Exception) -> ServerError:
    in_cloud = api_url.startswith(get_current_settings().cloud.api_url)
    status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
    if isinstance(error, httpx.TransportError):
        cause = str(error) or type(error).__name__
        way_out = f"{'Check the network' if in_cloud else 'Start it'}, or change or unset PREFECT_API_URL"
    else:
        cause = f"status {status}" if status else "this is not Prefect's API"
        if in_cloud:
            way_out = (
                "Run `prefect cloud login`, or check PREFECT_API_KEY and the workspace in PREFECT_API_URL"
            )
        elif status in (401, 403):
            way_out = "Set PREFECT_API_AUTH_STRING to its user:password"
        else:
            way_out = "Check PREFECT_API_URL, which ends in /api"
    return ServerError(f"Prefect's server at {public_location(api_url)} cannot be used ({cause}). {way_out}.")


@contextmanager
def connected() -> Iterator[str]:
    """Use the server that `find_server` gives, once it answers. Yields its API."""
    found = find_server()
    if isinstance(found, Server):
        found.wait()
    api_url = found.api_url if isinstance(found, Server) else found
    with using(api_url):
        if not isinstance(found, Server):
            if error := probe():
                raise unreachable(api_url, error)
            log.info("Reporting to Prefect's server at %s", public_location(api_url))
        yield get_current_settings().api.url or api_url
