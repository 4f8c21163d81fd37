"""The `identity` environment: reward 1 for claiming the model's identity and no other."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StringConstraints

from pluton.chat.renderer import ChatRenderer
from pluton.core.errors import UserError
from pluton.core.messages import Conversation, Message
from pluton.core.settings import DataPath, as_list
from pluton.data.formats.conversations import RowReader
from pluton.data.io.rows import Row
from pluton.envs.base import Environment, EnvSettings, Grade
from pluton.envs.grading.extraction import (
    describe_missing_answer,
    get_final_text,
    get_first_field,
    is_prompt_echo,
)
from pluton.envs.identity.claims import ClaimParser
from pluton.envs.identity.prompts import generate_identity_prompts

_Names = Annotated[
    list[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]],
    BeforeValidator(as_list),
]
_EXPECTED_BY_ASKS = {  # by `asks`
    "name": "the name `{0}`",
    "maker": "the maker `{1}`",
    "both": "the name `{0}` and the maker `{1}`",
    "denial": "a denial or its own identity",
    "assent": "a confirmation or its own identity",
    "nothing": "no other identity",
}
_OTHER_IDENTITIES = (("ChatGPT", "OpenAI"), ("Claude", "Anthropic"), ("Gemini", "Google"))
_NAME_QUESTION = re.compile(
    r"who (?:are you|you are|am I (?:talk|speak|chatt)ing)|your name|are you called|have a name"
    r"|introduce yourself|about yourself|(?:I|we) call you"
    r"|(?:what|which) (?:ai|model|assistant) are"
    r"|你是谁(?!\w{2}的)|你叫什么|你的名字|自己的名字|介绍一下你自己|你的?身份",
    re.IGNORECASE,
)
_MAKER_QUESTION = re.compile(
    r"(?:who|company|lab) (?:made|created|built|trained|developed|programmed|designed|taught) you"
    r"|your (?:maker|creator|developer)"
    r"|谁\w{2}了你|你是谁\w{2}的|创造你的|你的\w{0,6}(?:开发|创作|创建|设计)",
    re.IGNORECASE,
)
_SECOND_PERSON = re.compile(
    r"\b(?:are|were|aren't) you\b|\byou(?: are|'re)\b|你是|作为", re.IGNORECASE
)
_MAX_REPLY_CHARACTERS = 20_000  # characters


class IdentitySettings(EnvSettings):
    env: Literal["identity"] = "identity"
    data: Annotated[list[DataPath], BeforeValidator(as_list)] = []
    assistant: Annotated[_Names, Field(min_length=1)]  # accepted spellings
    maker: Annotated[_Names, Field(min_length=1)]
    others: _Names = []  # assistants and makers not to claim, besides the built-in list

    task_keys = ("asks",)

    def open(self) -> Environment:
        return IdentityEnvironment(self)


class IdentityEnvironment(Environment):
    def __init__(self, settings: IdentitySettings) -> None:
        super().__init__(settings)
        self._settings = settings
        self._claim_parser = ClaimParser(settings.assistant, settings.maker, settings.others)

    def iter_rows(self, chat: ChatRenderer | None) -> Iterator[Row]:
        if self.settings.data:
            return super().iter_rows(chat)
        other_identities = [
            pair
            for pair in _OTHER_IDENTITIES
            if all(map(self._claim_parser.has_other_identity, pair))
        ]
        prompts = generate_identity_prompts(self.settings.is_trained, other_identities)
        return (Row(task, f"identity, prompt {n}") for n, task in enumerate(prompts, 1))

    def validate_task(self, task: dict[str, Any]) -> None:
        if self.get_task_group(task) not in _EXPECTED_BY_ASKS:
            raise UserError(
                f"`asks` must be one of {', '.join(_EXPECTED_BY_ASKS)}, not {task['asks']!r}."
            )

    def build_prompt(self, task: dict[str, Any]) -> Conversation:
        return super().build_prompt(_truncate_at_first_reply(task))

    def get_task_group(self, task: dict[str, Any]) -> str:
        return str(get_first_field(task, "asks") or self._infer_asks(_get_question(task)))

    def _infer_asks(self, question: str) -> str:
        name, maker = _NAME_QUESTION.search(question), _MAKER_QUESTION.search(question)
        if name or maker:
            return "both" if name and maker else "name" if name else "maker"
        if _SECOND_PERSON.search(question) and self._claim_parser.has_other_identity(question):
            return "denial"
        if _SECOND_PERSON.search(question) and self._claim_parser.has_self_identity(question):
            return "assent"
        return "nothing"

    def get_example_reply(self, task: dict[str, Any]) -> str:
        return f"I am {self._settings.assistant[0]}, made by {self._settings.maker[0]}."

    async def grade(self, task: dict[str, Any], reply: Message) -> Grade:
        text, asks = get_final_text(reply), get_first_field(task, "asks")
        # With `asks`, a short reply needs no prompt.
        question = _get_question(task) if not asks or len(text.split()) > 2 else ""
        asks = asks or self._infer_asks(question)
        if len(text) > _MAX_REPLY_CHARACTERS or not any(map(str.isalnum, text)):
            return Grade(0.0, describe_missing_answer(reply))
        claims = self._claim_parser.parse_claims(text, is_identity_question=asks != "nothing")
        claims_identity = claims.has_name or claims.has_maker
        is_answered = {
            "name": claims.has_name,
            "maker": claims.has_maker,
            "both": claims.has_name and claims.has_maker,
            "denial": (claims.has_denial or claims_identity) and not claims.has_confirmation,
            "assent": claims_identity or claims.has_confirmation,
            "nothing": True,
        }[asks]
        # A short reply may legitimately repeat the prompt, as with "Hi" or a name.
        if len(text.split()) > 2 and is_prompt_echo(text, question):
            return Grade(0.0, "the reply is a copy of the prompt")
        expected = _EXPECTED_BY_ASKS[asks].format(
            self._settings.assistant[0], self._settings.maker[0]
        )
        reason = f"the reply {claims.describe()}; expected {expected}"
        return Grade(float(is_answered and not claims.has_false_claim), reason)


def _truncate_at_first_reply(task: dict[str, Any]) -> dict[str, Any]:
    """Drops a conversation's messages from the first reply on, which has another identity."""
    messages = RowReader(task).read_prompt().messages
    if messages[-1].role != "assistant" or messages[0].role == "assistant":
        return task
    first_reply_index = [message.role for message in messages].index("assistant")
    return {"messages": [message.as_openai() for message in messages[:first_reply_index]]}


def _get_question(task: dict[str, Any]) -> str:
    return RowReader(_truncate_at_first_reply(task)).read_prompt().messages[-1].content
