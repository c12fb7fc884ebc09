"""Posting a run's summary, as an alert and as a heartbeat."""

import logging
import time
from datetime import datetime
from urllib.parse import urlsplit

from corpusmill.errors import explain
from corpusmill.report.wording import headline, list_errors
from corpusmill.settings import Settings
from corpusmill.sources.locations import public_location
from corpusmill.store.summary import Summary

log = logging.getLogger(__name__)
_DELAYS = (0.5, 2.0, None)


def notify(url: str | None, summary: Summary) -> None:
    """Post the summary as JSON. A failure is logged and fails nothing."""
    if url is None:
        return
    import httpx

    text = " ".join([headline(summary), *map(str, list_errors(summary)[:1])])
    text = f"the run failed: {summary.error}" if summary.error else text
    # `text` is what chat services show; `ok` is what a monitor tests.
    body = summary.model_dump(mode="json") | {"ok": summary.ok, "text": f"corpusmill: {text}"}
    for delay in _DELAYS:
        try:
            response = httpx.post(url, json=body, timeout=5)
            if response.is_success:
                return
            cause, is_transient = f"status {response.status_code}", response.is_server_error
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause, is_transient = type(error).__name__, True
        if delay is None or not is_transient:
            break
        time.sleep(delay)
    # Only the host is named, since the rest of a webhook's address is its secret.
    log.warning(
        "The summary could not be posted to %s (%s). Check --notify-url.", urlsplit(url).hostname, cause
    )


def notify_failure(settings: Settings, error: BaseException) -> None:
    """Tell the monitor of a run that could not start or finish."""
    output = public_location(str(settings.output))
    message = explain(error, output) if isinstance(error, Exception) else "The run was stopped."
    notify(settings.notify_url, Summary(output=output, finished=now(), error=message))


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")
