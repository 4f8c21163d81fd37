"""The `ruler` environment: long-context tasks, generated to fit a length in the model's tokens."""

import random
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from pluton.chat.renderer import ChatRenderer
from pluton.core.console import log_info
from pluton.core.errors import UserError, error_context, format_suggestion
from pluton.core.messages import Message
from pluton.core.seeds import derive_seed
from pluton.core.settings import Count, DataPath, Length, as_list, make_key_error
from pluton.data.io.rows import Row, format_row_keys, read_rows
from pluton.envs.base import Environment, EnvSettings, Grade
from pluton.envs.grading.extraction import quote_values
from pluton.envs.ruler.tasks import RULER_TASKS, RulerCorpus, RulerQuestion

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")
_MAX_SENTENCE_WORDS = 40  # words
_MIN_FILL_FRACTION = 0.995
_RESERVED_TOKENS = 8  # for a thinking mode's longer prompt
_DATA_REQUIREMENTS = {
    "essays": "rows with `text`",
    "qa_1": "rows with a `question`, its `answer` and one `context`, as in SQuAD",
    "qa_2": "rows with a `question`, its `answer` and a list as `context`, as in HotpotQA",
}


def _validate_task_name(name: str) -> str:
    if name not in RULER_TASKS:
        raise ValueError(f"should be a RULER task ({format_suggestion(name, RULER_TASKS)})")
    return name


class RulerSettings(EnvSettings):
    env: Literal["ruler"] = "ruler"
    data: Annotated[list[DataPath], BeforeValidator(as_list)] = []  # essays and questions
    length: Length = 4096  # tokens of prompt and reply
    lengths: Annotated[list[Length], BeforeValidator(as_list)] = []  # replaces `length`
    tasks: Annotated[
        list[Annotated[str, AfterValidator(_validate_task_name)]], BeforeValidator(as_list)
    ] = []
    samples: Count = 100  # of each task, at each length

    @model_validator(mode="before")
    @classmethod
    def _check_one_length(cls, raw_settings: Any) -> Any:
        if isinstance(raw_settings, dict) and isinstance(raw_settings.get("length"), list):
            raise make_key_error("length", "must be one number. For several, use `lengths`.")
        return raw_settings

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.lengths and self.length != type(self).model_fields["length"].default:
            raise make_key_error(
                "lengths", "cannot be combined with `length`. Set only one of them."
            )
        return self

    def open(self) -> Environment:
        return RulerEnvironment(self)


class RulerEnvironment(Environment):
    def __init__(self, settings: RulerSettings) -> None:
        super().__init__(settings)
        self._settings = settings
        self._chat: ChatRenderer | None = None

    def iter_rows(self, chat: ChatRenderer | None) -> Iterator[Row]:
        """Interleaves tasks and lengths, so that any `limit` selects equally from each."""
        settings, self._chat = self._settings, chat
        if chat is None and settings.is_evaluated:
            raise UserError(
                "`ruler` measures `length` in the model's tokens. For a URL, set `tokenizer` to "
                "the model's directory or Hub id."
            )
        if chat is None:  # `pluton score`, whose rows hold their tasks
            yield from super().iter_rows(chat)
            return
        lengths = settings.lengths or [settings.length]
        corpora = {length: _load_corpus(settings, length) for length in lengths}
        names = _select_available_tasks(settings, corpora[lengths[0]])
        haystack_sizes = dict.fromkeys(product(names, corpora), 16)
        for sample_index, (name, length) in product(range(settings.samples), list(haystack_sizes)):
            seed = derive_seed(name, sample_index, settings.is_trained)
            corpus = replace(corpora[length], sample_index=sample_index)
            location = f"{name} at {_format_length(length)}" if settings.lengths else name
            with error_context(f"the RULER task {location}"):
                row, haystack_sizes[name, length] = self._build_fitted_row(
                    name, seed, corpus, length, haystack_sizes[name, length], chat
                )
            row |= {"length": length} if settings.lengths else {}
            yield Row(row, f"{location}, sample {sample_index + 1}")

    def _build_fitted_row(
        self,
        name: str,
        seed: int,
        corpus: RulerCorpus,
        length: int,
        initial_size: int,
        chat: ChatRenderer,
    ) -> tuple[dict[str, Any], int]:
        """Returns the row with the most haystack units that fit in `length`, and their count."""
        task = RULER_TASKS[name]

        def build_row(haystack_size: int) -> dict[str, Any]:
            prompt, references = task.generate_prompt(random.Random(seed), corpus, haystack_size)
            return {"task": name, "prompt": prompt, "references": references}

        max_prompt_tokens = length - task.max_new_tokens - _RESERVED_TOKENS
        haystack_size = _find_max_haystack_size(
            lambda n: len(chat.encode_prompt(self.build_prompt(build_row(n)))),
            max_prompt_tokens,
            initial_size,
        )
        return build_row(haystack_size), haystack_size or 1

    def validate_task(self, task: dict[str, Any]) -> None:
        references = task.get("references")
        is_string_list = isinstance(references, list) and all(
            isinstance(r, str) for r in references
        )
        if str(task.get("task")) not in RULER_TASKS or not references or not is_string_list:
            raise UserError("a RULER row needs a `task`, and `references` as a list of strings.")

    def get_task_group(self, task: dict[str, Any]) -> str:
        return _format_length(task["length"]) if self._settings.lengths else task["task"]

    async def grade(self, task: dict[str, Any], reply: Message) -> Grade:
        text = reply.content.encode(errors="replace").decode()  # tokenizers reject surrogates
        if self._chat:  # truncate, or a reply could list every word of the prompt
            tokenizer = self._chat.tokenizer
            # A chat model may first repeat the start of the answer, with which the prompt ends.
            tokens, start = (
                tokenizer.encode(tokenizer.escape(t))
                for t in (text, task["prompt"].rpartition("\n")[2])
            )
            text = tokenizer.decode(tokens[: RULER_TASKS[task["task"]].max_new_tokens + len(start)])
        references, text = task["references"], text.lower()
        missing = [
            reference
            for reference in references
            if not re.search(rf"(?<![a-z0-9]){re.escape(reference.lower())}(?![a-z0-9])", text)
        ]
        found_count = len(references) - len(missing)
        reason = f"found {found_count} of {len(references)} references in {quote_values(text)}"
        reason += f"; missing {quote_values(*missing)}" if missing else ""
        is_question = task["task"].startswith("qa")  # its references are alternatives
        return Grade(
            float(found_count > 0) if is_question else found_count / len(references), reason
        )


