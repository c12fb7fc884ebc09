"""Sources that are compared with each other, as Prefect's server records them."""

from itertools import chain

from support.copies import expected_drops, found_drops, plant_copies
from support.prefect import Command, run_arguments, write_bad_source


def test_encoding_comparing_and_writing_are_a_graph_of_tasks(served, tmp_path):
    plant_copies(tmp_path / "in", "ab")
    write_bad_source(tmp_path / "in/bad")
    arguments = run_arguments(tmp_path / "in", tmp_path / "out", "--dedup", "--dedup-scope", "corpus")
    with Command(arguments, PREFECT_HOME=served.home) as command:
        command.finish(1)
    assert found_drops(tmp_path / "out", "ab") == expected_drops("ab")

    tasks = served.api.tasks(served.api.latest_run(), 7)
    names = {task["id"]: name for name, task in tasks.items()}
    graph = {
        name: (
            task["state_name"],
            sorted(names[edge["id"]] for edge in chain(*task["task_inputs"].values())),
        )
        for name, task in tasks.items()
    }
    assert graph == {
        "encode a": ("Completed", []),
        "encode b": ("Completed", []),
        "encode bad": ("Failed", []),
        "compare": ("Completed", ["encode a", "encode b", "encode bad"]),
        "write a": ("Completed", ["compare", "encode a"]),
        "write b": ("Completed", ["compare", "encode b", "write a"]),
        "write bad": ("Failed", ["compare", "encode bad"]),
    }
