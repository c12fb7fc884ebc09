"""The variables that must be set before Prefect is imported. What the user has set stays."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from corpusmill.folders import is_writable, private_temp_folder

_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}


def prefect_home() -> Path:
    return Path(os.path.expanduser(os.environ.get("PREFECT_HOME") or "~/.prefect")).absolute()  # noqa: PTH111 - never raises


def prepare_environment() -> None:
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    _bypass_proxy()
    home = prefect_home()
    with suppress(OSError):
        home.mkdir(mode=0o700, parents=True)  # As Prefect would: the history is not for other users.
    if not is_writable(home):
        if os.access(home / "profiles.toml", os.R_OK):
            os.environ.setdefault("PREFECT_PROFILES_PATH", str(home / "profiles.toml"))
        os.environ["PREFECT_HOME"] = str(private_temp_folder("prefect"))
        logging.getLogger(__package__).warning(
            "%s takes no files, so Prefect's history goes to %s. Set PREFECT_HOME to keep it.",
            home,
            os.environ["PREFECT_HOME"],
        )


def _bypass_proxy() -> None:
    """A proxy cannot reach our servers on loopback, and must not see their passwords."""
    if any(name.lower().endswith("_proxy") for name in os.environ):
        hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
        if hosts != "*" and "127.0.0.1" not in hosts.split(","):
            os.environ["no_proxy"] = f"{hosts},127.0.0.1".lstrip(",")


def silence_console() -> None:
    """Keep Prefect's own lines off the terminal, here and in child processes. Its server still gets them."""
    if not os.environ.get("PREFECT_DEBUG_MODE"):
        for handler in ("CONSOLE", "DEBUG"):
            os.environ.setdefault(f"PREFECT_LOGGING_HANDLERS_{handler}_LEVEL", "CRITICAL")
        logging.raiseExceptions = False  # Or every batch of logs that a dead server misses is announced.
