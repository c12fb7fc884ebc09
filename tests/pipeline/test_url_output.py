"""`--output s3://…`, on a real S3 server."""

import json
import shutil
import signal
import time
from urllib.parse import quote

import pytest

from corpusmill import CorpusmillError, build
from corpusmill.cli import main
from corpusmill.estimate.dry_run import estimate
from corpusmill.sources.locations import RemoteFiles
from support.building import built, contents, prose, settings_in, verify_folder, write_jsonl
from support.copies import ACROSS, plant_copies
from support.pausing import paused_at
from support.s3 import KEY, SECRET, s3, s3_server  # noqa: F401

pytestmark = pytest.mark.integration


class Remote:
    """An output in a bucket, and the runs that write it."""

    def __init__(self, folder, bucket):
        self.folder, self.bucket, self.url = folder, bucket, f"{bucket.url}/out"

    def settings(self, cache="cache", **options):
        return settings_in(self.folder, **{"output": self.url, "cache_dir": self.folder / cache} | options)

    def build(self, **options):
        summary = build(self.settings(**options))
        assert summary.ok, summary
        return summary

    def statuses(self, **options):
        return [source.status for source in self.build(**options).sources]

    def faults(self):
        return dict(verify_folder(self.url))

    def download(self):
        shutil.rmtree(copy := self.folder / "copy", ignore_errors=True)
        self.bucket.system.get(self.url, str(copy), recursive=True)
        return copy


@pytest.fixture
def remote(tmp_path, s3):  # noqa: F811
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(300))
    return Remote(tmp_path, s3)


@pytest.fixture
def uploads(monkeypatch):
    """The files that go up, notes aside. Whoever puts a number under `.fail_at` makes that upload fail."""

    class Uploads(list):
        fail_at = None

    seen, upload = Uploads(), RemoteFiles.upload

    def watched(server, local, path, *more):
        if path.startswith(("s_", "s.", "mix")):
            if len(seen) == seen.fail_at:
                seen.fail_at = None
                raise ConnectionResetError(104, "Connection reset by peer")
            seen.append(path)
        upload(server, local, path, *more)

    monkeypatch.setattr(RemoteFiles, "upload", watched)
    return seen


def test_a_bucket_gets_the_local_bytes_and_no_credential(tmp_path, remote, uploads, capsys, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    url = f"s3://{KEY}:{quote(SECRET, safe='')}@{remote.bucket.name}/out/{{date}}"
    flags = ["--tokenizer", "binaryllm", "--val-fraction", "0.2", "--export", "datatrove", "--no-prefect"]
    cache = ["--cache-dir", str(tmp_path / "cache")]
    assert main(["run", str(tmp_path / "in"), "--output", url, *cache, *flags]) == 0
    assert uploads[-1] == "s.manifest.json"
    today = time.strftime("%Y-%m-%d")
    assert main(["verify", url.format(date=today)]) == main(["clean", url, *cache]) == 0
    shown = "".join(capsys.readouterr())
    assert f"datatrove: {remote.url}/{today}/datatrove/s_train.ds\n" in shown and "s: ok\n" in shown
    assert not list(tmp_path.glob("cache/**/*.part")) and not list(tmp_path.glob("cache/**/*.bin"))

    copy = remote.download() / today
    built(tmp_path, val_fraction=0.2)
    assert contents(copy) == contents(tmp_path / "out") and dict(verify_folder(copy)) == {"s": []}
    assert json.loads((copy / "summary.json").read_text())["output"] == f"{remote.url}/{today}"
    assert remote.bucket.system.info(f"{remote.url}/{today}/report.html")["ContentType"] == "text/html"
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()) + shown.encode()
    assert KEY.encode() not in stored and b"secret" not in stored


def test_a_machine_with_no_cache_finds_everything_current(tmp_path, remote, monkeypatch):
    plant_copies(tmp_path / "planted")
    remote.bucket.put_folder(tmp_path / "planted", "in")
    shared = {"input": f"{remote.bucket.url}/in"}
    shares = [source.copied_share for source in remote.build(**shared).sources]
    assert min(shares[1:]) > 0.1

    def current(**options):
        foreseen = estimate(remote.settings("elsewhere", **shared, **options)).sources
        with monkeypatch.context() as patch:
            read = RemoteFiles.read
            patch.setattr(
                RemoteFiles, "read", lambda it, path, *part: read(it, path) if not part else pytest.fail(path)
            )
            sources = remote.build(cache="elsewhere", **shared, **options).sources
        assert {source.status for source in (*foreseen, *sources)} == {"current", "cached"}
        return sources

    assert [source.copied_share for source in current()] == shares
    assert remote.statuses(**shared, **ACROSS) == ["built"] * 3
    assert current(**ACROSS)[1].dropped == {"duplicate": 30}


