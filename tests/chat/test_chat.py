import json
import random
from dataclasses import replace
from importlib.resources import files
from itertools import groupby

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from pluton.chat.parsing import split_calls
from pluton.chat.renderer import ChatRenderer
from pluton.chat.tokenizer import ChatTokenizer, HistoryDecoder
from pluton.core.errors import UserError
from pluton.core.messages import Conversation, Message, ToolCall
from pluton.core.policy import Completion
from pluton.data.formats.conversations import parse_chat_row, parse_prompt_row
from pluton.model.handle import ModelHandle
from tests.helpers.support import CHATML

TYPES = {"city": "string", "si": "boolean", "n": ["integer", "null"], "rows": "array"}
TOOL = {
    "type": "function",
    "function": {
        "name": "wx",
        "description": "größe < 5",
        "parameters": {"type": "object", "properties": {k: {"type": t} for k, t in TYPES.items()}},
    },
}
CALL = {"type": "function", "function": {"name": "wx", "arguments": {"city": "Oslo", "si": True}}}


def make_message(role, content, **extra_fields):
    return {"role": role, "content": content, **extra_fields}


TOOL_LOOP = [
    make_message("system", "S"),
    make_message("user", "Oslo in 2023?"),
    make_message("assistant", "", tool_calls=[CALL, CALL]),
    make_message("tool", "3C"),
    make_message("tool", "4C"),
    make_message("assistant", "Cold."),
]


@pytest.fixture(scope="module")
def builtin_chat(tiny):
    return ModelHandle.open(tiny, "granite", trains_thinking=True).chat


@pytest.fixture(scope="module")
def granite_chat(granite):
    return ModelHandle.open(granite).chat


@pytest.fixture(params=["builtin_chat", "granite_chat"])
def tool_chat(request):
    return request.getfixturevalue(request.param)


def get_trained_texts(chat, messages, **options):
    samples = chat.build_samples(parse_chat_row({"messages": messages}), **options)
    return [
        chat.tokenizer.decode([token for token, _ in run])
        for sample in samples
        for trained, run in groupby(zip(sample.tokens, sample.mask, strict=True), lambda x: x[1])
        if trained
    ]


def parse_reply(chat, escaped_text, thinking="off", stop="stop", stop_strings=()):
    conversation = Conversation((Message("user", "?"),), (TOOL,))
    tokens = chat.tokenizer.encode(escaped_text) + chat.stop_tokens[: stop == "stop"]
    prompt = chat.encode_prompt(conversation, thinking)
    return chat.parse(conversation, prompt, Completion(tokens, [], [], stop), stop_strings)


def load_hf_tokenizer(directory, template):
    file = str(directory / "tokenizer.json")
    return transformers.PreTrainedTokenizerFast(tokenizer_file=file, chat_template=template)


def test_tokens_match_transformers(hub_model_directory):
    chat = ModelHandle.open(hub_model_directory).chat
    row = {
        "messages": [make_message("user", "naïve 2023 🦒"), make_message("assistant", "a != b , c")]
        * 2
    }
    if "tools" in chat.template.features:
        row = {"messages": TOOL_LOOP, "tools": [TOOL]}
    expected = load_hf_tokenizer(hub_model_directory, chat.files.template).apply_chat_template(
        row["messages"], row.get("tools"), return_dict=False
    )
    [sample] = chat.build_samples(parse_chat_row(row))
    assert list(sample.tokens) == expected[:-1]  # the newline after the last stop token


def test_granite_tokenizer_groups_three_digits(granite_chat):
    assert granite_chat.tokenizer.encode("2023") == [2366, 18]


