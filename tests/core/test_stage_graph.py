import json

from pluton.core.stage_graph import START, StageGraph, StageNode

RECORDS = [
    {"name": "clean", "kind": "curate"},
    {"name": "sft", "kind": "sft"},
    {"name": "math", "kind": "rl"},
    {"name": "failed", "kind": "rl", "from": "sft"},
    {"name": "code", "kind": "rl", "from": "sft"},
    {"name": "both", "kind": "merge", "models": ["math", "@code"]},
    {"name": "judge", "kind": "reward_model"},
    {"name": "last", "kind": "rl"},
]


def test_ancestors_follow_branches_and_merges():
    graph = StageGraph.from_records(RECORDS)
    assert graph.get_start("sft") == START
    assert graph.list_ancestors("last") == ["sft", "math", "code", "both", "last"]
    assert list(graph.walk_starts("last")) == ["both", "code", "sft"]


def test_gates_select_the_input_of_later_stages():
    graph = StageGraph.from_records(RECORDS)
    graph.record_gate("code", 0.5)
    graph.record_gate("both", 0)
    assert graph.get_input_label("last") == "code/share-0.5"
    assert graph.list_ancestors("last") == ["sft", "code", "last"]


def test_node_is_stored_only_if_the_kind_does_not_imply_it():
    assert StageNode("sft", makes_policy=True).extend_record(RECORDS[1]) == RECORDS[1]
    node = StageNode("soup", makes_policy=True, merged_models=("math", "code"))
    record = json.loads(json.dumps(node.extend_record({"name": "soup", "kind": "soup"})))
    assert StageNode.from_record(record) == node
