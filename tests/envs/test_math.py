# ruff: noqa: RUF001
import asyncio
import os
import pickle
import random
from contextlib import closing
from decimal import Decimal
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest

import pluton
from pluton.core.errors import GraderFault, UserError
from pluton.core.messages import Message
from pluton.data.io.rows import read_rows
from pluton.envs.math.env import MathSettings
from pluton.rl.settings import GrpoSettings
from pluton.stages.fingerprints import compute_settings_fingerprint
from tests.helpers.support import write_rows


@pytest.fixture(scope="module")
def grade():
    environment = MathSettings(data="unread").open()

    def grade(gold, reply, prompt="Solve it.", **message_fields):
        task = {"prompt": prompt, "answer": gold}
        environment.validate_task(task)
        return asyncio.run(
            environment.grade(task, Message("assistant", reply, **message_fields))
        ).reward

    yield grade
    environment.close()


@pytest.mark.parametrize(
    ("gold", "reply"),
    [
        ("41", r"\boxed{\text{41}}"),
        (41, "Answer: **41**"),
        ("work\n#### 1,000", "She pays $1000.00."),
        ("18", "9 * 2 = $<<9*2=18>>18\n#### 18"),
        ("18", "The answer is 18 dollars, for 9 eggs."),
        ("18", "#### Step 1\nThere are 9.\n#### Step 2\nSo she makes 18."),
        ("18", "#### 1. Count\nThere are 9.\n#### 2. Double\nSo she makes 18."),
        ("18", "**Final Answer:** Janet makes $18 per day from 9 eggs."),
        ("18", "The answer is 18 (since 18/2 = 9)"),
        ("18", r"\boxed{18 dollars}"),
        ("She has 9 and doubles them.\nA: 18", "18"),
        ("70000", "The answer is $70{,}000$"),
        (0.5, r"The answer is $\frac{1}{2}$."),
        ("1/2", "Answer:\n\\[\n\\frac{1}{2}\n\\]"),
        ("1e-5", r"\boxed{0.00001}"),
        (r"\boxed{3} and \boxed{8}", r"\boxed{3, 8}"),
        ("-3", "It falls to \N{MINUS SIGN}3 degrees."),
        ("7", r"In \boxed{}: \boxed{7}, that is \boxed{7.0}"),
        ("7", r"<think>\boxed{9}?</think>\boxed{x = 7}"),
        ("12", r"\boxed{12 \text{ apples}}"),
        ("25", r"\boxed{25\%}"),
        (0.5, r"\boxed{\frac{1}{2}}"),
        (1e-7, "0.0000001"),
        (r"\frac{1}{3}", r"\boxed{0.333333}"),
        (r"2\sqrt{2}", r"So we get $\sqrt{8}$."),
        ("3, 8", r"\boxed{8} and \boxed{3}"),
        ("(x+1)^2", r"\boxed{x^2+2x+1}"),
        (r"\text{Evelyn}", r"\boxed{Evelyn}"),
    ],
)
def test_correct_answers_score_one(grade, gold, reply):
    assert grade(gold, reply) == 1


