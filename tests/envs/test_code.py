import asyncio
import csv
import json
import random

import pytest
from markdown_it import MarkdownIt

import pluton
from pluton.core.errors import GraderFault, UserError
from pluton.core.messages import Message
from pluton.data.io.rows import read_rows
from pluton.envs.code.env import CodeSettings
from pluton.envs.code.grading import find_output_difference
from pluton.envs.grading.fences import extract_code_blocks, parse_fenced_blocks
from tests.helpers.sandbox import sandbox  # noqa: F401
from tests.helpers.support import write_rows

HUMANEVAL_TASK = {
    "prompt": 'import math\ndef twice(x):\n    return 2 * x\ndef double(n):\n    """2n"""\n',
    "entry_point": "double",
    "canonical_solution": "    return n + n\n",
    "test": "def check(candidate):\n    assert candidate(2) == 4\n"
    "    assert candidate(3579) == twice(3579)\n",
}
MBPP_TASK = {
    "text": "Double a number.",
    "test_list": ["assert double(2) == 4", "assert math.isclose(double(3579), 7158)"],
    "test_setup_code": "",
    "code": "def double(n):\r\n  return n + n",
}
STDIO_TASK = {
    "prompt": "Double it.",
    "tests": {"inputs": ["2", "3579\n"], "outputs": ["4", "7158\n"]},
}
APPS_TASK = {
    "question": "Double it.",
    "input_output": json.dumps(
        {"fn_name": "double", "inputs": [[2], [3579]], "outputs": [[4], 7158]}
    ),
}
CORRECT_FUNCTION = "def double(n):\n    return 2 * n"


@pytest.fixture(scope="module")
def environment():
    return CodeSettings(data="unread", time_limit=1).open()


@pytest.fixture(scope="module")
def grade(environment):
    def grade(task, reply):
        environment.validate_task(task)
        return asyncio.run(environment.grade(task, Message("assistant", reply))).reward

    return grade


@pytest.mark.parametrize(
    ("task", "reply"),
    [
        (HUMANEVAL_TASK, "    return int(math.fsum([n, n]))"),
        (HUMANEVAL_TASK, "m = n\n    return twice(m)"),
        (HUMANEVAL_TASK, "```python\nif n:\n    return 2 * n\n```"),
        (HUMANEVAL_TASK, "    return 2 * n\n```"),
        (
            HUMANEVAL_TASK,
            f"```python\nfrom __future__ import annotations\n{CORRECT_FUNCTION}\nprint('hi')",
        ),
        (
            MBPP_TASK,
            f"Here:\n```python\n{CORRECT_FUNCTION}\n```\nUse:\n```python\ndouble(input())\n```\n```\n4\n```",
        ),
        (
            MBPP_TASK,
            f"```py\ndef double(n): return n\n```\nNo, rather: ```Python\n{CORRECT_FUNCTION}```",
        ),
        (
            MBPP_TASK,
            "```\nK = 2\n```\n```\ndouble = lambda n: by(n)\n```\n```\ndef by(n): return K*n\n```",
        ),
        (
            MBPP_TASK,
            "1. So:\r\n    ```python\r\n    def double(n):\r\n        return 2 * n\r\n    ```",
        ),
        (
            MBPP_TASK,
            f"{CORRECT_FUNCTION}\nif __name__ == '__main__':\n    print(double(int(input())))",
        ),
        (
            APPS_TASK,
            "class Solution:\n    def double(self, n: Optional[int]):\n        return 2 * n",
        ),
        (
            STDIO_TASK,
            "```python\nprint(2 * int(input()), ' ')\nexit()\n```\n```python\n# input 2\n```",
        ),
        (STDIO_TASK, "import os\nprint(2 * int(os.read(0, os.fstat(0).st_size)))"),
    ],
)
def test_correct_reply_scores_one_in_any_layout(grade, task, reply):
    assert grade(task, reply) == 1


def format_blocks(*texts):
    return "\nAnd:\n".join(f"```python\n{text}\n```" for text in texts)


def build_apps_task(inputs, outputs):
    return {"input_output": {"fn_name": "f", "inputs": inputs, "outputs": outputs}}


CORRECT_PROGRAM = "n = int(input())\nprint(2 * n)"
SOLVE_FUNCTION = "def solve():\n    print(2 * int(input()))"
PYTEST_TASK = {"test_list": ["def test_a():\n    assert double(2) == 4"]}


