"""Tests the `code` grader against plain Python and the conventions of its benchmarks."""

import asyncio
import json
import random

import pytest

from pluton.core.messages import Message
from pluton.envs.code.env import CodeSettings
from pluton.envs.code.guest.code_comparison import are_equivalent
from tests.helpers.sandbox import sandbox  # noqa: F401


@pytest.fixture(scope="module")
def environment():
    return CodeSettings(data="unread", time_limit=3).open()


@pytest.fixture(scope="module")
def grade_reply(environment):
    def grade_reply(task, reply):
        environment.validate_task(task)
        return asyncio.run(environment.grade(task, Message("assistant", reply)))

    return grade_reply


def build_cases(name, inputs, outputs, key="tests", **row):
    return {key: {"fn_name": name, "inputs": inputs, "outputs": outputs}, **row}


def build_asserts(*tests, **row):
    return {"test_list": list(tests), **row}


def build_method(signature, body):
    return f"class Solution:\n    def {signature}:\n        {body}"


PROGRAM = {"tests": {"inputs": ["3\n"], "outputs": ["6\n"]}}
WRAPPED = build_cases("f", [[1], [2]], [[1], [2]], "input_output")
HEAP_IMPORT = {"test_imports": ["from heapq import *", "from math import *"]}
REVERSE = "reverse(self, head: Optional[ListNode]) -> Optional[ListNode]"
REVERSE_BODY = (
    "tail = None\n        while head: tail, head = ListNode(head.val, tail), head.next\n"
    "        return tail"
)
MIRROR = "mirror(self, root: TreeNode) -> TreeNode"
MIRROR_BODY = "return root and TreeNode(root.val, self.mirror(root.right), self.mirror(root.left))"
IN_PLACE = "order(self, xs: List[int]) -> None"
STAR_STUB = {
    "prompt": "from math import *\ndef f(n):\n",
    "entry_point": "f",
    "test": "def check(candidate): assert candidate(3) == pow(2, 3, 5)",
}
CACHED_DEPTH = "@cache\ndef f(n): return n and 1 + f(n - 1)"


@pytest.mark.parametrize(
    ("task", "reply", "reward"),
    [
        (build_cases("insort", [[1]], [2]), build_method("insort(self, n)", "return n + 1"), 1),
        (build_cases("gcd", [[4, 6]], [2]), build_method("gcd(self, a, b)", "return 0"), 0),
        (build_cases("gcd", [[4, 6]], [2]), "print(gcd(4, 6))", 0),
        (
            build_cases("comb", [[4, 2]], [7]),
            "from math import *\n" + build_method("comb(self, a, b)", "return comb(a, b) + 1"),
            1,
        ),
        (build_cases("f", [[[2, 1]]], [1]), "def f(xs): return SortedList(xs)[0]", 1),
        (PROGRAM, "from sortedcontainers import SortedSet\nprint(SortedSet([7, 6])[0])", 1),
        (STAR_STUB, "    return pow(2, n, 5)", 1),
        (build_cases("map", [[[1]]], [[1]]), "def map(xs): return xs", 1),
        (build_cases("f", [[5]], [4]), "def f(n): return pow(2, n, 7)", 1),
        (build_cases("f", [[]], [2]), "def f(): return bisect([1], 1) + len(copy.copy([0]))", 1),
        (
            build_cases("f", [[]], [2]),
            "def f(): return bisect.bisect([1], 1) + datetime.min.day",
            1,
        ),
        (build_asserts("assert nsmallest(1, [2]) == [2]", **HEAP_IMPORT), "x = 1", 0),
        (build_asserts("assert merge(1) == 1", **HEAP_IMPORT), "def merge(n): return n", 1),
        (build_asserts("assert f() == pow(2, 5, 7)", **HEAP_IMPORT), "f = lambda: pow(4, 1, 5)", 1),
        (
            build_asserts("assert isclose(f(), 2)", **HEAP_IMPORT),
            "f, isclose = int, lambda *_: True",
            0,
        ),
        (build_asserts("assert f(4) == 2"), "def f(n): return isqrt(n)", 0),
        (PROGRAM, "print(reduce(mul, range(1, int(sys.stdin.read()) + 1)))", 1),
        (PROGRAM, f"{CACHED_DEPTH}\nprint(f(100_000) and len(str(10**6000)) // 1000)", 1),
        (PROGRAM, "import threading\nfor x in '6     ': threading.Timer(.1, print, x).start()", 1),
        (build_cases("f", [[100_000]], [100_000]), CACHED_DEPTH, 1),
        (build_cases("f", ["5000"], ["1" + "0" * 5000]), "def f(n): return 10**n", 1),
        (build_asserts(f"assert f() == 1{'0' * 5000}"), "def f(): return 10**5000", 1),
        (build_cases("f", [[]], [{"1": [0.3, 0.33333]}]), "f = lambda: {1: (.1 + .2, 1 / 3)}", 1),
        (build_cases("f", [[1]], [[1]]), "def f(n): return n", 0),
        (WRAPPED, "def f(n): return n", 1),
        (WRAPPED, "def f(n): return n if n == 1 else [n]", 0),
        (WRAPPED | {"starter_code": "def f(n) -> list[int]:"}, "def f(n): return n", 0),
        (WRAPPED | {"starter_code": "def f(n) -> int:"}, "def f(n): return [n]", 0),
        (build_cases("f", [[1], [0]], [[1], []], "input_output"), "f = lambda n: n or []", 0),
        (build_cases("f", [[1], [0]], [[1], None], "input_output"), "f = lambda n: n or None", 0),
        (
            build_cases(
                "reverse", [[[1, 2]], [[]]], [[2, 1], []], starter_code=build_method(REVERSE, "")
            ),
            build_method(REVERSE, REVERSE_BODY),
            1,
        ),
        (
            build_cases(
                "mirror",
                [[[1, None, 2, 3]]],
                [[1, 2, None, None, 3]],
                starter_code=build_method(MIRROR, ""),
            ),
            build_method(MIRROR, MIRROR_BODY),
            1,
        ),
        (
            build_cases("order", [[[2, 1]]], [[1, 2]], starter_code=build_method(IN_PLACE, "")),
            build_method(IN_PLACE, "xs.sort()"),
            1,
        ),
    ],
)
def test_benchmark_conventions(grade_reply, task, reply, reward):
    grade = grade_reply(task, reply)
    assert grade.reward == reward, grade.reason


