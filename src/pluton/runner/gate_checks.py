"""Compares a model's eval score with its baseline's, against a gate's limit."""

import math
from dataclasses import dataclass

from pluton.core.confidence_intervals import Interval
from pluton.runner.records import CheckRecord
from pluton.runner.scores import StageScore
from pluton.stages.gate_settings import GateLimit

_FLOAT_TOLERANCE = 1e-9  # so that 4 of 200 tasks do not exceed a `max_drop` of 0.02
# A regression can make replies unscorable, and the remaining tasks would then hide it.
_MAX_UNSCORED_FRACTION = 0.1


def compute_score_drop(stage_score: StageScore) -> Interval | None:
    """Returns the score's change, signed so that a positive value is a regression."""
    if not stage_score.change or stage_score.score.lower_is_better:
        return stage_score.change
    mean, low, high = stage_score.change
    return Interval(-mean, None if high is None else -high, None if low is None else -low)


def is_significant_regression(stage_score: StageScore) -> bool:
    drop = compute_score_drop(stage_score)
    return bool(drop and drop.low is not None and drop.low > _FLOAT_TOLERANCE)


@dataclass(frozen=True)
class GateCheck:
    eval: str
    limit: GateLimit
    before: StageScore | None
    after: StageScore | None

    @property
    def comparison_error(self) -> str | None:
        """The reason why the two scores cannot be compared, or None."""
        if not (self.before and self.after):
            return f"the model {'after' if self.before else 'before'} the stage has no score"
        if not self.after.change or math.isnan(self.after.change.mean):
            return "no task has a score both before and after the stage"
        pairs = list(zip(self.before.score.rewards, self.after.score.rewards, strict=True))
        unscored_count = sum(None in pair for pair in pairs)
        if unscored_count > _MAX_UNSCORED_FRACTION * len(pairs):
            return f"{unscored_count} of {len(pairs)} tasks are unscored before or after the stage"
        return None

    @property
    def passed(self) -> bool:
        drop = self.after and compute_score_drop(self.after)
        return bool(
            not self.comparison_error
            and drop
            and drop.mean <= self.limit.max_drop + _FLOAT_TOLERANCE
        )

    def build_record(self) -> CheckRecord:
        change = (self.after and self.after.change) or (None, None, None)
        mean, low, high = [
            value if value is None or math.isfinite(value) else None for value in change
        ]
        return CheckRecord(
            eval=self.eval,
            max_drop=self.limit.max_drop,
            change=mean,
            low=low,
            high=high,
            passed=self.passed,
        )

    def __str__(self) -> str:
        if self.comparison_error:
            return f"`{self.eval}` could not be compared, as {self.comparison_error}."
        drop = self.after and compute_score_drop(self.after)
        assert self.before and self.after and drop
        caveat, side = "", "within" if self.passed else "above"
        if (
            self.passed
            and drop.high is not None
            and drop.high > self.limit.max_drop + _FLOAT_TOLERANCE
        ):
            caveat = " With so few tasks, a larger regression is not ruled out."
        elif not self.passed and not is_significant_regression(self.after):
            caveat = " With so few tasks, it may be noise."
        return (
            f"`{self.eval}` went from {self.before.score.score:.3f} to "
            f"{self.after.score.score:.3f}, a change of {self.after.change}, which is "
            f"{side} the `max_drop` of {self.limit.max_drop:g}.{caveat}"
        )
