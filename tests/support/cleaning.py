"""Two sources and a benchmark, with one record for each reason to drop one."""

import json
import random
import string

import pyarrow as pa
import pyarrow.parquet as pq

from support.building import write_jsonl

QUESTION = "Which river turned the first mill of the valley, and in what year was its wheel replaced?"
ANSWER = "물레방아는 강물이 떨어지는 힘으로 바퀴를 돌려서 곡식을 찧거나 빻는 오래된 농기구이다."


def essay(seed):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(120))


ESSAYS = [essay(seed) for seed in range(30)]


def write_dirty_corpus(folder):
    """Writes `in` and `exam`, and returns the options that clean the one of the other."""
    edited = ESSAYS[3].upper().replace(" ", "\n ", 9) + " <b>the end</b>"
    leak = f"{essay(40)} {QUESTION.upper().replace(' ', '  ')} {essay(41)}"
    write_jsonl(
        folder / "in/a/a.jsonl", [*ESSAYS[:20], "", "buy now, while stocks last! " * 30, leak, edited]
    )
    (folder / "in/b").mkdir()
    texts = [ESSAYS[0], edited, leak, ANSWER.replace(" ", "") + essay(42), *ESSAYS[20:]]
    pq.write_table(pa.table({"text": texts}), folder / "in/b/b.parquet", row_group_size=3)
    items = [
        {"question": "Why?", "answers": [{"text": ANSWER}]},
        {"question": QUESTION},
        {"question": "And?"},
    ]
    (folder / "exam").mkdir()
    (folder / "exam/test.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    (folder / "exam/train.jsonl").write_text(json.dumps({"question": essay(50)}))
    return {
        "near_dedup": True,
        "dedup_scope": "corpus",
        "max_repetition": 0.3,
        "decontaminate": str(folder / "exam"),
    }
