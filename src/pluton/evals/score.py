"""Scores with confidence intervals, computed from per-task values, and paired score changes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from pluton.core.confidence_intervals import (
    Interval,
    compute_change_interval,
    compute_mean_interval,
    compute_score_interval,
)

SampleCallback = Callable[[dict[str, Any]], None]  # called with each sample, in task order

_MAX_EXPONENT = 700  # math.exp overflows slightly above this


@dataclass(frozen=True)
class Score:
    score: float
    low: float | None
    high: float | None
    count: int  # tasks that were scored
    unscored: int
    cut_off: int  # replies truncated at `max_new_tokens`
    rewards: list[float | None]  # in the order of the tasks
    groups: dict[str, float] = field(default_factory=dict)  # the score of each task group
    lower_is_better: bool = False
    group_intervals: dict[str, dict[str, Any]] = field(default_factory=dict)  # low, high, count
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict)  # score, low, high
    weights: list[float] = field(default_factory=list)  # per task; empty if all are equal
    is_exponential: bool = False  # `rewards` are losses, and the score is exp(mean loss)
    failed: int = 0  # replies that made the grader fail, which count as wrong

    def summary(self) -> dict[str, Any]:
        """Returns the fields as a dict, without per-task values and unused fields."""
        values = asdict(self)
        for key in ("rewards", "weights", "is_exponential"):
            del values[key]
        return {key: value for key, value in values.items() if value != {} and value is not False}

    def details(self) -> list[str]:
        """Returns one line for each group and each additional metric."""
        lines = []
        for name, value in self.groups.items():
            bounds = self.group_intervals.get(name, {})
            count = f" ({bounds['count']})" if bounds else ""
            lines.append(f"{name}  {Interval(value, bounds.get('low'), bounds.get('high'))}{count}")
        return lines + [
            f"{name}  {Interval(*metric.values())}" for name, metric in self.metrics.items()
        ]

    def __str__(self) -> str:
        counts = {"scored": self.count, "unscored": self.unscored, "truncated": self.cut_off}
        counts["failed"] = self.failed
        counts_text = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        return f"{Interval(self.score, self.low, self.high)} ({counts_text})"


def compute_score(
    values: Sequence[float | None],
    groups: Sequence[str | None] = (),
    weights: Sequence[float] = (),
    *,
    is_fraction: bool = False,
    is_exponential: bool = False,
) -> Score:
    """Requires at least one value that is not None. `is_fraction` clamps intervals to [0, 1]."""

    def compute_interval(tasks: list[int]) -> Interval:
        task_values = [values[task] or 0.0 for task in tasks]
        if weights or is_exponential:
            result = compute_mean_interval(
                task_values, [weights[task] for task in tasks] if weights else ()
            )
        else:
            result = compute_score_interval(task_values)
        if is_exponential:
            return result.map_monotonic(_clamped_exp)
        return (
            result.map_monotonic(lambda bound: min(max(bound, 0.0), 1.0)) if is_fraction else result
        )

    scored = [task for task, value in enumerate(values) if value is not None]
    members: dict[str, list[int]] = {}
    for task in scored if groups else ():
        if group := groups[task]:
            members.setdefault(group, []).append(task)
    by_group = {name: compute_interval(tasks) for name, tasks in members.items()}
    return Score(
        *compute_interval(scored),
        count=len(scored),
        unscored=len(values) - len(scored),
        cut_off=0,
        rewards=list(values),
        groups={name: group_interval.mean for name, group_interval in by_group.items()},
        group_intervals={
            name: {
                "low": group_interval.low,
                "high": group_interval.high,
                "count": len(members[name]),
            }
            for name, group_interval in by_group.items()
        },
        weights=list(weights),
        is_exponential=is_exponential,
    )


def format_score_metric(score: Score) -> dict[str, Any]:
    return {"score": score.score, "low": score.low, "high": score.high}


def compute_score_change(before: Score, after: Score) -> Interval | None:
    """Returns the change, paired by task, in the units of the score."""
    if not before.rewards:  # a corpus-level metric, such as BLEU
        return Interval(after.score - before.score, None, None)
    change = compute_change_interval(before.rewards, after.rewards, after.weights)
    if change and after.is_exponential:
        return change.map_monotonic(lambda loss: before.score * (_clamped_exp(loss) - 1))
    return change


def estimate_pass_at_k(attempts: int, passed: int, k: int) -> float:
    """Returns the unbiased pass@k estimate from Chen et al. 2021."""
    return 1 - math.comb(attempts - passed, k) / math.comb(attempts, k)


def _clamped_exp(loss: float) -> float:
    return math.exp(min(loss, _MAX_EXPONENT))
