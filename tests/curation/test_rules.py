import json
import random

import jsonschema
import pytest

from pluton.core.errors import UserError
from pluton.curation.normalization import normalize_message_text
from pluton.curation.overlap import read_questions
from pluton.curation.rules.text import find_reply_repetition
from pluton.data.formats.conversations import parse_chat_row
from pluton.data.io.rows import read_rows
from pluton.data.language import GRANITE_LANGUAGES
from pluton.data.settings import DataSource
from tests.helpers.support import run_curation, write_rows

SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer"}, "unit": {"enum": ["m", "s"]}},
    "required": ["n"],
}
TOOLS = [{"name": "f", "parameters": SCHEMA}]
SENTENCES = "The river rises in the hills. It flows north for ninety miles, past three towns. "
RUSSIAN = "Это довольно длинное предложение, написанное на русском языке для проверки."


def build_role_row(*roles):
    return {"messages": [{"role": role, "content": f"{role} text"} for role in roles]}


def build_reply_row(text, **extra_fields):
    return {
        "messages": [
            *build_role_row("user")["messages"],
            {"role": "assistant", "content": text} | extra_fields,
        ]
    }


def build_tool_call_row(arguments, name="f", tools=TOOLS, next_messages=()):
    row = build_reply_row(None, tool_calls=[{"id": "1", "name": name, "arguments": arguments}])
    return {"messages": [*row["messages"], *next_messages], "tools": tools}


CASES = [
    (build_role_row("system", "user", "assistant", "user", "assistant"), None),
    (build_role_row("user", "user", "assistant"), None),
    (build_role_row("system", "assistant", "user", "assistant"), None),
    (build_role_row("assistant", "user"), "role_order"),
    (build_role_row("system", "assistant"), "role_order"),
    (build_role_row("user", "assistant", "assistant"), "role_order"),
    (build_role_row("user", "system", "assistant"), "role_order"),
    (build_role_row("user", "assistant", "tool"), "role_order"),
    (
        build_tool_call_row(
            {"n": 1}, next_messages=build_role_row("user", "assistant")["messages"]
        ),
        "role_order",
    ),
    (
        build_tool_call_row(
            {"n": 1},
            next_messages=[
                {"role": "tool", "content": "", "tool_call_id": "2"},
                *build_role_row("assistant")["messages"],
            ],
        ),
        "role_order",
    ),
    (
        build_tool_call_row(
            {"n": 1}, next_messages=build_role_row("tool", "assistant")["messages"]
        ),
        None,
    ),
    (build_role_row("user"), "no_reply"),
    (build_reply_row("A", weight=0), "no_reply"),
    (build_reply_row(" \n"), "empty"),
    (build_reply_row("", reasoning="only thoughts"), "empty"),
    (build_reply_row("A", finish_reason="length"), "cut_off"),
    (build_reply_row("<think>\nLet me see"), "cut_off"),
    (build_reply_row("Here:\n```python\nprint("), "cut_off"),
    (build_reply_row("The three main causes of the war were the"), "cut_off"),
    (
        build_reply_row(
            SENTENCES
            + " ".join(f"Town {n} has {n * n} ships." for n in range(20))
            + " Its mouth is wide and silted, and the boats that once sailed there are "
            "gone. Farmers along the lower valley have always grown"
        ),
        "cut_off",
    ),
    (build_reply_row("Start a block with ``` and a language."), None),
    (build_reply_row("Paris"), None),
    (build_reply_row("To find the answer we need to multiply the mass by the"), "cut_off"),
    (build_reply_row("1. Light is caught.\n2."), "cut_off"),
    (build_reply_row("The year was 1999."), None),
    (build_reply_row("A") | {"finish_reason": "length"}, "cut_off"),
    (build_reply_row(SENTENCES + "\nSource: The Atlas of Rivers, eleventh edition"), None),
    (build_reply_row("````\n```python\n````"), None),
    (
        build_reply_row(json.dumps([{"customer_number": n, "status": "active"} for n in range(9)])),
        None,
    ),
    (build_reply_row(" ".join(map(str, range(400))) + ". " + "I am sorry. " * 25), "repetition"),
    (build_reply_row("<s>$20</s> $15 today only."), None),
    (build_reply_row("Yes.\n### Human: And then?"), "template_tokens"),
    (build_reply_row("Kilimanjaro, Serengeti, Ngorongoro, Zanzibar, Dar es Salaam"), None),
    ({"prompt": "Q", "completion": "A", "label": "0"}, "undesirable"),
    ({"query": "Q", "answers": '[{"name": "g", "arguments": {}}]', "tools": TOOLS}, "unknown_tool"),
    (build_reply_row("Of the four, the right answer is a"), None),
    (build_reply_row("x" * 500_001), "too_long"),
    (build_reply_row(SENTENCES + "I am sorry about that. " * 20), "repetition"),
    (build_reply_row("很好" * 100 + "。"), "repetition"),
    (build_reply_row("The grid:\n```\n" + "0 0 0 0 0 0\n" * 40 + "```"), None),
    (build_reply_row("Sure.<|im_end|>"), "template_tokens"),
    (build_reply_row("Sure.</s>"), "template_tokens"),
    (build_reply_row("[INST] Sure."), "template_tokens"),
    (build_reply_row("ChatML ends a turn with `<|im_end|>`, and <s>this</s> is HTML."), None),
    (build_tool_call_row({"n": 1, "unit": "m"}), None),
    (build_tool_call_row({"n": 1}, name="g"), "unknown_tool"),
    (build_tool_call_row({}), "bad_arguments"),
    (build_tool_call_row({"n": True}), "bad_arguments"),
    (build_tool_call_row({"n": 1, "invented": 1}), "bad_arguments"),
    (build_tool_call_row("{"), "broken"),
    (build_tool_call_row({"n": 1}, tools=[]), None),
    (
        build_tool_call_row(
            {"n": 1.5}, tools=[{"name": "f", "parameters": {"n": {"type": "int"}}}]
        ),
        "bad_arguments",
    ),
    (
        build_tool_call_row(
            {"n": 1}, tools=[{"name": "f", "parameters": SCHEMA | {"type": "dict"}}]
        ),
        None,
    ),
    (
        build_tool_call_row({}, tools=[{"name": "f", "parameters": {"$ref": "file:///absent"}}]),
        "bad_tool_schema",
    ),
    (
        build_reply_row('<tool_call>{"name": "g", "arguments": {}}</tool_call>') | {"tools": TOOLS},
        "unknown_tool",
    ),
    (build_reply_row(RUSSIAN), None),
    (
        build_reply_row("Dies ist ein ziemlich langer Satz, der auf Deutsch geschrieben wurde."),
        None,
    ),
    (
        build_reply_row(
            "fibonacci :: Integer -> Integer\nfibonacci n\n  | n == 0 = 0\n  | n == 1 = 1"
        ),
        None,
    ),
    (build_reply_row("A") | {"label": False}, "undesirable"),
]


