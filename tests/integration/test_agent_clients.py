"""OpenCode, Pi and the OpenHands SDK each read a file through the server and report its content.

PLUTON_TEST_OPENCODE and PLUTON_TEST_PI name the executables, and PLUTON_TEST_OPENHANDS a Python
that has openhands-sdk installed.
"""

import json
import os
import secrets
import subprocess

import pytest

from benchmarks.common.processes import PLUTON, start_server
from pluton.model.handle import ModelHandle
from pluton.serve.settings import API_KEY_VARIABLE
from tests.helpers.external_programs import EXAMPLES_DIRECTORY, require_program
from tests.helpers.serving import ScriptedPolicy, serve_policy

CONTEXT_LENGTH, MAX_REPLY_TOKENS = 32768, 1024
TIMEOUT_SECONDS = 600
FILE_NAME = "note.txt"
# The path is absolute, because a small model invents a directory for a bare file name.
TASK = "Use the read tool to read the file {path}, then tell me the code word in it."
REASONING = "The note will have it."


def write_json(path, value):
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(value))


def configure_opencode(url, home, task):
    """Returns the client's arguments and environment variables, like the next two functions."""
    model = {"temperature": True, "limit": {"context": CONTEXT_LENGTH, "output": MAX_REPLY_TOKENS}}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": url, "apiKey": "none"},
        "models": {"granite": model},
    }
    settings = {
        "model": "pluton/granite",
        "enabled_providers": ["pluton"],
        "provider": {"pluton": provider},
        "agent": {"build": {"temperature": 0}},
        "permission": {"*": "deny", "read": "allow"},
        "autoupdate": False,
        "share": "disabled",
        "lsp": False,
        "formatter": False,
    }
    write_json(home / ".config/opencode/opencode.json", settings)
    features = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    variables = {f"OPENCODE_DISABLE_{name}": "1" for name in features}
    # No OpenCode setting prevents the installation of its plugin library at startup.
    variables["npm_config_offline"] = "true"
    return ["run", "--pure", "--title", "check", task], variables


def configure_pi(url, home, task):
    model = {
        "id": "granite",
        "reasoning": True,
        "thinkingLevelMap": {"off": "none"},
        "contextWindow": CONTEXT_LENGTH,
        "maxTokens": MAX_REPLY_TOKENS,
    }
    provider = {"baseUrl": url, "api": "openai-completions", "apiKey": "none", "models": [model]}
    write_json(home / ".pi/agent/models.json", {"providers": {"pluton": provider}})
    variables = {"PI_OFFLINE": "1", "PI_TELEMETRY": "0", "PI_SKIP_VERSION_CHECK": "1"}
    return ["--model", "pluton/granite", "--tools", "read", "--print", task], variables


def configure_openhands(url, home, task):
    script = EXAMPLES_DIRECTORY / "openhands_client.py"
    return [script, url, task], {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}


CLIENTS = {"opencode": configure_opencode, "pi": configure_pi, "openhands": configure_openhands}
PATH_ARGUMENTS = {"opencode": "filePath", "pi": "path", "openhands": "path"}  # of the `read` tool
CLIENTS_THAT_RESEND_REASONING = ("opencode", "pi")

pytestmark = pytest.mark.parametrize("client", CLIENTS)


@pytest.fixture
def code_word():
    return f"maple{secrets.randbelow(9000) + 1000}"


@pytest.fixture
def run_client(client, code_word, tmp_path, monkeypatch):
    """Returns a function that runs the client against a URL and returns its standard output."""
    program = require_program(f"PLUTON_TEST_{client.upper()}")
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)  # the clients send no API key
    home, workspace = tmp_path / "home", tmp_path / "workspace"
    home.mkdir()
    workspace.mkdir()
    (workspace / FILE_NAME).write_text(f"The code word is {code_word}.\n")

    def run_program(url):
        arguments, variables = CLIENTS[client](url, home, TASK.format(path=workspace / FILE_NAME))
        # The client inherits only PATH, so it cannot read the user's API keys or settings.
        variables |= {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(tmp_path)}
        directories = {"CONFIG": ".config", "CACHE": ".cache", "DATA": "data", "STATE": "state"}
        variables |= {f"XDG_{kind}_HOME": str(home / name) for kind, name in directories.items()}
        return subprocess.check_output(
            [program, *arguments],
            cwd=workspace,
            env=variables,
            stdin=subprocess.DEVNULL,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )

    return run_program


def build_policy(chat, call, code_word):
    """Returns a policy that repeats `call` until a tool result puts `code_word` in the prompt."""

    def generate_reply(prompt):
        has_read = code_word in chat.tokenizer.decode(prompt)
        reply = f"It is {code_word}." if has_read else f"<tool_call>\n{call}\n</tool_call>"
        reasoning = f"{REASONING}\n</think>\n" if chat.has_open_think_tag(prompt) else ""
        return [*chat.tokenizer.encode(reasoning + reply), chat.stop_tokens[0]]

    return ScriptedPolicy(chat, generate_reply)


@pytest.mark.parametrize("has_reasoning", [False, True], ids=["json", "xml-with-reasoning"])
def test_client_runs_a_scripted_tool_call(granite, client, run_client, code_word, has_reasoning):
    key = PATH_ARGUMENTS[client]
    if has_reasoning:
        chat = ModelHandle.open(granite, "granite", trains_thinking=True).chat
        call = f"<function=read>\n<parameter={key}>\n{FILE_NAME}\n</parameter>\n</function>"
    else:
        chat = ModelHandle.open(granite).chat
        call = json.dumps({"name": "read", "arguments": {key: FILE_NAME}})
    policy = build_policy(chat, call, code_word)
    with serve_policy(policy) as url:
        assert code_word in run_client(url)
    first_prompt, second_prompt = map(chat.tokenizer.decode, policy.prompts)
    assert second_prompt.startswith(first_prompt.removesuffix("\n"))
    if has_reasoning and client in CLIENTS_THAT_RESEND_REASONING:
        assert REASONING in second_prompt


@pytest.mark.manual
def test_client_reads_a_file_with_a_published_model(granite, run_client, code_word, tmp_path):
    with start_server([PLUTON, "serve", granite], tmp_path / "server.log") as (port, _):
        assert code_word in run_client(f"http://127.0.0.1:{port}/v1")
