"""The peer of `pluton curate`: the same work as a `datasets` map and filter pipeline.

It reads OpenAI messages only, and writes no audit and no report.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets

from benchmarks.common.processes import Metrics

ChatCheck = Callable[[list[dict[str, Any]], str | None], tuple[list[dict[str, Any]], str | None]]


def build_pluton_check() -> ChatCheck:
    """Uses Pluton's own rule functions, so that only the surrounding pipeline differs."""
    from pluton.core.messages import Conversation
    from pluton.curation.normalization import drop_unanswered_turns, normalize_chat
    from pluton.curation.rules.builtin import BuiltinRules
    from pluton.curation.serialization import compute_chat_digest
    from pluton.curation.settings import RuleSettings
    from pluton.data.formats.conversations import RowReader

    rules = BuiltinRules(RuleSettings(), ())

    def check_messages(messages: list[dict[str, Any]], tools: str | None) -> Any:
        chat: Conversation = RowReader({"messages": messages, "tools": tools}).read_chat()
        fixes: list[str] = []
        if rules.check_size(chat) or rules.check_turns(chat := normalize_chat(chat, fixes)):
            return messages, None
        if rules.check_content(chat := drop_unanswered_turns(chat, fixes)):
            return messages, None
        if fixes:
            pairs = zip(messages, chat.messages, strict=False)
            messages = [old | {"content": new.content} for old, new in pairs]
        return messages, compute_chat_digest(chat).hex()

    return check_messages


def curate_chats(path: str, out: str, checks: str, processes: int) -> Metrics:
    from benchmarks.cpu.peers.plain_checks import check_chat as plain_check

    datasets.disable_progress_bars()
    check = plain_check if checks == "plain" else build_pluton_check()
    workers = processes if processes > 1 else None

    def check_batch(batch: dict[str, list[Any]]) -> dict[str, Any]:
        tools = batch.get("tools") or [None] * len(batch["messages"])
        messages, digests = zip(*map(check, batch["messages"], tools, strict=True), strict=True)
        return {"messages": list(messages), "digest": [digest or "" for digest in digests]}

    seen = {""}

    def is_new(digests: list[str]) -> list[bool]:
        return [digest not in seen and not seen.add(digest) for digest in digests]

    with tempfile.TemporaryDirectory(dir=Path(out).parent) as cache:
        chats = datasets.load_dataset("json", data_files=path, cache_dir=cache, split="train")
        chats = chats.map(check_batch, batched=True, num_proc=workers)
        chats = chats.filter(is_new, input_columns="digest", batched=True)
        chats.remove_columns("digest").shuffle(seed=0).to_parquet(f"{out}/kept/train.parquet")
    return {}
