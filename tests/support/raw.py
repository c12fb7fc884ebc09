"""Web archives, ZIP and tar files, made in memory."""

import io
import os
import tarfile
import zipfile


def page(text, head=""):
    return f"<html><head>{head}</head><body><nav><a href=/>Home</a></nav><main><p>{text}</p></main></body></html>"


def warc_record(kind, block, url="https://example.org/", content_type="text/plain"):
    block = os.fsencode(block)
    head = (
        f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nWARC-Date: 2024-05-18T01:58:10Z\r\n"
        f"Content-Type: {content_type}\r\nContent-Length: {len(block)}\r\n\r\n"
    )
    return head.encode() + block + b"\r\n\r\n"


def response(body, url="https://example.org/", status="200 OK", headers="Content-Type: text/html"):
    block = f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n".encode() + os.fsencode(body)
    return warc_record("response", block, url, "application/http; msgtype=response")


def archive(name, members):
    """{name: the bytes of a ZIP or tar file that holds these members}."""
    sink, members = io.BytesIO(), {path: os.fsencode(content) for path, content in members.items()}
    if name.lower().endswith(".zip"):
        with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as zipped:
            for path, content in members.items():
                zipped.writestr(path, content)
    else:
        with tarfile.open(fileobj=sink, mode="w" if name.endswith(".tar") else "w:gz") as tar:
            for path, content in members.items():
                (info := tarfile.TarInfo(path)).size = len(content)
                tar.addfile(info, io.BytesIO(content))
    return {name: sink.getvalue()}
