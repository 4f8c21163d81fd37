"""The `code` environment: reward 1 for Python that passes all hidden tests, else 0."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec.structs import replace

from pluton.core.errors import UserError
from pluton.core.messages import Conversation, Message
from pluton.data.formats.tool_formats import decode_json_field
from pluton.envs.base import Environment, Grade
from pluton.envs.code.grading import grade_code
from pluton.envs.code.tasks import (
    FunctionTests,
    get_nonempty_field,
    is_leetcode_dataset_row,
    parse_code_tests,
)
from pluton.envs.sandbox import CommandRunner, Sandbox, SandboxTimeout
from pluton.envs.sandbox.settings import SandboxedSettings

_TASK_KEYS = (
    *("tests", "input_output", "starter_code", "solution", "solutions"),
    *("entry_point", "test", "canonical_solution", "query", "problem_description", "completion"),
    *("text", "test_list", "test_imports", "test_setup_code", "code"),
)


class CodeSettings(SandboxedSettings):
    env: Literal["code"] = "code"

    task_keys = _TASK_KEYS

    def open(self) -> Environment:
        return CodeEnvironment(self)


def _format_code_block(code: str) -> str:
    lines = code.replace("\r\n", "\n").strip("\n").rstrip()
    return f"```python\n{lines}\n```"


def _get_leetcode_question(task: dict[str, Any]) -> Any:
    for key in ("query", "problem_description", "question"):
        if question := get_nonempty_field(task, key):
            return question
    raise UserError("a LeetCodeDataset row needs its question in `query` or `problem_description`.")


def append_hint(conversation: Conversation, hint: str, instruction: str | None) -> Conversation:
    """Inserts `hint` after the question and before the `instruction` that ends the prompt."""
    *messages, last = conversation.messages
    end = f"\n\n{instruction}" if instruction else ""
    content = f"{last.content.removesuffix(end)}\n\n{hint}{end}" if hint else last.content
    return replace(conversation, messages=(*messages, replace(last, content=content)))


async def grade_in_sandbox(sandbox: Sandbox, grade: Callable[[CommandRunner], Grade]) -> Grade:
    """A reply can exceed `timeout` before `time_limit`, and must then score as wrong."""
    try:
        return await sandbox.call(grade)
    except SandboxTimeout as error:
        return Grade(0.0, f"timeout: {error}")


class CodeEnvironment(Environment):
    def __init__(self, settings: CodeSettings) -> None:
        super().__init__(settings)
        self._limits = settings.get_limits()
        self._sandbox = Sandbox(settings.timeout)

    def validate_task(self, task: dict[str, Any]) -> None:
        parse_code_tests(task)

    def build_prompt(self, task: dict[str, Any]) -> Conversation:
        tests = parse_code_tests(task)
        if isinstance(tests, FunctionTests) and tests.stub:
            task = task | {
                "prompt": f"Complete this Python function.\n\n{_format_code_block(tests.stub)}"
            }
        elif is_leetcode_dataset_row(task):
            task = task | {"prompt": _get_leetcode_question(task)}
        elif get_nonempty_field(task, "text") and not get_nonempty_field(task, "prompt"):
            task = task | {"prompt": task["text"]}
        conversation = super().build_prompt(task)
        prompt_text = "\n".join(message.content for message in conversation.messages)
        starter = str(get_nonempty_field(task, "starter_code") or "").strip()
        hint = ""
        if starter and starter not in prompt_text:
            hint = f"Start from this code:\n\n{_format_code_block(starter)}"
        elif isinstance(tests, FunctionTests):
            if tests.example and tests.tests[0] not in prompt_text:
                hint = f"Your code should pass this test:\n\n{_format_code_block(tests.example)}"
            if unmentioned_names := [
                name for name in tests.names if name not in prompt_text + hint
            ]:
                hint += f"\n\nDefine `{'`, `'.join(unmentioned_names)}` in Python."
        elif "python" not in prompt_text.lower():
            hint = "Write a Python program that reads standard input and prints the answer."
        return append_hint(conversation, hint.strip(), self.settings.instruction)

    def get_example_reply(self, task: dict[str, Any]) -> str:
        tests = parse_code_tests(task)
        if body := get_nonempty_field(task, "canonical_solution"):
            return _format_code_block(
                (tests.stub if isinstance(tests, FunctionTests) else "") + str(body)
            )
        solutions = decode_json_field(get_nonempty_field(task, "solutions"), "solutions")
        first_solution = solutions[0] if solutions and isinstance(solutions, list) else None
        code = (
            get_nonempty_field(task, "solution")
            or get_nonempty_field(task, "code")
            or first_solution
            or get_nonempty_field(task, "completion")
        )
        if not code:
            raise UserError("an example for `shots` needs a `solution`.")
        return str(code) if "```" in str(code) else _format_code_block(str(code))

    async def grade(self, task: dict[str, Any], reply: Message) -> Grade:
        tests = parse_code_tests(task)
        return await grade_in_sandbox(
            self._sandbox, lambda run: grade_code(tests, reply.content, self._limits, run)
        )

    def close(self) -> None:
        self._sandbox.close()