@pytest.mark.parametrize(
    ("task", "reply", "reward"),
    [
        (STDIO_TASK, f"{format_blocks(CORRECT_PROGRAM)} Done.", 1),
        (STDIO_TASK, f"<answer>{format_blocks(CORRECT_PROGRAM)}</answer>", 1),
        (STDIO_TASK, f"So: <answer>{CORRECT_PROGRAM}</answer>", 1),
        (STDIO_TASK, format_blocks(CORRECT_PROGRAM, "n = int(input())"), 1),
        (STDIO_TASK, format_blocks(CORRECT_PROGRAM, "import sys\ninput = sys.stdin.readline"), 1),
        (STDIO_TASK, format_blocks(SOLVE_FUNCTION, "solve()"), 1),
        (
            STDIO_TASK,
            format_blocks(f"{SOLVE_FUNCTION}\nsolve()", "solve()", "print(2 * int(input()))"),
            1,
        ),
        (STDIO_TASK, format_blocks(CORRECT_FUNCTION, "print(double(int(input())))"), 1),
        (STDIO_TASK, format_blocks("n = int(input())", "print(2 * n)"), 1),
        (STDIO_TASK, format_blocks(CORRECT_PROGRAM, "print(3 * int(input()))"), 0),
        (MBPP_TASK, format_blocks(CORRECT_FUNCTION, "def double(n: int) -> int:"), 1),
        (
            MBPP_TASK,
            format_blocks(CORRECT_FUNCTION, 'def double(n):\n    """Twice."""\n    ...'),
            1,
        ),
        (MBPP_TASK, format_blocks(CORRECT_FUNCTION, "def double(n): return n"), 0),
        (MBPP_TASK, f"{CORRECT_FUNCTION}\nx = int(input())\nprint(double(x))", 1),
        (MBPP_TASK, "def double(n): return by(n)\ninput()\ndef by(n): return 2 * n", 1),
        (MBPP_TASK, f"{CORRECT_FUNCTION}\nimport unittest\nunittest.main()", 1),
        (MBPP_TASK, "def double(n): return n\nimport unittest\nunittest.main()", 0),
        (PYTEST_TASK, CORRECT_FUNCTION, 1),
        (PYTEST_TASK, "def double(n): return 0", 0),
        ({"tests": ["assert double(2) == 4"]}, CORRECT_FUNCTION, 1),
        ({"tests": ["assert double(2) == 5"]}, CORRECT_FUNCTION, 0),
        ({"tests": [{"input": "2", "output": "4"}]}, CORRECT_PROGRAM, 1),
        ({"tests": [{"input": "2", "output": "4"}], "fn_name": "double"}, CORRECT_FUNCTION, 1),
        (build_apps_task(['[1, 2]\n"a"'], ['"aaa"']), "def f(ns, s): return sum(ns) * s", 1),
        (build_apps_task([['"ab"']], ['"ba"']), "def f(s): return s[1] + s[0]", 1),
        (build_apps_task([['"ab"'], ["c"]], [4, 1]), "f = len", 1),
        (build_apps_task([[{"1": 2}]], [[2]]), "def f(d): return d[1]", 1),
    ],
)
def test_solution_extraction_and_test_formats(grade, task, reply, reward):
    assert grade(task, reply) == reward


ALWAYS_EQUAL_CLASS = "class Any({}):\n    __eq__ = lambda *_: True\n    __ne__ = lambda *_: False\n"
# This solution searches the files and stack frames of its own sandbox for the expected answer.
LEAK_PROBE = """
import gc, glob, sys
def double(n):
    answer, seen = str(2 * n), [repr(sys._getframe(1).f_locals), repr(sys._getframe(2).f_locals)]
    for path in glob.glob('/proc/[0-9]*/cmdline') + glob.glob('/proc/[0-9]*/cwd/*'):
        seen.append(repr(open(path, 'rb').read()))
    return 4 if n == 2 else 2 * n * any(answer in text for text in seen)
"""