def test_rules_drop_violations_without_false_positives(tmp_path):
    _, audit, _ = run_curation(tmp_path, [row for row, _ in CASES], skip="duplicate")
    first_reasons = [next(iter(entry["reasons"]), None) for entry in audit]
    assert list(enumerate(first_reasons)) == list(enumerate(reason for _, reason in CASES))


def test_rules_can_be_skipped_and_tightened(tmp_path):
    rows = [
        build_reply_row(RUSSIAN),
        build_reply_row("Yes."),
        build_tool_call_row({}, tools=[]),
        build_role_row("assistant"),
    ]
    options = {"languages": ["en", "ru"], "min_reply_chars": 5, "require_tools": True}
    _, audit, _ = run_curation(tmp_path, rows, skip="role_order", **options)
    assert [entry["reasons"] for entry in audit] == [[], ["too_short"], ["unknown_tool"], []]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeff\n Cafe\u0301\u200b one\r\ntwo  \nthree \n", "Café one\ntwo  \nthree"),
        ("See\r\n```\n\te\u0301  \r\n\n\n```\n", "See\n```\n\te\u0301  \r\n\n\n```"),
        (" *\n***", None),
        (" context\n-old\n+new\n", None),
        ("a\tb\n1\t\n", None),
        (" return 1", None),
        ("\ufa19", None),
        ("    return x  \n", None),
        ("@@ -1 +1 @@\n-a\n+b\n \n", None),
        ("s = 'e\u0301\u200b'\r\n", None),
        ("  *\n ***\n*****", None),
        ("x² ﬁ \u00a0 👩\u200d🔬 a\u200cb", None),
    ],
)
def test_normalization_changes_prose_but_not_code(text, expected):
    assert normalize_message_text(text) == (expected or text)


