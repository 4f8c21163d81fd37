"""The scores that a run prints when it ends."""

from collections.abc import Sequence

from pluton.runner.gate_checks import is_significant_regression
from pluton.runner.scores import StageScore

_REGRESSION_MARKER = "!"


def format_score_summary(scores: Sequence[StageScore]) -> list[str]:
    """With over two stages, returns a table of all, and details for the last model only."""
    # Order the stages by their last score, since evals that need a reward model are deferred.
    stages = list(dict.fromkeys(score.stage for score in reversed(scores)))[::-1]
    if len(stages) <= 2:
        return list(map(str, scores))
    last = [score for score in scores if score.stage == stages[-1]]
    names = list(dict.fromkeys(score.name for score in (*last, *scores)))
    cells = {(score.stage, score.name): _format_score(score) for score in scores}
    labels = _pad_cells(["", *stages], "<")
    columns = [
        _pad_cells([f"{name} ", *(cells.get((stage, name), "- ") for stage in stages)], ">")
        for name in names
    ]
    lines = [" ".join(row).rstrip() for row in zip(labels, *columns, strict=True)]
    if any(map(is_significant_regression, scores)):
        lines.append(
            f"{_REGRESSION_MARKER} marks a statistically significant regression in that stage."
        )
    return [*lines, "", *map(str, last)]


def _pad_cells(cells: list[str], alignment: str) -> list[str]:
    return [f"{cell:{alignment}{max(map(len, cells))}}" for cell in cells]


def _format_score(stage_score: StageScore) -> str:
    marker = _REGRESSION_MARKER if is_significant_regression(stage_score) else " "
    return f"{stage_score.score.score:.3f}{marker}"