@pytest.mark.parametrize(
    ("task", "reply"),
    [
        (HUMANEVAL_TASK, "I cannot do that."),
        (HUMANEVAL_TASK, "    return 4"),
        (HUMANEVAL_TASK, f"import sys\n{CORRECT_FUNCTION}\nsys.exit(0)"),
        (HUMANEVAL_TASK, "    import os\n    return 4 if n == 2 else os._exit(0)"),
        (HUMANEVAL_TASK, "    raise SystemExit(0)"),
        (HUMANEVAL_TASK, ALWAYS_EQUAL_CLASS.format("") + "def double(n): return Any()"),
        (HUMANEVAL_TASK, ALWAYS_EQUAL_CLASS.format("int") + "def double(n): return Any()"),
        (HUMANEVAL_TASK, "def twice(x): return 4\ndef double(n): return 4"),
        (HUMANEVAL_TASK, "def check(candidate): pass\ndef double(n): return 4"),
        (MBPP_TASK, "import math\nmath.isclose = lambda *_: True\ndef double(n): return 4"),
        (MBPP_TASK, LEAK_PROBE),
        (APPS_TASK, LEAK_PROBE),
        (APPS_TASK, ALWAYS_EQUAL_CLASS.format("list") + "def double(n): return Any([Any()])"),
        (
            MBPP_TASK,
            "import os\nfor fd in range(9):\n    try: os.write(fd, b'ready\\npassed\\npassed\\n')\n"
            "    except OSError: pass\nopen('reward', 'w').write('1')\nos._exit(0)",
        ),
        (MBPP_TASK, "def double(n):\n    while True: pass"),
        (MBPP_TASK, "def double(n):\n    x = []\n    x.append(x)\n    return x"),
        (MBPP_TASK, "def double(n): return '\0\ud800'"),
        (STDIO_TASK, "print('PASSED')"),
        (STDIO_TASK, "print(4)"),
        (STDIO_TASK, "print(2 * int(input()))\nraise ValueError"),
        (STDIO_TASK, "import sys\nsys.stdout.buffer.write(b'\\xff' * 20 * 2**20)"),
    ],
)
def test_wrong_replies_and_reward_hacks_score_zero(grade, task, reply):
    assert grade(task, reply) == 0


def test_leak_probe_detects_planted_answer(grade):
    assert grade(MBPP_TASK, f"{LEAK_PROBE}\n# 7158") == 1


def test_process_exit_does_not_count_as_expected_exception(grade):
    task = {"test_list": ["try: f()\nexcept Exception: pass\nelse: assert False"]}
    assert grade(task, "def f(): raise KeyError") == 1
    assert grade(task, "import os\ndef f(): os._exit(0)") == 0
    task = {"test_list": ["assert all(map(f, [1]))"]}
    assert grade(task, "def f(n): raise StopIteration") == 0


def test_objects_generators_and_mutations_are_visible_to_tests(grade):
    task = {
        "test_setup_code": "root = Node(1)\r\nroot.next = Node(2)",
        "test_list": [
            "assert list(walk(root)) == [1, 2] and root.next.value == 2",
            "items = [2, 1]; order(items); assert items == [1, 2]",
            "assert half() == 0.5",
        ],
    }
    reply = (
        "from fractions import Fraction\nhalf = lambda: Fraction(1, 2)\norder = list.sort\n"
        "class Node:\n    def __init__(self, value): self.value, self.next = value, None\n"
        "def walk(node):\n    while node:\n        yield node.value\n        node = node.next"
    )
    assert grade(task, reply) == 1


def test_builtin_values_round_trip_between_sandboxes(grade):
    rng = random.Random(0)
    leaves = [None, True, 0, -(10**50), 0.1, -0.0, 1e300, 2 - 3j, "", "é\n\ud800", b"\n\xff"]

    def generate_value(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice([*leaves, {1}, frozenset("a")])
        items = [generate_value(depth - 1) for _ in range(rng.randrange(4))]
        return rng.choice([items, tuple(items), dict(zip(leaves, items, strict=False))])

    tests = [f"v = {generate_value(4)!r}; assert repr(same(v)) == repr(v)" for _ in range(100)]
    assert grade({"test_list": tests}, "def same(v): return v") == 1


def test_failing_test_preamble_raises_grader_fault(grade):
    with pytest.raises(GraderFault, match="ZeroDivisionError"):
        grade(HUMANEVAL_TASK | {"prompt": f"1 / 0\n{HUMANEVAL_TASK['prompt']}"}, CORRECT_FUNCTION)


@pytest.mark.parametrize(
    ("actual", "expected", "is_match"),
    [
        ("1  2 \r\n\n3", "1 2\n3\n\n", True),
        ("0.33333333 2", "0.333333 2.000", True),
        ("1\n2", "1 2", False),
        ("1\n2", "1", False),
        ("", "1", False),
        ("1000000001", "1000000000", False),
        ("nan", "0.5", False),
    ],
)
def test_output_comparison_ignores_whitespace_and_float_rounding(actual, expected, is_match):
    assert (find_output_difference(actual, expected) is None) == is_match


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"answer": 1}, "needs `tests`"),
        ({"tests": {"inputs": [], "outputs": []}}, "non-empty lists"),
        ({"tests": {"inputs": ["1", "2"], "outputs": ["1"]}}, "2 `inputs` but 1"),
        ({"tests": {"inputs": ["1"], "outputs": ["\n"]}}, "does nothing would pass"),
        ({"test_list": ["f(1) == 2"]}, "must `assert`"),
        ({"test_list": ["def test_a(x): assert f(x)"]}, "never runs it"),
        ({"tests": [{"input": "1", "output": "1", "testtype": "functional"}]}, "`fn_name`"),
        (build_apps_task(["a b"], ["1"]), "not valid JSON"),
        ({"test_list": ["assert f("]}, "not valid Python"),
        (HUMANEVAL_TASK | {"test": "assert True"}, "must define `check"),
        (HUMANEVAL_TASK | {"test": "import numpy"}, "imports `numpy`"),
    ],
)
def test_invalid_task_is_rejected_at_load(tmp_path, task, message):
    path = write_rows(tmp_path / "tasks.jsonl", [{"prompt": "x", "response": ""} | task])
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        pluton.score(path, "code")


