"""`env: lm_eval`: runs lm-evaluation-harness tasks, which build the prompts and grade."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
from lm_eval.tasks import TaskManager

from pluton.chat.renderer import ChatRenderer
from pluton.core.errors import UserError, error_context, format_error, format_suggestion
from pluton.core.files import compute_file_digest, compute_fingerprint
from pluton.evals.likelihoods import LikelihoodModel
from pluton.evals.lm_eval.model import EngineModel, build_sampling_params
from pluton.evals.lm_eval.scores import LmEvalMetric, convert_results
from pluton.evals.score import SampleCallback, Score
from pluton.evals.settings import LmEvalSettings

_PYTHON_SEED, _NUMPY_AND_FEWSHOT_SEED = (
    0,
    1234,
)  # lm-eval's defaults, so that the prompts match its own
_TASK_FILE_SUFFIXES = (
    "yaml",
    "yml",
    ".py",
)  # shared keys are often in a file like `_default_template_yaml`


class LmEvalTasks:
    max_prompt_length = 0  # prompts that are too long are left-truncated

    def __init__(self, settings: LmEvalSettings, chat: ChatRenderer) -> None:
        """Downloads and validates the tasks, without loading weights."""
        self.settings, self._chat = settings, chat
        chat.template.check_thinking(settings.thinking)
        manager = _build_task_manager(settings)
        with _seed_global_rngs(), _convert_load_errors(settings):
            self._loaded = manager.load(list(dict.fromkeys(settings.tasks)))
            tasks = self._loaded["tasks"]
            for name, task in tasks.items():
                with error_context(f"the task `{name}`"):
                    self._prepare_task(task)
            self._metric = LmEvalMetric.select(settings.metric, tasks)
            self.fingerprint_inputs: list[Any] = [
                lm_eval.__version__,
                *map(self._hash_task, tasks.values()),
            ]
        files = sorted(Path(settings.include).rglob("*")) if settings.include else []
        self.fingerprint_inputs += [
            compute_file_digest(f)
            for f in files
            if f.name.endswith(_TASK_FILE_SUFFIXES) and f.is_file()
        ]

    def _prepare_task(self, task: Any) -> None:
        if getattr(task, "UNSAFE_CODE", False):
            raise UserError("it would run the model's code outside a sandbox. Use `env: code`.")
        if getattr(task, "MULTIMODAL", False):
            raise UserError("it requires a multimodal model.")
        shots, task_shots = self.settings.shots, task.get_config("num_fewshot")
        if shots and task_shots == 0:
            raise UserError(f"it sets `num_fewshot: 0`, which conflicts with `shots: {shots}`.")
        task.set_config("num_fewshot", (task_shots or 0) if shots is None else shots)
        if task.get_config("output_type") == "generate_until":
            if limit := self.settings.max_new_tokens:
                task.set_config("generation_kwargs", {"max_gen_toks": limit}, update=True)
            build_sampling_params(task.get_config("generation_kwargs") or {}, self._chat)
        task.set_fewshot_seed(_NUMPY_AND_FEWSHOT_SEED)
        task.build_all_requests(limit=1)

    def _hash_task(self, task: Any) -> list[str]:
        """Hashes the documents, few-shot examples and one prompt, whose files are in no setting."""
        examples = (task.get_config("num_fewshot") and task.fewshot_docs()) or ()
        documents = chain(islice(task.eval_docs, self.settings.limit), examples)
        return [compute_fingerprint(list(map(repr, documents))), repr(task.instances[0].args)]

    def run(
        self,
        policy: LikelihoodModel,
        seed: int,
        label: str | None = None,
        on_sample: SampleCallback | None = None,
    ) -> Score:
        settings = self.settings
        model = EngineModel(policy, self._chat, settings, seed, label or settings.label)
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(_NUMPY_AND_FEWSHOT_SEED)  # every model gets the same examples
        with _seed_global_rngs():
            results = lm_eval.evaluate(
                model,
                self._loaded,
                limit=settings.limit,
                bootstrap_iters=0,
                system_instruction=settings.system,
                apply_chat_template=not settings.plain,
                fewshot_as_multiturn=not settings.plain,
            )
        score = convert_results(results, self._metric, self._is_macro_average(), on_sample)
        return replace(score, cut_off=model.truncated_count)

    def _is_macro_average(self) -> bool:
        """Returns whether the task group averages over its tasks instead of its documents."""
        name, *others = self.settings.tasks
        group = None if others else self._loaded["groups"].get(name)
        rules = (group and group.aggregate_metric_list) or []
        return any(rule.metric == self._metric.name and not rule.weight_by_size for rule in rules)


def _build_task_manager(settings: LmEvalSettings) -> Any:
    if settings.include and not Path(settings.include).is_dir():
        raise UserError(f"`include`: {settings.include} is not a directory.")
    if settings.include:  # avoids indexing the library's thousands of task files
        custom_manager = TaskManager(include_path=settings.include, include_defaults=False)
        if set(settings.tasks) <= set(custom_manager.all_tasks) and _is_self_contained(
            custom_manager
        ):
            return custom_manager
    manager = TaskManager(include_path=settings.include)
    for name in settings.tasks:
        if name not in manager.all_tasks:
            hint = format_suggestion(name, manager.all_tasks)
            hint = hint if len(hint) < 200 else "`lm_eval ls tasks` lists them."
            raise UserError(
                f"lm-eval has no task `{name}`. {hint} For custom tasks, set `include` to their "
                "directory."
            )
    return manager


def _is_self_contained(manager: Any) -> bool:
    members = (manager.task_index[name].cfg.get("task") or [] for name in manager.all_groups)
    return all(member in manager.all_tasks for group_members in members for member in group_members)


@contextmanager
def _convert_load_errors(settings: LmEvalSettings) -> Iterator[None]:
    """Converts any exception from loading a task's YAML, code or dataset to a UserError."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        names = ", ".join(settings.tasks)
        raise UserError(f"lm-eval cannot load {names}: {format_error(error)}") from None


@contextmanager
def _seed_global_rngs() -> Iterator[None]:
    """Seeds the global RNGs, which some tasks use to shuffle options, and then restores them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(_PYTHON_SEED)
    np.random.seed(_NUMPY_AND_FEWSHOT_SEED)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