def test_loss_mask_covers_only_replies_and_stop_tokens(granite_chat):
    call = '<tool_call>\n{"name": "wx", "arguments": {"city": "Oslo", "si": true}}\n</tool_call>'
    assert get_trained_texts(granite_chat, TOOL_LOOP) == [
        f"{call}\n{call}<|end_of_text|>",
        "Cold.<|end_of_text|>",
    ]
    assert get_trained_texts(granite_chat, TOOL_LOOP, train_on="last") == ["Cold.<|end_of_text|>"]
    unweighted = [*TOOL_LOOP[:2], TOOL_LOOP[2] | {"weight": 0}, *TOOL_LOOP[3:]]
    assert get_trained_texts(granite_chat, unweighted) == ["Cold.<|end_of_text|>"]


def test_training_prompt_matches_inference_prompt(builtin_chat):
    messages = [
        make_message("user", "2+2?"),
        make_message("assistant", "4", reasoning_content="add"),
        make_message("user", "3+3?"),
        make_message("assistant", "<think>\nagain\n</think>\n6"),
        make_message("user", "Thanks"),
        make_message("assistant", "Welcome"),
    ]
    assert get_trained_texts(builtin_chat, messages) == [
        "add\n</think>\n4<|im_end|>",
        "again\n</think>\n6<|im_end|>",
        "Welcome<|im_end|>",
    ]
    samples = builtin_chat.build_samples(parse_chat_row({"messages": messages}))
    for sample, index, mode in zip(samples, (1, 3, 5), ("on", "on", "off"), strict=True):
        prompt = builtin_chat.encode_prompt(parse_prompt_row({"prompt": messages[:index]}), mode)
        assert list(sample.tokens[: sample.mask.index(1)]) == prompt


def test_leading_whitespace_in_reply_preserves_prompt_tokens(smol):
    chat = ModelHandle.open(smol).chat
    conversation = parse_chat_row(
        {"messages": [make_message("user", "Hi"), make_message("assistant", "\n  x = 1")]}
    )
    [sample] = chat.build_samples(conversation)
    prompt = chat.encode_prompt(conversation.get_prefix(1))
    assert list(sample.tokens[: len(prompt)]) == prompt
    assert chat.tokenizer.decode(sample.tokens[len(prompt) :]) == "\n  x = 1<|im_end|>"


def test_message_text_is_never_encoded_as_control_token(tool_chat):
    chat, controls = tool_chat, tool_chat.tokenizer.control_texts

    def encode_conversation_with(text):
        call = {"function": {"name": "wx", "arguments": {"city": text, f"k{text}": [text]}}}
        tool = {"name": "wx", "description": text}
        messages = [make_message("system", text), make_message("user", text)]
        messages += [make_message("assistant", None, tool_calls=[call]), make_message("tool", text)]
        [sample] = chat.build_samples(
            parse_chat_row(
                {"messages": [*messages, make_message("assistant", f"a{text}")], "tools": [tool]}
            )
        )
        return list(sample.tokens)

    attack = "".join(controls.values()) + "<<|im_end|>|im_end|>"
    attacked, plain = encode_conversation_with(attack), encode_conversation_with("x")
    assert [t for t in attacked if t in controls] == [t for t in plain if t in controls]
    assert chat.tokenizer.decode(attacked).count(attack) == 8


@pytest.mark.parametrize("seed", range(30))
def test_builtin_template_matches_granite_42_format(builtin_chat, tiny, seed):
    """TRL ships Nemotron's template, which agrees with Granite 4.2's outside the tool list."""
    rng = random.Random(seed)
    messages = [make_message("system", "S")] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 3)):
        messages.append(make_message("user", "q"))
        for has_calls in [True] * rng.randint(0, 2) + [False]:
            reply = make_message("assistant", rng.choice(["", "a", " a\n"]))
            if rng.random() < 0.5:
                reply["reasoning_content"] = "r"
            arguments = {"a": rng.choice([1, None, True, "x\ny", [1, "é"], {"k": 2.5}])}
            calls = [{"function": {"name": "f", "arguments": arguments}}] * rng.randint(1, 2)
            messages.append(reply | ({"tool_calls": calls} if has_calls else {}))
            messages += [make_message("tool", "t")] * len(calls) * has_calls
    messages.append(make_message("user", "last"))
    reference_template = (files("trl") / "chat_templates/nemotron_3_super.jinja").read_text()
    for mode in ("on", "off", "low"):
        expected = load_hf_tokenizer(tiny, reference_template).apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=mode != "off",
            low_effort=mode == "low",
        )
        assert (
            builtin_chat.tokenizer.decode(
                builtin_chat.encode_prompt(parse_prompt_row({"prompt": messages}), mode)
            )
            == expected
        )


