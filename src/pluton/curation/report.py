"""Renders the curation report, and provides the helpers that the run report also uses."""

import json
from typing import Any

import jinja2

from pluton.curation.audit_log import AuditLog, DroppedExample, Summary
from pluton.judge.rubric import DEFECTS, MAX_RATING, MIN_RATING
from pluton.judge.settings import JudgeSettings
from pluton.judge.verdicts import get_reject_threshold

_JUDGE_REASONS = {*DEFECTS, "low_score", "borderline", "unscored"}
_STEP_BY_REASON = {"broken": "Readable", "duplicate": "Unique", "near_duplicate": "Unique"}
_MAX_DISPLAYED_TURNS, _EXCERPT_CHARACTERS = 6, 400


def create_jinja_environment() -> jinja2.Environment:
    """Templates are named by their package-relative paths, and autoescaping is on."""
    jinja = jinja2.Environment(
        loader=jinja2.PackageLoader("pluton", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters["number"] = "{:,}".format
    return jinja


def render_curation_report(summary: Summary, audit_log: AuditLog, settings: JudgeSettings) -> str:
    page = create_jinja_environment().get_template("curation/report.jinja")
    return page.render(
        summary=summary,
        row_counts=count_rows_by_step(summary),
        histograms={
            name: (counts, (0, 1) if name in DEFECTS else (MIN_RATING, MAX_RATING))
            for name, counts in audit_log.histograms.items()
        },
        thresholds=(settings.accept_at, get_reject_threshold(settings), settings.fault_above),
        examples={
            reason: [
                (example, _format_example_turns(reason, example))
                for example in audit_log.examples[reason]
            ]
            for reason in summary.dropped | audit_log.examples
        },
    )


def count_rows_by_step(summary: Summary) -> dict[str, int]:
    """Returns the number of rows that remain after each pipeline step."""
    drop_counts = dict.fromkeys(["Read", "Readable", "Passed the rules", "Unique"], 0)
    drop_counts |= {"Accepted by the judge": 0} if summary.judges else {}
    for reason, count in summary.dropped.items():
        step = "Accepted by the judge" if reason in _JUDGE_REASONS else "Passed the rules"
        drop_counts[_STEP_BY_REASON.get(reason, step)] += count
    remaining_count = summary.read
    return {
        step: (remaining_count := remaining_count - count) for step, count in drop_counts.items()
    }


def _format_example_turns(reason: str, example: DroppedExample) -> list[tuple[str, str]]:
    if reason == "broken":
        return [("row", example.serialized_row.decode())] if example.serialized_row else []
    return format_display_turns(json.loads(example.serialized_row)["messages"], example.detail)


def format_display_turns(messages: list[dict[str, Any]], detail: str = "") -> list[tuple[str, str]]:
    """Of a long chat, returns only the first and last messages and those that `detail` names."""
    turns = [
        (f"{n}. {m['role']}", truncate_middle(_format_message_text(m)))
        for n, m in enumerate(messages, 1)
    ]
    if len(turns) <= _MAX_DISPLAYED_TURNS:
        return turns
    referenced_turns = [turn for n, turn in enumerate(turns[2:-3], 3) if f"message {n}:" in detail]
    return turns[:2] + referenced_turns + turns[-3:]


def _format_message_text(message: dict[str, Any]) -> str:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    parts = [message.get("reasoning_content"), message["content"]]
    return "\n\n".join(filter(None, parts + [f"{c['name']}({c['arguments']})" for c in calls]))


def truncate_middle(text: str) -> str:
    omitted_count = len(text) - 2 * _EXCERPT_CHARACTERS
    if omitted_count < _EXCERPT_CHARACTERS:
        return text
    return (
        f"{text[:_EXCERPT_CHARACTERS]}\n[{omitted_count:,} more characters]\n"
        f"{text[-_EXCERPT_CHARACTERS:]}"
    )
