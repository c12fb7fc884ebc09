"""The mask on its way through merge, mixes and the loaders."""

from functools import partial

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from corpusmill import build
from corpusmill.assemble.merge import merge
from corpusmill.errors import OutputError, SettingsError
from corpusmill.hf import TokenDataset
from corpusmill.loader import TokenFile, TokenLoader
from corpusmill.loader.torch import PackedDataset, TextDataset
from corpusmill.store.writer import ArrayFile
from support.building import manifest_of, settings_in, write_jsonl
from support.chatting import conversations, talk, write_records
from support.mixing import mix

EOS, N = 257, -100
TALKS = [f"u:q{n} a:[{'r' * (1 + n)}</S>]" for n in range(10)]  # Of 9 to 18 tokens.


def build_both(folder, chat, talks, texts, **options):
    write_records(folder / "in/talk/a.jsonl", talks)
    write_jsonl(folder / "in/text/a.jsonl", texts)
    options = chat | {"chat": False, "sources": {"talk": {"chat": True}}} | options
    assert build(settings_in(folder, **options)).ok
    return folder / "out/talk_train.bin", folder / "out/text_train.bin"


def ten_of_each(folder, chat, **options):
    return build_both(
        folder, chat, [talk(f"q{n}", "r" * (1 + n)) for n in range(10)], ["text"] * 10, **options
    )


@pytest.mark.parametrize("layout", [{}, {"pack": "blocks", "seq_len": 32}])
def test_a_merge_trains_on_text_whole(tmp_path, chat, layout):
    files = ten_of_each(tmp_path, chat, **layout)
    merged = merge([files[1], files[0]], tmp_path / "all.bin")
    assert conversations(tmp_path / "all.bin") == ["[text</S>]"] * 10 + TALKS
    assert (merged.format_version, merged.trained_tokens) == (2, 50 + 65)
    with pytest.raises(SettingsError, match="cannot carry a loss mask"):
        merge(files, tmp_path / "other_train.bin", export=["megatron"])


def test_a_bare_file_beside_conversations_is_split_at_the_given_eos(tmp_path, chat):
    talks, _ = ten_of_each(tmp_path, chat)
    np.array([*b"ab", EOS, *b"c", EOS], "<u2").tofile(bare := tmp_path / "bare.bin")
    merge([talks, bare], tmp_path / "all.bin", dtype="uint16", eos_id=EOS)
    assert conversations(tmp_path / "all.bin") == [*TALKS, "[ab</S>]", "[c</S>]"]
    with pytest.raises(OutputError, match="Leave the id out"):
        TokenFile(talks, eos_id=EOS)


@pytest.mark.parametrize(
    ("layout", "fitting"), [({"pack": "stream"}, 10), ({"pack": "best-fit", "seq_len": 14}, 6)]
)
def test_a_mix_never_cuts_a_conversation(tmp_path, chat, layout, fitting):
    ten_of_each(tmp_path, chat, pack="best-fit", seq_len=32)
    out, options = tmp_path / "out", {"mix": {"talk": 1, "text": 1}, "mix_tokens": 286, **layout}
    summary, file = mix(out, **options), out / "mixes/mix_train.bin"
    found, (talks, texts) = conversations(file), summary.sources
    assert set(found) == {*TALKS[:fitting], "[text</S>]", "[te</S>]"}
    assert (texts.taken, talks.too_long) == (143, 10 - fitting)
    assert 143 - 18 < talks.taken < 143
    side = manifest_of(file)["sides"]["train"]
    assert summary.tokens == talks.taken + 143 == side["tokens"] - side["padding"]
    assert mix(out, **options) == summary.model_copy(update={"status": "cached"})
    with pytest.raises(SettingsError, match="cannot carry a loss mask"):
        mix(out, mix={"talk": 1}, pack="stream", export="megatron")


def test_a_mix_with_a_wrong_mask_is_not_published(tmp_path, chat, monkeypatch):
    ten_of_each(tmp_path, chat)
    write = ArrayFile.write_range

    def training_on_everything(self, position, values):
        return write(self, position, np.ones_like(values) if self.dtype == "u1" else values)

    monkeypatch.setattr(ArrayFile, "write_range", training_on_everything)
    with pytest.raises(OutputError, match=r"mix_train\.mask differs from its source"):
        mix(tmp_path / "out", mix={"talk": 1}, pack="stream")
    assert not (tmp_path / "out/mixes/mix_train.bin").exists()


