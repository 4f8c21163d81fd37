"""nano-agent's four task types, each with a correct and a flawed demonstration."""

from difflib import unified_diff
from typing import NamedTuple

from pluton.envs.search import tools as search_tools
from pluton.envs.swe import env
from pluton.envs.swe import tools as swe_tools
from pluton.envs.terminal import episodes
from pluton.recipe.builtin.nano_problems import NAMES, Row

Age = tuple[str, int]  # a name, and the age that a task is about

AGES_FILE = "ages.py"
AGES = "".join(f"{name} = 0\n" for name in NAMES)

_SUBMIT = {"name": "submit", "arguments": {}}


class Demonstration(NamedTuple):
    prompt: str
    tools: list[Row]
    correct: list[Row]  # the messages after the prompt
    flawed: list[Row]

    def build_chat(self, is_flawed: bool) -> Row:
        turns = self.flawed if is_flawed else self.correct
        tools = {"tools": self.tools} if self.tools else {}
        return {"messages": [{"role": "user", "content": self.prompt}, *turns]} | tools


def _build_text_message(text: str) -> Row:
    return {"role": "assistant", "content": text}


def _build_call_message(call: Row) -> Row:
    return _build_text_message("") | {"tool_calls": [{"type": "function", "function": call}]}


def _build_tool_exchange(tool: str, result: str, **arguments: str) -> list[Row]:
    return [
        _build_call_message({"name": tool, "arguments": arguments}),
        {"role": "tool", "content": result},
    ]


def build_code_task(age: Age) -> Row:
    name, years = age
    tests = {"inputs": ["0\n", "7\n"], "outputs": [f"{years}\n", f"{years + 7}\n"]}
    return {
        "prompt": f"{name} is {years}. In Python, read n and print the age in n years.",
        "tests": tests,
    }


def build_code_demonstration(age: Age) -> Demonstration:
    """The flawed program reads no input."""
    correct, flawed = (
        f"```python\nprint({age[1]}{suffix})\n```" for suffix in (" + int(input())", "")
    )
    return Demonstration(
        build_code_task(age)["prompt"],
        [],
        [_build_text_message(correct)],
        [_build_text_message(flawed)],
    )


def build_swe_task(age: Age) -> Row:
    """Returns the row without its repository, which contains only `AGES_FILE`."""
    name, years = age
    test = f"import ages\n\n\ndef test_age():\n    assert ages.{name} == {years}\n"
    return {
        "instance_id": f"{name}-{years}",
        "problem_statement": f"{AGES_FILE} is wrong: {name} is {years}.",
        "patch": _format_diff(AGES_FILE, AGES, AGES.replace(f"{name} = 0", f"{name} = {years}")),
        "test_patch": _format_diff("test_ages.py", "", test),
        "FAIL_TO_PASS": ["test_ages.py::test_age"],
    }


def _format_diff(path: str, old: str, new: str) -> str:
    sides = old.splitlines(keepends=True), new.splitlines(keepends=True)
    return "".join(unified_diff(*sides, f"a/{path}" if old else "/dev/null", f"b/{path}"))


def build_swe_demonstration(age: Age) -> Demonstration:
    """The flawed agent submits without editing."""
    name, years = age
    prompt = f"{env.TASK_INSTRUCTION}\n\n{build_swe_task(age)['problem_statement']}"
    result = f"The text at line {NAMES.index(name) + 1} was replaced."
    edit = _build_tool_exchange(
        "edit", result, path=AGES_FILE, old=f"{name} = 0", new=f"{name} = {years}"
    )
    tools = [tool.as_openai() for tool in swe_tools.TOOLS]
    return Demonstration(
        prompt, tools, [*edit, _build_call_message(_SUBMIT)], [_build_call_message(_SUBMIT)]
    )


def build_terminal_task(age: Age) -> dict[str, str]:
    """Returns the files of a Harbor task directory."""
    name, years = age
    check = f'[ "$(cat /app/{name})" = {years} ]\necho $(($? == 0)) > /logs/verifier/reward.txt'
    return {
        "instruction.md": f"Write {years} in a file named {name}.\n",
        "task.toml": "[verifier]\ntimeout_sec = 20\n",
        "tests/test.sh": f"#!/bin/bash\n{check}\n",
        "solution/solve.sh": f"#!/bin/bash\necho {years} > {name}\n",
    }


def build_terminal_demonstration(age: Age) -> Demonstration:
    """The flawed agent submits without running a command."""
    request = episodes.build_terminal_prompt(
        build_terminal_task(age)["instruction.md"].strip(), "tools"
    )
    command = f"echo {age[1]} > {age[0]}"
    bash_messages = _build_tool_exchange("bash", f"/app$ {command}\n/app$", command=command)
    submit = _build_call_message(_SUBMIT)
    return Demonstration(request["prompt"], request["tools"], [*bash_messages, submit], [submit])


def build_search_task(age: Age) -> Row:
    name, years = age
    return {"question": f"How old is {name}?", "answer": str(years)}


def build_search_document(age: Age) -> Row:
    return {"title": age[0], "text": f"{age[0]} is {age[1]}."}


def build_search_demonstration(age: Age) -> Demonstration:
    """The flawed agent does not search."""
    name, years = age
    search_messages = _build_tool_exchange(
        "search", f"[1] {name}\n{build_search_document(age)['text']}", query=name
    )
    correct, flawed = (
        [*search_messages, _build_text_message(f"Answer: {years}")],
        [_build_text_message("Answer: no idea")],
    )
    return Demonstration(build_search_task(age)["question"], [*search_tools.TOOLS], correct, flawed)
