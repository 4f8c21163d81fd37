"""Saves an evaluation's samples as JSON Lines."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pluton.core.files import atomic_write
from pluton.evals.score import SampleCallback


@contextmanager
def open_sample_writer(path: Path, max_tasks: int | None) -> Iterator[SampleCallback]:
    """Yields a callback that saves samples of the first `max_tasks` tasks. The write is atomic."""
    with atomic_write(path) as file:

        def save_sample(sample: dict[str, Any]) -> None:
            if max_tasks is None or sample["task"] < max_tasks:
                line = json.dumps(sample, ensure_ascii=False, default=str) + "\n"
                file.write(line.encode(errors="backslashreplace"))

        yield save_sample
