"""Edits, scores, named rules, blocklists and presets, through whole builds."""

import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

from corpusmill import CorpusmillError, build
from corpusmill.cli import main
from corpusmill.settings.layers import load_settings
from support.browser import browser_page
from support.building import EOS, built, contents, documents, manifest_of, pairs, settings_in, write_jsonl
from support.chatting import say, write_records
from support.cleaning import ESSAYS
from support.web import web_records


def write(folder, records, name="s/a.jsonl"):
    (folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
    write_records(folder / "in" / name, records)


def kept(folder, name="s"):
    raw = (
        b"".join(pair.to_bytes(2, "big") for pair in ids if pair < EOS - 1)
        for ids in documents(folder / f"out/{name}_train.bin")
    )
    return [text.replace(b"\0", b"").decode() for text in raw]


def manifest(folder):
    return manifest_of(folder / "out/s_train.bin")


def test_edits_apply_in_order_and_everything_sees_the_new_text(tmp_path):
    bodies = ["a</s>b", "ab", "</s>", "c d", "e"]
    write(
        tmp_path,
        [{"body": body, "text": "another field", "title": "T" if body == "e" else None} for body in bodies],
    )
    edits = {
        "markers": "replace(text, '</s>', '')",
        "titled": "title || ': ' || text",
        "upper": "upper(text)",
    }
    outcome = built(
        tmp_path, text_column="body", edits=edits, dedup=True, rules={"lower": "text = upper(text)"}
    )
    assert kept(tmp_path) == ["AB", "C D", "T: E"]
    assert outcome.dropped == {"duplicate": 1, "empty": 1}
    counts = manifest(tmp_path)["counts"]
    assert counts["edited"] == {"markers": 2, "titled": 1, "upper": 4}
    assert counts["edited_bytes"] == {"markers": -8, "titled": 3, "upper": 0}
    built(tmp_path, text_column="body", edits=dict(reversed(edits.items())))
    assert kept(tmp_path)[0] == "A</S>B"


def test_edits_reach_every_string_of_a_conversation(tmp_path):
    call = {
        "type": "function",
        "function": {"name": "mail", "arguments": json.dumps({"name": "줄\nbob@x.org"})},
    }
    messages = [
        say("user", "I am ann@x.org"),
        say("assistant", "Sent to cy@x.org", reasoning_content="di@x.org", tool_calls=[call]),
    ]
    write(tmp_path, [{"messages": messages, "n": 1}, {"question": "Hi", "answer": "Ho", "n": 2}])
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }} {{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}\n\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    chat = {"chat": True, "chat_template": tmp_path / "t.jinja", "pack": "stream", "chat_check": False}
    built(tmp_path, preset="pii", edits={"second": "if(n = 2, text || '!', null)"}, **chat)
    first, second = kept(tmp_path)
    assert first.count("<email>") == 4 and "x.org" not in first and 'mail{"name":"줄\\n<email>"}' in first
    assert "Hi!" in second and "Ho!" in second


PERSONAL = {
    "메일은 kim.a+b@mail.example.co.kr입니다": "메일은 <email>입니다",
    "전화010-1234-5678로, 02)123-4567,031.123.4567": "전화<phone>로, <phone>,<phone>",
    "홍길동@naver.com josé@corp.com a@münchen.de 'o'brien@corp.com'": "<email> <email> <email> '<email>'",
    "010 - 1234 - 5678, 010–1234–5678, 010\xa01234\xa05678": "<phone>, <phone>, <phone>",
    "1.010-1234-5678, 0082-10-1234-5678, +1 415.555.2671": "1.<phone>, <phone>, <phone>",
    "(02) 1234-5678 01012345678.": "<phone> <phone>.",
    "+82-10-1234-5678, +1 (415) 555-2671, +33.1.23.45.67.89, 415-555-2671": "<phone>, <phone>, <phone>, <phone>",
    "주민번호 900101-1234567이고 850315-2******": "주민번호 <id>이고 <id>",
    "8.8.8.8,203.10.113.7에서 http://52.1.2.3:80/a.": "<ip>,<ip>에서 http://<ip>:80/a.",
}
IMPERSONAL = [
    "2024-01-15, 02.12.2024, 2019-2020, 20240115-1234567, 1,234,567원, $1.200.000.000, 3.01012345678, +37.5665123",
    "react@18.2.0, v1.2.3.4, version 2.0.1.7, Chrome/120.0.1.2, 10.0.19041.1, 1.3.6.1.4.1, ISBN 978-89-1234-567-8",
    "192.168.0.1, 10.1.2.3, 127.0.0.1, 172.16.5.4, 255.255.255.0",
]


def test_pii_replaces_personal_data_and_no_report_repeats_it(tmp_path):
    write_jsonl(tmp_path / "in/s/a.jsonl", [*PERSONAL, *IMPERSONAL])
    built(tmp_path, preset="pii")
    assert kept(tmp_path) == [*PERSONAL.values(), *IMPERSONAL]
    said = (tmp_path / "out/report.html").read_text() + (tmp_path / "out/s.manifest.json").read_text()
    assert "<mark>&lt;email&gt;</mark>" in said
    assert not re.search(r"kim\.a|1234-5678|900101|203\.10\.113", said)


@pytest.mark.parametrize("name", ["en_c4", "en_pages"])
def test_web_en_gives_datatroves_verdicts(shared, tmp_path, name):
    (tmp_path / "in/s").mkdir(parents=True)
    shutil.copy(shared / f"web/{name}.jsonl.gz", tmp_path / "in/s")
    outcome, theirs = (
        built(tmp_path, preset="web-en"),
        json.loads((shared / "web/verdicts.json").read_text())[name],
    )
    dropped = set(pq.read_table(tmp_path / "out/s.dropped.parquet")["row"].to_pylist())
    assert outcome.records == outcome.documents + len(dropped) == len(theirs)
    assert sum((row in dropped) == (verdict != "keep") for row, verdict in enumerate(theirs)) >= 0.98 * len(
        theirs
    )


def starred(folder):
    write(
        folder,
        [
            {"text": "word " * words, "meta": {"stars": stars}}
            for words in (1, 5, 9)
            for stars in (1, "3", None)
        ],
    )


def test_the_first_rule_that_fails_counts_and_a_new_threshold_reads_no_text(tmp_path):
    starred(tmp_path)
    assert built(tmp_path, rules={"short": "signals.words >= 5", "stars": "meta.stars >= 2"}).dropped == {
        "short": 3,
        "stars": 4,
    }
    counts, findings = manifest(tmp_path)["counts"], manifest(tmp_path)["findings"]
    assert (
        counts["dropped_alone"] == {"short": 1, "stars": 4} and counts["dropped_alone_tokens"]["short"] == 3
    )
    assert [at for at, n in enumerate(findings["histograms"]["short: signals.words"]) if n] == [2, 10, 18]
    assert [at for at, n in enumerate(findings["histograms"]["stars: field meta.stars"]) if n] == [5, 15]
    sides = {
        (its["is_kept"], its["values"]["signals.words"])
        for its in findings["examples"]
        if its["reason"] == "short"
    }
    assert sides == {(False, 1), (True, 5), (True, 9)}

    again = built(
        tmp_path, rules={"short": "signals.sentences < signals.words - 5", "stars": "meta.stars >= 1"}
    )
    assert (again.dropped, again.chunks_reused, again.reason) == (
        {"short": 6, "stars": 1},
        1,
        "--rule short, stars",
    )
    assert built(tmp_path, rules={"long": "length(text) < 9"}).chunks_reused == 0


def test_ranks_files_and_text_in_one_rule_give_the_same_bytes_in_any_chunks(tmp_path):
    for file in "ab":
        write_jsonl(tmp_path / f"in/s/{file}.jsonl", [file * size for size in range(1, 101)])
    rules = {"best": "signals.bytes_rank >= 0.9 or (signals.file = 'b.jsonl' and text = 'bb')"}
    built(tmp_path, rules=rules)
    first = contents(tmp_path / "out")
    assert list(map(len, kept(tmp_path))) == [*range(91, 101), 2, *range(91, 101)]
    built(tmp_path, rules=rules, chunk_mb=0.001, workers=3, force=True)
    assert contents(tmp_path / "out") == first


@pytest.mark.parametrize(
    "table", ["edu.parquet::id", "edu.csv::id", "edu.jsonl::hash", "index.parquet::hash"]
)
def test_a_table_of_scores(tmp_path, table):
    write(tmp_path, [{"text": f"doc {number}", "id": number} for number in range(4)])
    digests = [xxhash.xxh64(f"doc {number}".encode()) for number in (2, 1, 0)]
    pq.write_table(pa.table({"id": [2, 1, 0], "edu": [4.5, 1, 3]}), tmp_path / "edu.parquet")
    hashes = pa.array([its.intdigest() for its in digests], pa.uint64())
    pq.write_table(pa.table({"hash": hashes, "edu": [4, 1, 3]}), tmp_path / "index.parquet")
    (tmp_path / "edu.csv").write_bytes("ID;edu\r\n2;4.5\r\n1;1\r\n0;3\r\n3;\r\n".encode("utf-8-sig"))
    write_records(
        tmp_path / "edu.jsonl",
        [{"hash": its.hexdigest(), "edu": edu} for its, edu in zip(digests, [4.5, 1, 3], strict=True)],
    )
    outcome = built(tmp_path, scores={"edu": f"{tmp_path}/{table}"}, rules={"good": "signals.edu >= 3"})
    assert kept(tmp_path) == ["doc 0", "doc 2"]
    assert "records that the table of --score edu does not list: 1." in outcome.warnings


def test_a_language_model_and_its_labels(shared, tmp_path):
    records = web_records(shared, "ko_excerpts")[:20] + web_records(shared, "en_c4")[:20]
    write_jsonl(tmp_path / "in/s/a.jsonl", [record["text"] for record in records])
    scores = {"lang": f"{shared}/web/lid.176.ftz", "english": f"{shared}/web/lid.176.ftz::__label__en"}
    rules = {"language": "signals.lang = 'ko' and signals.lang_score >= 0.65 and signals.english < 0.1"}
    built(tmp_path, scores=scores, rules=rules)
    assert kept(tmp_path) == [record["text"] for record in records[:20]]
    with pytest.raises(CorpusmillError, match=r"has no label 'kr'\. Use one of: 'af'"):
        built(tmp_path, scores=scores, rules={"language": "signals.lang in ('en', 'kr')"})
    with pytest.raises(CorpusmillError, match="has no label 'good'"):
        built(tmp_path, scores={"lang": f"{scores['lang']}::good"})


LISTED = "# takedowns\nSpam.example\n https://www.news.org/a/B/ \n0.0.0.0 ads.net # hosts\n*.한글.kr\nbob@mail.org\n"
BLOCKED = [
    "http://spam.example",
    "https://u:p@a.b.SPAM.example.:8080/x?y",
    "http://www.news.org/a/B#top",
    "ads.net/1",
]
BLOCKED += ["https://xn--bj0bj06e.kr/글", "bob@mail.org"]
LISTED += '::1 j.com k.com\n"i.com"\n||p.com^\nu.com/*\nc.com/%ED%95%9C\nIssue #5\nlee\n7\n'
BLOCKED += [
    "j.com",
    "//k.com/x",
    "https://i.com?to=a@ok.com",
    "p.com",
    "u.com/a",
    "http://c.com/한",
    "Issue #5",
    7.0,
]
BLOCKED += [["https://ok.com", "https://i.com/a"]]
ALLOWED = ["Issue", "kim.lee", ["https://ok.com"]]
ALLOWED += ["https://notspam.example/spam.example", "https://www.news.org/a/b", "https://mail.org", "", None]


@pytest.mark.parametrize(
    "saved", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_blocklist_as_people_save_it(tmp_path, saved):
    write(tmp_path, [{"text": f"page {url}", "meta": {"url": url}} for url in BLOCKED + ALLOWED])
    (listed := tmp_path / "in/takedowns.txt").write_text(LISTED, saved[0], newline=saved[1])
    assert built(tmp_path, blocklist={"meta": {"url": listed}}).dropped == {"blocked": len(BLOCKED)}
    assert kept(tmp_path) == [f"page {url}" for url in ALLOWED]
    assert "page http://spam" not in (tmp_path / "out/s.manifest.json").read_text()
    listed.write_text(LISTED + "mail.org", saved[0], newline=saved[1])
    again = built(tmp_path, blocklist={"meta.url": listed})
    assert (again.dropped, again.chunks_reused) == ({"blocked": len(BLOCKED) + 1}, 1)


def test_a_dataset_that_a_new_blocklist_empties_is_stale_with_its_mix(tmp_path, capsys):
    write(tmp_path, [{"text": "page", "url": "http://spam.example"}])
    (listed := tmp_path / "list.txt").write_text("other.example")
    assert build(settings := settings_in(tmp_path, blocklist={"url": listed}, mix={"s": 1})).ok
    listed.write_text(LISTED)
    assert "To take it down whole, skip it" in build(settings).warnings[0]
    assert main(["verify", f"{tmp_path}/out"]) == 1
    assert re.findall(r"(\S+): FAILED", capsys.readouterr().out) == ["s", "mixes/mix"]


def test_no_example_of_an_edit_shows_what_another_takes_out(tmp_path):
    write_jsonl(
        tmp_path / "in/s/a.jsonl", ["Home page\nAsk Jane Roe at j@x.com for the password hunter today"]
    )
    edits = {"menu": "replace(text, E'Home page\\n', '')", "name": "replace(text, 'Jane Roe', '<name>')"}
    built(tmp_path, preset="pii", edits=edits | {"secret": "regexp_replace(text, 'hunt\\w+ ', '')"})
    examples = json.dumps(manifest(tmp_path)["findings"]["examples"])
    assert (
        "Home page" in examples
        and "for the password" in examples
        and not re.search("Jane|hunter|x.com", examples)
    )


def test_a_source_that_lacks_the_listed_field_stops_until_its_table_says_so(tmp_path):
    write(tmp_path, [{"text": "a", "link": "http://spam.example"}, {"text": "b", "link": "x"}])
    (listed := tmp_path / "list.txt").write_text(LISTED)
    (outcome,) = build(settings_in(tmp_path, blocklist={"url": listed})).sources
    assert (
        "--blocklist url names the field url, which no record has. The fields are: text, link"
        in outcome.error
    )
    assert (
        built(tmp_path, blocklist={"url": listed}, sources={"s": {"blocklist": {"link": listed}}}).documents
        == 1
    )
    assert (
        built(tmp_path, blocklist={"url": listed}, sources={"s": {"blocklist": {"url": ""}}}).documents == 2
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rule", "a=signals.word > 3"], "signals.word, which is not a signal. Did you mean signals.words"),
        (["--rule", "a=signals.words >"], '--rule a "signals.words >" cannot be read'),
        (["--rule", "a=signals.words"], "gives DOUBLE, not true or false"),
        (["--rule", "a=signals.file_rank > 0"], "Only a number has a rank"),
        (["--rule", "duplicate=true"], "that is a built-in reason"),
        (["--rule", "signals.words >= 3"], "write NAME=VALUE"),
        (["--edit", "a=length(text)"], "gives BIGINT, not the new text"),
        (["--edit", "a=regexp_replace(text, '(', '')"], "missing )"),
        (["--edit", "a=left(text, signals.words)"], "measured after the edits"),
        (["--edit", "a=(select 1)"], "a subquery"),
        (["--score", "a=model.bin"], "cannot be read as a fastText classifier: it does not begin as one"),
        (["--score", "a=absent.bin"], "absent.bin: there is no such file"),
        (["--score", "words=model.bin"], "no built-in signal's"),
        (["--score", "a=t.csv"], "as in PATH::id"),
        (["--score", "b=t.csv::id"], "has both 'id' and 'b'"),
        (["--score", "a=t.csv::id"], "different scores for one 'id'"),
        (["--score", "c=t.csv::id"], "has the score '1,5' among numbers"),
        (["--blocklist", "url=t.csv"], "t.csv is named as a table"),
        (["--blocklist", "url=absent.txt"], "there is no such file"),
    ],
)
def test_a_mistake_stops_the_run_before_any_work(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    starred(tmp_path)
    (tmp_path / "model.bin").write_text("<html>Not found</html>")
    (tmp_path / "t.csv").write_text("id;a;c\n1;2;1,5\n1;3;2\n")
    assert main(["run", "in", "--tokenizer", "binaryllm", "--output", "out", "--dry-run", *flags]) == 2
    assert message in capsys.readouterr().err


def test_presets_the_config_a_table_and_flags_add_up_by_name(tmp_path):
    (tmp_path / "own.toml").write_text('rules = {a = "own", b = "own", c = "own", d = "own", e = "own"}')
    (tmp_path / "c.toml").write_text(
        'input = "in"\ntokenizer = "t"\noutput = "out"\npreset = "pii"\nblocklist.meta.url = "list.txt"\n'
        '[edits]\nip = ""\nlast = "config"\n[rules]\nb = "config"\nc = "config"\nd = "config"\n'
        '[sources.web]\npreset = ["own.toml"]\nrules = {c = "table", d = "table", e = ""}\n'
    )
    settings = load_settings(
        {"rules": ["d=flag"], "blocklist": ["meta.url=more.txt"], "preset": ["korean-extra"]},
        config=tmp_path / "c.toml",
        environ={},
    )
    web = settings._options_for("web")
    assert web.rules == {"a": "own", "b": "config", "c": "table", "d": "flag"}
    assert list(web.edits) == ["email", "resident_number", "phone", "last"] and web.min_doc_tokens == 100
    assert web.blocklist == {"meta.url": [f"{tmp_path}/list.txt", "more.txt"]}
    assert settings._options_for(None).rules == {"b": "config", "c": "config", "d": "flag"}
    with pytest.raises(ValueError, match="preset korean-extra: it sets keep_script"):
        settings_in(tmp_path, sources={"web": {"preset": "korean-extra"}})


def test_a_dry_run_estimates_the_counts(tmp_path, capsys):
    starred(tmp_path)
    flags = [
        "--rule",
        "short=signals.words >= 5",
        "--rule",
        "stars=meta.stars >= 2",
        "--edit",
        "trim=trim(text)",
    ]
    assert (
        main(
            [
                "run",
                f"{tmp_path}/in",
                "--tokenizer",
                "binaryllm",
                "--output",
                f"{tmp_path}/out",
                "--dry-run",
                *flags,
            ]
        )
        == 0
    )
    said = capsys.readouterr().out
    assert "dropped: 3 short, 4 stars" in said and "short: 6 tokens; it alone drops 1 documents" in said
    assert "edit trim: 9 documents, 9 B removed" in said


def test_the_report_marks_thresholds_and_what_matters(tmp_path):
    menu = "<i>Home</i> and more"
    texts = [
        ESSAYS[0],
        ESSAYS[0].replace(ESSAYS[0].split()[80], "changed"),
        f"{menu}\n{ESSAYS[1]}\n{menu}",
        "a [1] b",
    ]
    write_jsonl(tmp_path / "in/s/a.jsonl", texts)
    cleaning = {
        "rules": {"menus": "signals.repeated_lines <= 0.2"},
        "edits": {"notes": "replace(text, '[1]', '')"},
    }
    built(tmp_path, near_dedup=True, **cleaning)
    assert pairs("a  b") == documents(tmp_path / "out/s_train.bin")[-1][:-1]
    with browser_page() as page:
        page.goto((tmp_path / "out/report.html").as_uri())
        marked = page.locator(".pair mark").all_text_contents()
        assert {"[•]", menu, "changed", ESSAYS[0].split()[80]} <= set(marked)
        assert page.locator(".threshold").all_text_contents() == ["0.2", "0.8"]
        assert (
            "drops 1 document (441 tokens); without it, 1 (441 tokens) would pass the rules"
            in page.locator(".rule", has_text="menus").inner_text()
        )
