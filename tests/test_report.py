import runpy

import pytest
import sentencepiece

from corpusmill import Settings, build
from corpusmill.report import render_report
from corpusmill.report.figures import describe_character, format_count, format_share, length_bins
from corpusmill.store.manifest import read_manifest
from support.browser import browser_page
from support.building import settings_in
from support.cleaning import ESSAYS, QUESTION, write_dirty_corpus
from support.inspecting import EXAMPLES, TOKENIZER, build_files, jsonl

MARKUP = "\"'><img src=x onerror=alert(1)><script>{{7*7}}&amp;"


@pytest.fixture(scope="module")
def page():
    with browser_page() as page:
        yield page


def visit(page, folder):
    page.goto((folder / "out/report.html").as_uri())


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


@pytest.fixture(scope="module")
def messy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("messy")
    news = jsonl("abcdefgh", "", "ab", "x" * 60, "abcdefgh") + b'{broken\n{"text": "caf\xff!!"}\n'
    files = {
        "news/2019.jsonl": news,
        "news/photo.png": b"",
        f"{MARKUP}/{MARKUP}.jsonl": jsonl("abcdefgh", ""),
        f"{MARKUP}/{MARKUP}\u202e.png": b"",
        "undecided/a.jsonl": b'{"<script>alert(1)</script>": "x", "<b>": "y"}\n' * 3,
        f"{'long_name_' * 12}/a.txt": b"a line\n",
    }
    build_files(folder, files, dedup=True, min_doc_tokens=2, max_doc_tokens=20, pack="blocks", seq_len=16)
    return folder


@pytest.mark.integration
def test_the_filters_work_is_shown(page, tmp_path):
    build(settings_in(tmp_path, **write_dirty_corpus(tmp_path)))
    visit(page, tmp_path)
    losses = {row.split()[0]: row.split()[-3:-1] for row in texts(page, "#losses tbody tr")}
    assert set(losses) == {"empty", "repetitive", "contaminated", "duplicate", "near_duplicate"}
    assert (losses["repetitive"], losses["duplicate"]) == (["1", "420"], ["1", "420"])
    heading, question, answer = texts(page, "#benchmarks tbody tr")
    assert heading.endswith("exam 4 items, of which 1 cannot be found")
    assert (question.split()[:4], answer.split()[:4]) == (
        ["question", "1", "(25.0%)", "2"],
        ["answers.text", "1", "(25.0%)", "1"],
    )
    pairs = texts(page, ".pair")
    assert any(
        pair.startswith("near_duplicate, 0.9") and f"matches a: a.jsonl line 4 {ESSAYS[3][:50]}" in pair
        for pair in pairs
    )
    assert any(pair.startswith("contaminated") and pair.endswith(QUESTION) for pair in pairs)
    assert {"Documents by repetition", "Near-duplicates by similarity"} <= set(texts(page, ".rule p"))
    assert page.locator("details b:text-is('the end')").count() == 0


def test_every_record_and_file_is_accounted_for(page, messy):
    visit(page, messy)
    news = "details:has(summary b:text-is('news'))"
    rows = {row.split()[0]: row for row in texts(page, f"{news} tr")}
    for reason, line in {"empty": 2, "too_short": 3, "duplicate": 5, "malformed": 6, "repaired": 7}.items():
        assert rows[reason].endswith(f". 1 2019.jsonl line {line}")
    assert rows["truncated"].endswith("removed 10 tokens. 1 2019.jsonl line 4")
    assert rows["not"].endswith("1 photo.png")
    assert texts(page, f"{news} .facts div") == [
        "Records read 7",
        "Documents kept 3",
        "Training tokens 32",
        "Validation tokens 0",
        "Unknown tokens 0 (0%)",
        "Bytes per token 2.00",
        "Tokens in duplicates about 16.1%",
        "Padding 1 (3.12%)",
        "Documents cut 1",
    ]
    assert texts(page, f"{news} .lengths:not(.scaled) li") == ["2 4", "8", "1 16"]
    assert texts(page, "h1") == ["64 tokens from 3 sources, 1 failed"]
    assert texts(page, "#tokens tbody tr")[0] == "news built 32 0 3 4 0% 2.00 16.1%"
    assert "news: malformed records dropped: 1" in page.inner_text("#attention")
    assert "a document for each line" in page.inner_text("main")


def test_markup_stays_text_and_nothing_is_fetched(page, messy):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    visit(page, messy)
    assert requests == [page.url]
    assert (
        page.locator(
            "script, img, iframe, [src], [onerror], [href]:not([href^='#'], [href='data:,'])"
        ).count()
        == 0
    )
    assert MARKUP in texts(page, "summary b")
    assert {f"{MARKUP}.jsonl line 2", f"{MARKUP}\\u202e.png"} <= set(texts(page, ".ledger code"))
    assert "'<script>alert(1)</script>', '<b>'" in page.inner_text("#attention .error")


