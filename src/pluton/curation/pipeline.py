"""Runs the curation pipeline: rules, deduplication, judges, then shards and reports."""

import tempfile
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path

from pluton.core.console import log_info, track_progress
from pluton.core.errors import RunError, UserError
from pluton.core.files import write_json
from pluton.curation.audit_log import AuditLog, Summary
from pluton.curation.duplicates import mark_exact_duplicates, mark_near_duplicates
from pluton.curation.judging import judge_batches
from pluton.curation.outcomes import OutcomeBatch, SpillFile
from pluton.curation.overlap import read_questions
from pluton.curation.report import render_curation_report
from pluton.curation.row_filter import RowFilter
from pluton.curation.settings import CurateSettings
from pluton.curation.shards import ShuffledShardWriter
from pluton.curation.source_names import build_file_names, strip_directory
from pluton.curation.workers import build_filter_inputs
from pluton.data.io.discovery import CURATION_SUMMARY_FILE, KEPT_DIRECTORY_NAME, find_files
from pluton.data.io.rows import format_row_location
from pluton.data.settings import DataSource
from pluton.distributed.cluster import Cluster
from pluton.distributed.job_executor import JobExecutor
from pluton.judge.ensemble import JudgeEnsemble

CURATION_REPORT_FILE = "report.html"

_MIN_PLAUSIBLE_ACCEPT_FRACTION = 0.7  # of the scored chats


class CurationPipeline:
    def __init__(
        self,
        settings: CurateSettings,
        cluster: Cluster | None = None,
        base_directory: Path = Path(),
    ) -> None:
        """Finds the files, loads the user's rules and reads the evaluation sets."""
        self._settings, self._sources = settings, settings.resolve_sources()
        self.files = [find_files(source.data) for source in self._sources]
        eval_sources = DataSource.from_entries(settings.decontaminate or [], {})
        self._file_names = build_file_names(_list_patterns(self._sources), base_directory)
        eval_names = build_file_names(_list_patterns(eval_sources), base_directory)
        questions = [
            question._replace(location=question.location.replace(str(path), eval_names[path], 1))
            for source in eval_sources
            for path in find_files(source.data)
            for question in read_questions([source.model_copy(update={"data": [path]})])
        ]
        self._row_filter, self._cluster = RowFilter(settings, questions), cluster
        if cluster and cluster.address:
            cluster.connect()  # report a wrong address before a judge is loaded

    def write(self, output_directory: Path, seed: int, ensemble: JudgeEnsemble | None) -> Summary:
        """Writes the results into `output_directory`, which must be empty."""
        try:
            return self._write_results(output_directory, seed, ensemble)
        except MemoryError:
            raise RunError(
                "Curation ran out of memory. Remove very large rows, set `workers: 1`, or raise "
                "the memory limit."
            ) from None

    def _write_results(
        self, output_directory: Path, seed: int, ensemble: JudgeEnsemble | None
    ) -> Summary:
        with ExitStack() as stack:
            # In the output directory, because the system's temporary directory is often tmpfs.
            temporary_directory = Path(
                stack.enter_context(tempfile.TemporaryDirectory(dir=output_directory))
            )
            audit_log = AuditLog(output_directory, [source.name for source in self._sources], stack)
            shard_writer = ShuffledShardWriter(temporary_directory, seed)
            for batch in self._process_batches(temporary_directory, ensemble, stack):
                audit_log.add_batch(batch)
                shard_writer.add_rows(batch.list_kept())
            shard_count = shard_writer.write(
                output_directory / KEPT_DIRECTORY_NAME, self._settings.shards
            )
        judge_names = [strip_directory(name) for name in ensemble.names] if ensemble else []
        summary = audit_log.build_summary(judge_names, shard_count, self._settings.languages)
        write_json(output_directory / CURATION_SUMMARY_FILE, asdict(summary))
        (output_directory / CURATION_REPORT_FILE).write_text(
            render_curation_report(summary, audit_log, self._settings), encoding="utf-8"
        )
        _log_warnings(summary, audit_log)
        return summary

    def _process_batches(
        self, temporary_directory: Path, ensemble: JudgeEnsemble | None, stack: ExitStack
    ) -> Iterable[OutcomeBatch]:
        settings = self._settings
        workers = stack.enter_context(
            JobExecutor(self._cluster, temporary_directory, settings.workers)
        )
        files = build_filter_inputs(self._sources, self.files, self._file_names)
        batches: Iterable[OutcomeBatch] = workers.map_files(self._row_filter, files)
        batches = stack.enter_context(closing(_validate_batches(batches)))
        exempt_sources = [i for i, source in enumerate(self._sources) if "duplicate" in source.skip]
        batches = mark_exact_duplicates(batches, exempt_sources)
        if settings.near_duplicates:
            spill_file = SpillFile(batches, temporary_directory / "screened")
            batches = mark_near_duplicates(
                spill_file, settings.near_duplicates, exempt_sources, temporary_directory
            )
        if ensemble:
            batches = stack.enter_context(
                closing(judge_batches(SpillFile(batches, temporary_directory / "unique"), ensemble))
            )
        return batches


def _list_patterns(sources: Sequence[DataSource]) -> list[Path]:
    return [pattern for source in sources for pattern in source.data]


def _validate_batches(batches: Iterable[OutcomeBatch]) -> Generator[OutcomeBatch]:
    """Raises UserError if a file's format is unknown, or if every row of every file is broken."""
    first_error, has_readable = "", False
    with track_progress("reading", None) as on_progress:
        for batch in batches:
            if all("broken" in outcome.reasons for outcome in batch.outcomes):
                first = batch.outcomes[0]
                error_message = (
                    f"{format_row_location(batch.file, first.row, first.line)}: "
                    f"{first.reasons['broken']}"
                )
                if first.row == 1 and batch.unknown_format_count * 2 > len(batch.outcomes):
                    raise UserError(error_message)
                first_error = first_error or error_message
            else:
                has_readable = True
            on_progress("", len(batch.outcomes))
            yield batch
    if not has_readable:
        raise UserError(first_error)


def _log_warnings(summary: Summary, audit_log: AuditLog) -> None:
    for reason in ("broken", "unscored"):
        if row_count := summary.dropped.get(reason):
            first = audit_log.examples[reason][0]
            log_info(f"{row_count:,} {reason}. The first is {first.location}: {first.detail}")
    if summary.unchecked_calls:
        log_info(
            f"{summary.unchecked_calls:,} kept chats call tools but define none to check them by."
        )
    scored_count = sum(audit_log.histograms.get("score", ()))
    if summary.kept < scored_count * _MIN_PLAUSIBLE_ACCEPT_FRACTION:
        log_info(
            f"The judge accepted {summary.kept:,} of {scored_count:,} chats. A small model is "
            "often a poor judge: measure it with `pluton calibrate`."
        )
