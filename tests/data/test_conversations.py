import json

import pytest

from pluton.core.errors import UserError
from pluton.core.messages import Conversation, Message, ToolCall
from pluton.data.formats.conversations import parse_chat_row, parse_prompt_row
from pluton.data.io.rows import parse_row_values, read_rows

USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
PLAIN = Conversation((Message("user", "Q"), Message("assistant", "A")))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, REPLY], "id": 7},
        {"Messages": json.dumps([{"Role": "USER", "Content": "Q"}, REPLY])},
        {"conversations": [{"from": "Human", "value": "Q"}, {"from": "GPT", "value": "A"}]},
        {"Instruction": "Q", "Input": "", "Output": "A", "history": []},
        {"instruction": "Q", "input": "", "response": "A", "prompt": "### Q"},
        {"prompt": "Q", "completion": "A", "messages": None},
        {"prompt": [USER], "completion": [REPLY]},
        {"prompt": json.dumps([USER]), "completion": json.dumps([REPLY])},
        {"input": "Q", "output": "A"},
        {"question": "Q", "answer": "A"},
        {"problem": "Q", "solution": "A", "answer": "4"},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "chosen": [USER, REPLY], "rejected": [USER]},
        {"chosen": [USER, REPLY], "rejected": [USER]},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
        {"conversations": [USER], "chosen": {"from": "gpt", "value": "A"}},
        {"responses_create_params": {"input": "Q"}, "response": {"output": [REPLY]}},
        {"history": [USER | {"agent": "main"}, REPLY | {"thought": "A"}], "trajectory": []},
    ],
)
def test_all_row_formats_parse_to_same_chat(row):
    assert parse_chat_row(row) == PLAIN


def test_all_tool_call_formats_parse_to_same_chat():
    tool = {"name": "f", "parameters": {"type": "object"}}
    call = {"name": "f", "arguments": {"n": 2}}
    result = {"role": "tool", "content": '{"ok": true}'}
    reasoning_turn = {"role": "assistant", "content": "T", "reasoning": "R"}
    blocks = [{"type": "reasoning", "value": "R"}, {"type": "text", "value": "T"}]
    items = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}]},
        {"role": "assistant", "type": "message", "content": [{"type": "output_text", "text": "T"}]},
        {"type": "function_call", "name": "f", "arguments": '{"n": 2}'},
        {"type": "function_call_output", "output": result["content"]},
    ]
    endings = [
        [reasoning_turn | {"tool_calls": [{"type": "function", "function": call}]}, result],
        [reasoning_turn | {"function_call": call}, {"role": "function", "content": {"ok": True}}],
        [reasoning_turn, {"from": "function_call", "value": json.dumps(call)}, result],
        [REPLY | {"content": [*blocks, {"type": "tool_call", "value": json.dumps(call)}]}, result],
        [
            REPLY | {"content": [*blocks, {"type": "tool_use", "name": "f", "input": {"n": 2}}]},
            USER | {"content": [{"type": "tool_result", "content": result["content"]}]},
        ],
        items,
    ]
    expected = Conversation(
        (
            Message("user", "Q"),
            Message("assistant", "T", "R", (ToolCall("f", {"n": 2}),)),
            Message("tool", result["content"]),
        ),
        tools=({"type": "function", "function": tool},),
    )
    for ending in endings:
        assert (
            parse_chat_row({"messages": [USER, *ending], "tools": json.dumps([tool])}) == expected
        )


def test_system_history_input_and_context_are_included():
    row = {"instruction": "I", "input": "X", "output": 4, "system": "S", "history": [["Q", "A"]]}
    assert [m.content for m in parse_chat_row(row).messages] == ["S", "Q", "A", "I\n\nX", "4"]
    assert parse_prompt_row(row).messages == parse_chat_row(row).messages[:-1]
    row = {"question": "Q", "context": "C", "answer": "A", "reasoning": "R"}
    assert parse_chat_row(row).messages == (
        Message("user", "Q\n\nC"),
        Message("assistant", "A", "R"),
    )
    assert parse_chat_row(row | {"context": ["C"]}).documents == ({"text": "C"},)


@pytest.mark.parametrize(
    ("row", "fields"),
    [
        ({"instruction": "no", "output": "no", "q": "Q", "a": {"t": "A"}}, "prompt=q response=a.t"),
        ({"prompt": "Q", "response": "no", "input": "A"}, "response=input"),
        ({"prompt": "Q", "chosen": "no", "rejected": "A"}, "response=rejected"),
        ({"messages": [USER], "gold": "A"}, "answer=gold"),
    ],
)
def test_field_mapping_overrides_default_keys(row, fields):
    fields = dict(pair.split("=") for pair in fields.split())
    assert parse_chat_row(parse_row_values(row, fields), fields) == PLAIN


@pytest.mark.parametrize("row", [{"q": "Q", "a": "A"}, {"prompt": "Q", "a": "A"}, {"output": "A"}])
def test_unknown_format_error_lists_row_keys(row):
    with pytest.raises(UserError, match=f"only {', '.join(row)}. .*`fields`"):
        parse_chat_row(row)


def collect_leaf_values(value):
    if isinstance(value, dict):
        return [text for item in value.values() for text in collect_leaf_values(item)]
    return (
        [t for item in value for t in collect_leaf_values(item)]
        if isinstance(value, list)
        else [value]
    )