def test_languages_filters_only_when_it_is_set(tmp_path):
    _, [entry], _ = run_curation(
        tmp_path, [build_reply_row(RUSSIAN)], languages=list(GRANITE_LANGUAGES)
    )
    assert entry["reasons"] == ["language"]


def test_system_prompt_is_not_normalized(tmp_path):
    system_prompt = "\nYou are a help desk.\r\nBe brief.\n"
    _, _, [kept] = run_curation(tmp_path, [build_reply_row("Hi.") | {"system": system_prompt}])
    assert kept["messages"][0]["content"] == system_prompt


@pytest.mark.parametrize(
    "template",
    [
        "N,eastern-distribution-centre,kilopascal,calibrated",
        "N;eastern distribution centre;kilopascal;calibrated",
        "N, eastern distribution centre, kilopascal, calibrated",
        "N\teastern distribution centre\tkilopascal",
        "|N|eastern distribution centre|kilopascal|",
        "N    eastern distribution centre    kilopascal",
        '{"id":N,"site":"' + "a rather long constant description of the site " * 2 + 'x"}',
        "- id: N\n  site: eastern distribution centre\n  unit: kilopascal",
        "<tr><td>N</td><td>eastern distribution centre</td></tr>",
        "INSERT INTO readings (id, site, unit) VALUES (N, 'eastern centre', 'kilopascal');",
        "def get_N(self):\n    with self.lock:\n        return self.readings.get(self.site)",
        "2031-04-02 10:00:N INFO the pump reports a normal pressure",
    ],
)
def test_records_are_repetition_only_if_they_are_identical(template):
    for row_count in (5, 30, 300):
        lines = [template.replace("N", str(index), 1) for index in range(row_count)]
        assert not find_reply_repetition("Here it is:\n" + "\n".join(lines), 0.6)
    assert find_reply_repetition("\n".join(lines[:3] + lines[3:5] * 40), 0.6)


def test_repetition_rule_accepts_zero_matrix_and_rejects_numbered_loop():
    assert not find_reply_repetition("The matrix:\n" + "0 0 0 0 0 0 0 0\n" * 8, 0.6)
    assert find_reply_repetition("0 0 0 0 0 0 0 0\n" * 200, 0.6)
    lines = [f"{index}. I am sorry, but I cannot help you with that." for index in range(30)]
    assert find_reply_repetition("\n".join(lines), 0.6)


def test_fixes_are_applied_and_audited(tmp_path):
    row = build_reply_row(" <think>\nhm\n</think>\nHi\r\n")
    row["messages"] = [
        {"role": "system", "content": ""},
        *row["messages"],
        *build_role_row("user")["messages"],
    ]
    summary, [entry], [kept] = run_curation(tmp_path, [row])
    assert set(entry["fixes"]) == {"empty_system", "inline_markup", "text", "unanswered_turns"}
    assert summary.fixed == dict.fromkeys(entry["fixes"], 1)
    assert parse_chat_row(kept) == parse_chat_row(build_reply_row("Hi", reasoning="hm"))


@pytest.mark.parametrize("seed", range(3))
def test_argument_validation_matches_jsonschema(tmp_path, seed):
    rng = random.Random(seed)
    pool = [1, 1.0, 1.5, "1", "m", True, None, [], {}]
    calls = [
        {k: rng.choice(pool) for k in rng.sample(["n", "unit"], rng.randint(0, 2))}
        for _ in range(99)
    ]
    _, audit, _ = run_curation(tmp_path, list(map(build_tool_call_row, calls)), skip="duplicate")
    valid = [jsonschema.Draft202012Validator(SCHEMA).is_valid(call) for call in calls]
    assert [not entry["reasons"] for entry in audit] == valid


def test_multilingual_text_is_dropped_only_by_language_filter(public_data, tmp_path):
    documents = [row.values for row in read_rows([public_data / "pretrain/multilingual.jsonl.gz"])]
    pairs = [
        (g["lang"], text) for g in documents for text in g["text"].split("\n\n") if len(text) > 150
    ]
    rows = [build_reply_row(text) for _, text in pairs]
    _, audit, _ = run_curation(tmp_path, rows)
    assert not any("language" in entry["reasons"] for entry in audit)
    _, audit, _ = run_curation(tmp_path, rows, languages="en")
    assert sum("language" in entry["reasons"] for entry in audit) > len(rows) * 0.6


