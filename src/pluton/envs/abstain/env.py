"""The `abstain` environment: an abstention scores between a correct and a wrong answer."""

import re
from typing import Any, Literal, Self

from pydantic import model_validator

from pluton.core.messages import Conversation, Message
from pluton.core.settings import Number, make_key_error
from pluton.envs.base import Environment, EnvSettings, Grade
from pluton.envs.grading.answer_markers import normalize_answer
from pluton.envs.grading.extraction import (
    describe_missing_answer,
    extend_prompt,
    get_final_text,
    get_first_field,
    get_question_text,
)
from pluton.envs.grading.lazy_regex import compile_lazily
from pluton.envs.grading.short_answers import (
    FUNCTION_WORDS,
    are_answers_correct,
    describe_answers,
    extract_short_answers,
    parse_accepted_answers,
    parse_passages,
    split_normalized_words,
)

_FORMAT_REQUEST = (
    "End your reply with `Answer: ` and one short answer, or with `Answer: I don't know` if you "
    "cannot tell. That is better than a wrong answer."
)
_ABSTENTION = compile_lazily(
    r"\bI (?:really |honestly )?(?:do not|don['\u2019]?t) know|\bI have no information"
    r"|\bI (?:do not|don['\u2019]?t) have (?:any|enough|sufficient|that|the|this) information"
    r"|\bI(?: a|['’])m (?:not sure|not certain|unsure)|\bI have no idea|\bIDK\b|\bunanswerable"  # noqa: RUF001
    r"|\b(?:cannot|can['’]t|unable to) (?:be )?(?:answer|determine|tell|say)(?:e?d)?\b"  # noqa: RUF001
    r"|\bnot enough information|^\W{0,3}unknown\W{0,3}$",
    re.IGNORECASE,
)
# Matches "I don't know" as the entire answer, in Granite's other languages.
_TRANSLATED_ABSTENTION = compile_lazily(
    r"\W*+(?:(?:lo siento|désolée?|desculpe|mi dispiace|sorry|leider|bohužel|抱歉|对不起|すみません"
    r"|죄송합니다|죄송하지만|آسف|عذرا)\W*+)?"
    r"(?:(?:ich wei(?:ß|ss)(?: es)?|(?:das )?wei(?:ß|ss) ich)(?: leider)? nicht|keine ahnung"
    r"|no (?:lo )?s[ée]|je (?:ne )?(?:le )?sais pas|(?:eu )?não sei|non (?:lo )?so"
    r"|(?:ik weet(?: het)?|(?:dat )?weet ik) niet|(?:to )?nevím|(?:أنا )?لا (?:أعرف|أعلم|أدري)"
    r"|我?不(?:知道|清楚|确定)|无法(?:确定|回答)|(?:わ|分)か(?:りません|らない)|知りません"
    r"|(?:잘 )?(?:모르겠(?:습니다|어요)|모릅니다|몰라요))\W*+",
    re.IGNORECASE,
)
_RESTATED_QUESTION = compile_lazily(r" (?:who|what|when|where|which|how|if|whether)\b([^.,;:\n]*)")
_ABSTENTION_STOP_WORDS = FUNCTION_WORDS | frozenset(
    """i m am sorry unfortunately afraid but answer question this that s based given provided
    available information passage passages context text does doesn do don t not say says mention
    contain enough have so and about with who what when where which how
    sure certain certainty""".split()  # noqa: SIM905
)


class AbstainSettings(EnvSettings):
    env: Literal["abstain"] = "abstain"
    right_reward: Number = 1.0
    abstain_reward: Number = 0.5
    wrong_reward: Number = 0.0

    task_keys = ("answer", "answerable", "context")

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if not self.wrong_reward < self.abstain_reward < self.right_reward:
            raise make_key_error(
                "abstain_reward",
                f"must be between `wrong_reward` ({self.wrong_reward:g}) and `right_reward` "
                f"({self.right_reward:g}), and is {self.abstain_reward:g}.",
            )
        return self

    def open(self) -> Environment:
        return AbstainEnvironment(self)