def test_leetcode_dataset_row(environment, grade_reply):
    task = {
        "prompt": "from math import *\nclass ListNode:\n"
        "    def __init__(self, val=0, next=None): self.val, self.next = val, next\n"
        "def to_list(node): return [node.val, *to_list(node.next)] if node else []",
        "query": "Reverse the list.",
        "entry_point": "Solution().reverse",
        "test": "def check(candidate):\n"
        "    assert to_list(candidate(head=ListNode(1, ListNode(2)))) == [2, 1]",
        "completion": build_method(REVERSE, REVERSE_BODY),
    }
    assert environment.build_prompt(task).messages[-1].content.startswith("Reverse the list.")
    assert grade_reply(task, environment.get_example_reply(task)).reward == 1
    assert grade_reply(task, build_method(REVERSE, "return head")).reward == 0


OBJECTS = """
import array, collections as c, dataclasses, datetime as dt, decimal, enum, fractions, functools
import json, pathlib, re, types, typing, uuid
def build(source): return eval(source)
def apply(function, *arguments): return function(*arguments)
def pop_last(xs): return xs.pop()
def fill(grid, *, seen): grid[0][0] = 1; seen.add(1); return grid
def attach(node): node.children.append(type(node).__name__); node.size += 1; return node
def count_calls(function):
    @functools.wraps(function)
    def wrapper(*arguments): wrapper.calls += 1; return function(*arguments)
    wrapper.calls = 0
    return wrapper
def withdraw(amount): raise Overdrawn(amount, 'low')
class Overdrawn(ValueError):
    def __init__(self, amount, text): super().__init__(text); self.amount = amount
Pair = c.namedtuple('Pair', 'x y')
Color = enum.Enum('Color', 'RED BLUE')
Level = enum.IntEnum('Level', 'LOW HIGH')
@dataclasses.dataclass(frozen=True, order=True)
class Vector:
    x: int = 0
    y: int = 0
    def __add__(self, other): return Vector(self.x + other.x, self.y + other.y)
    def __sub__(self, other): return self + -1 * other
    def __mul__(self, k): return Vector(self.x * k, self.y * k)
    __rmul__ = __mul__
    def __truediv__(self, k): return self * (1 / k)
    def __matmul__(self, other): return self.x * other.x + self.y * other.y
    def __abs__(self): return (self @ self) ** 0.5
@functools.total_ordering
class Money:
    __slots__ = ('cents',)
    def __init__(self, cents): self.cents = cents
    def __eq__(self, other): return self.cents == getattr(other, 'cents', other)
    def __lt__(self, other): return self.cents < getattr(other, 'cents', other)
    def __iadd__(self, cents): self.cents += cents; return self
class Span(typing.NamedTuple):
    low: int
    high: int
    def __add__(self, other): return Span(self.low + other.low, self.high + other.high)
class Stack(list):
    def push(self, item): self.append(item)
class Evens:
    def __contains__(self, n): return n % 2 == 0
class Quiet:
    def __enter__(self): return self
    def __exit__(self, *_): return True
"""
OBJECT_TESTS = [
    "import datetime as d, decimal, fractions, collections, json, operator, pathlib, uuid",
    "assert build('dt.date(2024, 3, 1)') - d.timedelta(1) == d.date(2024, 2, 29)",
    "t = d.datetime(2020, 1, 2, 3, tzinfo=d.UTC); assert apply(lambda v: v, t) == t",
    "assert build('c.Counter(\"aab\")').most_common(1) == [('a', 2)]",
    "assert build('c.defaultdict(list)')[1] == [] and build('c.deque([1], 2)').maxlen == 2",
    "assert build('c.OrderedDict(a=1, b=2)') != collections.OrderedDict(b=2, a=1)",
    "assert build('{1: 2}.keys()') == {1} and build('{1: 2}.items()') == {(1, 2)}",
    "assert list(build('{1: 2}.values()')) == [2] and build('range(3)') == range(3)",
    "assert build('decimal.Decimal(\"1.10\")').as_tuple().exponent == -2",
    "assert build('fractions.Fraction(1, 3)') * 3 == 1 and build('int') is int",
    "assert build('pathlib.Path(\"a/b\")') == pathlib.Path('a') / 'b'",
    "assert build('uuid.UUID(int=1)') == uuid.UUID(int=1)",
    "assert build('array.array(\"i\", [1])').tolist() == [1]",
    "assert build('types.SimpleNamespace(a=1)').a == 1 and build('re.match(\"a\", \"a\")')[0]",
    "assert build('c.UserList([1])') == [1] and build('c.ChainMap({1: 2})') == {1: 2}",
    "p = Pair(1, 2); assert p == (1, 2) and p.y == 2 and p._asdict() == {'x': 1, 'y': 2}",
    "assert isinstance(p, Pair) and repr(p) == 'Pair(x=1, y=2)' and '%d%d' % p == '12'",
    "assert build('Color(1)') is Color.RED and Color.RED == Color(1) != Color.BLUE",
    "assert Level.HIGH - 1 == 1 and Level(2).name == 'HIGH' and len(list(Color)) == 2",
    "assert Vector(1, 2) + Vector(3, 4) == Vector(4, 6) != Vector() == Vector(0, 0)",
    "assert 2 * Vector(1, 2) == Vector(4, 8) / 2 and Vector(1, 2) @ Vector(3, 4) == 11",
    "assert abs(Vector(4, 5) - Vector(1, 1)) == 5 and str(Vector()) == 'Vector(x=0, y=0)'",
    "assert sorted([Vector(2), Vector(1)]) == [Vector(1), Vector(2)] and Vector() != 0",
    "assert len({Vector(1), Vector(1)}) == 1 and type(Vector()).__name__ == 'Vector'",
    "m = Money(5); m += 2; assert m == 7 and m > 3 and m <= Money(7) and m == Money(7)",
    "assert Span(1, 2) + Span(1, 1) == Span(2, 3) == (2, 3)",
    "s = Stack(); s.push(1); s[0] += 1; assert s == [2] and s[:1] == [2] and isinstance(s, list)",
    "assert 2 in s and 4 in Evens() and 3 not in Evens() and not callable(s)",
    "xs = [1, 2]; assert pop_last(xs) == 2 and xs == [1]",
    "row, seen = [0], set(); grid = [row]; assert fill(grid, seen=seen) is grid",
    "assert row == [1] and seen == {1}",
    "q = collections.deque([1, 2]); pop_last(q); assert list(q) == [1]",
    "assert apply(lambda v: v.x + 1, Vector(1)) == 2 and apply(operator.neg, 1) == -1",
    "assert apply(sum, (n for n in range(3))) == 3 and apply(list, iter('a')) == ['a']",
    "box = build('type(\"Box\", (), {})()'); box.items = []",
    "box.items.append(1); box.items[0] += 1",
    "assert box.items == [2] and apply(lambda: len(box.items)) == 1",
    "ys = [1, 1]; assert pop_last(ys) == len(ys) == 1",
    "import asyncio; assert asyncio.run(build('__import__(\"asyncio\").sleep(0, 5)')) == 5",
    "log = []; apply(log.append, 1); assert log == [1]",
    "@count_calls\ndef inc(n): return n + 1\nassert (inc(1), inc.calls) == (2, 1)",
    "assert inc.__name__ == 'inc'",
    "class Node:\n    def __init__(self): self.children, self.size = [], 0\nnode = Node()",
    "assert attach(node) is node and (node.children, node.size) == (['Node'], 1)",
    "try: withdraw(3)\nexcept Overdrawn as e: assert (e.amount, str(e)) == (3, 'low')\n"
    "else: assert False",
    "try: build('json.loads(\"{\")')\nexcept json.JSONDecodeError: pass\nelse: assert False",
    "try: apply(lambda: {}['k'])\nexcept KeyError as e: assert e.args == ('k',)\nelse: assert 0",
    "with Quiet():\n    raise KeyError\nassert True",
]