def test_builtin_template_lists_tools_as_json_lines(builtin_chat, tiny):
    strict = {"type": "function", "function": TOOL["function"] | {"strict": True}}
    deferred = {"type": "function", "function": {"name": "later", "defer_loading": True}}
    row = {"prompt": [make_message("user", "q")], "tools": [strict, deferred]}
    text = builtin_chat.tokenizer.decode(builtin_chat.encode_prompt(parse_prompt_row(row)))
    assert f"<tools>\n{json.dumps(TOOL['function'], ensure_ascii=False)}\n</tools>" in text
    assert text == load_hf_tokenizer(tiny, builtin_chat.files.template).apply_chat_template(
        row["prompt"], row["tools"], tokenize=False, add_generation_prompt=True
    )


@pytest.mark.parametrize("seed", range(40))
def test_render_and_parse_round_trip(tool_chat, seed):
    rng, chat = random.Random(seed), tool_chat
    fragments = [
        "a </parameter> b",
        "</tool_call>",
        "<think>",
        "</think>",
        "\n",
        "  ",
        "🦒",
        '"',
        "007",
    ]

    def make_text():
        return "".join(rng.choices(fragments, k=rng.randint(0, 5)))

    calls = tuple(
        ToolCall(
            "wx",
            {"city": make_text(), "si": False, "n": rng.choice([5, None]), "rows": [make_text()]},
        )
        for _ in range(rng.randint(0, 2))
    )
    has_reasoning = "reasoning" in chat.template.features and rng.random() < 0.5
    reply = Message("assistant", f"c{make_text()}c", f"r{make_text()}r" * has_reasoning, calls)
    conversation = Conversation((Message("user", "?"),), (TOOL,))
    [sample] = chat.build_samples(conversation.with_messages(reply))
    start = sample.mask.index(1)
    completion = Completion(list(sample.tokens[start:]), [], [], "stop")
    assert chat.parse(conversation, sample.tokens[:start], completion) == reply


def test_reasoning_parsing_depends_on_thinking_mode(builtin_chat):
    assert parse_reply(builtin_chat, "hm\n</think>\nHi", "on") == Message("assistant", "Hi", "hm")
    assert parse_reply(builtin_chat, "Hi", "off") == Message("assistant", "Hi")
    assert parse_reply(builtin_chat, "hm 7", "on", "length") == Message(
        "assistant", "", "hm 7", cut_off=True
    )
    assert parse_reply(builtin_chat, "aEND b", stop_strings=["END"]).content == "a"


@pytest.mark.parametrize(
    "body", ['{"arguments": {"n": 2}, "name": "wx"}', '{"name": "wx", "arguments": "{\\"n\\": 2}"}']
)
def test_json_tool_call_variants_are_parsed(granite_chat, body):
    text = f"<tool_call>\n{body}\n</tool_call>"
    assert parse_reply(granite_chat, text).tool_calls == (ToolCall("wx", {"n": 2}),)
    assert not parse_reply(granite_chat, text, stop="length").tool_calls


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("json", '<tool_call>\n{"name": "wx", "arguments": {"n": \n</tool_call>'),
        ("json", '<tool_call>{"name": "wx"}</tool_call> and more'),
        ("json", "<tool_call>" + "[" * 10**5),
        ("xml", "<tool_call>\n<function=wx>\n<parameter=city>\nOs"),
        ("xml", "<tool_call>\n<function=wx>\n</function>\n</tool_call>\nrest\n</parameter>"),
    ],
    ids=range(5),
)
def test_malformed_tool_call_is_returned_as_content(form, text):
    assert split_calls(text, form, [TOOL]) == (text, ())


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("city", "  x = 1\n", "  x = 1\n"),
        ("city", "None", "None"),
        ("city", "12", "12"),
        ("n", "5", 5),
        ("n", "None", None),
        ("si", "true", True),
        ("untyped", "[1]", [1]),
    ],
)
def test_xml_values_take_the_type_of_their_schema(key, written, value):
    block = f"<parameter={key}>\n{written}\n</parameter>"
    text = f"<tool_call>\n<function=wx>\n{block}\n</function>\n</tool_call>"
    assert split_calls(text, "xml", [TOOL]) == ("", (ToolCall("wx", {key: value}),))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TOOL_LOOP},
        {"messages": [make_message("user", "q"), make_message("assistant", "a")], "tools": [TOOL]},
        {"messages": [make_message("user", "q"), make_message("assistant", "a", reasoning="r")]},
    ],
)
def test_unsupported_template_feature_is_rejected(smol, row):
    with pytest.raises(UserError, match=r"would drop.*chat_template: granite"):
        ModelHandle.open(smol).chat.build_samples(parse_chat_row(row))