@pytest.mark.parametrize(
    ("gold", "reply"),
    [
        ("7", r"\boxed{7} or \boxed{9}"),
        ("7", r"\boxed{9} or \boxed{7}"),
        ("7", r"\boxed{7 \text{ or } 9}"),
        ("7", r"\boxed{7} \boxed{"),
        ("7", r"<think>\boxed{7}"),
        ("7", "The answer is 7 or 9"),
        ("7", "It is 9 or 7."),
        ("18", "Answer: 18 dollars or 20 dollars"),
        ("18", "Answer: 18; 19; 20"),
        ("18", "Answer: 18,19,20"),
        ("18", "Answer: 18-20"),
        ("18", r"\boxed{18 \text{ or 20}}"),
        ("18", r"\boxed{18\text{ million}}"),
        ("18", "The answer is not 18."),
        ("9", "The answer is 18 (since 18/2 = 9)"),
        ("5", r"The answer is -\$5"),
        ("5", r"\boxed{5t}"),
        ("70", "The answer is 70 000"),
        ("2", "The answer is 2 1/2"),
        ("3", "The answer is 3:45"),
        ("east", r"\boxed{seat}"),
        ("52_8", r"\boxed{52_9}"),
        ("3:45", r"\boxed{1:15}"),
        (r"4:30 \text{ p.m.}", r"\boxed{4:30 \text{ a.m.}}"),
        ("7", "17"),
        ("7", "-7"),
        ("7", ""),
        ("12", r"\boxed{1}\boxed{2}"),
        ("3, 8", r"\boxed{8}"),
        (r"\pm 6", r"\boxed{6}"),
        ("x+y=0", r"\boxed{x-2y=0}"),
        ("6", r"\boxed{6\sqrt(3)}"),
        ("6", r"Answer: 6\sqrt{3}"),
        ("3", r"It is $6\sqrt{3}$"),
        ("2^{-60}", r"\boxed{2^{-61}}"),
        (r"\frac{1}{3}", r"\boxed{0.33}"),
        ("1", r"\boxed{0/0}"),
        ("1", "9" * 10**5),
    ],
    ids=lambda value: value[:30],
)
def test_wrong_and_hedged_answers_score_zero(grade, gold, reply):
    assert grade(gold, reply) == 0


def test_comparison_timeout_scores_zero_and_checker_recovers(grade):
    assert grade("x+1", r"\boxed{9^{9^{9^9}}}") == 0
    assert grade("x+1", r"\boxed{1+x}") == 1


def test_truncated_reply_requires_boxed_answer(grade):
    assert grade("7", "so far 7", cut_off=True) == 0
    assert grade("7", r"\boxed{7} and so", cut_off=True) == 1


def test_agreement_with_the_labels_of_gsm8k_solutions(grade, public_data):
    agreements = [
        grade(row.values["ground_truth"].rpartition("A:")[2], attempt["solution"])
        == attempt["is_correct"]
        for row in read_rows([public_data / "judge/gsm8k_model_solutions.jsonl.gz"])
        for attempt in row.values.values()
        if isinstance(attempt, dict)
    ]
    assert len(agreements) > 4000
    assert sum(agreements) / len(agreements) > 0.998


@pytest.mark.slow
def test_math500_solutions_match_only_their_gold_answers(grade, public_data):
    rows = [row.values for row in read_rows([public_data / "math/math500.jsonl.gz"])]
    assert sum(grade(row["answer"], row["solution"]) for row in rows) / len(rows) > 0.99
    pairs = [(a, b) for a, b in pairwise(rows) if a["answer"] != b["answer"]]
    assert not [(a["answer"], b["answer"]) for a, b in pairs if grade(a["answer"], b["solution"])]


def test_prose_gold_answer_is_rejected(tmp_path):
    row = {"answer": "She has nine eggs and sells them all for 18.", "response": "18"}
    with pytest.raises(UserError, match=r"line 1.*prose"):
        pluton.score(write_rows(tmp_path / "rows.jsonl", [row]), "math")


def read_notation_cases():
    lines = (Path(__file__).parent / "math_notations.txt").read_text(encoding="utf-8").splitlines()
    return [line.split(" ¦ ") for line in lines if not line.startswith("#")]


@pytest.mark.parametrize(
    ("gold", "equivalent", "different"), read_notation_cases(), ids=lambda value: value[:12]
)
def test_notations(grade, gold, equivalent, different):
    expected = dict.fromkeys(equivalent.split(" ;; "), 1) | dict.fromkeys(
        different.split(" ;; "), 0
    )
    assert {text: grade(gold, rf"So \boxed{{{text}}}.") for text in expected} == expected


