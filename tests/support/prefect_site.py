"""A web server on loopback: it receives summaries, and serves a source as slowly or badly as a test needs."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DOCUMENTS = 20_000
_CONTENT = "".join(json.dumps({"text": f"{number:06}"}) + "\n" for number in range(DOCUMENTS)).encode()
# At this size of chunk and a delay of 0.2 s, the source takes most of a minute, and no step takes long.
SLOW = "chunk_mb = 0.002\nworkers = 1\n"
SLOW_FLAGS = ["--chunk-mb", "0.002", "--workers", "1"]


class _Handler(BaseHTTPRequestHandler):
    def parse_request(self):
        if (parsed := super().parse_request()) and self.server.refuses:
            self.server.authorization = self.headers["Authorization"]
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self._answer(401, 0)
            return False
        return parsed

    def do_POST(self):
        self.server.posts.append(
            (self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        )
        self._answer(200, 0)

    def do_HEAD(self):
        self._answer(200, len(_CONTENT))

    def do_GET(self):
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        if "Range" in self.headers and self.server.faults:
            self.server.faults -= 1
            self._answer(503, 0)
            return
        self.server.reads += int(first) > 0
        self.server.authorization = self.headers["Authorization"]
        self.server.waiting.append(self.path)
        self.server.most_at_once = max(self.server.most_at_once, len(self.server.waiting))
        time.sleep(self.server.delay)
        self.server.waiting.pop()
        body = _CONTENT[int(first) : int(last) + 1 if last else None]
        with suppress(ConnectionError):
            self._answer(206 if "Range" in self.headers else 200, len(body))
            self.wfile.write(body)

    def _answer(self, status, length):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.send_header("ETag", '"1"')
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def running_site():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as site:
        site.posts, site.reads, site.faults, site.delay = [], 0, 0, 0
        site.refuses, site.waiting, site.most_at_once = False, [], 0
        site.source = f"http://reader:hunter2@127.0.0.1:{site.server_port}/remote.jsonl"
        site.webhook = f"http://127.0.0.1:{site.server_port}/hook/sesame"
        threading.Thread(target=site.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()