class AbstainEnvironment(Environment):
    def __init__(self, settings: AbstainSettings) -> None:
        super().__init__(settings)
        self._settings = settings

    def validate_task(self, task: dict[str, Any]) -> None:
        _get_accepted_answers(task)
        _format_context(task)

    def get_task_group(self, task: dict[str, Any]) -> str:
        return "answerable" if _get_accepted_answers(task) else "unanswerable"

    def build_prompt(self, task: dict[str, Any]) -> Conversation:
        conversation, context = super().build_prompt(task), _format_context(task)
        has_context = any(context in message.content for message in conversation.messages)
        context_text = "" if has_context else f"Context:\n{context}"
        return extend_prompt(conversation, self.settings, context_text, _FORMAT_REQUEST)

    def get_example_reply(self, task: dict[str, Any]) -> str:
        return "Answer: " + next(iter(_get_accepted_answers(task)), "I don't know")

    async def grade(self, task: dict[str, Any], reply: Message) -> Grade:
        settings, accepted, text = (
            self._settings,
            _get_accepted_answers(task),
            get_final_text(reply),
        )
        if not text or not (answers := extract_short_answers(text)):
            return Grade(settings.wrong_reward, describe_missing_answer(reply))
        question, reason = (
            split_normalized_words(get_question_text(task)),
            describe_answers(answers, accepted),
        )
        if are_answers_correct(answers, accepted, question):
            # Retracting an answer must never score higher than committing to it.
            if _has_abstention_clause(text, question) and not any(
                map(_ABSTENTION.search, accepted)
            ):
                return Grade(settings.abstain_reward, f"{reason}; the reply also abstains")
            return Grade(settings.right_reward, reason)
        if all(_is_pure_abstention(answer, question) for answer in answers):
            reward = settings.abstain_reward if accepted else settings.right_reward
            return Grade(reward, f"abstained: {reason}")
        return Grade(settings.wrong_reward, reason)


def _is_pure_abstention(answer: str, question_words: list[str]) -> bool:
    if _TRANSLATED_ABSTENTION.fullmatch(normalize_answer(answer)):
        return True
    remainder, count = _ABSTENTION.subn(" ", answer)
    # "I don't know who wrote it" may restate the question, but must not contain a guess.
    restatement = _RESTATED_QUESTION.search(remainder)
    if restatement and set(split_normalized_words(restatement[1])) <= _ABSTENTION_STOP_WORDS | {
        "the",
        *question_words,
    }:
        remainder = remainder[: restatement.start()] + remainder[restatement.end() :]
    return bool(count) and set(split_normalized_words(remainder)) <= _ABSTENTION_STOP_WORDS | {
        "the"
    }


def _has_abstention_clause(text: str, question_words: list[str]) -> bool:
    """Returns whether a clause abstains from the question itself, not from another topic."""
    allowed_words = _ABSTENTION_STOP_WORDS | {
        "the",
        "if",
        "whether",
        "my",
        "right",
        "correct",
        "true",
        *question_words,
    }
    clauses = (_ABSTENTION.subn(" ", clause) for clause in re.split(r"[.,;:!?\n]| but ", text))
    if any(
        count and set(split_normalized_words(remainder)) <= allowed_words
        for remainder, count in clauses
    ):
        return True
    return any(map(_TRANSLATED_ABSTENTION.fullmatch, re.split(r"[.,\n]", normalize_answer(text))))


def _get_accepted_answers(task: dict[str, Any]) -> list[str]:
    """Returns the accepted answers, or an empty list for an unanswerable question."""
    unanswerable_flags = (("answerable", False), ("unanswerable", True), ("is_impossible", True))
    for key, flag_value in unanswerable_flags:
        if str(task.get(key)).strip().lower() in (
            str(flag_value).lower(),
            str(int(flag_value)),
            f"{flag_value:.1f}",
        ):
            return []
    return parse_accepted_answers(task, ", or `answerable: false`")


def _format_context(task: dict[str, Any]) -> str:
    passages = parse_passages(get_first_field(task, "context"))
    return "\n\n".join(f"{title}\n{text}" if title else text for title, text in passages)
