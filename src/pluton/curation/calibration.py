"""Measures a judge against labels, and suggests thresholds for it."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from pluton.core.confidence_intervals import Interval, compute_wilson_interval
from pluton.core.console import track_progress
from pluton.core.errors import RunError
from pluton.curation.labeled_rows import LabeledRow
from pluton.judge.ensemble import JudgeEnsemble
from pluton.judge.rubric import DEFECTS, SCALES
from pluton.judge.verdicts import SCORE_DIGITS, Judgment

_BOOTSTRAP_RESAMPLE_COUNT = 2000
_FALSE_REJECTION_RATE = 0.05  # of good rows, for each suggested rejection threshold
_MIN_ROWS_PER_CLASS = 10  # for a meaningful bootstrap
_CHANCE_LEVEL_WARNING = (
    "Warning: on these rows, this judge is no better than chance. Filtering with it would drop "
    "rows at random. Use a stronger judge, or measure it on more rows."
)


@dataclass(frozen=True)
class Calibration:
    rows: int
    unscored: int  # rows, which the metrics exclude
    agreement: Interval  # pairs: chosen scores higher; single chats: verdict matches the label
    auc: Interval
    good_accepted: float
    bad_accepted: float
    auc_by_question: dict[str, float]
    suggested: dict[str, float]
    better_than_chance: bool

    @property
    def warning(self) -> str | None:
        return None if self.better_than_chance else _CHANCE_LEVEL_WARNING

    def as_json(self) -> dict[str, Any]:
        json_object = asdict(self)
        for name, interval in (("agreement", self.agreement), ("auc", self.auc)):
            json_object |= {name: interval.mean, f"{name}_interval": interval[1:]}
        return json_object

    def __str__(self) -> str:
        suggested = " ".join(f"--{k.replace('_', '-')} {v}" for k, v in self.suggested.items())
        lines = {
            "rows": f"{self.rows} ({self.unscored} unscored)",
            "agreement": self.agreement,
            "AUC": self.auc,
            **{f"  {name}": f"{value:.3f}" for name, value in self.auc_by_question.items()},
            "accepted now": f"{self.good_accepted:.0%} of good, {self.bad_accepted:.0%} of bad",
            "suggested": suggested,
        }
        text = "\n".join(f"{name:24}{value}" for name, value in lines.items())
        return f"{text}\n{self.warning}" if self.warning else text


def calibrate_judges(rows: Sequence[LabeledRow], ensemble: JudgeEnsemble) -> Calibration:
    chats = [chat for row in rows for chat, _ in row]
    with track_progress("judging", len(chats)) as on_progress:
        judgments = iter(ensemble.judge_chats(chats, on_progress))
    if failure := ensemble.describe_failure():
        raise RunError(failure)
    return compute_calibration([[(next(judgments), is_good) for _, is_good in row] for row in rows])


def compute_calibration(rows: Sequence[Sequence[tuple[Judgment, bool]]]) -> Calibration:
    scored = [row for row in rows if all(judgment.score is not None for judgment, _ in row)]
    judgments = [judgment for row in scored for judgment, _ in row]
    good_mask = np.array([is_good for row in scored for _, is_good in row], bool)
    if good_mask.all() or not good_mask.any():
        raise RunError(
            f"Only {len(scored)} of {len(rows)} rows were scored, and calibration needs both good "
            "and bad chats among them."
        )
    scores = np.array([judgment.score for judgment in judgments])
    accepted = np.array([judgment.verdict == "accept" for judgment in judgments])
    ratings = {name: np.array([j.ratings[name] for j in judgments]) for name in SCALES}
    row_indices = np.repeat(np.arange(len(scored)), [len(row) for row in scored])
    auc_interval = _bootstrap_auc_interval(scores, good_mask, row_indices)
    agreements = [_compute_agreement(row) for row in scored]
    agreement = compute_wilson_interval(sum(agreements) / len(scored), len(scored))
    # Scores may rank the replies to one prompt well but not be comparable across prompts.
    is_informative = (auc_interval.low or 0) > 0.5
    defect_probabilities = np.max([ratings[name] for name in DEFECTS], axis=0)
    return Calibration(
        rows=len(rows),
        unscored=len(rows) - len(scored),
        agreement=agreement,
        auc=auc_interval,
        good_accepted=float(accepted[good_mask].mean()),
        bad_accepted=float(accepted[~good_mask].mean()),
        auc_by_question={
            n: compute_auc(-r if n in DEFECTS else r, good_mask) for n, r in ratings.items()
        },
        suggested=_suggest_thresholds(scores, defect_probabilities, good_mask),
        better_than_chance=is_informative,
    )


def _compute_agreement(row: Sequence[tuple[Judgment, bool]]) -> float:
    if len(row) == 1:
        return float((row[0][0].verdict == "accept") == row[0][1])
    better, worse = (judgment.score or 0 for judgment, _ in row)
    return 0.5 if better == worse else float(better > worse)


def compute_auc(
    scores: np.ndarray, good_mask: np.ndarray, weights: np.ndarray | None = None
) -> float:
    """Returns the probability that a good chat outscores a bad one. A tie counts as half."""
    weights = np.ones(len(scores)) if weights is None else weights
    _, levels = np.unique(scores, return_inverse=True)
    good_mass, bad_mass = (np.bincount(levels, weights * mask) for mask in (good_mask, ~good_mask))
    pairs = good_mass.sum() * bad_mass.sum()
    return float(good_mass @ (bad_mass.cumsum() - bad_mass / 2) / pairs) if pairs else math.nan


def _bootstrap_auc_interval(
    scores: np.ndarray, good_mask: np.ndarray, row_indices: np.ndarray
) -> Interval:
    """Bootstraps over rows, because the two chats of a pair are not independent."""
    if min(good_mask.sum(), (~good_mask).sum()) < _MIN_ROWS_PER_CLASS:
        return Interval(compute_auc(scores, good_mask), None, None)
    rng, count = np.random.default_rng(0), row_indices[-1] + 1
    resamples = (
        np.bincount(rng.integers(count, size=count), minlength=count)
        for _ in range(_BOOTSTRAP_RESAMPLE_COUNT)
    )
    low, high = np.nanquantile(
        [compute_auc(scores, good_mask, d[row_indices]) for d in resamples], [0.025, 0.975]
    )
    return Interval(compute_auc(scores, good_mask), float(low), float(high))


def _suggest_thresholds(
    scores: np.ndarray, defect_probabilities: np.ndarray, good_mask: np.ndarray
) -> dict[str, float]:
    """`accept_at` maximizes Youden's J. Rejection thresholds bound the false rejection rate."""
    levels, level_indices = np.unique(scores, return_inverse=True)
    good_mass, bad_mass = (
        np.bincount(level_indices, mask) / mask.sum() for mask in (good_mask, ~good_mask)
    )
    youden_j = (bad_mass - good_mass).cumsum() - (bad_mass - good_mass)
    best = int(youden_j.argmax())
    accept_at = (levels[best] + levels[max(best - 1, 0)]) / 2
    reject_below = np.quantile(scores[good_mask], _FALSE_REJECTION_RATE, method="lower")
    fault_above = np.quantile(
        defect_probabilities[good_mask], 1 - _FALSE_REJECTION_RATE, method="higher"
    )
    suggested = {
        "accept_at": accept_at,
        "reject_below": min(reject_below, accept_at),
        "fault_above": max(fault_above, 0.5),
    }
    return {name: round(float(value), SCORE_DIGITS) for name, value in suggested.items()}
