"""Converts lm-evaluation-harness results to a Score and to saved samples."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from pluton.core.errors import GradingError, UserError, format_suggestion
from pluton.evals.lm_eval.model import ESCAPE_PLACEHOLDER
from pluton.evals.score import SampleCallback, Score, compute_score

_EXPONENTIAL_AGGREGATIONS = ("perplexity", "weighted_perplexity")
_PER_DOCUMENT_AGGREGATIONS = ("mean", "nanmean", "bits_per_byte", *_EXPONENTIAL_AGGREGATIONS)


@dataclass(frozen=True)
class LmEvalMetric:
    name: str
    filter: str
    aggregation: str  # the name of lm-eval's function
    lower_is_better: bool

    @staticmethod
    def select(requested: str | None, tasks: dict[str, Any]) -> "LmEvalMetric":
        """Returns the metric named by `requested`, or the first. Every task must provide it."""
        first_task = next(iter(tasks.values()))
        name, _, filter_name = (
            (requested or _list_metric_keys(first_task)[0]).replace(" ", "").partition(",")
        )
        key = next((k for k in _list_metric_keys(first_task) if k.startswith(f"{name},")), name)
        key = f"{name},{filter_name}" if filter_name else key
        for task_name, task in tasks.items():
            if key not in (available := _list_metric_keys(task)):
                raise UserError(
                    f"the task `{task_name}` has no `metric` `{key}`. "
                    f"{format_suggestion(key, available)} "
                    "Tasks with different metrics need separate `evals` entries."
                )
        function = first_task.aggregation()[name]
        # A task's custom function may share its name with a library function.
        is_builtin = getattr(function, "__module__", "") == "lm_eval.api.metrics"
        lower_is_better = first_task.higher_is_better().get(name) is False
        return LmEvalMetric(
            name, key.partition(",")[2], function.__name__ if is_builtin else "", lower_is_better
        )

    @property
    def key(self) -> str:
        return f"{self.name},{self.filter}"

    def get_value_and_weight(self, item: Any) -> tuple[float | None, float]:
        """Returns a document's value and weight. For perplexity metrics, the value is a loss."""
        if self.aggregation in ("weighted_perplexity", "bits_per_byte"):
            logprob, size = item
            unit = math.log(2) if self.aggregation == "bits_per_byte" else 1
            return (-logprob / size / unit if size else None), size
        if self.aggregation not in _PER_DOCUMENT_AGGREGATIONS or item is None or math.isnan(item):
            return None, 1
        return float(-item if self.aggregation == "perplexity" else item), 1


def _list_metric_keys(task: Any) -> list[str]:
    filters = [task_filter.name for task_filter in task._filters]
    return [f"{metric},{name}" for metric in task.aggregation() for name in filters]


def convert_results(
    results: dict[str, Any],
    metric: LmEvalMetric,
    is_macro_average: bool,
    on_sample: SampleCallback | None,
) -> Score:
    documents = [
        (task, sample)
        for task, samples in results["samples"].items()
        for sample in samples
        if sample["filter"] == metric.filter
    ]
    tasks = [task for task, _ in documents]
    weighted_values = [
        metric.get_value_and_weight(sample.get(metric.name)) for _, sample in documents
    ]
    values, weights = (
        [value for value, _ in weighted_values],
        [weight for _, weight in weighted_values],
    )
    for index, (task, sample) in enumerate(documents) if on_sample else ():
        assert on_sample
        on_sample({"task": index, "group": task, "reward": values[index]} | _format_sample(sample))

    document_counts = Counter(tasks)
    if is_macro_average:
        weights = [
            weight / document_counts[task] for weight, task in zip(weights, tasks, strict=True)
        ]
    if any(value is not None for value in values):
        score = compute_score(
            values,
            tasks if len(document_counts) > 1 else (),
            weights if len(set(weights)) > 1 else (),
            is_exponential=metric.aggregation in _EXPONENTIAL_AGGREGATIONS,
        )
    else:  # a corpus-level metric
        by_task = {task: results["results"][task].get(metric.key) for task in document_counts}
        if not all(map(_is_finite_number, by_task.values())):
            raise GradingError(f"lm-eval returned no finite value for `{metric.key}`.")
        mean = statistics.fmean(
            by_task.values(), None if is_macro_average else [*document_counts.values()]
        )
        groups = {task: float(value) for task, value in by_task.items() if len(document_counts) > 1}
        score = Score(mean, None, None, len(documents), 0, 0, [], groups)
    metrics = {
        f"{task} {key.removesuffix(',none')}": {"score": float(value), "low": None, "high": None}
        for task, task_results in results["results"].items()
        for key, value in task_results.items()
        if "," in key and _is_finite_number(value)
    }
    return replace(score, lower_is_better=metric.lower_is_better, metrics=metrics)


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _format_sample(sample: dict[str, Any]) -> dict[str, Any]:
    """Formats the first request as a chat. A generation task has only that request."""
    prompt, reply = sample["arguments"][0][0], sample["resps"][0][0]
    turns = [{"role": "user", "content": prompt.replace(ESCAPE_PLACEHOLDER, "")}]
    turns += [{"role": "assistant", "content": reply}] if isinstance(reply, str) else []
    saved_fields = {key: sample[key] for key in ("doc", "target", "filtered_resps")}
    return saved_fields | {"messages": turns}
