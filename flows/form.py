"""The flow that is deployed. Prefect makes its form from this signature, and a run's parameters are its changes.

Prefect's forms show a union as tabs and take a table only as JSON, so each field is a string, a number or a switch.
"""

from typing import Any

from prefect import State, flow
from prefect.states import Failed
from pydantic import Field

from corpusmill.errors import SettingsError
from corpusmill.flows.corpus import final_state
from corpusmill.flows.served import Served
from corpusmill.report.notify import notify_failure
from corpusmill.settings.files import parse_options, tidy_options
from corpusmill.settings.layers import laid_over
from corpusmill.text import printable

# The server quotes this rule when it refuses an object.
_NO_OBJECT = {
    "type": "object",
    "description": "Give settings as lines of a config file, in one string, and send only what changes.",
}


def _field(title: str, default: Any, description: str, **schema: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"title": title, **schema})


@flow(name="tokenize-corpus", persist_result=False, retries=0)
def tokenize_served(
    input: str = _field("Input", "", "A folder of sources, one source, or a URL. Example: corpus"),
    tokenizer: str = _field(
        "Tokenizer", "", "A tokenizer's file, folder or Hugging Face name. Example: binaryllm"
    ),
    output: str = _field("Output", "", "The folder or URL for the token files. Example: trials/{date}"),
    only: str = _field("Only", "", "Build just these sources. Example: news, wiki"),
    limit: int = _field("Limit", 0, "Above 0, a trial: read so many records of each source. Example: 100"),
    force: bool = _field("Force", False, "Ignore every cache and build anew."),
    settings: str = _field(
        "Settings",
        "",
        "Lines of a config file, laid over the served config. Where a message names a flag, write it as a key. "
        "Example: keep_script = { hangul = 0.1 }",
        **{"not": _NO_OBJECT},
    ),
) -> State[Any]:
    """Build the token files of the served config. An empty field changes nothing."""
    served = None
    try:
        served = Served.of_this_run()
        places = {"input": input, "tokenizer": tokenizer, "output": output}
        names = [name.strip() for name in only.split(",") if name.strip()]
        others: dict[str, Any] = {"only": names, "limit": limit, "force": force}
        fields = {key: text for key, text in places.items() if text.strip() not in ("", served.shown[key])}
        fields |= {key: value for key, value in others.items() if value}
        lines = parse_options(settings, "Settings", served.folder)
        changed = laid_over(served.settings, tidy_options(fields, "The form", served.folder), lines)
    except SettingsError as error:
        if served:
            notify_failure(served.settings, error)
        return Failed(message=printable(str(error)), data=error)
    return final_state(changed)
