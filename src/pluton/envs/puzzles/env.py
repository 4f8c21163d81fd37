"""The `puzzles` environment: reward 1 for the correct answer to a reasoning-gym task, else 0."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice, zip_longest
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from pluton.chat.renderer import ChatRenderer
from pluton.core.errors import CallFailedError, UserError, format_suggestion
from pluton.core.messages import Conversation, Message
from pluton.core.seeds import derive_seed
from pluton.core.settings import Count, DataPath, as_list, make_key_error
from pluton.data.formats.tool_formats import decode_json_field
from pluton.data.io.rows import Row
from pluton.envs.base import Environment, EnvSettings, Grade
from pluton.envs.grading.answer_markers import normalize_answer
from pluton.envs.grading.extraction import (
    describe_missing_answer,
    extend_prompt,
    extract_stated_answers,
    get_final_text,
    get_first_field,
    quote_values,
    strip_code_fence,
)
from pluton.envs.hosting.workers import WorkerPool
from pluton.envs.puzzles import datasets
from pluton.envs.puzzles.worker import ReasoningGymWorker

_FORMAT_REQUEST = (
    "End your reply with the final answer, and nothing else, inside <answer></answer>."
)
_DEFAULT_SAMPLE_COUNTS = {False: 100, True: 500}  # for evaluation, and for RL
_BATCH_SIZE = 16
_MAX_EMPTY_BATCHES = 8  # consecutive batches with no new task, which exhaust a dataset
_MAX_ANSWER_CHARACTERS = 20_000  # characters
_CPU_SECONDS = 5


def _validate_dataset_name(name: str) -> str:
    if name in datasets.REJECTION_REASONS:
        raise ValueError(f"should be another dataset, as {datasets.REJECTION_REASONS[name]}")
    if name not in datasets.SUPPORTED_DATASETS:
        hint = format_suggestion(name, datasets.SUPPORTED_DATASETS)
        raise ValueError(f"should be a reasoning-gym dataset ({hint})")
    return name


class PuzzlesSettings(EnvSettings):
    env: Literal["puzzles"] = "puzzles"
    data: Annotated[list[DataPath], BeforeValidator(as_list)] = []
    tasks: Annotated[
        list[Annotated[str, AfterValidator(_validate_dataset_name)]], BeforeValidator(as_list)
    ] = []
    samples: Count | None = None  # of each dataset
    difficulty: dict[str, dict[str, Any]] = {}  # reasoning-gym's own options, by dataset

    task_keys = ("answer", "metadata")

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        for key in ("tasks", "samples"):
            if self.data and getattr(self, key):
                raise make_key_error(
                    key, "applies to generated tasks, and cannot be combined with `data`."
                )
        names = (
            datasets.SUPPORTED_DATASETS if self.data else self.tasks or datasets.DEFAULT_DATASETS
        )
        if unused := self.difficulty.keys() - set(names):
            raise make_key_error("difficulty", f"`{min(unused)}` is not among the `tasks`.")
        return self

    def open(self) -> Environment:
        return PuzzlesEnvironment(self)


class PuzzlesEnvironment(Environment):
    def __init__(self, settings: PuzzlesSettings) -> None:
        super().__init__(settings)
        self._settings = settings
        self._scoring_workers = WorkerPool(
            ReasoningGymWorker, seconds=settings.timeout, cpu_seconds=_CPU_SECONDS
        )

    def iter_rows(self, chat: ChatRenderer | None) -> Iterator[Row]:
        """Interleaves the datasets, so that any `limit` selects equally from each."""
        settings = self._settings
        if settings.data:
            yield from super().iter_rows(chat)
            return
        is_trained = settings.is_trained
        count = settings.samples or _DEFAULT_SAMPLE_COUNTS[is_trained]
        with closing(WorkerPool(ReasoningGymWorker, seconds=settings.timeout)) as gym:
            names = dict.fromkeys(settings.tasks or datasets.DEFAULT_DATASETS)
            iterators = [
                islice(self._generate_rows(gym, name, is_trained), count) for name in names
            ]
            for interleaved_rows in zip_longest(*iterators):
                yield from filter(None, interleaved_rows)

    def _generate_rows(self, gym: WorkerPool, name: str, is_trained: bool) -> Iterator[Row]:
        """Yields one split. A hash of the question assigns it, as two seeds can give duplicates."""
        options = self._settings.difficulty.get(name, {})
        seen_questions: set[str] = set()
        batch_number = last_productive_batch = 0
        while (batch_number := batch_number + 1) <= last_productive_batch + _MAX_EMPTY_BATCHES:
            seed = derive_seed(name, batch_number, is_trained) % 2**31
            for task in gym.submit("generate", name, options, seed, _BATCH_SIZE).result():
                question = task["question"]
                is_in_split = (
                    derive_seed(question) % 2 == is_trained and question not in seen_questions
                )
                if is_in_split and self._is_gradable(task):
                    seen_questions.add(question)
                    last_productive_batch = batch_number
                    yield Row(task, f"{name}, sample {len(seen_questions)}")
        if not seen_questions:
            raise UserError(f"{name} generates no gradable task. Check its `difficulty`.")

    def _is_gradable(self, task: dict[str, Any]) -> bool:
        name, reference, entry = _parse_task(task)
        if not reference or name not in datasets.SCORER_DATASETS:
            return bool(reference)
        if not datasets.can_use_scorer(name, reference):
            return False
        options = self._settings.difficulty.get(name, {})
        return bool(
            self._scoring_workers.submit(
                "is_answer_correct", name, options, entry, reference
            ).result()
        )

    def validate_task(self, task: dict[str, Any]) -> None:
        name, _, _ = _parse_task(task)
        try:
            _validate_dataset_name(name)
        except ValueError as error:
            raise UserError(f"`metadata.source_dataset` {error}, not {name!r}.") from None
        if not self._is_gradable(task):
            raise UserError(f"the task's `answer` is missing, or the scorer of {name} rejects it.")

    def get_task_group(self, task: dict[str, Any]) -> str:
        return _parse_task(task)[0]

    def build_prompt(self, task: dict[str, Any]) -> Conversation:
        return extend_prompt(super().build_prompt(task), self.settings, "", _FORMAT_REQUEST)

    def get_example_reply(self, task: dict[str, Any]) -> str:
        return f"<answer>{_parse_task(task)[1]}</answer>"

    async def grade(self, task: dict[str, Any], reply: Message) -> Grade:
        (name, reference, entry), text = _parse_task(task), get_final_text(reply)
        reference = normalize_answer(reference)
        answers = extract_stated_answers(text, end=None if "\n\n" in reference else "\n\n")
        expected = f"expected {quote_values(reference)}"
        if answers and len(answers) > 1:
            return Grade(0.0, f"extracted conflicting answers {quote_values(*answers)}; {expected}")
        answer = "" if answers is None else (answers or [normalize_answer(text)])[0]
        answer = strip_code_fence(answer).removeprefix("**").removesuffix("**")
        if "\n" not in answer and not reference.endswith("."):
            answer = answer.removesuffix(".").removesuffix("**")
        if not answer or len(answer) > max(_MAX_ANSWER_CHARACTERS, 2 * len(reference)):
            return Grade(0.0, f"{describe_missing_answer(reply)}; {expected}")
        reason = f"extracted {quote_values(answer)}; {expected}"
        if name in datasets.EXACT_MATCH_DATASETS or answer == reference:
            return Grade(float(datasets.is_same_answer(answer, reference)), reason)
        reason += f", or another answer that the scorer of {name} accepts"
        if not datasets.can_use_scorer(name, answer):
            return Grade(0.0, reason)
        options = self._settings.difficulty.get(name, {})
        try:
            is_correct = await self._scoring_workers.call(
                "is_answer_correct", name, options, entry, answer
            )
        except CallFailedError as error:
            return Grade(0.0, f"{reason}; the scorer failed: {error}")
        return Grade(float(is_correct), reason)

    def close(self) -> None:
        self._scoring_workers.close()


def _parse_task(task: dict[str, Any]) -> tuple[str, str, dict[str, Any]]:
    """Returns the dataset name, the reference answer, and the entry that a scorer reads."""
    metadata = decode_json_field(get_first_field(task, "metadata"), "metadata")
    if not isinstance(metadata, dict) or not isinstance(metadata.get("source_dataset"), str):
        raise UserError(
            "a puzzle needs `metadata` with a `source_dataset`, as in reasoning-gym's rows."
        )
    name = metadata["source_dataset"]
    reference = datasets.get_reference_answer(task, name, metadata)
    return name, reference, {"answer": reference, "metadata": metadata}