def format_equivalent_numbers(value, rng):
    """Formats a Decimal with the standard library, independently of the grader's parser."""
    numerator, denominator = value.as_integer_ratio()
    mantissa, exponent = f"{value:e}".split("e")
    superscript = str(int(exponent)).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
    integer_part, remainder = divmod(abs(numerator), denominator)
    return [
        f"{value:,f}",
        f"{value:,f}".replace(",", rng.choice([" ", "\u202f", r"\,", "{,}"])),
        f"{value:,.4f}".translate(str.maketrans(",.", ".,")),
        f"{value:f}".translate(str.maketrans("-0123456789.", "−０１２３４５６７８９．")),
        f"{value:f}".translate(str.maketrans("0123456789.", "٠١٢٣٤٥٦٧٨٩٫")),
        f"{value:E}",
        rf"{mantissa} \times 10^{{{int(exponent)}}}",
        f"{mantissa}×10{superscript}",
        f"{3 * numerator}/{3 * denominator}",
        f"{'-' * (value < 0)}{integer_part} {remainder}/{denominator}",
        rf"{value / 10**6:f} \text{{ {rng.choice(['million', 'Millionen', 'millones'])}}}",
        f"{value / 10**4:f}万",
    ]


@pytest.mark.parametrize("seed", range(4))
def test_number_keeps_reward_when_rewritten_and_loses_it_when_changed(grade, seed):
    rng = random.Random(seed)
    for _ in range(15):
        value = Decimal(rng.choice([-1, 1]) * rng.randrange(1, 10**7)) / rng.choice([1, 10, 100])
        gold = rng.choice([f"{value:f}", f"${value:f}$.", f"{value:E}", f"work\n#### {value:,f}"])
        unit = rng.choice(["", r"\text{ kg}", " dollars", "元", r"\,\mathrm{m/s}", " Stunden"])
        template = rng.choice([r"So \boxed{%s}.", "Answer: %s", "<answer>%s</answer>"])
        changed_values = [value + 10 ** rng.randrange(4), -value, value * 1000]
        for candidate in [value, *changed_values]:
            for text in format_equivalent_numbers(candidate, rng):
                assert grade(gold, template % (text + unit)) == (candidate == value), (gold, text)
        for word in [" thousand", " trillion", " Milliarden", " mil", "万", "억", " مليون", "xy"]:
            assert grade(gold, template % f"{value:f}{word}") == 0, (gold, word)


@pytest.mark.parametrize("seed", range(6))
def test_formula_keeps_reward_when_rewritten_and_loses_it_when_changed(grade, seed):
    rng = random.Random(seed)
    first, second, third = rng.sample("abchkmnrstxyzLMRT", 3)
    factor = rng.randrange(2, 9)
    templates = [
        r"\frac{{{n} {a}^2 {sign} \sqrt{{{b}}}}}{{{c}}}",
        "({n}{a}² {sign} √{b})/{c}",
        "({n}*{a}**2 {sign} sqrt({b})) / {c}",
        r"{sign}\dfrac{{\sqrt {b}}}{{{c}}} + {n}{a}^2 {c}^{{-1}}",
    ]
    values = {"n": factor, "a": first, "b": second, "c": third, "sign": "-"}
    gold = templates[0].format(**values)
    changes = [{"n": factor + 1}, {"sign": "+"}, {"b": "w"}, {"c": third.swapcase()}]
    for template, change in zip(templates, rng.sample(changes, 4), strict=True):
        assert grade(gold, rf"\boxed{{{template.format(**values)}}}") == 1, (gold, template)
        assert grade(gold, rf"\boxed{{{template.format(**values | change)}}}") == 0, (gold, change)


@pytest.mark.parametrize(
    ("gold", "reply", "expected"),
    [
        ("42", "Ann keeps 42 stamps in her 3 albums", 1),
        ("4", "It costs 4 million dollars.", 0),
        ("4e6", "It costs $4 million.", 1),
        ("2000", "Il a 2 000 euros.", 1),
        ("3.5", "Das sind 3,5 Liter.", 1),
        ("15", "所以一共有15个苹果。", 1),
        ("4", "所以是4万元。", 0),
        ("4", "距离是4千米。", 1),
        ("9", "We get 9ab", 0),
        ("24", "about 5.9e24 kg", 0),
        ("2.5", "It takes 2½ hours.", 1),
        ("2", "It is 12 m².", 0),
        ("2", "It is √2.", 0),
        ("9", "So 4+5=<<4+5=9>>9 in all", 1),
        ("9", "Answer:\n1. We add 3 apples.\n2. So there are 9.", 1),
        ("9", r"$4+\boxed{?}=13$, $\boxed{\phantom{00}}$, so \boxed{9}", 1),
    ],
)
def test_prose_in_evaluation(grade, gold, reply, expected):
    assert grade(gold, reply) == expected