def _format_length(length: int) -> str:
    return str(length) if length % 1024 else f"{length // 1024}K"


def _find_max_haystack_size(count_tokens: Callable[[int], int], max_tokens: int, guess: int) -> int:
    """Returns the largest size that fits. It interpolates, as each probe tokenizes a prompt."""
    low, low_tokens, high = 0, count_tokens(0), None
    if (base_tokens := low_tokens) > max_tokens:
        raise UserError(f"`length` must be at least {base_tokens - max_tokens} tokens greater.")
    while high != low + 1 and low_tokens < max_tokens * _MIN_FILL_FRACTION:
        if (tokens := count_tokens(guess)) <= max_tokens:
            low, low_tokens = guess, tokens
        else:
            high = guess
        target_tokens = max_tokens * (1 + _MIN_FILL_FRACTION) / 2
        guess = max(
            low + 1, int(guess * (target_tokens - base_tokens) / max(tokens - base_tokens, 1))
        )
        guess = guess if high is None or guess < high else (low + high + 1) // 2
    return low


def _select_available_tasks(settings: RulerSettings, corpus: RulerCorpus) -> list[str]:
    available_data = {"": True, "essays": corpus.sentences, **corpus.questions}
    names = list(dict.fromkeys(settings.tasks or RULER_TASKS))
    if unavailable := [
        name for name in names if not available_data[RULER_TASKS[name].required_data]
    ]:
        requirements = "; ".join(
            dict.fromkeys(
                _DATA_REQUIREMENTS[RULER_TASKS[name].required_data] for name in unavailable
            )
        )
        if settings.tasks:
            raise UserError(f"for {', '.join(unavailable)}, `data` needs {requirements}.")
        log_info(
            f"ruler: the score excludes {', '.join(unavailable)}, for which `data` needs "
            f"{requirements}."
        )
    return [name for name in names if name not in unavailable]


def _load_corpus(settings: RulerSettings, length: int) -> RulerCorpus:
    corpus, word_count = RulerCorpus(), 0
    for row in read_rows(settings.data, settings.fields):
        if "question" in row.values:
            with error_context(row.location):
                task, question, distractors = _parse_question(row.values)
            corpus.questions[task] += [question] if question.answers else []
            corpus.passages.setdefault(task, []).extend(question.passages + distractors)
        elif not isinstance(row.values.get("text"), str):
            raise UserError(
                f"{row.location} has no `text` and no `question`, only "
                f"{format_row_keys(row.values)}."
            )
        elif word_count < length:  # a word is at least a token
            for sentence in map(str.split, _SENTENCE_END.split(row.values["text"])):
                word_count += len(sentence)
                starts = range(0, len(sentence), _MAX_SENTENCE_WORDS)
                corpus.sentences += [
                    " ".join(sentence[i : i + _MAX_SENTENCE_WORDS]) for i in starts
                ]
    for task, passages in corpus.passages.items():
        corpus.passages[task] = list(dict.fromkeys(passages))
        random.Random(0).shuffle(corpus.questions[task])
        corpus.questions[task] = corpus.questions[task][settings.is_trained :: 2]
    return corpus


def _parse_question(row: dict[str, Any]) -> tuple[str, RulerQuestion, list[str]]:
    """Returns the task name, the question with its supporting passages, and the distractors."""
    answers = row.get("answer", row.get("answers"))
    answers = as_list(
        answers["text"] if isinstance(answers, dict) and "text" in answers else answers
    )
    context, facts = row.get("context"), row.get("supporting_facts") or []
    try:
        if answers == [None] or not context:
            raise TypeError
        texts = [str(answer["text"] if isinstance(answer, dict) else answer) for answer in answers]
        if isinstance(context, str):
            return "qa_1", RulerQuestion(row["question"], texts, [context]), []
        if isinstance(context, dict):  # columnar, as on the Hugging Face Hub
            context = list(zip(context["title"], context["sentences"], strict=True))
        titles = facts["title"] if isinstance(facts, dict) else [title for title, _ in facts]
        passages = [
            (p, True)
            if isinstance(p, str)
            else (f"{p[0]}\n{''.join(p[1])}", p[0] in titles or not titles)
            for p in context
        ]
    except LookupError, TypeError, ValueError:
        raise UserError(
            f"expected {_DATA_REQUIREMENTS['qa_1']}, or {_DATA_REQUIREMENTS['qa_2']}."
        ) from None
    supporting, distractors = (
        [text for text, is_supporting in passages if is_supporting == expected_flag]
        for expected_flag in (True, False)
    )
    return "qa_2", RulerQuestion(row["question"], texts, supporting), distractors
