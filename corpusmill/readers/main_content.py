"""The main content of web pages, by resiliparse. It holds the GIL, so it runs in child processes."""

import atexit
import re
from collections.abc import Sequence
from functools import partial

from corpusmill.children import Children

Pages = Sequence[tuple[bytes, str | None]]  # Each with its encoding, if that is known.
# Browsers read these labels as the larger encodings, and pages rely on that.
_AS_BROWSERS_READ = {"euc_kr": "cp949", "gbk": "gb18030", "shift_jis": "cp932"}
# resiliparse takes a lone letter between tags for an icon, and would lose the Korean particle after a link.
_LONE_LETTER, _COMPANY = re.compile(r"(>\s*+[^\W\x00-\u07ff])(?=\s*+<)"), "\ufdd0"
_children = Children()
atexit.register(_children.close)


def extract(pages: Pages) -> list[bytes]:
    """The text of each page. Damage becomes the byte 0xFF."""
    return _children.call(partial(_texts, pages))


def _texts(pages: Pages) -> list[bytes]:
    return [_text(*page) for page in pages]


def _text(body: bytes, label: str | None) -> bytes:
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding

    encoding = label or detect_encoding(body, from_html_meta=True) or "utf-8"
    html = bytes_to_str(body, _AS_BROWSERS_READ.get(encoding, encoding), "replace", ["utf-8"])
    content = extract_plain_text(_LONE_LETTER.sub(rf"\1{_COMPANY}", html), main_content=True)
    text = content.replace(_COMPANY, "").encode()
    replacement = "\ufffd".encode()
    return text if replacement in body else text.replace(replacement, b"\xff")
