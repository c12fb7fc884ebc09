"""Headless Chromium, as installed on the machine."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

from support import unavailable

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def _leaves_the_machine(url):
    return urlsplit(url).scheme.startswith("http") and urlsplit(url).hostname not in (
        "127.0.0.1",
        "localhost",
    )


@contextmanager
def browser_page(width=1280, height=900):
    """A page that can load files and loopback addresses, and nothing else."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        unavailable("Chromium is not installed")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        unavailable("playwright is not installed")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser,
    ):
        page = browser.new_page(viewport={"width": width, "height": height})
        page.route(_leaves_the_machine, lambda route: route.abort())
        page.set_default_timeout(60_000)
        yield page
