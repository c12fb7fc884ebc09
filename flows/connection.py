"""Which server a run reports to: the configured one, that of `corpusmill serve`, or a temporary one."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import httpx
from prefect import settings as names
from prefect.settings import get_current_settings, temporary_settings

from corpusmill.flows.server import (
    Server,
    ServerError,
    served_passwords,
    start_temporary_server,
    stop_temporary_server,
    temporary_servers,
)
from corpusmill.sources.locations import public_location

log = logging.getLogger(__package__)
_starting = threading.Lock()


def find_server() -> str | Server:
    """A running server's API, or else the temporary server, which may still be starting."""
    with _starting:
        if configured := get_current_settings().api.url:
            if not any(server.is_serving for server in temporary_servers):
                stop_temporary_server()  # It was started before Prefect's profile was read.
            return configured
        if not any(server.alive for server in temporary_servers):
            for served in served_passwords():
                with using(served):
                    if not isinstance(probe(), httpx.TransportError):
                        return served
            start_temporary_server(settings_as_variables())
        (server,) = temporary_servers
        if not server.is_serving:
            log.info(
                "Starting a temporary Prefect server. `corpusmill serve` or --no-prefect saves this wait."
            )
            server.serve()
        return server


def settings_as_variables() -> dict[str, str]:
    return get_current_settings().to_environment_variables(exclude_unset=True)


def is_temporary() -> bool:
    """Whether the server in use is the temporary one, which nobody watches."""
    return any(server.api_url == get_current_settings().api.url for server in temporary_servers)


def using(api_url: str, *, retries: int = 3) -> AbstractContextManager[Any]:
    """Point Prefect at a server, with its password if it is one of ours.

    Three retries of a request take 14 s, and five a minute.
    """
    settings = get_current_settings()
    updates: dict[Any, Any] = {names.PREFECT_API_URL: api_url}
    passwords = served_passwords() | {server.api_url: server.password for server in temporary_servers}
    # Our servers are not addressed as localhost, since another user can listen on the same port of ::1.
    numeric = api_url.replace("//localhost:", "//127.0.0.1:").rstrip("/")
    if numeric in passwords:
        updates = {names.PREFECT_API_URL: numeric, names.PREFECT_API_AUTH_STRING: passwords[numeric]}
    if any(server.api_url == numeric for server in temporary_servers):
        updates[names.PREFECT_CLIENT_CSRF_SUPPORT_ENABLED] = settings.server.api.csrf_protection_enabled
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
    api_url = found.api_url if isinstance(found, Server) else found
    with using(api_url):
        if isinstance(found, Server):
            found.wait()
        elif error := probe():
            raise unreachable(api_url, error)
        else:
            log.info("Reporting to Prefect's server at %s", public_location(api_url))
        yield get_current_settings().api.url or api_url
