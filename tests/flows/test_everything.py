"""One config with everything on: from `serve`, on Dask, from S3 to S3."""

import signal

import pytest

from corpusmill import build
from corpusmill.errors import flag_of
from corpusmill.settings.layers import load_settings
from corpusmill.training.classifier import train
from support.building import MODEL, contents, verify_folder
from support.cleaning import ESSAYS, write_dirty_corpus
from support.copies import plant_copies
from support.prefect import Api, Command, free_port
from support.s3 import s3, s3_server  # noqa: F401

CONFIG = f"""
tokenizer = "{MODEL}"
near_dedup = true
dedup_scope = "corpus"
prefer = ["c"]
max_repetition = 0.5
where = "hash(text) % 11 > 0"
keep_script = {{ ascii = 0.1 }}
max_doc_tokens = 500
val_fraction = 0.1
bos = true
shuffle = true
pack = "blocks"
seq_len = 64
export = ["megatron", "parquet"]
mix_tokens = "20k"
mix = {{ a = 2, b = 1, c = 2 }}
mixes.late = {{ tokens = "2k", after = "mix", weights = {{ a = 1 }} }}
preset = "pii"
edits.ending = "replace(text, 'the end', 'finis')"
rules.worst = "signals.quality_rank >= 0.1 and signals.words > 0"
sources.b = {{ rules.worst = "", license = "CC0" }}
"""


def named_files(folder):
    return {
        "decontaminate": f"{folder}/exam",
        "scores": f"quality={folder}/lists/quality.bin::good",
        "blocklist": f"text={folder}/lists/blocked.txt",
    }


@pytest.mark.release
def test_it_gives_the_bytes_of_a_local_run(home, s3, tmp_path):  # noqa: F811
    write_dirty_corpus(tmp_path)
    plant_copies(tmp_path / "in", "c")
    (tmp_path / "job.toml").write_text(CONFIG)
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/quality.bin").write_bytes(train(ESSAYS[:15], ESSAYS[15:], seed=0).model)
    (tmp_path / "lists/blocked.txt").write_text("\n".join(ESSAYS[5:9]))
    local = {"input": tmp_path / "in", "output": tmp_path / "out", **named_files(tmp_path)}
    summary = build(load_settings(local, config=tmp_path / "job.toml"))
    reasons = {reason for source in summary.sources for reason in source.dropped}
    assert summary.ok and reasons >= {"where", "repetitive", "contaminated", "duplicate", "blocked", "worst"}

    for folder in ("in", "exam", "lists"):
        s3.put_folder(tmp_path / folder, folder)
    flags = [
        "--output",
        f"{s3.url}/out",
        *(word for key, value in named_files(s3.url).items() for word in (flag_of(key), value)),
        "--cache-dir",
        tmp_path / "cache",
    ]
    arguments = [
        "serve",
        f"{s3.url}/in",
        "--config",
        tmp_path / "job.toml",
        *flags,
        "--dask",
        "local",
        "--workers",
        1,
    ]
    with Command([*arguments, "--port", port := free_port()], PREFECT_HOME=home) as command:
        command.says("Serving")
        api = Api(port, home)
        state = api.final_state(api.trigger())
        assert state["name"] == "Completed", state["message"]
        command.send(signal.SIGTERM)
        command.finish(0)

    assert not any(faults for _, faults in verify_folder(f"{s3.url}/out"))
    s3.system.get(f"{s3.url}/out", str(tmp_path / "copy"), recursive=True)
    for folder in (".", "mixes", "text/a", "text/c"):
        assert contents(tmp_path / "copy" / folder) == contents(tmp_path / "out" / folder) != {}