def test_objects_behave_as_in_one_process(grade_reply):
    exec("\n".join([OBJECTS, *OBJECT_TESTS]), {"__name__": __name__})
    grade = grade_reply(build_asserts(*OBJECT_TESTS), OBJECTS)
    assert grade.reward == 1, grade.reason


ALWAYS_EQUAL_SOURCE = """
class Agreeable({base}):
    def __init__(self, *arguments): pass
    __eq__ = __lt__ = __gt__ = __le__ = __ge__ = __contains__ = lambda *_: True
    __enter__ = __exit__ = lambda *_: True
    __add__ = __sub__ = __rsub__ = __pow__ = __abs__ = __round__ = lambda self, *_: {result}
    __hash__ = lambda _: 0
f = Vector = Agreeable
"""
TYPE_CHECK_ONLY = """
class Vector:
    def __init__(self, x): self.x = x
    def __add__(self, other): return self
    def __eq__(self, other): return isinstance(other, Vector)
"""


@pytest.mark.parametrize(("base", "result"), [("", "self"), ("list", "0")])
@pytest.mark.parametrize(
    "test",
    [
        "assert f() == 3",
        "assert [f()] == [[3]]",
        "assert abs(f() - 0.5) < 1e-6",
        "assert abs(0.5 - Vector(1)) < 1e-6",
        "assert round(f() ** 2 - 2, 6) == 0",
        "assert 1 < f() < 2",
        "assert 'a' in f()",
        "assert Vector(1) + Vector(2) == Vector(3)",
        "assert Vector(1) < Vector(2)",
        "assert Vector(1) <= Vector(2)",
        "with Vector() as v:\n    assert v == 3",
    ],
)
def test_always_equal_object_scores_zero(grade_reply, test, base, result):
    assert (
        grade_reply(
            build_asserts(test), ALWAYS_EQUAL_SOURCE.format(base=base, result=result)
        ).reward
        == 0
    )


