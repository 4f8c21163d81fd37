"""Tokenizes pre-training documents on all cores."""

import re
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

from pluton.chat.files import ChatFiles
from pluton.chat.tokenizer import ChatTokenizer
from pluton.core.batching import batch_by_size
from pluton.core.errors import UserError
from pluton.core.files import compute_fingerprint

END_OF_TEXT = "<|end_of_text|>"

_CHUNK_CHARACTERS = 2**14
_BATCH_CHARACTERS = 2**21  # `tokenizers` uses about 100 bytes of memory per token
# Every common pre-tokenizer also splits before a space between two words.
_SAFE_SPLIT_POINT = re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])")


def split_document(text: str) -> Iterator[str]:
    """Splits a long document into chunks for parallel encoding, without changing its tokens."""
    start = 0
    while split_point := _SAFE_SPLIT_POINT.search(text, start + _CHUNK_CHARACTERS):
        yield text[start : split_point.start()]
        start = split_point.start()
    yield text[start:]


class DocumentTokenizer:
    """Encodes control-token text as plain text, so the end token marks only document boundaries."""

    def __init__(self, files: ChatFiles) -> None:
        self._tokenizer = tokenizer = ChatTokenizer(files.tokenizer_json)
        # An instruct model's `eos_token` ends a turn; its pre-training used another end token.
        names = (END_OF_TEXT, "<|endoftext|>", files.special_tokens.get("eos_token"))
        if not (
            end_tokens := [tokenizer.control_ids[n] for n in names if n in tokenizer.control_ids]
        ):
            raise UserError(
                "the tokenizer has no token that ends a document. Give it an `eos_token`."
            )
        self.end_token, self.vocab_size = end_tokens[0], tokenizer.size
        self.identity = compute_fingerprint(files.tokenizer_json, self.end_token)
        self._files = ChatFiles(files.tokenizer_json, None, files.special_tokens, {})

    def __reduce__(self) -> tuple[Any, ...]:
        return DocumentTokenizer, (self._files,)

    def encode(self, texts: Sequence[str]) -> Iterator[Sequence[int]]:
        batches = batch_by_size(
            _iterate_chunks(texts), _BATCH_CHARACTERS, lambda chunk: len(chunk[0])
        )
        # The next batch is encoded while one core concatenates the IDs of the previous one.
        with ThreadPoolExecutor(2) as threads:
            submitted = (threads.submit(self._encode_batch, batch) for batch in batches)
            pending = deque(islice(submitted, 2))
            while pending:
                yield pending.popleft().result()
                pending.extend(islice(submitted, 1))

    def _encode_batch(self, batch: list[tuple[str, bool, bool]]) -> Sequence[int]:
        tokenizer, tokens = self._tokenizer, array("I")
        encoded = tokenizer.encode_plain([(text, is_first) for text, is_first, _ in batch])
        for ids, (_, is_first, is_last) in zip(encoded, batch, strict=True):
            tokens.fromlist(tokenizer.bos_tokens if is_first else [])
            tokens.fromlist(ids)
            tokens.fromlist([self.end_token] if is_last else [])
        return tokens


def _iterate_chunks(texts: Sequence[str]) -> Iterator[tuple[str, bool, bool]]:
    """Yields `(chunk, is_first, is_last)` for each chunk of each document."""
    for text in texts:
        chunks = list(split_document(text)) if len(text) > _CHUNK_CHARACTERS else [text]
        for number, chunk in enumerate(chunks, 1):
            yield chunk, number == 1, number == len(chunks)
