"""Aggregates a stage's metrics in constant memory, reading the file incrementally."""

import copy
import json
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from pluton.stages.validation_record import read_last_stale_step

Floats = NDArray[np.float64]
MetricsRow = dict[str, Any]

BUCKET_COUNT = 128
_CHUNK_BYTES = 2**19  # small, because parsing holds the GIL
_decode_lines = msgspec.json.Decoder(dict[str, float | None]).decode_lines


class MetricSeries:
    """Keeps the min, mean and max of each bucket of steps, so that spikes survive downsampling."""

    def __init__(self) -> None:
        self._sums = np.zeros((3, BUCKET_COUNT))  # of ones, steps and values
        self._low, self._high = np.full(BUCKET_COUNT, np.inf), np.full(BUCKET_COUNT, -np.inf)
        self.last_value = 0.0

    def add(self, buckets: NDArray[np.int64], steps: Floats, values: Floats) -> None:
        for sums, weights in zip(self._sums, (None, steps, values), strict=True):
            sums += np.bincount(buckets, weights, BUCKET_COUNT)
        np.minimum.at(self._low, buckets, values)
        np.maximum.at(self._high, buckets, values)
        self.last_value = float(values[-1])

    def halve_resolution(self) -> None:
        padding = (0, BUCKET_COUNT // 2)
        self._sums = np.pad(self._sums.reshape(3, -1, 2).sum(2), ((0, 0), padding))
        self._low = np.pad(self._low.reshape(-1, 2).min(1), padding, constant_values=np.inf)
        self._high = np.pad(self._high.reshape(-1, 2).max(1), padding, constant_values=-np.inf)

    @property
    def total(self) -> float:
        return float(self._sums[2].sum())

    @property
    def count(self) -> int:
        return int(self._sums[0].sum())

    def get_points(self) -> tuple[Floats, Floats, Floats, Floats]:
        """Returns the mean step and the min, mean and max value of each non-empty bucket."""
        is_nonempty = self._sums[0] > 0
        counts, steps, values = self._sums[:, is_nonempty]
        return steps / counts, self._low[is_nonempty], values / counts, self._high[is_nonempty]


@dataclass
class MetricHistory:
    series: dict[str, MetricSeries] = field(default_factory=dict)
    steps: int = 0
    steps_per_bucket: int = 1
    broken_line_count: int = 0
    last_stale_step: int = 0  # `validation_reward` up to it is not comparable with later values

    def get_total(self, key: str) -> float:
        return self.series[key].total if key in self.series else 0.0

    def add_lines(self, lines: list[bytes]) -> None:
        rows = [row for row in _parse_metric_lines(lines) if 1 <= (row.get("step") or 0) < 2**53]
        self.broken_line_count += len(lines) - len(rows)
        if not rows:
            return
        steps = np.array([row["step"] for row in rows], float)
        self.steps = max(self.steps, int(steps.max()))
        while self.steps > self.steps_per_bucket * BUCKET_COUNT:
            self.steps_per_bucket *= 2
            for series in self.series.values():
                series.halve_resolution()
        buckets = (steps.astype(np.int64) - 1) // self.steps_per_bucket
        for key in dict.fromkeys(chain.from_iterable(rows)):
            values = np.array([row.get(key) for row in rows], float)
            finite = np.isfinite(values)
            if key == "validation_reward":
                finite &= steps > self.last_stale_step
            updates = [(key, finite, values)]
            if key == "loss":
                updates.append(("lost", ~finite, np.ones_like(values)))
            for name, mask, numbers in updates:
                if mask.any():
                    series = self.series.setdefault(name, MetricSeries())
                    series.add(buckets[mask], steps[mask], numbers[mask])


def _parse_metric_lines(lines: list[bytes]) -> list[MetricsRow]:
    with suppress(msgspec.MsgspecError, ValueError):
        return _decode_lines(b"".join(lines))
    rows = []
    for line in lines:  # slow path, which tolerates NaN, strings and corrupt lines
        with suppress(ValueError, AttributeError):
            values = json.loads(line, parse_int=float).items()
            rows.append({key: v if isinstance(v, float) else None for key, v in values})
    return rows


class MetricsFollower:
    """Tails a metrics file. A run may rewrite the last line, and a resume truncates the file."""

    def __init__(self) -> None:
        self._restart()

    def _restart(self, last_stale_step: int = 0) -> None:
        self._committed_history = MetricHistory(last_stale_step=last_stale_step)
        self._offset, self._last_committed_line = 0, b""

    def _is_continued_by(self, file: BinaryIO) -> bool:
        """Detects a rewritten file: a line includes its step's time, so a repeated step differs."""
        file.seek(self._offset - len(self._last_committed_line))
        return file.read(len(self._last_committed_line)) == self._last_committed_line

    def read(self, path: Path) -> MetricHistory:
        last_stale_step = read_last_stale_step(path.parent)
        with path.open("rb") as file:
            if (
                last_stale_step != self._committed_history.last_stale_step
                or not self._is_continued_by(file)
            ):
                self._restart(last_stale_step)
            file.seek(self._offset)
            pending_lines: list[bytes] = []
            is_complete = True
            while is_complete and (lines := file.readlines(_CHUNK_BYTES)):
                is_complete = lines[-1].endswith(b"\n")
                lines = pending_lines + (lines if is_complete else lines[:-1])
                committed_lines, pending_lines = lines[:-1], lines[-1:]
                if committed_lines:
                    self._committed_history.add_lines(committed_lines)
                    self._offset += sum(map(len, committed_lines))
                    self._last_committed_line = committed_lines[-1]
        history = copy.deepcopy(self._committed_history)
        history.add_lines(pending_lines)
        return history
