"""The main content of web pages, by resiliparse.

resiliparse holds the GIL, so each thread that calls it gets a process, which runs this file. `multiprocessing` would
not do: it imports the user's script again, and Dask's workers may not use it. A process ends when its input
closes, so none outlives a run that is killed.
"""

import atexit
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, cast

# Browsers read these labels as the larger encodings, and pages rely on that.
_AS_BROWSERS_READ = {"euc_kr": "cp949", "gbk": "gb18030", "shift_jis": "cp932"}
# resiliparse takes a lone letter between tags for an icon, and would lose the Korean particle after a link.
_LONE_LETTER, _COMPANY = re.compile(r"(>\s*+[^\W\x00-\u07ff])(?=\s*+<)"), "\ufdd0"
_idle: list[subprocess.Popen[bytes]] = []


def extract(pages: Sequence[tuple[bytes, str | None]]) -> list[bytes]:
    """The text of each page, which is given with its encoding if that is known. Damage becomes the byte 0xFF."""
    try:
        process = _idle.pop()
    except IndexError:
        command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, process_group=0)  # Ctrl-C is the run's.
    try:
        _send(pages, cast(IO[bytes], process.stdin))
        texts: list[bytes] = pickle.load(cast(IO[bytes], process.stdout))
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        process.communicate()
        raise ChildProcessError(f"resiliparse ended with status {process.returncode}") from None
    _idle.append(process)
    return texts


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().communicate()


def _send(value: object, pipe: IO[bytes]) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


def _text(body: bytes, label: str | None) -> bytes:
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding

    encoding = label or detect_encoding(body, from_html_meta=True) or "utf-8"
    html = bytes_to_str(body, _AS_BROWSERS_READ.get(encoding, encoding), "replace", ["utf-8"])
    content = extract_plain_text(_LONE_LETTER.sub(rf"\1{_COMPANY}", html), main_content=True)
    text = content.replace(_COMPANY, "").encode()
    replacement = "\ufffd".encode()
    return text if replacement in body else text.replace(replacement, b"\xff")


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            _send([_text(*page) for page in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