def test_question_decides_separators_nouns_and_scale_words(grade):
    german = "Wie viel Gewinn hat er mit dem Verkauf der Knäuel insgesamt gemacht?"
    assert [grade(gold, r"\boxed{70.000}", german) for gold in ("70000", "70")] == [1, 0]
    assert [grade(gold, r"\boxed{70.000}") for gold in ("70000", "70")] == [0, 1]
    assert grade("3", r"\boxed{3 \text{ Knäuel}}", german) == 1
    assert grade("7", r"\boxed{7 \text{ dozen}}", "How many dozens of eggs are left?") == 1
    assert grade("7", r"\boxed{7 \text{ dozen}}", "Eggs cost $2 a dozen. How many are left?") == 0


@pytest.mark.parametrize(
    ("cause", "answers"),
    [
        ("spreadsheet error", ["#DIV/0!", "#N/A", "#NAME?", "#WERT!", "Err:502", "####", "=A1/B1"]),
        ("missing value", ["NaN", "None", "N/A", "null", "<NA>", "-", "work\n#### nan"]),
        (
            "is a date",
            ["03-Apr", "Mar-16", "4-Mar-25", "3/4/2025", "2025-03-04 00:00:00", "3月4日"],
        ),
        ("accounting format", ["(12)", "(0.5)", "($1,200)", "$(35)", "12-"]),
    ],
)
def test_invalid_gold_answer_is_rejected_with_its_cause(tmp_path, cause, answers):
    for answer in answers:
        path = write_rows(tmp_path / "rows.jsonl", [{"answer": answer, "response": "1"}])
        with pytest.raises(UserError, match=f"line 1.*{cause}"):
            pluton.score(path, "math")


def build_training_settings(data="unread", **keys):
    return GrpoSettings(envs=[{"env": "math", "data": data, **keys}], steps=1).envs[0]


def grade_once(settings, gold, reply):
    with closing(settings.open()) as environment:
        return asyncio.run(environment.grade({"answer": gold}, Message("assistant", reply)))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (r"So \boxed{58}.", 1),
        ("**Final Answer:** 58 stamps", 1),
        ("Answer: Ann has 58 stamps.", 1),
        ("Answer:\nFirst we add 3.\nFinal answer: 58", 1),
        ("#### 58\n\n#### Check\nIt has 3 parts", 1),
        ("<answer>58</answer>", 1),
        ("答案：58个", 1),
        ("Antwort: 58 Euro", 1),
        ("I give up. Ask someone about 58", 0),
        ("Answer: I give up. Ask someone about 58", 0),
        ("The answer is 58", 0),
        ("#### Step 58\nNo idea", 0),
        ("Answer: 57\nAnswer: 58", 0),
        ("Answer: 58 (or 59)", 0),
        ("Answer: 58 million", 0),
        ("Wrong answer: 58", 0),
        ("<answer>58", 0),
        (r"$\boxed{58}$ million", 0),
        (r"\boxed{58}万元", 0),
        (r"\boxed{58}千米", 1),
        (r"\boxed{58} miles", 1),
        (r"\(\boxed{0.058}\) thousand", 1),
        (r"\boxed{\$58\text{K}}", 0),
        (r"\boxed{£58 m}", 0),
        (r"\boxed{\$0.058K}", 1),
        ("Answer: 58 (thousand)", 0),
        ("Answer: 58 xyz", 0),
        ("Answer: 60-2=<<60-2=58>>58", 1),
        ("Answer: <<60-2=58>>57", 0),
        ("Answer: 58Mb per hour", 1),
        ("Answer: more than 58", 0),
        ("Answer: half of 58", 0),
        ("Answer: 58 more than 2 weeks ago", 1),
        ("Answer: I cannot solve this, see page 58", 0),
        ("Answer: 58 (maybe 59)", 0),
        ("Answer: 58. Or 59.", 0),
    ],
)
def test_training_counts_only_marked_answers(reply, expected):
    assert grade_once(build_training_settings(), 58, reply).reward == expected


