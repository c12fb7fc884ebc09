"""A real S3 server (SeaweedFS) on loopback. Import both fixtures into a test module and ask for `s3`."""

import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from support import unavailable

KEY, SECRET = "corpusmilltestkey", "corpusmill/test+secret"
_SERVICES = ("master", "volume", "filer", "s3")


class Bucket(NamedTuple):
    name: str
    system: Any  # An s3fs file system.

    @property
    def url(self):
        return f"s3://{self.name}"

    def put(self, files):
        """Store {key: bytes or text}."""
        for key, content in files.items():
            self.system.pipe_file(
                f"{self.name}/{key}", content.encode() if isinstance(content, str) else content
            )

    def put_folder(self, folder, prefix):
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        self.put({f"{prefix}/{path.relative_to(folder)}": path.read_bytes() for path in paths})


def _free_ports(count):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The server's address."""
    if (weed := shutil.which("weed")) is None:
        unavailable("`weed` is not on PATH; conda-forge has it as seaweedfs")
    folder = tmp_path_factory.mktemp("s3")
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
    flags = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(flags, _free_ports(len(flags)), strict=True))
    command = [
        *(weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-s3", "-s3.ip.bind=127.0.0.1", "-s3.config=keys.json", "-s3.port.iceberg=0"),
        *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock", "-master.peers=none"),
        *("-master.volumeSizeLimitMB=16", "-volume.max=1000", "-volume.minFreeSpace=0"),
        *(f"-{flag}={port}" for flag, port in ports.items()),
    ]
    with (folder / "log").open("wb") as log:
        environment = {"HOME": str(folder), "PATH": os.environ["PATH"]}
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 90
        while not _accepts(ports["s3.port"]):
            if server.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"The S3 server did not start:\n{(folder / 'log').read_text()[-3000:]}")
            time.sleep(0.1)
        yield f"http://127.0.0.1:{ports['s3.port']}"
    finally:
        server.kill()
        server.wait()
        for port in ports.values():  # It has no flag for where these sockets go.
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()


def _accepts(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def use_endpoint(url, monkeypatch):
    """Make the AWS variables lead to this server and no other, in this process and in its children."""
    import s3fs

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A new bucket, to which the AWS variables lead."""
    import s3fs

    use_endpoint(s3_server, monkeypatch)
    system = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=s3_server, use_listings_cache=False)
    bucket = Bucket(f"corpus-{uuid.uuid4().hex[:12]}", system)
    system.call_s3("create_bucket", Bucket=bucket.name)
    return bucket
