"""Sends the rows that passed the rules to the judges."""

import json
from collections.abc import Generator

from pluton.core.batching import batch_by_size
from pluton.core.console import track_progress
from pluton.curation.outcomes import OutcomeBatch, SpillFile
from pluton.curation.serialization import append_json_fields
from pluton.data.formats.conversations import parse_chat_row
from pluton.judge.ensemble import JudgeEnsemble

_WINDOW_ROW_COUNT = 1000  # spans batches, so that many small files still saturate a judge


def judge_batches(spill_file: SpillFile, ensemble: JudgeEnsemble) -> Generator[OutcomeBatch]:
    with track_progress("judging", spill_file.kept_count) as on_progress:
        for window in batch_by_size(
            spill_file, _WINDOW_ROW_COUNT, lambda batch: len(batch.outcomes)
        ):
            outcomes = [outcome for batch in window for outcome in batch.list_kept()]
            chats = [parse_chat_row(json.loads(outcome.serialized_row)) for outcome in outcomes]
            for outcome, judgment in zip(
                outcomes, ensemble.judge_chats(chats, on_progress), strict=True
            ):
                outcome.judgment, outcome.reasons = judgment, judgment.reasons
                if judgment.score is not None:
                    outcome.serialized_row = append_json_fields(
                        outcome.serialized_row, score=judgment.score
                    )
                    outcome.keys = [*outcome.keys, "score"]
            yield from window
