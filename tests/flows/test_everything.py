"""One config with everything on: from `serve`, on Dask, from S3 to S3."""

import signal

from corpusmill import build
from corpusmill.settings.layers import load_settings
from support.building import MODEL, contents, verify_folder
from support.cleaning import write_dirty_corpus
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
export = ["megatron"]
mix_tokens = "20k"
mix = {{ a = 2, b = 1, c = 2 }}
"""


def test_it_gives_the_bytes_of_a_local_run(home, s3, tmp_path):  # noqa: F811
    write_dirty_corpus(tmp_path)
    plant_copies(tmp_path / "in", "c")
    (tmp_path / "job.toml").write_text(CONFIG)
    local = {"input": tmp_path / "in", "output": tmp_path / "out", "decontaminate": tmp_path / "exam"}
    summary = build(load_settings(local, config=tmp_path / "job.toml"))
    reasons = {reason for source in summary.sources for reason in source.dropped}
    assert summary.ok and reasons >= {"where", "repetitive", "contaminated", "duplicate"}

    for folder in ("in", "exam"):
        s3.put_folder(tmp_path / folder, folder)
    flags = [
        "--output",
        f"{s3.url}/out",
        "--decontaminate",
        f"{s3.url}/exam",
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
    for folder in (".", "mixes"):
        assert contents(tmp_path / "copy" / folder) == contents(tmp_path / "out" / folder) != {}
