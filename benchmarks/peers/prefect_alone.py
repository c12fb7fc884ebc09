"""prefect_alone.py TASKS: a flow of empty tasks on Prefect's own temporary server, which listens on 127.0.0.1."""

import os
import sys

os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_SERVER_ALLOW_EPHEMERAL_MODE="true",
)


def main(tasks: int) -> None:
    from prefect import flow, task

    flow(lambda: task(lambda number: number).map(range(tasks)).result())()


main(int(sys.argv[1]))
