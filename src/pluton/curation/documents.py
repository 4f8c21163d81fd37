"""Applies chat curation's rules and deduplication to pre-training documents."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pluton.core.messages import Conversation, Message
from pluton.curation.document_filters import DocumentFilters
from pluton.curation.duplicates import mark_exact_duplicates, mark_near_duplicates
from pluton.curation.minhash import compute_minhash_signature
from pluton.curation.outcomes import OutcomeBatch, RowOutcome, SpillFile
from pluton.curation.overlap import EvalQuestion, OverlapIndex, read_questions
from pluton.curation.rules.text import detect_repetition
from pluton.curation.serialization import compute_chat_digest
from pluton.data.language import find_disallowed_language
from pluton.data.settings import DataSource
from pluton.distributed.job_executor import FileJobs, JobExecutor


def filter_documents(
    files: Sequence[FileJobs],
    filters: DocumentFilters,
    drop_counts: dict[str, int],
    temporary_root: Path,
    workers: JobExecutor,
) -> Iterator[str]:
    """Yields the kept documents, and counts the dropped ones by reason in `drop_counts`."""
    questions = read_questions(DataSource.from_entries(filters.decontaminate, {}))
    batches: Iterable[OutcomeBatch] = workers.map_files(DocumentChecker(filters, questions), files)
    if filters.duplicates or filters.near_duplicates:
        batches = mark_exact_duplicates(batches, ())
    with tempfile.TemporaryDirectory(dir=temporary_root) as directory:
        if filters.near_duplicates:
            spill_file = SpillFile(batches, Path(directory, "screened"))
            batches = mark_near_duplicates(spill_file, filters.near_duplicates, (), Path(directory))
        for outcome in (outcome for batch in batches for outcome in batch.outcomes):
            if reason := next(iter(outcome.reasons), None):
                drop_counts[reason] = drop_counts.get(reason, 0) + 1
            else:
                yield outcome.serialized_row.decode()


class DocumentChecker:
    """Runs the checks that depend on a single document."""

    def __init__(self, filters: DocumentFilters, questions: Sequence[EvalQuestion]) -> None:
        self._filters, self._questions = filters, questions
        self._languages = frozenset(filters.languages)
        self._index = OverlapIndex(questions, filters.max_overlap) if questions else None

    def __reduce__(self) -> tuple[Any, ...]:
        """Each worker rebuilds the overlap index, because string hashes differ by process."""
        return DocumentChecker, (self._filters, self._questions)

    def __call__(self, text: str) -> OutcomeBatch:
        filters, max_repetition = self._filters, self._filters.max_repetition
        chat = Conversation((Message("user", text),))
        violations = {
            "too_short": len(text) < filters.min_chars,
            "repetition": max_repetition is not None and detect_repetition(text, max_repetition),
            "language": self._languages and find_disallowed_language(chat, self._languages),
            "eval_overlap": self._index and self._index.find_overlap(chat),
        }
        reasons = {reason: "" for reason, violation in violations.items() if violation}
        outcome = RowOutcome(0, None, reasons, text.encode(), digest=compute_chat_digest(chat))
        if filters.near_duplicates and not reasons:
            outcome.signature = compute_minhash_signature(chat)
        return OutcomeBatch(0, "", [outcome])
