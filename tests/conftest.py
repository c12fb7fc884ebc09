import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support import unavailable

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in list(os.environ):
    if name.startswith(("CORPUSMILL_", "PREFECT_")):
        del os.environ[name]
os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    AWS_EC2_METADATA_DISABLED="true",
)


@pytest.fixture(scope="session")
def shared():
    """The folder of real corpora, tokenizers and reference programs that lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "corpus").is_dir():
        unavailable("../shared, with the real corpus and the reference programs, is not here")
    return folder


def pytest_collection_modifyitems(items):
    """Give a worker whole files, and tests/flows as one, so that its servers start once.

    That group is by far the longest, so it goes first.
    """
    items.sort(key=lambda item: item.path.parent.name != "flows")
    for item in items:
        group = "flows" if item.path.parent.name == "flows" else f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