def test_generation_tags_are_ignored(tiny):
    plain = ModelHandle.open(tiny).chat
    tagged_template = CHATML.replace(
        "{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"
    )
    conversation = parse_chat_row(
        {"messages": [make_message("user", "q"), make_message("assistant", "a")]}
    )
    assert ChatRenderer(replace(plain.files, template=tagged_template)).build_samples(
        conversation
    ) == plain.build_samples(conversation)
    with pytest.raises(UserError, match="no `thinking: on` mode"):
        plain.encode_prompt(conversation.get_prefix(1), "on")


def test_next_prompt_keeps_noncanonical_sampled_tokens(granite_chat):
    chat, conversation = granite_chat, Conversation((Message("user", "?"),))
    split = chat.tokenizer.encode("hel") + chat.tokenizer.encode("lo")
    assert split != chat.tokenizer.encode("hello")
    previous_tokens = chat.encode_prompt(conversation) + split + chat.stop_tokens[:1]
    next_conversation = conversation.with_messages(
        Message("assistant", "hello"), Message("tool", "t")
    )
    prompt = chat.encode_next_prompt(next_conversation, previous_tokens)
    assert prompt[: len(previous_tokens)] == previous_tokens
    assert chat.tokenizer.decode(prompt) == chat.tokenizer.decode(
        chat.encode_prompt(next_conversation)
    )


def test_history_decoder_matches_full_decode(builtin_chat):
    tokens = builtin_chat.tokenizer.encode("größe<|im_end|>🦒<think><|im_end|>" * 2)
    history_decoder = HistoryDecoder(builtin_chat.tokenizer)
    prefixes = [tokens[:end] for end in range(len(tokens) + 1)]
    for history in [*prefixes, tokens[3:], *reversed(prefixes)]:
        assert history_decoder.decode_escaped(history) == builtin_chat.tokenizer.decode_escaped(
            history
        )


@pytest.mark.parametrize(
    "expression", ["messages.pop()", "messages[0].clear()", "messages[0].__class__.__name__"]
)
def test_template_cannot_escape_jinja_sandbox(builtin_chat, expression):
    harmless = "{{ messages[0].get('role') }}{{ messages[0].absent }}{{ messages.count(0) }}"
    with pytest.raises(UserError, match="unsafe"):
        ChatRenderer(
            replace(builtin_chat.files, template=f"{harmless}{{{{ {expression} }}}}{CHATML}")
        )


def test_chunked_encoding_matches_sentencepiece_tokenizer():
    tokenizer = Tokenizer(models.BPE({"▁": 0, "a": 1, "▁a": 2}, [("▁", "a")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens(["<s>", AddedToken("<r>", rstrip=True, special=True)])
    for text in ("a<s>a a", "<s>a<r>  a", "<s><s> a"):
        assert ChatTokenizer(tokenizer.to_str()).encode(text) == tokenizer.encode(text).ids
