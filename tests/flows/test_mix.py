"""A mix, asked for as Prefect's form asks, and as its server records it."""

import json

import pytest

pytestmark = pytest.mark.integration


def test_the_mix_is_the_last_task_and_its_plan_an_artifact(served, tmp_path):
    api = served.api
    lines = 'mix_tokens = "2k"\n[mix]\n"n*" = 95\nwiki = 5\n[sources.remote]\nskip = true'
    run = api.trigger(output=tmp_path, settings=lines)
    assert "Mix: built. The token files and report.html are in " in api.final_state(run)["message"]
    tasks = api.tasks(run, 3)
    waited_for = {edge["id"] for edge in tasks["mix"]["task_inputs"]["sources"]}
    assert waited_for == {tasks["news"]["id"], tasks["wiki"]["id"]}
    (plan,) = [table for table in api.artifacts(run, "table") if table["key"] == "corpusmill-mix"]
    rows = json.loads(plan["data"])
    assert [row.pop("mix") for row in rows] == ["mix", "mix"]
    assert rows == [
        {"source": "news", "available": "4,936", "taken": "1,900", "share": "95%", "epochs": "0.385"},
        {"source": "wiki", "available": "80", "taken": "100", "share": "5%", "epochs": "1.25"},
    ]
    assert "rise to 6,400 tokens, where the source 'wiki' reaches --max-epochs 4" in plan["description"]
