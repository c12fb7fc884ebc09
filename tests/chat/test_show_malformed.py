from corpusmill.cli import main
from support.building import built
from support.chatting import talk, write_records


def test_show_says_what_is_wrong_with_a_record(tmp_path, chat, capsys):
    bad = [{"messages": [{"role": "narrator", "content": "x"}]}, {"messages": [{"role": "user"}]}, '{"mess']
    write_records(tmp_path / "in/talk/a.jsonl", [talk(*"qr"), *bad])
    built(tmp_path, **chat, max_malformed=1)
    assert main(["show", str(tmp_path / "out/talk.dropped.parquet")]) == 0
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("because")] == [
        "because the role 'narrator' is none of system, user, assistant and tool",
        "because a message of the user has no content",
        "because it cannot be parsed",
    ]
