"""Runs the steps that depend on a single row: parsing, normalization and rules."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pluton.core.errors import UserError
from pluton.core.messages import Conversation
from pluton.curation.minhash import compute_minhash_signature
from pluton.curation.normalization import drop_unanswered_turns, normalize_chat
from pluton.curation.outcomes import OutcomeBatch, RowOutcome
from pluton.curation.overlap import EvalQuestion, OverlapIndex
from pluton.curation.rules.builtin import BuiltinRules
from pluton.curation.rules.user import UserRule, UserRuleError
from pluton.curation.serialization import (
    compute_chat_digest,
    parse_provenance,
    serialize_curated_chat,
)
from pluton.curation.settings import CurateSettings, CurateSource
from pluton.data.formats.conversations import RowReader
from pluton.data.formats.labels import AmbiguousLabelError, is_row_undesirable
from pluton.data.io.records import OUT_OF_MEMORY, FileRow, Record
from pluton.data.io.rows import UnknownRowFormatError, format_row_location, parse_row_values

_MAX_DETAIL_CHARACTERS, _MAX_EXCERPT_CHARACTERS = 400, 2000
_UNDESIRABLE = {"undesirable": "its `label` is false"}


class RowFilterJob(NamedTuple):
    source: int
    file: str
    first_row: int
    records: list[Record]
    path: Path  # `file` is its name in the output


class RowFilter:
    def __init__(self, settings: CurateSettings, questions: Sequence[EvalQuestion]) -> None:
        overlap = OverlapIndex(questions, settings.max_overlap) if questions else None
        self._source_filters = [
            _SourceFilter(source_settings, settings, overlap)
            for source_settings in settings.resolve_sources()
        ]
        self._init_arguments = settings, questions

    def __reduce__(self) -> tuple[Any, ...]:
        """Each worker rebuilds it: rules do not pickle, and string hashes differ by process."""
        return RowFilter, self._init_arguments

    def __call__(self, job: RowFilterJob) -> OutcomeBatch:
        source_filter, batch = (
            self._source_filters[job.source],
            OutcomeBatch(job.source, job.file, []),
        )
        for row_number, (line, content) in enumerate(job.records, job.first_row):
            try:
                outcome = source_filter.filter_row(content, job, row_number, line)
            except AmbiguousLabelError:
                raise  # it concerns the whole file
            except UserRuleError as error:
                raise UserError(
                    f"{format_row_location(job.path, row_number, line)}: {error}"
                ) from None
            except MemoryError:
                raise UserError(
                    f"{format_row_location(job.path, row_number, line)}: {OUT_OF_MEMORY}"
                ) from None
            except UserError as error:
                batch.unknown_format_count += isinstance(error, UnknownRowFormatError)
                excerpt = content if isinstance(content, str | dict) else ""
                encoded_excerpt = str(excerpt)[:_MAX_EXCERPT_CHARACTERS].encode(errors="replace")
                outcome = RowOutcome(row_number, line, {"broken": str(error)}, encoded_excerpt)
            for reason, detail in outcome.reasons.items():
                outcome.reasons[reason] = (
                    detail[:_MAX_DETAIL_CHARACTERS].encode(errors="replace").decode()
                )
            batch.outcomes.append(outcome)
        return batch


class _SourceFilter:
    def __init__(
        self, source: CurateSource, settings: CurateSettings, overlap_index: OverlapIndex | None
    ) -> None:
        self._source, self._overlap_index = source, overlap_index
        self._rules = BuiltinRules(settings, source.skip)
        self._user_rules = [UserRule(named) for named in source.rules]
        self._needs_signature = settings.near_duplicates is not None

    def filter_row(
        self, content: Any, job: RowFilterJob, row_number: int, line: int | None
    ) -> RowOutcome:
        source = self._source
        row = parse_row_values(content, source.fields)
        reader = RowReader(row, source.fields)
        if reader.peek_field("label") is not None:
            file_row = FileRow(row, job.path, format_row_location(job.path, row_number, line))
            reader = RowReader(file_row, source.fields)
        fixes: list[str] = []
        is_undesirable = "undesirable" not in source.skip and is_row_undesirable(reader)
        if is_undesirable and row.get("messages") == []:  # an episode that never started
            return RowOutcome(row_number, line, _UNDESIRABLE.copy(), b"")
        chat, reasons = self._apply_rules(reader.read_chat(), row, fixes)
        reasons = _UNDESIRABLE | reasons if is_undesirable else reasons
        extra = reader.get_unused_fields()
        source_name, first_number, extra = (extra and parse_provenance(extra)) or (
            job.file,
            row_number,
            extra,
        )
        serialized_row, keys = serialize_curated_chat(
            chat, source.name or source_name, first_number, extra
        )
        outcome = RowOutcome(
            row_number, line, reasons, serialized_row, fixes and list(dict.fromkeys(fixes)), keys
        )
        if not reasons:
            outcome.digest = compute_chat_digest(chat)
            outcome.has_unchecked_calls = "tool_calls" in keys and not chat.tools
            if self._needs_signature:
                outcome.signature = compute_minhash_signature(chat)
        return outcome

    def _apply_rules(
        self, chat: Conversation, row: dict[str, Any], fixes: list[str]
    ) -> tuple[Conversation, dict[str, str]]:
        if reasons := self._rules.check_size(chat):
            return chat, reasons
        should_normalize = "normalise" not in self._source.skip
        chat = normalize_chat(chat, fixes) if should_normalize else chat
        for rule in self._user_rules:
            result = rule.apply(chat, row)
            if isinstance(result, str):
                return chat, {rule.reason: result}
            if result != chat:
                chat = result
                fixes.append(rule.reason)
        reasons = self._rules.check_turns(chat)
        chat = drop_unanswered_turns(chat, fixes) if should_normalize and not reasons else chat
        reasons |= self._rules.check_content(chat)
        if self._overlap_index and (detail := self._overlap_index.find_overlap(chat)):
            reasons["eval_overlap"] = detail
        return chat, reasons
