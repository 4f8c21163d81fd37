"""Rates chats with several judges, and combines their verdicts by majority vote."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

from pluton.core.event_loop import run_async
from pluton.core.messages import Conversation
from pluton.judge.cache import RatingCache
from pluton.judge.client import MAX_CONSECUTIVE_JUDGE_FAILURES, Judge, JudgeClient
from pluton.judge.rubric import JudgePrompt, UnscoredError, build_quality_prompt
from pluton.judge.settings import JudgeSettings
from pluton.judge.verdicts import (
    Judgment,
    compute_judgment,
    compute_majority_vote,
    create_unscored_judgment,
)


class JudgeEnsemble:
    def __init__(
        self, judges: Sequence[Judge], settings: JudgeSettings, cache_path: Path | None
    ) -> None:
        self.names = [judge.name for judge in judges]
        self._settings, self._cache = settings, RatingCache(cache_path)
        self._clients = [JudgeClient(judge, self._cache) for judge in judges]

    async def _request_judgment(self, client: JudgeClient, prompt: JudgePrompt) -> Judgment:
        try:
            return compute_judgment(await client.rate_prompt(prompt), self._settings)
        except UnscoredError as failure:
            return create_unscored_judgment(str(failure))

    def judge_chats(
        self, chats: Sequence[Conversation], on_progress: Callable[[str], None]
    ) -> list[Judgment]:
        async def judge_chat(chat: Conversation) -> Judgment:
            prompt = build_quality_prompt(chat)
            judgments = await asyncio.gather(
                *(self._request_judgment(s, prompt) for s in self._clients)
            )
            on_progress("")
            return compute_majority_vote(judgments)

        async def judge_all() -> list[Judgment]:
            return await asyncio.gather(*map(judge_chat, chats))

        return run_async(judge_all())

    def describe_failure(self, max_failure_fraction: float = 1.0) -> str | None:
        """Returns an error message if a judge was paused, rated nothing or failed too often."""
        for client in self._clients:
            if client.was_paused:
                problem = f"failed {MAX_CONSECUTIVE_JUDGE_FAILURES} times in a row"
            elif client.last_failure and not client.rated_count:
                problem = "rated nothing"
            elif client.failure_count > max_failure_fraction * (
                client.failure_count + client.rated_count
            ):
                problem = f"failed on {client.failure_count:,} chats"
            else:
                continue
            return f"The judge {client.judge.name} {problem}: {client.last_failure}"
        return None

    def close(self) -> None:
        for client in self._clients:
            run_async(client.judge.close())
        self._cache.close()
