"""What a run's log in Prefect holds: corpusmill's own lines, and each fault once, without a traceback."""

import logging
import multiprocessing

from prefect.context import FlowRunContext, TaskRunContext
from prefect.logging.handlers import APILogHandler, set_api_log_sink
from prefect.runtime import deployment

from corpusmill.errors import CorpusmillError
from corpusmill.tasks import runner
from corpusmill.text import printable


class _Printable(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def forward_logs() -> None:
    """Send what corpusmill logs within a flow or task to that one's page."""
    if multiprocessing.parent_process():
        # The process runner would relay each line through a thread that does not know our server or its password.
        set_api_log_sink(None)
    logger, handler = logging.getLogger("corpusmill"), APILogHandler()
    handler.addFilter(lambda _: bool(TaskRunContext.get() or FlowRunContext.get()))
    handler.setFormatter(_Printable())
    logger.addHandler(handler)
    logger.setLevel(logger.level or logging.INFO)
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_tell_faults_once)
    retries = logging.StreamHandler()  # A run of the deployment shares its standard error with `serve`.
    retries.addFilter(lambda _: is_deployed())
    retries.setFormatter(_Printable("warning: %(message)s"))
    runner.log.addHandler(retries)


def is_deployed() -> bool:
    """Within a flow that no deployment started, `deployment.id` would ask the server each time."""
    context = FlowRunContext.get()
    return bool(context.flow_run.deployment_id if context and context.flow_run else deployment.id)


def _tell_faults_once(record: logging.LogRecord) -> bool:
    """Keep the line with the final state, as an error, and drop Prefect's other accounts of the same fault."""
    text, task = str(record.msg), TaskRunContext.get()
    if text.startswith("Finished in state Failed"):
        record.levelno, record.levelname = logging.ERROR, "ERROR"
    if text.startswith("Task run failed with"):  # `should_retry` tells of a retry, and of its wait.
        return not (task and task.task.fn.__module__.startswith("corpusmill."))
    return not (record.exc_info and isinstance(record.exc_info[1], CorpusmillError))
