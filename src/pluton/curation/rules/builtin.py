"""Runs the built-in rules on a chat."""

from collections.abc import Collection

from pluton.core.messages import Conversation
from pluton.curation.rules import structure
from pluton.curation.rules import text as text_rules
from pluton.curation.rules.tool_calls import find_tool_call_errors
from pluton.curation.settings import CurationStep, RuleSettings
from pluton.data.language import find_disallowed_language


class BuiltinRules:
    def __init__(self, settings: RuleSettings, skip: Collection[CurationStep]) -> None:
        self._settings, self._skip = settings, frozenset(skip)
        self._languages = frozenset(() if "language" in skip else settings.languages or ())

    def check_size(self, chat: Conversation) -> dict[str, str]:
        """Runs before the other rules, so that they spend no time on a huge row."""
        size = structure.count_characters(chat)
        if size > self._settings.max_chars and "length" not in self._skip:
            return {"too_long": f"{size:,} characters"}
        return {}

    def check_turns(self, chat: Conversation) -> dict[str, str]:
        if "role_order" not in self._skip and (detail := structure.find_role_order_error(chat)):
            return {"role_order": detail}
        return {}

    def check_content(self, chat: Conversation) -> dict[str, str]:
        """Returns every reason to drop the chat, each with the detail of its first occurrence."""
        settings, skip = self._settings, self._skip
        reasons: dict[str, str] = {}
        trained_characters = 0
        has_reply = has_calls = False
        for number, message in enumerate(chat.messages, 1):
            if message.role == "tool":
                continue
            is_reply = message.role == "assistant"
            is_trained = is_reply and message.trained
            has_calls = has_calls or bool(message.tool_calls)
            if is_trained:
                has_reply, trained_characters = True, trained_characters + len(message.content)
                is_last = number == len(chat.messages)
                if "cut_off" not in skip and (
                    detail := text_rules.detect_truncation(message, is_last)
                ):
                    reasons.setdefault("cut_off", f"message {number}: {detail}")
            for text in (message.content, message.reasoning):
                if not text:
                    continue
                if "template_tokens" not in skip and (
                    detail := text_rules.find_template_token(text, is_reply)
                ):
                    reasons.setdefault("template_tokens", f"message {number}: {detail}")
                if (
                    is_trained
                    and "repetition" not in skip
                    and (detail := text_rules.find_reply_repetition(text, settings.max_repetition))
                ):
                    reasons.setdefault("repetition", f"message {number}: {detail}")
        if not has_reply:
            reasons["no_reply"] = "there is no assistant message to learn from"
        if "empty" not in skip and (detail := structure.find_empty_message(chat)):
            reasons["empty"] = detail
        elif (
            has_reply
            and not has_calls
            and 0 < trained_characters < settings.min_reply_chars
            and "length" not in skip
        ):
            reasons["too_short"] = f"its replies have {trained_characters} characters"
        if has_calls and "tool_calls" not in skip and (chat.tools or settings.require_tools):
            for reason, detail in find_tool_call_errors(chat):
                reasons.setdefault(reason, detail)
        if self._languages and (language := find_disallowed_language(chat, self._languages)):
            reasons["language"] = f"it is in `{language}`"
        return reasons
