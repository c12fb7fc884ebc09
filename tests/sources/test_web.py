"""Reading from web servers on loopback: a plain one, and stand-ins for the Hugging Face Hub and for S3."""

import hashlib
import json
import os
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from corpusmill.errors import DataError, SettingsError
from corpusmill.readers.plan import plan_reading
from corpusmill.settings.model import ReadOptions
from corpusmill.sources import locations
from corpusmill.sources.find import find_sources
from corpusmill.sources.locations import Storage
from support.building import built, documents, pairs
from support.reading import advice, jsonl, listing, records_of, texts, write
from support.s3 import use_endpoint

DOCS = [f"문서 {number} " * 20 for number in range(500)]
FIRST, SECOND = "a" * 40, "b" * 40  # Commits.


class Files(SimpleHTTPRequestHandler):
    """Python's own file server, which ignores ranges. It first answers with the server's `statuses`."""

    def send_head(self):
        if self.server.statuses:
            return self.send_error(self.server.statuses.pop())
        return super().send_head()

    def reply(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


class Hub(Files):
    """One data set, org/set. Each subfolder is a commit, and `main` is the last."""

    def do_GET(self):
        path = urlsplit(self.path).path
        commits = {folder.name: folder for folder in sorted(Path(self.directory).glob("?" * 40))}
        revision = re.search(r"/(?:resolve|tree|revision)/(\w+)|$", path)[1]
        folder = commits.get(revision, commits[max(commits)])
        if "/resolve/" in path:
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            body = (folder / path.rpartition("/")[2]).read_bytes()[start : last + 1]
            self.server.sent += len(body)
            return self.reply(body, 206)
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        tree = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
        ]
        return self.reply(
            json.dumps(tree if "/tree/" in path else {"id": "org/set", "sha": folder.name}).encode()
        )


class DoubleSlashes(Files):
    """Lists keys as S3 does. SeaweedFS cannot stand in here, since it stores `a//b` as `a/b`."""

    KEYS = ("in/a.jsonl", "in//b.jsonl", "in/sub//deep/c.jsonl")

    def do_HEAD(self):
        self.reply(b"", 404)

    def do_GET(self):
        query = parse_qs(urlsplit(self.path).query)
        prefix, items = query.get("prefix", [""])[0], set()
        for key in (key for key in self.KEYS if key.startswith(prefix)):
            if "delimiter" in query and (end := key.find("/", len(prefix)) + 1):
                items.add(f"<CommonPrefixes><Prefix>{key[:end]}</Prefix></CommonPrefixes>")
            else:
                items.add(f"<Contents><Key>{key}</Key><Size>9</Size><ETag>1</ETag></Contents>")
        self.reply(f"<ListBucketResult>{''.join(sorted(items))}</ListBucketResult>".encode())


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(locations, "RETRY_DELAYS", (0, 0, 0))
    servers = []

    def start(handler=Files):
        server = ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=tmp_path))
        server.statuses, server.sent, server.url = [], 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def sources(url):
    return find_sources(url, single=False, ignore=[])


@pytest.mark.parametrize("path", ["", "/", "/news", "/news/", "/news/page.html"])
def test_a_folder_or_web_page_is_refused(serve, tmp_path, path):
    write(tmp_path, {"news/a.jsonl": jsonl("a"), "news/page.html": "\n<!DOCTYPE html><p>Log in"})
    with pytest.raises(SettingsError, match="web page, not a data file"):
        sources(serve().url + path)


def test_data_that_the_server_calls_html_is_read(serve, tmp_path):
    write(tmp_path, {"export.html": jsonl("a")})
    assert texts(f"{serve().url}/export.html") == ["a"]


def test_the_time_of_change_is_the_version_and_without_one_the_text_is_compared(serve, tmp_path):
    url = f"{serve().url}/a.jsonl"
    os.utime(write(tmp_path, {"a.jsonl": jsonl("old")}) / "a.jsonl", (1e9, 1e9))
    before = listing(url)
    write(tmp_path, {"a.jsonl": jsonl("new")})
    assert listing(url).files != before.files and not before.warnings

    class Dateless(Files):
        def do_HEAD(self):
            self.reply(jsonl("new").encode())

    url = f"{serve(Dateless).url}/a.jsonl"
    assert "neither an ETag nor a time" in listing(url).notes[0]
    for text in ("new", "now"):
        write(tmp_path, {"a.jsonl": jsonl(text)})
        built(tmp_path, input=url, eos=False)
        assert documents(tmp_path / "out/a_train.bin") == [pairs(text)]


