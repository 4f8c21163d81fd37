import pytest

from pluton.core.errors import UserError
from pluton.data.formats.conversations import RowReader, parse_chat_row
from pluton.data.formats.labels import is_row_undesirable
from pluton.data.io.rows import read_rows
from tests.helpers.support import run_curation, write_rows

USER = {"role": "user", "content": "Q"}


def is_reply_trained(**keys):
    row = {"messages": [USER, {"role": "assistant", "content": "A"} | keys]}
    return parse_chat_row(row).messages[-1].trained


def build_parts(*flags):
    return [{"type": "text", "text": "A", "weight": flag} for flag in flags]


def list_undesirable_flags(tmp_path, rows):
    path = write_rows(tmp_path / "rows.jsonl", rows)
    return [is_row_undesirable(RowReader(row.values)) for row in read_rows([path])]


def build_labeled_rows(labels, replies=None, reply_key="completion"):
    replies = replies or [f"Reply {index}." for index in range(len(labels))]
    return [
        {"prompt": f"Question {index}?", reply_key: reply, "label": label}
        for index, (label, reply) in enumerate(zip(labels, replies, strict=True))
    ]


@pytest.mark.parametrize(
    "key",
    ["weight", "loss", "train", "loss_weight", "training", "loss_mask", "lossMask", "Loss_Scale"],
)
def test_inclusion_keys_are_honored(key):
    assert not any(is_reply_trained(**{key: value}) for value in (0, 0.0, False, "0", "false"))
    assert all(is_reply_trained(**{key: value}) for value in (1, 1.0, True, "true", None))


def test_exclusion_keys_parts_and_responses_items_are_honored():
    assert [is_reply_trained(masked=value) for value in (True, False)] == [False, True]
    assert [is_reply_trained(content=build_parts(flag, flag)) for flag in (0, 1)] == [False, True]
    assert is_reply_trained(constraints=1, glossary="x", label="greeting", train_detail=None)
    call = {"type": "function_call", "name": "f", "arguments": "{}", "loss_mask": 0}
    assert not parse_chat_row({"messages": [USER, call]}).messages[-1].trained


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"loss_weight": 0.5}, "`loss_weight` must be 0 or 1"),
        ({"loss_mask": [0, 1]}, "`loss_mask` must be 0 or 1"),
        ({"mask": 1}, "`mask` is not supported"),
        ({"train_detail": [{"begin_offset": 0}]}, "`train_detail` is not supported"),
        ({"excludeFromLoss": True}, "`excludeFromLoss` is not supported"),
        ({"content": build_parts(0, 1)}, "only some of its parts"),
        ({"content": build_parts(1), "weight": 0}, "only some of its parts"),
        ({"tool_calls": [{"function": {"name": "f"}, "weight": 0}]}, "only some of its parts"),
        ({"role": "user", "masked": False}, "only assistant messages are trained"),
    ],
)
def test_unsupported_loss_mask_is_rejected(keys, cause):
    with pytest.raises(UserError, match=f"message 2: .*{cause}"):
        is_reply_trained(**keys)


def test_row_level_loss_mask_is_rejected_but_metadata_is_accepted():
    row = {"prompt": "Q", "response": "A"}
    assert parse_chat_row(row | {"weight": "3 kg", "loss": 0.4, "mask": "User"}) == parse_chat_row(
        row
    )
    for keys in ({"loss_mask": [0, 1]}, {"loss_weight": 0}, {"mask": "Assistant"}):
        with pytest.raises(UserError, match="row-level"):
            parse_chat_row(row | keys)


@pytest.mark.parametrize("keys", [{"weight": 0.0}, {"sample_weight": "0"}, {"train": False}])
def test_row_level_exclusion_is_rejected(keys):
    row = {"prompt": "Q", "response": "A"}
    assert parse_chat_row(row | dict.fromkeys(keys, 1) | {"loss": 0.0}) == parse_chat_row(row)
    with pytest.raises(UserError, match="Delete the row"):
        parse_chat_row(row | keys)


def test_false_labels_are_read_in_any_spelling(tmp_path):
    false_labels = [False, 0, 0.0, "0.0", "0,0", " No", "FALSCH", "FAUX", "ЛОЖЬ", "否", "bad"]
    other_labels = [True, 1.0, "WAHR", "yes", "", None]
    flags = list_undesirable_flags(tmp_path, build_labeled_rows(false_labels + other_labels))
    assert flags == [True] * len(false_labels) + [False] * len(other_labels)


@pytest.mark.parametrize(
    "rows",
    [
        build_labeled_rows([0, 1, 2, 0]),
        build_labeled_rows(["en", "de", "no"]),
        build_labeled_rows([0, 1] * 2, ["ham", "spam"] * 2, "response"),
    ],
)
def test_evident_class_labels_drop_no_row(tmp_path, rows):
    assert not any(list_undesirable_flags(tmp_path, rows))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (build_labeled_rows([True, False], ["Yes, it is.", "No, because..."]), "whole class"),
        (build_labeled_rows([1, 0], ["The answer is yes: A.", "Answer: no, B."]), "whole class"),
        (build_labeled_rows([0] * 300 + [1] * 300, ["ham"] * 300 + ["spam"] * 300), "whole class"),
        (build_labeled_rows([True, False, "maybe"]), "line 3: the `label` is maybe"),
        (build_labeled_rows([1, 0], reply_key="response"), "may be a class index"),
    ],
)
def test_ambiguous_labels_abort_curation_unless_rule_is_skipped(tmp_path, rows, cause):
    with pytest.raises(UserError, match=cause):
        run_curation(tmp_path, rows)
    assert run_curation(tmp_path, rows, skip="undesirable")[0].kept == len(rows)


def test_wrong_yes_or_no_replies_are_undesirable(tmp_path):
    rows = build_labeled_rows([True, False, True, False], ["yes", "no", "no", "yes"])
    assert list_undesirable_flags(tmp_path, rows) == [False, True, False, True]
    rollouts = [row | {"reward": row["label"]} for row in rows[:2]]
    assert list_undesirable_flags(tmp_path, rollouts) == [False, True]