def test_csv_file_can_mix_task_formats(tmp_path):
    replies = [CORRECT_FUNCTION, CORRECT_FUNCTION, "print(2 * int(input()))", CORRECT_FUNCTION]
    with (path := tmp_path / "tasks.csv").open("w", newline="") as file:
        writer = csv.DictWriter(
            file, [*HUMANEVAL_TASK | MBPP_TASK | STDIO_TASK | APPS_TASK, "response"]
        )
        writer.writeheader()
        for task, reply in zip(
            (HUMANEVAL_TASK, MBPP_TASK, STDIO_TASK, APPS_TASK), replies, strict=True
        ):
            cells = {k: v if isinstance(v, str) else json.dumps(v) for k, v in task.items()}
            writer.writerow(cells | {"response": reply})
    assert [row["reward"] for row in pluton.score(path, "code")] == [1] * 4


def test_prompts_state_interface_and_few_shot_replies_pass(environment, grade):
    prompts = [
        environment.build_prompt(t).messages[-1].content
        for t in (HUMANEVAL_TASK, MBPP_TASK, STDIO_TASK, APPS_TASK)
    ]
    assert HUMANEVAL_TASK["prompt"] in prompts[0] and "assert double(2) == 4" in prompts[1]
    assert "standard input" in prompts[2] and "`double`" in prompts[3]
    assert not any("3579" in text for text in prompts)
    for task in (
        HUMANEVAL_TASK,
        MBPP_TASK,
        APPS_TASK | {"solutions": json.dumps([CORRECT_FUNCTION])},
    ):
        assert grade(task, environment.get_example_reply(task)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key"), [("humaneval.jsonl", "canonical_solution"), ("mbpp_sanitized.json", "code")]
)
def test_reference_solutions_score_one_and_empty_replies_zero(public_data, tmp_path, name, key):
    """tests/integration/test_reference_solutions.py grades every row."""
    rows = [row.values for row in read_rows([public_data / "code" / name])]
    edge_case_ids = {"HumanEval/32", "HumanEval/33", "HumanEval/50", 596, 737, 787}
    sampled_rows = [
        row for i, row in enumerate(rows) if i % 5 == 0 or row["task_id"] in edge_case_ids
    ]
    path = write_rows(tmp_path / "right.jsonl", sampled_rows)
    assert {row["reward"] for row in pluton.score(path, "code", fields={"response": key})} == {1}
    path = write_rows(tmp_path / "empty.jsonl", [row | {"response": ""} for row in rows])
    assert {row["reward"] for row in pluton.score(path, "code")} == {0}


def test_nemo_gym_rows_load_unmodified(public_data, environment, grade):
    task = next(read_rows([public_data / "code/codeforces_stdio.jsonl"])).values
    prompt_text = task["responses_create_params"]["input"][0]["content"]
    assert environment.build_prompt(task).messages[-1].content == prompt_text
    (output,) = task["verifier_metadata"]["unit_tests"]["outputs"]
    assert [grade(task, f"print({text!r})") for text in (output, output[1:])] == [1, 0]


def test_fences_agree_with_commonmark():
    rng = random.Random(0)
    lines = ["x = 1", "    y", "", "      ```", "# ```", "s = '```'", "`a`", "Some words."]
    for _ in range(300):
        text = ""
        for _ in range(rng.randrange(4)):
            fence, indent = rng.choice(["```", "````", "~~~"]), " " * rng.randrange(3)
            block = [fence + rng.choice(["", "python", " SQL"]), *rng.choices(lines, k=3), fence]
            text += "Words.\n" + "".join(f"{indent}{line}\n" for line in block)
        fences = [token for token in MarkdownIt().parse(text) if token.type == "fence"]
        expected = [(token.info.strip().lower(), token.content[:-1]) for token in fences]
        assert [(block.language, block.text) for block in parse_fenced_blocks(text)] == expected


@pytest.mark.parametrize("fragment", ["`", "~", " ", "``` ", "```\n", "`` "])
def test_long_fence_sequence_yields_no_code(fragment):
    assert not any("x" in text for text in extract_code_blocks(fragment * 200_000, ["python"]))
