"""Runs a user-defined rule: a function that keeps, drops or rewrites a chat."""

import copy
import json
import traceback
from typing import Any

from msgspec.structs import replace

from pluton.core.errors import UserError
from pluton.core.messages import Conversation
from pluton.core.user_function import ArgumentBinder, UserFunction
from pluton.curation.serialization import serialize_curated_message
from pluton.data.formats.turns import parse_message_list
from pluton.data.io.json_values import parse_json

_ARGUMENTS = ("messages", "tools", "row")


class UserRuleError(Exception):
    """An error in the user's code. It aborts the job, so that it is not mistaken for bad data."""


class UserRule:
    def __init__(self, user_function: UserFunction) -> None:
        self.reason, self._user_function = f"rule:{user_function.name}", user_function
        self._function = ArgumentBinder(user_function.load(), _ARGUMENTS)
        if self._function.missing_names or not self._function.bound_names:
            raise UserError(
                f"{user_function}: a rule takes any of `messages`, `tools` and `row`, by "
                "those names."
            )

    def apply(self, chat: Conversation, row: dict[str, Any]) -> Conversation | str:
        """Returns the chat, which may be rewritten, or the reason to drop it."""
        arguments = {
            "messages": [serialize_curated_message(m) for m in chat.messages],
            "tools": list(chat.tools),
            "row": row,
        }
        try:
            # Pass copies, so that only the return value has an effect.
            result = self._function(
                {k: copy.deepcopy(arguments[k]) for k in self._function.bound_names}
            )
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            user_frames = [
                frame for frame in frames if frame.filename == str(self._user_function.file)
            ] or frames
            raise UserRuleError(
                f"{self._user_function}, line {user_frames[-1].lineno}: "
                f"{type(error).__name__}: {error}"
            ) from None
        if result is None or result is True:
            return chat
        if result is False or (isinstance(result, str) and result):
            return result or "it returned False"
        try:
            if not isinstance(result, list):
                raise UserError("a rule returns True or None, False or a reason, or messages.")
            return replace(chat, messages=tuple(parse_message_list(parse_json(json.dumps(result)))))
        except (UserError, ValueError, TypeError) as error:
            raise UserRuleError(f"{self._user_function} returned {result!r:.60}: {error}") from None
