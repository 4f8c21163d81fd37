"""95% confidence intervals for a score, and for the change between two."""

import math
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

_Z = statistics.NormalDist().inv_cdf(0.975)
_MAX_UNSCALED_EXPONENT = 400  # of 2: the squares of smaller values cannot overflow


class Interval(NamedTuple):
    mean: float
    low: float | None  # None for a single value, which has no variance estimate
    high: float | None

    def map_monotonic(self, increasing_function: Callable[[float], float]) -> "Interval":
        low, high = (
            None if bound is None else increasing_function(bound) for bound in (self.low, self.high)
        )
        return Interval(increasing_function(self.mean), low, high)

    def __str__(self) -> str:
        bounds = "" if self.low is None else f" [{self.low:.3f}, {self.high:.3f}]"
        return f"{self.mean:.3f}{bounds}"


def get_overflow_scale(values: Sequence[float]) -> float:
    """Returns a power of 2 to divide `values` by, so that sums and squares stay finite."""
    exponent = math.frexp(max(map(abs, values), default=0.0))[1]
    return math.ldexp(1.0, max(0, exponent - _MAX_UNSCALED_EXPONENT))


def clamp_finite(value: float) -> float:
    return math.copysign(sys.float_info.max, value) if math.isinf(value) else value


def compute_mean(values: Sequence[float]) -> float:
    """Like `statistics.fmean`, but the sum may exceed the largest float."""
    try:
        return statistics.fmean(values)
    except OverflowError:
        return float(statistics.mean(values))


def compute_score_interval(values: Sequence[float]) -> Interval:
    """Uses Wilson's for binary scores, which is accurate near 0 and 1, else Student's t."""
    if not set(values) <= {0, 1}:
        return compute_mean_interval(values)
    return compute_wilson_interval(statistics.fmean(values), len(values))


def compute_wilson_interval(fraction: float, count: int) -> Interval:
    center = (fraction * count + _Z**2 / 2) / (count + _Z**2)
    half_width = _Z * math.sqrt(fraction * (1 - fraction) * count + _Z**2 / 4) / (count + _Z**2)
    return Interval(
        fraction,
        center - half_width if fraction else 0.0,
        center + half_width if fraction < 1 else 1.0,
    )


def compute_mean_interval(values: Sequence[float], weights: Sequence[float] = ()) -> Interval:
    """With `weights`, the mean is a ratio of two sums, with variance from the delta method."""
    from scipy.special import stdtrit

    if (scale := get_overflow_scale(values)) > 1:
        scaled = compute_mean_interval([value / scale for value in values], weights)
        return scaled.map_monotonic(lambda bound: clamp_finite(bound * scale))
    count, mean = len(values), statistics.fmean(values, weights or None)
    if count < 2:
        return Interval(mean, None, None)
    if weights:
        mean_weight = statistics.fmean(weights)
        values = [
            (value - mean) * w / mean_weight for value, w in zip(values, weights, strict=True)
        ]
    half_width = float(stdtrit(count - 1, 0.975)) * statistics.stdev(values) / math.sqrt(count)
    return Interval(mean, mean - half_width, mean + half_width)


def compute_change_interval(
    before: Sequence[float | None], after: Sequence[float | None], weights: Sequence[float] = ()
) -> Interval | None:
    """Returns the interval of the paired differences, over the tasks that have both scores."""
    pairs = enumerate(zip(before, after, strict=True))
    changes = {
        task: clamp_finite(new - old)
        for task, (old, new) in pairs
        if old is not None and new is not None
    }
    paired_weights = [weights[task] for task in changes] if weights else []
    return compute_mean_interval(list(changes.values()), paired_weights) if changes else None