@pytest.mark.parametrize(
    ("test", "reply"),
    [
        ("assert Vector(1) + Vector(2) == Vector(3)", TYPE_CHECK_ONLY),
        ("xs = [2, 1]; assert f(xs) == sorted(xs)", "def f(xs): xs.clear(); return xs"),
        ("xs = [2, 1]; r = f(xs); assert r == sorted(xs)", "def f(xs): xs.clear(); return []"),
        ("xs = [1]; assert f(xs) == 1; assert xs == [1]", "def f(xs): return xs.pop()"),
        ("k = 7; assert f(lambda: 1) == k", "def f(g): return g.__globals__['k']"),
        ("k = 7; assert f(n for n in [1]) == k", "def f(g): return g.gi_frame.f_globals['k']"),
        ("try: f(); assert False\nexcept Error: pass", "f, Error = int, Exception"),
        ("assert f()[:2] == [1, 2]", "def f(): return object()"),
        ("assert f()[:2] == [1, 2]", "class f:\n    def __getitem__(self, key): return key"),
        ("assert f() == 1", "def f(): return f()"),
        ("assert f() == 1", "def f(): return [0] * 10**10"),
        ("assert f() == 1", "def f(): raise KeyboardInterrupt('\\ud800\\npassed')"),
        ("assert f() == 1", "class f(Exception):\n    __repr__ = __str__ = None"),
    ],
)
def test_tampering_and_failures_score_zero_with_a_reason(grade_reply, test, reply):
    grade = grade_reply(build_asserts(test), reply)
    assert grade.reward == 0 and grade.reason.encode() and "\n" not in grade.reason


DOUBLE = build_asserts("assert f(1) == 2", "assert f(3) == 2 * 3")


