"""Computes MinHash signatures, which estimate the Jaccard similarity of chats' word 3-grams."""

import json
from array import array

from rensa import RMinHash

from pluton.core.messages import Conversation
from pluton.curation.overlap import iter_word_ngrams, split_normalized_words

CHAT_HASH_COUNT, REPLY_HASH_COUNT = 128, 32  # a signature has the chat's hashes, then the replies'
_SHINGLE_SIZE = 3  # words


def compute_minhash_signature(chat: Conversation) -> bytes:
    """Excludes system messages and tools, because a long shared preamble would dominate."""
    shingles: dict[bool, list[str]] = {False: [], True: []}
    for message in chat.messages:
        if message.role != "system":
            calls = [[call.name, call.arguments] for call in message.tool_calls]
            calls_json = json.dumps(calls, sort_keys=True, ensure_ascii=False) if calls else ""
            text = f"{message.reasoning} {message.content} {calls_json}"
            words = split_normalized_words(text)
            message_shingles = list(map(" ".join, iter_word_ngrams(words, _SHINGLE_SIZE))) or [
                " ".join(words) or text
            ]
            shingles[message.role == "assistant"] += message_shingles
    return _compute_sketch(shingles[False] + shingles[True], CHAT_HASH_COUNT) + _compute_sketch(
        shingles[True], REPLY_HASH_COUNT
    )


def _compute_sketch(shingles: list[str], hash_count: int) -> bytes:
    sketch = RMinHash(hash_count, 0)
    sketch.update(shingles)
    return array("I", sketch.digest()).tobytes()
