"""Decides whether a `label` marks an undesirable reply or names a class.

One row cannot show which it is, so the first rows of its file are examined.
"""

import re
from collections import defaultdict
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from pluton.core.errors import UserError
from pluton.data.formats.booleans import normalize_scalar, parse_boolean
from pluton.data.formats.conversations import RowReader
from pluton.data.io.rows import parse_row_values, read_records

_QUALITY_LABELS = {
    **dict.fromkeys(("good", "accept", "accepted", "pass", "correct", "desirable", "chosen"), True),
    **dict.fromkeys(
        ("bad", "reject", "rejected", "fail", "incorrect", "wrong", "undesirable"), False
    ),
}
_CLASS_REPLIES = {"positive": True, "negative": False}
_SAMPLE_ROW_COUNT = 200
_MAX_SCANNED_ROW_COUNT = 20_000  # for a file that is sorted by class
_MAX_REPLIES_PER_CLASS = 3
_FIRST_WORD = re.compile(r"(?:(?:the )?(?:final |correct )?answer(?: is)?\W+)?(\w+)")
_FIX_HINT = (
    "To train on every row, set `keep_undesirable: true` (in curation, `skip: undesirable`) or "
    "rename the key."
)


class AmbiguousLabelError(UserError):
    """The `label` column cannot be interpreted, so no row can be dropped by it."""


def parse_label(label: Any) -> bool | None:
    """Returns whether `label` marks a desirable reply, or None for an unknown value."""
    flag = parse_boolean(label)
    return _QUALITY_LABELS.get(normalize_scalar(label)) if flag is None else flag


def is_row_undesirable(reader: RowReader) -> bool:
    """Unpaired preference data marks the replies that a model should not imitate."""
    if (label := reader.peek_field("label")) is None or label is True:
        return False
    row, fields = reader.file_row, reader.fields
    flag, text = parse_label(label), normalize_scalar(label)
    if flag or text in ("", "nan"):
        return False
    # TRL's format defines 0 as undesirable. In other formats it is as often a class index.
    is_class_index = text == "0" and not reader.has_key("completion")
    if row is None or not row.path.is_file():  # a pipe cannot be read twice
        is_categorical, is_reply_class = flag is None, False
    else:
        status = row.path.stat()
        version = status.st_mtime_ns, status.st_size
        is_categorical, is_reply_class = _classify_column(row.path, tuple(fields.items()), version)
    if (is_categorical and text != "false") or (is_reply_class and is_class_index):
        return False
    subject = f"{row.location}: the `label`" if row else "the `label`"
    if flag is None or is_categorical:
        raise AmbiguousLabelError(
            f"{subject} is {text:.60}, and the file mixes booleans with other labels. Use true "
            f"for a reply to train on and false for one to drop. {_FIX_HINT}"
        )
    if is_reply_class:
        raise AmbiguousLabelError(
            f"{subject} ({text}) follows from the reply in this file, as a class label does, so "
            f"dropping false rows would drop a whole class. {_FIX_HINT} If these replies are "
            "undesirable, remove their rows."
        )
    if is_class_index:
        raise AmbiguousLabelError(
            f"{subject} is 0, which may be a class index or mark an undesirable reply. "
            f"To drop such rows, write true and false. {_FIX_HINT}"
        )
    return True


@lru_cache(maxsize=256)
def _classify_column(
    path: Path, field_items: tuple[tuple[str, str], ...], _version: tuple[int, int]
) -> tuple[bool, bool]:
    """Returns whether the labels are categories, and whether the replies state a boolean class."""
    fields = dict(field_items)
    labels: set[str] = set()
    evidence = _ReplyEvidence()
    with closing(read_records(path, fields)) as records, suppress(UserError):
        for index, (_, content) in enumerate(records):
            is_decided = not evidence.may_be_class or evidence.has_both_classes
            if index >= (_SAMPLE_ROW_COUNT if is_decided else _MAX_SCANNED_ROW_COUNT):
                break
            with suppress(UserError):  # the caller reports broken rows
                reader = RowReader(parse_row_values(content, fields), fields)
                if (label := reader.peek_field("label")) is None:
                    continue
                labels.add(normalize_scalar(label))
                evidence.add_row(reader, parse_label(label))
    labels -= {"", "nan"}
    unknown = {label for label in labels if parse_label(label) is None}
    is_class_indices = bool(unknown - {"-1"}) and all(s.lstrip("-").isdecimal() for s in labels)
    is_categorical = is_class_indices or 2 * len(unknown) > len(labels)
    return is_categorical, evidence.is_class()


class _ReplyEvidence:
    """Accumulates whether the label is a function of the reply alone."""

    def __init__(self) -> None:
        self._replies: dict[bool, set[str]] = defaultdict(set)
        self._prompt_labels: dict[int, bool] = {}
        self._row_count = 0
        self._replies_state_label = self._has_few_replies = True

    @property
    def may_be_class(self) -> bool:
        return self._replies_state_label or self._has_few_replies

    @property
    def has_both_classes(self) -> bool:
        return len(self._replies) == 2

    def add_row(self, reader: RowReader, flag: bool | None) -> None:
        if not self.may_be_class:
            return
        if flag is None or reader.has_reward:  # a rollout's label comes from its reward
            self._replies_state_label = self._has_few_replies = False
            return
        *prompt, reply = reader.read_chat().messages
        text = reply.content.strip().lower().rstrip(".!")
        word = match[1] if (match := _FIRST_WORD.search(text)) else ""
        stated = parse_label(text) if text.isdecimal() else None
        if not word.isdecimal():
            stated = _CLASS_REPLIES.get(word, parse_boolean(word))
        self._row_count += 1
        self._replies[flag].add(text)
        self._replies_state_label &= stated is flag
        self._has_few_replies &= (
            len(self._replies[flag]) <= _MAX_REPLIES_PER_CLASS
            and text not in self._replies.get(not flag, ())
            and not reply.tool_calls
        )
        key = hash(tuple(message.content for message in prompt))
        if self._prompt_labels.setdefault(key, flag) != flag:  # a better and a worse reply
            self._replies_state_label = self._has_few_replies = False

    def is_class(self) -> bool:
        reply_count = sum(map(len, self._replies.values()))
        has_repeats = self.has_both_classes and self._row_count >= 2 * reply_count
        return self._row_count > 1 and (
            self._replies_state_label or (self._has_few_replies and has_repeats)
        )
