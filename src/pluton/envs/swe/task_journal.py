"""Appends mined tasks to the output file as they are found, so that a stopped job resumes."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pluton.core.errors import UserError
from pluton.core.files import (
    add_path_to_errors,
    get_staging_path,
    lock_output,
    write_text_atomically,
)

_ROW_PREFIX = b'{"instance_id": '


class TaskJournal:
    """A hidden sibling file marks the output as unfinished, and lists the skipped commits."""

    def __init__(self, output_path: Path, options_key: str) -> None:
        self.instance_ids: set[str] = set()
        self.skip_reasons: dict[str, str] = {}  # by commit
        self._output_path, self.path = output_path, get_staging_path(output_path, "journal")
        lines = []
        if self.path.exists():
            lines = self.path.read_text(errors="replace").split("\n")[:-1]
        is_resumed = lines[:1] == [options_key]
        if output_path.exists():
            if not is_resumed:
                hint = " To resume it, repeat its options." if self.path.exists() else ""
                raise UserError(
                    f"`out`: {output_path} must be a .jsonl file that does not exist yet.{hint}"
                )
            self._read_tasks()
        lines = lines[1:] if is_resumed else []
        for line in lines:
            with suppress(ValueError, TypeError):  # the commit of a corrupt line is examined again
                self.skip_reasons |= json.loads(line)
        write_text_atomically(self.path, "".join(f"{line}\n" for line in (options_key, *lines)))

    def _read_tasks(self) -> None:
        content = self._output_path.read_bytes()
        *lines, tail = content.split(b"\n")
        is_torn = _ROW_PREFIX.startswith(tail[: len(_ROW_PREFIX)])
        for number, line in enumerate(lines if is_torn else [*lines, b""], 1):
            try:
                self.instance_ids.add(json.loads(line)["instance_id"])
            except ValueError, TypeError, KeyError:
                raise UserError(
                    f"{self._output_path}, line {number}, is not a task. "
                    "Delete that line to resume, or choose another --out."
                ) from None
        os.truncate(self._output_path, len(content) - len(tail))

    def add_task(self, row: dict[str, Any]) -> None:
        _append_line(self._output_path, row)
        self.instance_ids.add(row["instance_id"])

    def add_skip(self, commit_id: str, reason: str) -> None:
        _append_line(self.path, {commit_id: reason})


def _append_line(path: Path, value: dict[str, Any]) -> None:
    with add_path_to_errors(path), path.open("a") as file:
        print(json.dumps(value), file=file, flush=True)
        os.fsync(file.fileno())


@contextmanager
def open_task_journal(output_path: Path, options_key: str) -> Iterator[TaskJournal]:
    """The journal is deleted if the block completes."""
    with lock_output(output_path):
        journal = TaskJournal(output_path, options_key)
        yield journal
        journal.path.unlink()
