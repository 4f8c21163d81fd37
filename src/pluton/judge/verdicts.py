"""Converts ratings to a score and a verdict, and combines the verdicts of several judges."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from pluton.judge.rubric import DEFECTS, SCALES, Ratings
from pluton.judge.settings import DEFAULT_WEIGHTS, JudgeSettings

Verdict = Literal["accept", "borderline", "reject", "unscored"]

_DEFAULT_REJECT_BELOW = 3.0
SCORE_DIGITS = 4  # scores are compared after rounding, as displayed


@dataclass(frozen=True)
class Judgment:
    verdict: Verdict
    reasons: dict[str, str]  # reason -> detail; empty if accepted
    score: float | None = None
    ratings: Ratings = field(default_factory=dict)
    votes: tuple[Verdict, ...] = ()  # only with several judges


def get_reject_threshold(settings: JudgeSettings) -> float:
    return settings.reject_below or min(_DEFAULT_REJECT_BELOW, settings.accept_at)


def compute_judgment(ratings: Ratings, settings: JudgeSettings) -> Judgment:
    weights = DEFAULT_WEIGHTS | settings.weights
    score = round(
        statistics.fmean([ratings[name] for name in weights], list(weights.values())), SCORE_DIGITS
    )
    ratings = {name: round(rating, SCORE_DIGITS) for name, rating in ratings.items()}
    reasons = {
        name: f"probability {ratings[name]}"
        for name in sorted(DEFECTS, key=lambda name: -ratings[name])
        if ratings[name] > settings.fault_above
    }
    if score < get_reject_threshold(settings):
        reasons["low_score"] = f"score {score}"
    if reasons:
        return Judgment("reject", reasons, score, ratings)
    if score < settings.accept_at:
        return Judgment("borderline", {"borderline": f"score {score}"}, score, ratings)
    return Judgment("accept", {}, score, ratings)


def create_unscored_judgment(cause: str) -> Judgment:
    return Judgment("unscored", {"unscored": cause})


def compute_majority_vote(judgments: Sequence[Judgment]) -> Judgment:
    """A verdict needs a strict majority of all judges, including those that failed."""
    if len(judgments) == 1:
        return judgments[0]
    votes = tuple(judgment.verdict for judgment in judgments)
    verdict, count = Counter(votes).most_common(1)[0]
    if count * 2 <= len(votes):
        verdict = "unscored" if "unscored" in votes else "borderline"
    reasons = {r: d for j in judgments if j.verdict == verdict for r, d in j.reasons.items()}
    if verdict == "unscored":
        return Judgment(verdict, reasons, votes=votes)
    if verdict == "borderline" and count * 2 <= len(votes):
        reasons = {"borderline": "the judges disagree"}
    scored = [judgment for judgment in judgments if judgment.score is not None]
    score = round(statistics.fmean(j.score or 0 for j in scored), SCORE_DIGITS)
    ratings = {
        n: round(statistics.fmean(j.ratings[n] for j in scored), SCORE_DIGITS) for n in SCALES
    }
    return Judgment(verdict, reasons, score, ratings, votes)