def test_the_page_fits_a_phone_and_follows_the_colour_scheme(page, messy):
    visit(page, messy)
    usual = page.viewport_size
    page.set_viewport_size({"width": 340, "height": 700})
    widths = page.evaluate(
        "[document.documentElement, document.querySelector('.wide')].map(e => e.scrollWidth)"
    )
    page.set_viewport_size(usual)
    assert max(widths) <= 340
    backgrounds = set()
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_unknown_characters_are_named(page, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a b"]),
        model_prefix=tmp_path / "ab",
        vocab_size=6,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    build_files(
        tmp_path, {"s/a.jsonl": jsonl("a\u200ba\u200ba\u200ba\nb\nb<")}, tokenizer=tmp_path / "ab.model"
    )
    visit(page, tmp_path)
    assert texts(page, ".characters li") == [
        "U+200B × 3 zero width space",
        "U+000A × 2 line feed",
        "< U+003C × 1 less-than sign",
    ]
    assert "Unknown tokens 46.2% 6 tokens" in texts(page, ".tiles > div")


def test_a_run_in_which_everything_failed_has_a_report(page, tmp_path):
    build_files(tmp_path, {"s/a.jsonl": jsonl("")})
    visit(page, tmp_path)
    assert texts(page, "h1") == ["0 tokens from 0 sources, 1 failed"]
    assert "no document is left" in page.inner_text("#attention")


def test_long_lists_are_cut_short_and_say_so(page, tmp_path):
    summary = build_files(tmp_path, {"s/a.jsonl": jsonl("text")}, val_fraction=0.001)
    manifest, (source,) = read_manifest(tmp_path / "out/s.manifest.json"), summary.sources
    left_out = [(f"{number}.png", "an image") for number in range(100_000)]
    left_out += [(f"{number}.x", f"reason {number}") for number in range(50)]
    findings = manifest.findings.model_copy(update={"left_out": left_out})
    sources = [source.model_copy(update={"source": f"s{n}", "name": f"s{n}"}) for n in range(300)]
    manifests = {source.name: manifest for source in sources[:-1]}
    manifests["s7"] = manifest.model_copy(update={"findings": findings})
    text = render_report(summary.model_copy(update={"sources": sources}), manifests)
    (tmp_path / "out/report.html").write_text(text, "utf-8")

    assert (tmp_path / "out/report.html").stat().st_size < 1_000_000
    visit(page, tmp_path)
    assert page.locator("#tokens tbody tr").count() == 300
    (alert,) = texts(page, "#attention .alert")
    assert alert.startswith("s0: ") and alert.endswith("And 299 more like it.")
    page.click("#tokens a[href='#source-7']")
    rows = texts(page, "details[open] tr")
    assert rows[0].endswith("7.png and 99,992 more")
    assert rows[-1] == "other reasons 39 11.x and 38 more"


def test_results_come_first_and_like_warnings_are_grouped(page, tmp_path):
    files = {f"s{n}/{n}.jsonl": jsonl(*["same text"] * (200 + n)) + b"{broken\n" for n in range(9)}
    build_files(tmp_path, files | {"none/a.jsonl": jsonl("", "")})
    visit(page, tmp_path)
    assert texts(page, "h2")[:2] == ["Tokens by source", "Needs attention"]
    assert texts(page, "header a") == ["Needs attention: 1 error, 18 warnings"]
    error, malformed, copies = texts(page, "#attention .alert")
    assert error.startswith("'none' failed: ")
    assert malformed == "s0: malformed records dropped: 1, first at 0.jsonl line 201. And 8 more like it."
    assert "of its tokens are duplicates" in copies and copies.endswith("And 8 more like it.")
    page.click("#attention strong")
    assert "s8: malformed records dropped: 1, first at 8.jsonl line 209." in page.inner_text("#attention")
    assert "Dropped 11 9 malformed, 2 empty" in texts(page, ".tiles > div")


def test_figures_are_worded_for_people():
    assert [format_count(n) for n in (0, 999, 1000, 999_600, 52_458_929, 2e11)] == [
        *("0", "999", "1k", "1M", "52.5M", "200B")
    ]
    assert [format_share(n, 100_000) for n in (0, 1, 1950, 50_000)] == ["0%", "<0.01%", "1.95%", "50.0%"]
    bins = length_bins([[0] * 9 + [1], [0] * 9 + [2, 0, 4]])
    assert bins == [("512", 3), ("1K", 0), ("2K", 4)]
    assert describe_character("\u0301") == ("◌\u0301", "U+0301", "combining acute accent")
    assert describe_character("\ue000") == ("", "U+E000", "private use")


def test_the_example_is_what_its_script_makes_and_needs_no_attention(page, tmp_path):
    runpy.run_path(str(EXAMPLES / "make_example.py"))["main"](tmp_path)
    for corpus, output in ((EXAMPLES / "corpus", "out"), (tmp_path / "corpus", "again")):
        build(Settings(input=corpus, tokenizer=TOKENIZER, output=tmp_path / output, val_fraction=0.1))
    for name in ("en_recipes", "ko_weather", "walks"):
        built, again = (tmp_path / output / f"{name}_train.bin" for output in ("out", "again"))
        assert built.read_bytes() == again.read_bytes()
    visit(page, tmp_path)
    assert texts(page, "h1") == ["88.9k tokens from 3 sources"]
    assert page.locator(".alert").count() == 0
