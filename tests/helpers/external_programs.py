"""Support for tests that run third-party agents and servers against a scripted policy."""

import os
import shutil
from pathlib import Path

import pytest

from pluton.core.messages import Conversation, Message, ToolCall

EXAMPLES_DIRECTORY = Path(__file__).resolve().parents[2] / "examples"


def require_program(variable):
    """Returns the program that `variable` names. Skips the test if it is unset, also in CI."""
    if not (name := os.environ.get(variable)):
        pytest.skip(f"{variable} is not set")
    if not (path := shutil.which(name)):
        pytest.fail(f"{variable}={name} is not an executable")
    return Path(path).absolute()  # a virtual environment's Python must stay a symbolic link


def build_tool_call(name, **arguments):
    return Message("assistant", tool_calls=(ToolCall(name, arguments),))


def get_trained_tokens(sample):
    return [token for token, trained in zip(sample.tokens, sample.mask, strict=True) if trained]


def encode_reply(chat, reply):
    """Returns the tokens that a policy must sample to produce the assistant message `reply`."""
    [sample] = chat.build_samples(Conversation((Message("user", "?"), reply)))
    return get_trained_tokens(sample)
