"""Selects example replies from the start of a rollout or eval file of any size."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec

from pluton.curation.report import format_display_turns, truncate_middle
from pluton.reporting.reader import decode_json_record
from pluton.reporting.records import StoredReply

_MAX_LINES, _MAX_BYTES, _MAX_DISPLAYED_SAMPLES = 200, 2**23, 8


@dataclass(frozen=True)
class ReplySample:
    reply: StoredReply  # without its messages
    turns: list[tuple[str, str]]


def read_samples(path: Path) -> list[ReplySample]:
    with path.open("rb") as file:
        lines = list(islice(file.readlines(_MAX_BYTES), _MAX_LINES))
    samples = []
    for line in lines:
        with suppress(ValueError, KeyError, TypeError, msgspec.MsgspecError):  # a truncated line
            reply = decode_json_record(line, StoredReply)
            turns = format_display_turns(reply.messages)
            reply.messages, reply.failure = [], truncate_middle(reply.failure)
            reply.reward_reason = truncate_middle(reply.reward_reason)
            samples += [ReplySample(reply, turns)] if turns else []  # a passage of text has none
    return samples


def select_best_and_worst(samples: list[ReplySample]) -> list[ReplySample]:
    """Returns each environment's best and worst sample, and one unscored or failed sample."""
    selected = []
    for env in dict.fromkeys(sample.reply.env for sample in samples):
        env_samples = [sample for sample in samples if sample.reply.env == env]
        scored = [sample for sample in env_samples if sample.reply.reward is not None]
        scored.sort(key=lambda sample: -(sample.reply.reward or 0))
        selected += scored[:1] + scored[1:][-1:]
        failed = [
            sample for sample in env_samples if sample.reply.reward is None or sample.reply.failure
        ]
        selected += [sample for sample in failed[:1] if sample not in selected]
    return selected[:_MAX_DISPLAYED_SAMPLES]


def find_largest_regression(
    before: list[ReplySample], after: list[ReplySample]
) -> list[ReplySample]:
    """Returns the [before, after] samples of the task whose reward dropped the most."""
    before_by_task = {(sample.reply.task, sample.reply.attempt): sample for sample in before}
    drops = [
        (old.reply.reward - new.reply.reward, [old, new])
        for new in after
        if (old := before_by_task.get((new.reply.task, new.reply.attempt)))
        and old.reply.reward is not None
        and new.reply.reward is not None
        and new.reply.reward < old.reply.reward
    ]
    return max(drops, key=lambda drop: drop[0])[1] if drops else []