def test_a_busy_server_is_asked_again_and_other_answers_are_named(serve, tmp_path):
    write(tmp_path, {"a.jsonl": jsonl("a")})
    server = serve()
    url = f"{server.url}/a.jsonl?token=50"
    server.statuses = [503, 429] * 2
    assert [source.name for source in sources(url)] == ["a"]
    server.statuses = [503]
    assert Storage(url, is_file=True).read_range("a.jsonl", 0, 14) == jsonl("a").encode()
    for status, words in {
        503: "503 Service Unavailable",
        403: "403 Forbidden",
        404: "does not exist",
    }.items():
        server.statuses = [status] * 99
        with pytest.raises(SettingsError, match=words) as refused:
            sources(url)
        assert "token" not in str(refused.value)
        assert (len(server.statuses) < 97) == (status == 503)


def test_a_server_that_is_down_does_not_make_the_file_missing(serve):
    server = serve()
    server.shutdown()
    server.server_close()
    with pytest.raises(SettingsError, match=r"cannot be read .*Cannot connect"):
        sources(f"{server.url}/a.jsonl")


def test_a_server_without_ranges_serves_only_small_files(serve, tmp_path):
    write(tmp_path, {"a.jsonl": jsonl(*DOCS)})
    url = f"{serve().url}/a.jsonl"
    assert texts(url, chunk_mb=0.03) == DOCS
    write(tmp_path, {"a.jsonl": jsonl("a" * (1 << 20)) * 64})
    with pytest.raises(DataError, match=r"cannot send a part of a file. Download"):
        texts(url)


@pytest.fixture
def hub(serve, monkeypatch):
    from huggingface_hub import HfFileSystem, constants

    server = serve(Hub)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    HfFileSystem.clear_instance_cache()
    return server


def test_a_file_on_the_hub_is_downloaded_about_once_and_its_change_is_seen(hub, tmp_path):
    long = [document * 100 for document in DOCS]
    size = (write(tmp_path / FIRST, {"a.jsonl": jsonl(*long)}) / "a.jsonl").stat().st_size
    assert texts("hf://datasets/org/set") == long
    assert size <= hub.sent < 1.1 * size
    write(tmp_path / SECOND, {"a.jsonl": jsonl("new")})
    assert texts("hf://datasets/org/set") == ["new"]


@pytest.mark.parametrize(("path", "read"), [("", ["a", "b"]), ("@main", ["a", "b"]), ("/a.jsonl", ["a"])])
def test_a_push_after_the_listing_is_not_read(hub, tmp_path, path, read):
    write(tmp_path / FIRST, {"a.jsonl": jsonl("a"), "b.jsonl": jsonl("b")})
    listed = listing(f"hf://datasets/org/set{path}")
    write(tmp_path / SECOND, {"a.jsonl": jsonl("pushed")})
    assert [record.text for record in records_of(plan_reading(listed, ReadOptions()).spans)] == read
    assert f"hf://datasets/org/set@{FIRST}" in listed.notes[0]
    assert texts(f"hf://datasets/org/set@{FIRST}") == ["a", "b"]


def test_a_commit_that_changes_no_data_costs_no_download(hub, tmp_path):
    write(tmp_path / FIRST, {"a.jsonl": jsonl("a")})
    built(tmp_path, input="hf://datasets/org/set")
    write(tmp_path / SECOND, {"a.jsonl": jsonl("a"), "LICENSE": "MIT"})
    sent = hub.sent
    assert (built(tmp_path, input="hf://datasets/org/set").status, hub.sent) == ("cached", sent)


def test_keys_with_a_double_slash_are_asked_about(serve, monkeypatch):
    use_endpoint(serve(DoubleSlashes).url, monkeypatch)
    options = advice("s3://bucket/in", "not read: /b.jsonl, sub//deep/c.jsonl .its key holds //")
    assert [file.path for file in listing("s3://bucket/in", **options).files] == ["a.jsonl"]