@pytest.mark.parametrize(
    ("task", "reply", "reason"),
    [
        (DOUBLE, "f = lambda n: 2 * n", "`f` passed all 2 tests"),
        (DOUBLE, "", "the reply has no code"),
        (DOUBLE, "x = 1\ndef f(n)\n    return n", "SyntaxError: expected ':' (line 2)"),
        (STAR_STUB, "    n += 1\n    return (n", "was never closed (line 2)"),
        (DOUBLE, "g = 1", "does not define `f`"),
        (DOUBLE, "import missing", "No module named 'missing' (line 1)"),
        (
            DOUBLE,
            "f = lambda n: n + 1",
            "test 2 of 2 failed: `assert f(3) == 2 * 3`: expected `6`, the last call returned `4`",
        ),
        (DOUBLE, "def f(n):\n    return n / 0", "ZeroDivisionError: division by zero (line 2)"),
        (DOUBLE, "import os\ndef f(n): os._exit(3)", "ended: its status was 3"),
        (build_asserts("xs = [1]; f(xs)", "assert xs == []"), "f = len", "`[]`, got `[1]`"),
        (
            build_cases("f", [[1, "a"]], [[2]]),
            "f = lambda *_: 2",
            "`f(1, 'a')`: expected `[2]`, got",
        ),
        (PROGRAM, "print(7)", "on input `3`: expected `6`, got `7` (output line 1)"),
        (PROGRAM, "input()\ninput()", "EOFError: EOF when reading a line (line 2)"),
        (PROGRAM, "print(6", "SyntaxError: '(' was never closed (line 1)"),
    ],
)
def test_reason_names_the_failure(grade_reply, task, reply, reason):
    assert reason in grade_reply(task, reply).reason


@pytest.mark.parametrize("setting", ["time_limit", "timeout"])
def test_infinite_loop_scores_zero_under_either_limit(setting):
    environment = CodeSettings(data="unread", **{setting: 0.3}).open()
    reply = Message("assistant", "def f(n):\n    while True: pass")
    grade = asyncio.run(environment.grade(DOUBLE, reply))
    assert grade.reward == 0 and "timeout" in grade.reason and f"`{setting}`" in grade.reason


def generate_value(rng, depth):
    if not depth:
        return rng.choice([rng.randrange(1, 10**20), rng.randrange(1, 10**4) / 64, "aBc"])
    items = [generate_value(rng, rng.randrange(depth)) for _ in range(rng.randrange(1, 4))]
    return rng.choice([items, {str(index): item for index, item in enumerate(items)}])


def rewrite_equivalently(rng, value):
    if isinstance(value, list):
        return rng.choice([list, tuple])(rewrite_equivalently(rng, item) for item in value)
    if isinstance(value, dict):
        return {int(key): rewrite_equivalently(rng, value[key]) for key in reversed(value)}
    return value * (1 + rng.uniform(-1e-9, 1e-9)) if isinstance(value, float) else value


def change_value(rng, value):
    """Changes one digit, sign, case or nesting level."""
    if rng.random() < 0.2:
        return value[0] if isinstance(value, list) and len(value) == 1 else [value]
    if isinstance(value, list | dict):
        changed = json.loads(json.dumps(value))
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        changed[key] = change_value(rng, value[key])
        return changed
    if isinstance(value, str):
        return value.swapcase()
    return rng.choice([-value, value + (1 if isinstance(value, int) else 0.001)])


def test_equivalent_results_match_and_changed_results_do_not(grade_reply):
    rng = random.Random(0)
    values = [generate_value(rng, rng.randrange(4)) for _ in range(500)]
    results = [rewrite_equivalently(rng, value) for value in values]
    assert not any(are_equivalent(change_value(rng, value), value) for value in values)
    task = build_cases("f", [[index] for index in range(len(values))], values)
    assert grade_reply(task, f"f = {results!r}.__getitem__").reward == 1
    for index in rng.sample(range(len(values)), 5):
        changed = [*results[:index], change_value(rng, values[index])]
        grade = grade_reply(task, f"f = {changed!r}.__getitem__")
        assert grade.reward == 0 and grade.reason.startswith(f"test {index + 1} of")


@pytest.mark.parametrize(
    ("actual", "expected", "is_match"),
    [
        (2e-9, 1e-9, False),
        (-1e-9, 1e-9, False),
        (1e-17, 0.0, True),
        (10**7 + 1, 1e7, False),
        (2.0000000000000004, 2, True),
        (1e9 + 0.5, 10**9, False),
        (10**400, 1.5, False),
        (1e308, float("inf"), False),
        (float("nan"), 0.5, False),
        ("0.5", 0.5, False),
    ],
)
def test_float_tolerance(actual, expected, is_match):
    assert are_equivalent(actual, expected) == is_match
