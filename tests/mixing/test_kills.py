"""A mix that is killed while it replaces another."""

import signal

import pytest

from corpusmill import build
from support.building import contents, prose, settings_in, verify_folder, write_jsonl
from support.pausing import paused_at

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("moment", "nth"), [(r"/staging/mix/mix_train\.bin", 1), (r"^os.rename .*/publishing/mix", 3)]
)
def test_a_kill_leaves_the_old_mix_or_one_that_is_refused(tmp_path, moment, nth):
    for seed, name in enumerate("ab"):
        write_jsonl(tmp_path / f"in/{name}/a.jsonl", prose(100, seed))
    for output, tokens in (("out", 1000), ("undisturbed", 2000)):
        assert build(
            settings_in(tmp_path, output=tmp_path / output, mix={"a": 1, "b": 1}, mix_tokens=tokens)
        ).ok
    old = contents(tmp_path / "out/mixes")
    with paused_at(
        moment, "mix", tmp_path / "out", "--mix=a=1", "--mix=b=1", "--mix-tokens", 2000, nth=nth
    ) as process:
        process.send_signal(signal.SIGKILL)
    passes = not any(faults for _, faults in verify_folder(tmp_path / "out/mixes"))
    assert passes == (contents(tmp_path / "out/mixes") == old) == ("staging" in moment)
    assert build(settings_in(tmp_path, mix={"a": 1, "b": 1}, mix_tokens=2000)).ok
    assert contents(tmp_path / "out/mixes") == contents(tmp_path / "undisturbed/mixes")
