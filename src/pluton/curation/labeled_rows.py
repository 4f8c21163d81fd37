"""Reads human-labeled rows: single chats with a label, or preference pairs."""

import random
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from pluton.core.errors import UserError, error_context
from pluton.core.messages import Conversation
from pluton.core.settings import Count, DataFiles, Integer, RecipePath, as_list
from pluton.curation.normalization import drop_unanswered_turns, normalize_chat
from pluton.data.formats.conversations import parse_chat_row
from pluton.data.formats.labels import parse_label
from pluton.data.formats.pairs import (
    PairFields,
    normalize_label_text,
    parse_preference_pair,
    read_preference_rows,
)
from pluton.data.io.rows import format_row_keys
from pluton.judge.settings import JudgeSettings

# The (chat, is_good) entries of one row. In a pair, the chosen chat is first.
LabeledRow = list[tuple[Conversation, bool]]


class CalibrationSettings(JudgeSettings):
    data: DataFiles
    fields: PairFields = {}
    good: Annotated[list[str | int], BeforeValidator(as_list)] = []  # labels; all others are bad
    limit: Count | None = None  # rows, sampled at random
    seed: Integer = 0
    cache: RecipePath | None = None


def read_labeled_rows(settings: CalibrationSettings) -> list[LabeledRow]:
    rows, good_labels = [], [normalize_label_text(label) for label in settings.good]
    for row in read_preference_rows(settings.data, settings.fields):
        with error_context(row.location):
            rows.append(_parse_labeled_row(row.values, settings.fields, good_labels))
    if settings.limit and settings.limit < len(rows):
        sampled_indices = random.Random(settings.seed).sample(range(len(rows)), settings.limit)
        rows = [rows[index] for index in sorted(sampled_indices)]
    if len(classes := {is_good for row in rows for _, is_good in row}) < 2:
        raise UserError(
            f"Every row is labeled {'good' if True in classes else 'bad'}, and calibration needs "
            "both classes. Set `good` to the labels of the good rows."
        )
    return rows


def _parse_labeled_row(
    row: dict[str, Any], fields: Mapping[str, str], good_labels: list[str]
) -> LabeledRow:
    if pair := parse_preference_pair(row, fields):
        return [(_normalize_for_judge(pair[0]), True), (_normalize_for_judge(pair[1]), False)]
    if row.get("label") in (None, ""):
        raise UserError(
            f"the row has no `label`, nor `chosen` and `rejected`, only {format_row_keys(row)}. "
            "If they go by other names, map them with `fields`."
        )
    label = normalize_label_text(row["label"])
    is_good = label in good_labels if good_labels else parse_label(label)
    if is_good is None:
        raise UserError(
            f"the `label` is {label[:60]}, and not true or false. Name the good labels with `good`."
        )
    return [(_normalize_for_judge(parse_chat_row(row, fields)), is_good)]


def _normalize_for_judge(chat: Conversation) -> Conversation:
    """Normalizes `chat` as curation does, so that the judge gets the same input."""
    fixes: list[str] = []
    return drop_unanswered_turns(normalize_chat(chat, fixes), fixes)
