"""Generates any number of chats from public ones, including duplicates and malformed replies."""

import json
import random
from pathlib import Path
from typing import Any

from benchmarks.common.processes import Metrics
from benchmarks.common.workloads import get_public_path
from pluton.curation.serialization import serialize_curated_chat
from pluton.data.formats.conversations import parse_chat_row
from pluton.data.io.rows import read_rows

MIXES = {
    "short": ["alpaca_gpteacher_codegen.json.gz", "alpaca_gpteacher_roleplay.json.gz"],
    "long": ["sharegpt_glaive_toolcall_*.json.gz", "sharegpt_dpo_*.json.gz", "messages_kto_en.*"],
}
DUPLICATE_FRACTION, MALFORMED_FRACTION = 0.05, 0.04
MALFORMED_REPLIES = ["", "Sure.<|im_end|>", "and again " * 60, "Here it is:\n```python\nprint("]


def read_public_chats(mix: str) -> list[dict[str, Any]]:
    """Returns OpenAI messages, which both sides read without a field mapping."""
    files = [get_public_path(f"chat/{name}") for name in MIXES[mix]]
    rows = (
        json.loads(serialize_curated_chat(parse_chat_row(row.values), "", 0, {})[0])
        for row in read_rows(files)
    )
    return [{key: row[key] for key in ("messages", "tools") if key in row} for row in rows]


def write_chats(path: str, mix: str, count: int, seed: int) -> Metrics:
    rng, chats = random.Random(seed), read_public_chats(mix)
    recent: list[str] = []
    with Path(path).open("w", encoding="utf-8") as file:
        for index in range(count):
            chat = rng.choice(chats)
            first, *messages = chat["messages"]
            messages.insert(0, first | {"content": f"Task {index}. {first['content']}"})
            if rng.random() < MALFORMED_FRACTION:
                messages[-1] = {"role": "assistant", "content": rng.choice(MALFORMED_REPLIES)}
            line = json.dumps(chat | {"messages": messages}, ensure_ascii=False)
            line = rng.choice(recent) if recent and rng.random() < DUPLICATE_FRACTION else line
            recent = [*recent[-50:], line]
            file.write(line + "\n")
    return {}