def test_a_later_phase_starts_with_the_conversation_that_did_not_fit(tmp_path, chat):
    ten_of_each(tmp_path, chat)
    out = tmp_path / "out"
    first = mix(out, mix={"talk": 1}, mix_tokens=60, mix_name="a", pack="stream")
    mix(out, mix={"talk": 1}, mix_tokens=135 - first.tokens, mix_name="b", mix_after="a", pack="stream")
    assert sorted(text for name in "ab" for text in conversations(out / f"mixes/{name}_train.bin")) == TALKS


def test_loaders_give_targets_only_where_the_mask_has_them(tmp_path, chat):
    talks, texts = build_both(
        tmp_path, chat, [talk("q", "r"), talk("q", "s")], ["abc"], pack="best-fit", seq_len=18
    )
    r, s = b"rs"
    targets = [N, N, N, N, N, r, EOS, N, N, N, N, N, N, s, EOS, N, N, N]
    (batch,) = TokenLoader([talks, texts], 18, 2, epochs=1)
    assert sorted(batch["targets"].tolist()) == [targets, [98, 99, EOS] + [N] * 15]
    assert [*range(8), *range(8), 0, 1] in batch["position_ids"].tolist()
    assert TokenDataset(talks, 18)[0]["labels"].tolist() == [N, *targets[:-1]]
    assert PackedDataset(talks, 18)[0][1].tolist() == [max(target, -1) for target in targets]
    assert TextDataset(talks, 3)[4][1].tolist() == [-1, r, EOS]


def test_windows_of_a_stream_keep_to_the_mask(tmp_path, chat):
    talks, _ = ten_of_each(tmp_path, chat)
    file = TokenFile(talks)
    batches = TokenLoader(talks, 7, 3, epochs=1, shuffle=False, drop_last=False)
    targets = np.concatenate([batch["targets"].ravel() for batch in batches])[: len(file) - 1]
    assert targets.tolist() == np.where(file.mask, file.tokens.astype(int), N)[1:].tolist()
    talks.with_suffix(".mask").unlink()
    with pytest.raises(OutputError, match=r"talk_train\.mask"):
        TokenLoader(talks, 7, 3)


@pytest.mark.parametrize("through", ["TokenLoader", "Trainer"])
def test_a_tiny_model_learns_the_answers_and_not_the_questions(tmp_path, chat, through, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # On busy cores, threads wait for each other at every tiny step.
    talks, _ = build_both(tmp_path, chat, [talk("qq", "ok")] * 64, ["a"], pack="best-fit", seq_len=10)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=260, use_cache=False, **sizes))
    if through == "Trainer":
        arguments = TrainingArguments(
            tmp_path / "model",
            max_steps=40,
            learning_rate=0.05,
            use_cpu=True,
            report_to="none",
            save_strategy="no",
        )
        Trainer(model, arguments, train_dataset=TokenDataset(talks, 10)).train()
    else:
        optimizer = torch.optim.Adam(model.parameters(), 0.03)
        for batch in TokenLoader(talks, 10, 8, epochs=5):
            logits = model(torch.from_numpy(batch["input_ids"])).logits
            torch.nn.functional.cross_entropy(logits.mT, torch.from_numpy(batch["targets"])).backward()
            optimizer.step()
            optimizer.zero_grad()
    predicted = model(torch.tensor([list(b"u:qq a:ok")])).logits[0].argmax(-1).tolist()
    assert predicted[-3:] == [*b"ok", EOS]
    assert ord("q") not in predicted


def test_a_damaged_index_fails_only_the_mix_that_names_its_set(tmp_path, chat):
    ten_of_each(tmp_path, chat)
    (tmp_path / "out/talk_train.index.parquet").write_bytes(b"damaged")
    options = {"pack": "best-fit", "seq_len": 32}
    assert mix(tmp_path / "out", mix={"text": 1}, **options).status == "built"
    with pytest.raises(OutputError, match=r"talk_train\.index\.parquet is missing or damaged"):
        mix(tmp_path / "out", mix={"talk": 1}, **options)


def test_a_token_that_is_named_for_the_template_must_exist(tmp_path, chat):
    write_records(tmp_path / "in/talk/a.jsonl", [talk("q", "r")])
    with pytest.raises(SettingsError, match="has no token '<nope>'"):
        build(settings_in(tmp_path, **chat, eos_token="<nope>"))
