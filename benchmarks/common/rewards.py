"""The rewards and the environment of the RL items, shared by Pluton and TRL."""

import asyncio
import zlib
from typing import Any


def compute_hash_reward(reply: str) -> float:
    """Varies within every group, so that neither side can skip its backward pass."""
    return zlib.crc32(reply.encode()) / 2**32


async def compute_delayed_reward(reply: str, row: dict[str, Any]) -> float:
    await asyncio.sleep(row["wait"])
    return compute_hash_reward(reply)


class QuizEpisode:
    """Asks the row's next question after each reply."""

    def __init__(self, row: dict[str, Any]) -> None:
        self._questions, self._replies = list(row["later"]), ""

    def step(self, reply: Any) -> str | float:
        self._replies += reply.content
        if self._questions and not reply.cut_off:
            return self._questions.pop(0)
        return compute_hash_reward(self._replies)
