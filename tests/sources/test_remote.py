import gzip
import traceback
from urllib.parse import quote

import pytest

from corpusmill.errors import DataError, SettingsError
from corpusmill.sources.find import find_sources
from corpusmill.sources.locations import Storage, public_location
from support.raw import archive, page, response
from support.reading import jsonl, listing, parquet, plan, records, records_of, saved_dataset, texts, write
from support.s3 import KEY, SECRET, s3, s3_server  # noqa: F401

pytestmark = pytest.mark.integration

# ruff: noqa: F811 - fixtures are named again as parameters

DOCS = [f"문서 {number} " * 20 for number in range(200)]


@pytest.mark.parametrize(
    ("location", "public"),
    [
        ("s3://key:secret@bucket/a", "s3://bucket/a"),
        ("s3://key:se/cr+et@bucket/a", "s3://bucket/a"),
        ("https://me:p@ss@host:8443/a.jsonl?token=abc", "https://host:8443/a.jsonl"),
        ("https://host:8443/a@b", "https://host:8443/a@b"),
        ("hf://datasets/org/name@main/data", "hf://datasets/org/name@main/data"),
        ("simplecache::sftp://me:pw@host/a", "simplecache::sftp://host/a"),
        ("abfs://texts@account.dfs.core.windows.net/a?sig=1", "abfs://texts@account.dfs.core.windows.net/a"),
        ("simplecache::az://texts@account/a", "simplecache::az://texts@account/a"),
        ("abfs://me:pw@account/a", "abfs://account/a"),
        ("https://token@host/a", "https://host/a"),
        ("/data/me:x@y/what?", "/data/me:x@y/what?"),
    ],
)
def test_public_location(location, public):
    assert public_location(location) == public


def test_s3_gives_the_records_of_a_local_copy(s3, tmp_path):
    files = {
        "web/a [1].jsonl": jsonl(*DOCS),
        "web/deep/한글.jsonl.gz": gzip.compress(jsonl(*DOCS).encode()),
        "web/README.md": "About",
        "web/pages.warc": response(page("A page")),
        **archive("web/more.zip", {"x/b.jsonl": jsonl(*DOCS[:9]), "c.jsonl": jsonl(*DOCS[9:])}),
        **archive("web/rest.tgz", {"d.jsonl": jsonl("d")}),
        "wiki/train.parquet": parquet({"text": DOCS}, row_group_size=50),
        "wiki/test.parquet": parquet({"text": ["held out"]}),
        **saved_dataset("laws", b=DOCS, a=DOCS[:3]),
    }
    s3.put_folder(write(tmp_path, files), "corpus")
    sources = find_sources(f"{s3.url}/corpus/", single=False, ignore=[])
    assert [source.name for source in sources] == ["laws", "web", "wiki"]
    for source in sources:
        assert records(source.location, chunk_mb=0.01) == records(tmp_path / source.name)
        assert listing(source.location).left_out == listing(tmp_path / source.name).left_out
    assert texts(f"{s3.url}/corpus/wiki/test.parquet") == ["held out"]
    assert texts(f"{s3.url}/corpus/web/more.zip") == DOCS[9:] + DOCS[:9]


def test_a_span_fetches_little_more_than_its_range(s3, monkeypatch):
    s3.put({"a/big.jsonl": jsonl(*DOCS) * 200})
    spans, fetched, read_range = plan(f"{s3.url}/a", chunk_mb=0.5).spans, [], Storage.read_range

    def counted(storage, path, start, stop):
        fetched.append(stop - start)
        return read_range(storage, path, start, stop)

    monkeypatch.setattr(Storage, "read_range", counted)
    assert len(records_of(spans[3:4])) > 1000
    assert spans[3].size < sum(fetched) < 2 * spans[3].size


def test_the_etag_is_the_version_and_a_change_fails_the_read(s3):
    s3.put({"a/1.jsonl": jsonl("old")})
    (span,) = plan(f"{s3.url}/a").spans
    etag = s3.system.info(f"{s3.name}/a/1.jsonl")["ETag"].strip('"')
    assert span.files[0].version == etag and etag in span.identity
    s3.put({"a/1.jsonl": jsonl("new")})
    with pytest.raises(DataError, match=r"a/1.jsonl: the file changed"):
        records_of([span])


def test_credentials_in_a_url_work_and_are_never_shown(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not the one")
    s3.put({"in/good/1.jsonl": jsonl("a"), "in/bad/1.parquet": "junk"})
    secret = quote(SECRET, safe="")
    bad, good = find_sources(f"s3://{KEY}:{secret}@{s3.name}/in", single=False, ignore=[])
    assert texts(good.location) == ["a"]
    with pytest.raises(DataError, match=f"{s3.url}/in/bad/1.parquet") as damaged:
        plan(bad.location)
    wrong = f"s3://{KEY}:{secret}x@{s3.name}/in"
    with pytest.raises(SettingsError, match=f"{s3.url}/in: the input cannot be read") as refused:
        find_sources(wrong, single=False, ignore=[])
    planned = plan(good.location)
    shown = [repr(good), repr(planned), planned.spans[0].identity]
    shown += traceback.format_exception(damaged.value) + traceback.format_exception(refused.value)
    assert not [text for text in shown if KEY in text or secret in text or SECRET in text]


def test_a_missing_prefix_is_a_settings_error(s3):
    with pytest.raises(SettingsError, match="nothing: the input does not exist"):
        find_sources(f"{s3.url}/nothing", single=False, ignore=[])