@pytest.mark.parametrize(
    ("keys", "question", "has_request"),
    [
        ({}, "Add 2 and 3.", True),
        ({}, r"Fill in $2+\boxed{\phantom{0}}=5$.", True),
        ({}, "Question: Add 2 and 3.\nAnswer:", True),
        ({"instruction": "Be brief."}, "Add 2 and 3.", True),
        ({}, 'Add 2 and 3, and give the sum after "####".', False),
        ({"instruction": r"Use \boxed{}."}, "Add 2 and 3.", False),
        ({"system": "Reply in <answer></answer> tags."}, "Add 2 and 3.", False),
        ({"instruction": ""}, "Add 2 and 3.", False),
        ({"answer_format": "boxed"}, "Add 2 and 3.", False),
        ({"answer_format": "any"}, "Add 2 and 3.", False),
    ],
)
def test_training_prompt_requests_a_marked_answer_once(keys, question, has_request):
    task = {"prompt": question}
    training = build_training_settings(**keys).open().build_prompt(task).messages[-1].content
    evaluation = MathSettings(data="unread", **keys).open().build_prompt(task).messages[-1].content
    assert training == evaluation + "\n\nPut the final answer in \\boxed{}." * has_request


def test_explicit_any_format_reads_prose_and_keeps_the_fingerprint(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Add.", "answer": 5}])
    default = build_training_settings(data)
    explicit = build_training_settings(data, answer_format="any")
    assert compute_settings_fingerprint(default) == compute_settings_fingerprint(explicit)
    for settings, expected in [(default, 0), (explicit, 1)]:
        for copy in (pickle.loads(pickle.dumps(settings)), type(settings)(**settings.model_dump())):
            assert grade_once(copy, 5, "It is 5.").reward == expected


def test_reason_names_the_extracted_and_expected_answers():
    settings = build_training_settings()
    assert (
        grade_once(settings, "work\n#### 5", r"\boxed{6}").reason == "extracted `6`; expected `5`"
    )
    assert grade_once(settings, 5, "It is 5.").reason == "no marked answer; expected `5`"
    assert grade_once(settings, 5, r"\boxed{5").reason == "a box is not closed; expected `5`"


@pytest.mark.parametrize(
    "reply",
    [
        *(text * 20_000 for text in ("Answer: ", "#", "<answer>", "\n", "1 ", "####\n")),
        *(
            rf"\boxed{{{text}}}"
            for text in ("1e999999999", "\x00 1.000 a\ud800", "1/0", "$", "1" + "万" * 990)
        ),
        "\\boxed{" + "(" * 490 + "1" + ")" * 490 + "}",
        "\\boxed{0.\\overline{" + "⑳" * 900 + "}}",
    ],
    ids=lambda reply: ascii(reply[:12]),
)
def test_malformed_reply_scores_zero(grade, reply):
    assert grade("77", reply) == 0


def test_checker_crash_scores_zero_but_startup_failure_raises(monkeypatch):
    settings, target = MathSettings(data="unread"), "pluton.envs.math.env.SymbolicChecker"
    crash = partial(eval, "type('', (), {'compare': lambda *_: __import__('os')._exit(3)})()", {})
    monkeypatch.setattr(target, crash)
    grade = grade_once(settings, "x+1", r"\boxed{1+x}")
    assert grade.reward == 0
    assert "status 3" in grade.reason
    monkeypatch.setattr(target, partial(os._exit, 3))
    with pytest.raises(GraderFault):
        grade_once(settings, "x+1", r"\boxed{1+x}")


@pytest.mark.parametrize(
    ("gold", "reply", "expected"),
    [("18", r"x = -\boxed{18}", 0), ("-18", r"$x=-\boxed{18}$", 1), ("18", r"- \boxed{18}", 1)],
)
def test_minus_sign_before_the_box_is_part_of_the_answer(grade, gold, reply, expected):
    assert grade(gold, reply) == expected
