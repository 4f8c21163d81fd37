"""Records every row's outcome in the audit file, the review files and the summary counts."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from pluton.curation.outcomes import OutcomeBatch, RowOutcome
from pluton.curation.serialization import append_json_fields
from pluton.data.io.discovery import AUDIT_FILE
from pluton.data.io.rows import format_row_location
from pluton.judge.rubric import DEFECTS, MAX_RATING, MIN_RATING

FORMAT_VERSION = 1
REVIEW_DIRECTORY_NAME = "review"
HISTOGRAM_BIN_COUNT = 16

_MAX_EXAMPLES_PER_REASON = 3
_encode_lines = msgspec.json.Encoder().encode_lines


@dataclass(frozen=True)
class Summary:
    read: int
    kept: int
    dropped: dict[str, int]  # by each row's first reason, so these and `kept` sum to `read`
    fixed: dict[str, int]  # kept rows, by kind of fix
    unchecked_calls: int  # kept rows that call tools and define none
    sources: dict[str, dict[str, Any]]
    judges: list[str]
    shards: int
    format: int = FORMAT_VERSION
    languages: list[str] | None = None  # the language filter; None keeps all

    def __str__(self) -> str:
        counts = {"read": self.read, "kept": self.kept, "dropped": sum(self.dropped.values())}
        counts |= {f"  {reason}": count for reason, count in self.dropped.items()}
        width = max(map(len, counts))
        return "\n".join(f"{name:{width}}  {count:>9,}" for name, count in counts.items())


class DroppedExample(NamedTuple):
    location: str
    detail: str
    serialized_row: bytes


class AuditLog:
    def __init__(
        self, directory: Path, source_names: Sequence[str | None], exit_stack: ExitStack
    ) -> None:
        """Registers the files that it opens with `exit_stack`, which closes them."""
        self._directory, self._source_names, self._exit_stack = directory, source_names, exit_stack
        self._audit_file = exit_stack.enter_context((directory / AUDIT_FILE).open("wb"))
        self._review_files: dict[str, BinaryIO] = {}
        self._drop_counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._read_counts: Counter[str] = Counter()
        self._fix_counts: Counter[str] = Counter()
        self._unchecked_calls = 0
        self.examples: dict[str, list[DroppedExample]] = defaultdict(list)
        self.histograms: dict[str, list[int]] = defaultdict(lambda: [0] * HISTOGRAM_BIN_COUNT)

    def add_batch(self, batch: OutcomeBatch) -> None:
        name = self._source_names[batch.source] or batch.file
        self._read_counts[name] += len(batch.outcomes)
        entries = []
        for outcome in batch.outcomes:
            entry = {
                "source": batch.file,
                "row": outcome.row,
                "line": outcome.line,
                "verdict": "reject" if outcome.reasons else "accept",
                "reasons": list(outcome.reasons),
            }
            if outcome.fixes:
                entry["fixes"] = outcome.fixes
            if outcome.judgment:
                entry |= self._record_judgment(outcome)
            if outcome.reasons:
                entry["details"] = outcome.reasons
                self._record_drop(outcome, name, batch.file)
            else:
                self._unchecked_calls += outcome.has_unchecked_calls
                if outcome.fixes:
                    self._fix_counts.update(outcome.fixes)
            entries.append(entry)
        self._audit_file.write(_encode_lines(entries))

    def _record_drop(self, outcome: RowOutcome, name: str, file: str) -> None:
        self._drop_counts[name][next(iter(outcome.reasons))] += 1
        for reason, detail in outcome.reasons.items():
            if len(self.examples[reason]) < _MAX_EXAMPLES_PER_REASON:
                location = format_row_location(file, outcome.row, outcome.line)
                self.examples[reason].append(
                    DroppedExample(location, detail, outcome.serialized_row)
                )

    def _record_judgment(self, outcome: RowOutcome) -> dict[str, Any]:
        judgment = outcome.judgment
        assert judgment
        if judgment.verdict in ("borderline", "unscored"):
            if judgment.verdict not in self._review_files:
                (self._directory / REVIEW_DIRECTORY_NAME).mkdir(exist_ok=True)
                path = self._directory / REVIEW_DIRECTORY_NAME / f"{judgment.verdict}.jsonl"
                self._review_files[judgment.verdict] = self._exit_stack.enter_context(
                    path.open("wb")
                )
            line = append_json_fields(
                outcome.serialized_row, reason=outcome.reasons[judgment.verdict]
            )
            self._review_files[judgment.verdict].write(line + b"\n")
        entry: dict[str, Any] = {"verdict": judgment.verdict}
        if judgment.score is not None:
            entry |= {"score": judgment.score, "ratings": judgment.ratings}
            for name, value in ({"score": judgment.score} | judgment.ratings).items():
                fraction = (
                    value if name in DEFECTS else (value - MIN_RATING) / (MAX_RATING - MIN_RATING)
                )
                self.histograms[name][
                    min(int(fraction * HISTOGRAM_BIN_COUNT), HISTOGRAM_BIN_COUNT - 1)
                ] += 1
        return entry | ({"votes": judgment.votes} if judgment.votes else {})

    def build_summary(
        self, judges: list[str], shard_count: int, languages: list[str] | None
    ) -> Summary:
        sources = {
            name: _build_counts(read_count, self._drop_counts[name])
            for name, read_count in self._read_counts.items()
        }
        dropped: Counter[str] = Counter()
        for counts in self._drop_counts.values():
            dropped.update(counts)
        return Summary(
            **_build_counts(self._read_counts.total(), dropped),
            fixed=dict(self._fix_counts.most_common()),
            unchecked_calls=self._unchecked_calls,
            sources=sources,
            judges=judges,
            shards=shard_count,
            languages=languages,
        )


def _build_counts(read_count: int, dropped: Counter[str]) -> dict[str, Any]:
    return {
        "read": read_count,
        "kept": read_count - dropped.total(),
        "dropped": dict(dropped.most_common()),
    }