def test_decontamination_drops_eval_questions(public_data, tmp_path):
    test = public_data / "math/gsm8k_test.jsonl.gz"
    questions = [row.values["question"] for row in read_rows([test])][:200]
    leaked = [{"prompt": f"Solve this.\n{q.upper()} Be brief.", "response": "4"} for q in questions]
    train = [row.values for row in read_rows([public_data / "math/gsm8k_train.jsonl.gz"])]
    _, audit, _ = run_curation(tmp_path, leaked + train, decontaminate=test)
    flagged = ["eval_overlap" in entry["reasons"] for entry in audit]
    assert all(flagged[:200])
    assert sum(flagged[200:]) < 5
    assert f"of {test.name}, line 2" in audit[1]["details"]["eval_overlap"]


def test_decontamination_matches_short_and_chinese_questions_but_not_instructions(tmp_path):
    instruction = "Read the problem below with care and then give only the final answer to it: "
    eval_questions = [
        instruction + "6 times 7?",
        instruction + "a prime?",
        instruction + "a cube?",
        "Who won?",
        "What is the capital of Peru?",
        "小明有五个苹果吃了两个还剩几个",
    ]
    evaluation = write_rows(
        tmp_path / "eval.jsonl", [{"question": text} for text in eval_questions]
    )
    prompts = [
        eval_questions[0],
        "who WON",
        f"问题。{eval_questions[4]}?",
        instruction + "the sea?",
        "Who won the cup?",
    ]
    prompts.append("What is the capital of Peru? Be brief.")
    _, audit, _ = run_curation(
        tmp_path, [{"prompt": p, "response": "A"} for p in prompts], decontaminate=evaluation
    )
    assert [bool(entry["reasons"]) for entry in audit] == [True, True, True, False, False, True]


RULES = """
def solved(row):
    return None if row["reward"] else "the run failed"

def renamed(messages):
    return [m | {"content": m["content"].replace("{{name}}", "Ada")} for m in messages]

def faulty(row):
    return row["absent"]
"""


def test_user_rules_apply_per_source(tmp_path):
    (tmp_path / "rules.py").write_text(RULES)
    rule = f"{tmp_path / 'rules.py'}:"
    runs = write_rows(
        tmp_path / "runs.jsonl", [build_reply_row(f"r{n}") | {"reward": n} for n in (0, 1)]
    )
    names = write_rows(tmp_path / "names.jsonl", [build_reply_row("I am {{name}}.")])
    data = [{"data": runs, "rules": rule + "solved", "name": "runs"}, names]
    summary, audit, kept = run_curation(tmp_path, data=data, rules=rule + "renamed")
    assert [entry.get("details") for entry in audit] == [
        {"rule:solved": "the run failed"},
        None,
        None,
    ]
    assert {row["messages"][1]["content"] for row in kept} == {"r1", "I am Ada."}
    assert summary.sources["runs"] == {"read": 2, "kept": 1, "dropped": {"rule:solved": 1}}
    assert json.loads(next(row for row in kept if row["source"] == "runs")["extra"]) == {
        "reward": 1
    }
    with pytest.raises(UserError, match=r"names.jsonl, line 1: .*faulty, line 9: KeyError"):
        run_curation(tmp_path, data=names, rules=rule + "faulty")


def test_tool_response_tags_are_stripped(tmp_path):
    call = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>\n'
    results = "".join(f"<tool_response>\n{n}\n</tool_response>\n" for n in (1, 2))
    row = build_reply_row(call * 2) | {"tools": TOOLS}
    row["messages"] += [
        {"role": "tool", "content": results},
        *build_role_row("assistant")["messages"],
    ]
    _, _, [kept] = run_curation(tmp_path, [row])
    assert [m["content"] for m in kept["messages"] if m["role"] == "tool"] == ["1", "2"]


@pytest.mark.parametrize(
    "name", ["tools/BFCL_v4_parallel.json", "code/swe_gym.jsonl", "code/mbpp_sanitized.json"]
)
def test_questions_are_extracted_from_every_eval_format(public_data, name):
    rows = list(read_rows([public_data / name]))
    assert len(read_questions([DataSource(data=public_data / name)])) >= len(rows) > 0