@pytest.mark.parametrize(
    ("name", "rows", "calls"),
    [
        ("alpaca_*", 3893 + 1653 + 71, 0),
        ("messages_kto_en.json.gz", 258, 0),
        ("openai_reasoning_content_zh.jsonl", 12, 9),
        ("openai_toolcalls_tau_airline.json.gz", 172, None),
        ("responses_workplace_assistant.jsonl", 4, 6),
        ("responses_mini_swe_agent.jsonl", 4, None),
        ("self_instruct_*", 207, 0),
        ("sharegpt_dpo_*", 263 + 251, 0),
        ("sharegpt_glaive_toolcall_en.json.gz", 248, 161),
        ("sharegpt_glaive_toolcall_zh.json.gz", 253, None),
        ("sharegpt_identity_vicuna.json", 421, 0),
        ("swe_agent", 4, 11),
        ("typed_blocks_reasoning_tools.jsonl", 42, 57),
    ],
)
def test_public_chats_are_read_with_no_mapping(public_data, name, rows, calls):
    source_rows = list(read_rows([public_data / "chat" / name]))
    chats = [parse_chat_row(row.values) for row in source_rows]
    call_count = sum(len(message.tool_calls) for chat in chats for message in chat.messages)
    assert len(chats) == rows
    assert call_count == calls or (calls is None and call_count > rows / 2)
    for row, chat in zip(source_rows, chats, strict=True):
        raw_values = set(collect_leaf_values(row.values))
        assert all(
            m.content in raw_values for m in chat.messages if m.role == "assistant" and m.content
        )


def test_public_tasks_parse_as_prompts(public_data):
    rows = read_rows([public_data / "rl_tasks/nemo_gym_workplace_assistant.jsonl"])
    assert all(parse_prompt_row(row.values).tools for row in rows)
    rows = read_rows([public_data / "math/mgsm_*.tsv"], {"prompt": "0", "answer": "1"})
    assert len([parse_prompt_row(row.values) for row in rows]) == 6 * 216


def test_role_and_key_aliases_parse_to_same_chat():
    def build_chat(role, content, arguments, key):
        call = {"function": {"name": "f", "arguments": arguments}}
        reply = {"role": "assistant", "content": None, "tool_calls": [call], key: "r"}
        return parse_chat_row({"messages": [{"role": role, "content": content}, reply]})

    assert build_chat("system", "S", {"n": 2}, "reasoning_content") == build_chat(
        "developer", [{"type": "text", "text": "S"}], '{"n": 2}', "reasoning"
    )


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "narrator", "content": "a"}, "role `narrator`"),
        ({"role": "assistant", "text": "a"}, "no `content`"),
        ({"role": "assistant", "content": 4}, "expected text"),
        ({"role": "assistant", "content": [{"type": "image_url"}]}, "not text"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}, "valid JSON"),
        ({"role": "user", "content": "a"}, "no assistant"),
    ],
)
def test_unrepresentable_message_is_rejected(message, cause):
    with pytest.raises(UserError, match=cause):
        parse_chat_row({"messages": [{"role": "user", "content": "q"}, message]})


def test_prompt_ending_with_assistant_message_is_rejected():
    with pytest.raises(UserError, match="ends with an assistant"):
        parse_prompt_row({"messages": [{"role": "assistant", "content": "4"}]})


def test_third_party_call_arguments_result_order_and_loss_flags_are_parsed():
    calls = [{"id": city, "name": "wx", "args": {"city": city}} for city in ("Oslo", "Rome")]
    results = [{"role": "tool", "tool_call_id": city, "content": city} for city in ("Rome", "Oslo")]
    calling_message, *answers = parse_chat_row(
        {"messages": [{"role": "assistant", "tool_calls": calls, "loss": False}, *results]}
    ).messages
    assert [call.arguments["city"] for call in calling_message.tool_calls] == ["Oslo", "Rome"]
    assert [answer.content for answer in answers] == ["Oslo", "Rome"]
    assert not calling_message.trained


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Be true.", "question": "Q", "answer": "A"}, ["Be true.\n\nQ", "A"]),
        ({"prompt": "Say 1 or 0.", "input": "1", "output": "A"}, ["Say 1 or 0.\n\n1", "A"]),
        ({"instruction": "Q", "input": float("nan"), "output": "A"}, ["Q", "A"]),
        ({"prompt": "Q", "response": "", "answer": "4"}, ["Q", ""]),
        ({"prompt": [USER, REPLY], "completion": " on"}, ["Q", "A on"]),
        ({"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": "A"}, ["Q", "A"]),
        ({"prompt": "Q", "response": json.dumps({"output": [REPLY]})}, ["Q", "A"]),
        ({"prompt": "Q", "chosen": json.dumps(REPLY)}, ["Q", "A"]),
        ({"messages": ["Q", "A"]}, ["Q", "A"]),
        ({"messages": [USER, REPLY], "instructions": "for the grader"}, ["Q", "A"]),
    ],
)
def test_multi_field_rows_are_merged_into_messages(row, expected):
    assert [message.content for message in parse_chat_row(row).messages] == expected


@pytest.mark.parametrize(
    "text", [json.dumps([USER, REPLY]), '[{"from": "A", "to": "B"}]', '{"content": "x"}']
)
def test_json_reply_is_not_parsed_as_messages(text):
    assert parse_chat_row({"prompt": "Q", "response": text}).messages[1].content == text


def test_extra_task_keys_are_not_added_to_prompt():
    row = {"prompt": '[{"from": "A"}]', "instructions": "say 42", "Tools": "hammer", "input": "x"}
    assert parse_prompt_row(row) == Conversation((Message("user", row["prompt"]),))