@pytest.mark.parametrize("fail_at", [0, 2, 3])  # The first file, the last, and the manifest.
def test_a_failed_upload_never_passes_for_whole_and_the_next_run_goes_on(tmp_path, remote, uploads, fail_at):
    remote.build(val_fraction=0.2)
    write_jsonl(tmp_path / "in/s/a.jsonl", prose(400, seed=1))
    uploads.clear()
    uploads.fail_at = fail_at
    assert "Connection reset" in build(remote.settings()).sources[0].error
    assert "the upload has not finished" in remote.faults()["s"][0]
    assert not remote.bucket.system.exists(f"{remote.url}/s.manifest.json")

    assert remote.statuses(cache="elsewhere") == ["built"]
    assert len(uploads) == len(set(uploads)) == 4 and remote.faults() == {"s": []}
    built(tmp_path)
    assert contents(remote.download()) == contents(tmp_path / "out")  # The validation files have gone.


def test_a_killed_first_upload_is_finished(tmp_path, remote):
    flags = [
        "--tokenizer",
        "binaryllm",
        "--val-fraction",
        0,
        "--cache-dir",
        tmp_path / "cache",
        "--no-prefect",
    ]
    arguments = ["run", tmp_path / "in", "--output", remote.url, *flags]
    with paused_at(r"^open .*/tmp\w+\.json$", *arguments) as process:  # The manifest, on its way up.
        process.send_signal(signal.SIGKILL)
    assert "the upload has not finished" in remote.faults()["s"][0]
    (outcome,) = remote.build().sources
    assert (outcome.status, outcome.chunks_reused, remote.faults()) == ("built", 1, {"s": []})


def test_damaged_objects_are_named_and_replaced(remote, uploads):
    remote.build()
    system, tokens = remote.bucket.system, f"{remote.url}/s_train.bin"
    whole = system.cat_file(tokens)
    for damaged, fault in (
        (whole[::-1], "do not match their checksum"),
        (whole[:-4], "but the manifest says"),
    ):
        system.pipe_file(tokens, damaged)
        assert fault in remote.faults()["s"][0] and main(["verify", remote.url]) == 1
        uploads.clear()
        assert remote.statuses() == ["built"] and uploads == ["s_train.bin", "s.manifest.json"]
        assert system.cat_file(tokens) == whole
    uploads.clear()
    assert remote.statuses(force=True) == ["built"] and len(uploads) == 4


def test_an_output_that_was_uploaded_by_hand_is_adopted_and_guarded(tmp_path, remote):
    write_jsonl(tmp_path / "in/t/a.jsonl", prose(5))
    assert build(settings_in(tmp_path, cache_dir=tmp_path / "cache")).ok
    main(["merge", str(tmp_path / "out/s_train.bin"), "--output", str(tmp_path / "out/u_train.bin")])
    shutil.rmtree(tmp_path / "out/.corpusmill")
    remote.bucket.put_folder(tmp_path / "out", "out")
    assert remote.statuses() == ["cached", "cached"]
    with pytest.raises(CorpusmillError, match="holds a whole dataset of 's'"):
        remote.build(limit=5)

    (tmp_path / "in/t").rename(tmp_path / "in/u")
    summary = build(remote.settings())
    assert f"{remote.url}/u_train.bin, which this source did not make" in summary.sources[1].error
    assert remote.faults() == {"s": [], "t": summary.warnings, "u_train": []} and summary.warnings


def test_a_mix_is_made_from_the_sets_at_the_url_and_goes_there_too(tmp_path, remote, capsys):
    write_jsonl(tmp_path / "in/t/a.jsonl", prose(300, seed=1))
    options = {"mix": {"s": 3, "t": 1}, "mix_tokens": 4000}
    assert remote.build(**options).mix.file == f"{remote.url}/mixes/mix_train.bin"
    assert remote.build(cache="elsewhere", **options).mix.status == "cached"
    assert build(settings_in(tmp_path, **options)).ok
    second = ["--mix", "s=1", "--mix-tokens", "1000", "--mix-name", "second", "--mix-after", "mix"]
    assert main(["mix", remote.url, *second]) == 2 and "Pass --cache-dir" in capsys.readouterr().err
    for output in (remote.url, tmp_path / "out"):
        assert main(["mix", str(output), *second, "--cache-dir", str(tmp_path / "elsewhere")]) == 0
    assert contents(remote.download() / "mixes") == contents(tmp_path / "out/mixes")
    assert main(["verify", remote.url]) == 0
    assert capsys.readouterr().out.endswith("t: ok\nmixes/mix: ok\nmixes/second: ok\n")
    assert not [*tmp_path.glob("cache/**/*.bin"), *tmp_path.glob("elsewhere/**/*.bin")]


def test_a_url_that_cannot_work_is_refused_before_any_work(tmp_path, remote, s3_server):  # noqa: F811
    remote.bucket.put_folder(tmp_path / "in", "in")
    for options, message in (
        ({"cache_dir": None}, "needs a local folder for staging. Pass --cache-dir"),
        ({"output": f"s3://{KEY}:mistyped@{remote.bucket.name}/out"}, "/out: the output cannot be read"),
        ({"input": remote.bucket.url}, "lies within the input"),
        ({"output": "s3://No_/out"}, "s3://No_/out: the output cannot be written"),
        ({"output": f"{s3_server}/out"}, "a web address cannot be an output"),
    ):
        with pytest.raises(CorpusmillError, match=message) as caught:
            remote.build(**options)
        assert "mistyped" not in str(caught.value) and KEY not in str(caught.value)
    assert not list(tmp_path.glob("cache/*")) and not remote.bucket.system.exists(remote.url)
