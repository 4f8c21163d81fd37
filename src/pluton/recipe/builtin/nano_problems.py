"""nano's four problem types, each with a correct and a flawed reply.

A problem is built from a subject, such as a set of numbers. The train/test split is by subject, so
a held-out subject is in no training text, in any order, wording or language.
"""

from collections.abc import Callable, Sequence
from itertools import combinations, product
from random import Random
from typing import Any, NamedTuple

Row = dict[str, Any]

NAMES = "Ada Ben Cora Dan Eva Finn Gus Hana Ivo Jill Kai Lena Max Nora Otto Pia".split()  # noqa: SIM905
CITIES = "Oslo Rome Lima Bern Kyiv Doha Riga Baku Paris Cairo Delhi Tokyo".split()  # noqa: SIM905
MODES = ("on", "low", "off")
NUMBERS = range(10, 40)
_CLOSING = "Any other questions?"
_OPERATIONS = {"add": "plus", "multiply": "times"}
_OPERANDS = {"a": {"type": "integer"}, "b": {"type": "integer"}}
CALCULATOR = [
    {
        "type": "function",
        "function": {"name": name, "parameters": {"type": "object", "properties": _OPERANDS}},
    }
    for name in _OPERATIONS
]


class NanoReply(NamedTuple):
    content: str
    reasoning: str
    low_effort_reasoning: str
    call: Row | None = None

    def get_reasoning(self, mode: str) -> str:
        return {"on": self.reasoning, "low": self.low_effort_reasoning, "off": ""}[mode]


class NanoProblem(NamedTuple):
    task: Row  # in its environment's row format
    correct: NanoReply
    flawed: NanoReply


class ProblemGenerator:
    def __init__(
        self,
        build_problem: Callable[[Any, Random], NanoProblem],
        subjects: Sequence[Any],
        held_out_count: int,
    ) -> None:
        shuffled = Random(0).sample(subjects, len(subjects))
        self._build_problem, self._held_out_subjects, self._training_subjects = (
            build_problem,
            shuffled[:held_out_count],
            shuffled[held_out_count:],
        )

    def build_held_out_problems(self) -> list[NanoProblem]:
        rng = Random(0)
        return [self._build_problem(subject, rng) for subject in self._held_out_subjects]

    def sample_problems(self, count: int, rng: Random) -> list[NanoProblem]:
        return [
            self._build_problem(subject, rng)
            for subject in rng.choices(self._training_subjects, k=count)
        ]


def _build_ranking_problem(numbers: tuple[int, int, int], rng: Random) -> NanoProblem:
    """The flawed reply always gives the largest number."""
    extremes = {"smallest": min(numbers), "largest": max(numbers)}
    order = " < ".join(map(str, sorted(numbers)))

    def build_reply(extreme: str) -> NanoReply:
        reasoning = f"In order, {order}. The {extreme} is {extremes[extreme]}."
        return NanoReply(f"\\boxed{{{extremes[extreme]}}}", reasoning, order)

    target, (first, second, third) = rng.choice(list(extremes)), rng.sample(numbers, 3)
    prompt = f"Which is the {target}: {first}, {second} or {third}?"
    return NanoProblem(
        {"prompt": prompt, "answer": extremes[target]}, build_reply(target), build_reply("largest")
    )


def _build_instruction_problem(numbers: tuple[int, int, int], rng: Random) -> NanoProblem:
    """The flawed reply ignores the instruction."""
    task, plain, _ = _build_ranking_problem(numbers, rng)
    request, check, arguments, content = rng.choice(
        [
            ("Reply in double quotes.", "quotation", {}, f'"{plain.content}"'),
            (
                "End with an offer.",
                "end_checker",
                {"end_phrase": _CLOSING},
                f"{plain.content} {_CLOSING}",
            ),
        ]
    )
    checks = {"instruction_id_list": [f"startend:{check}"], "kwargs": [arguments]}
    task = task | checks | {"prompt": f"{task['prompt']} {request}"}
    return NanoProblem(task, plain._replace(content=content), plain)


def _build_calculation_problem(numbers: tuple[int, int], rng: Random) -> NanoProblem:
    name, (a, b) = rng.choice(list(_OPERATIONS)), rng.sample(numbers, 2)
    call = {"name": name, "arguments": {"a": a, "b": b}}
    expression = f"{a} {_OPERATIONS[name]} {b}"
    task = {"prompt": f"What is {expression}?", "tools": CALCULATOR, "calls": [call]}
    reply = NanoReply("", f"I call {name} for {expression}.", expression, call)
    return NanoProblem(task, reply, reply)


def _build_greeting_problem(visitor: tuple[str, str], rng: Random) -> NanoProblem:
    """The flawed reply is curt."""
    name, city = visitor
    prompt = f"{rng.choice(['Hello', 'Hi', 'Good morning'])}, I am {name} from {city}."
    friendly = rng.choice([f"Welcome, {name}! How can I help?", f"Welcome! How is life in {city}?"])
    curt = rng.choice(["So what?", "So you say."])
    reasonings = ("This is a greeting, so I answer it.", "A greeting.")
    return NanoProblem(
        {"prompt": prompt}, NanoReply(friendly, *reasonings), NanoReply(curt, *reasonings)
    )


_TRIPLES = list(combinations(NUMBERS, 3)), 150  # shared, so both types hold out the same
RANKING = ProblemGenerator(_build_ranking_problem, *_TRIPLES)
INSTRUCTION = ProblemGenerator(_build_instruction_problem, *_TRIPLES)
CALCULATION = ProblemGenerator(_build_calculation_problem, list(combinations(NUMBERS, 2)), 50)
GREETING = ProblemGenerator(_build_greeting_problem, list(product(NAMES, CITIES)), 30)
