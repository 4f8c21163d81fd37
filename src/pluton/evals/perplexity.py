"""`env: perplexity`: perplexity on documents that are split into fixed-length passages."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pluton.chat.document_tokenizer import DocumentTokenizer
from pluton.chat.files import ChatFiles
from pluton.chat.tokenizer import ChatTokenizer
from pluton.core.errors import UserError
from pluton.data.io.discovery import find_files
from pluton.data.pretrain.documents import DocumentSource, read_documents
from pluton.evals.likelihoods import LikelihoodModel, collect_likelihoods
from pluton.evals.score import SampleCallback, Score, compute_score, format_score_metric
from pluton.evals.selection import get_relative_file_names
from pluton.evals.settings import PerplexitySettings

DEFAULT_PASSAGE_LENGTH = 2048


@dataclass(frozen=True)
class _Passage:
    context: list[int]
    tokens: list[int]
    file: str


class PerplexityEval:
    def __init__(self, settings: PerplexitySettings, files: ChatFiles, length: int) -> None:
        """Reads and tokenizes the text, without loading weights."""
        self.settings, self._length = settings, length
        self._tokenizer = ChatTokenizer(files.tokenizer_json)
        # A document starts as in pre-training: after BOS if there is one, otherwise after EOS.
        self._start_tokens = self._tokenizer.bos_tokens or [DocumentTokenizer(files).end_token]
        names = get_relative_file_names(find_files(settings.data))
        self.fingerprint_inputs: list[Any] = [
            length,
            *(names.values() if settings.group_by else ()),
        ]
        by_file = [self._read_passages(*path_and_name) for path_and_name in names.items()]
        groups = by_file if settings.group_by else [chain.from_iterable(by_file)]
        self._passages = [passage for group in groups for passage in islice(group, settings.limit)]
        if not self._passages:
            raise UserError("`data` contains no text.")
        self.max_prompt_length = max(len(p.context) + len(p.tokens) for p in self._passages) - 1

    def _read_passages(self, path: Path, name: str) -> Iterator[_Passage]:
        source = DocumentSource.model_construct(data=[path], fields=self.settings.fields)
        bos_tokens = self._tokenizer.bos_tokens
        size = max(1, self._length - 1 - len(bos_tokens))
        for document in read_documents(source):
            [tokens] = self._tokenizer.encode_plain([(document, True)])
            for start in range(0, len(tokens), size):
                context = [*bos_tokens, tokens[start - 1]] if start else self._start_tokens
                yield _Passage(context, tokens[start : start + size], name)

    def run(
        self,
        policy: LikelihoodModel,
        seed: int,
        label: str | None = None,
        on_sample: SampleCallback | None = None,
    ) -> Score:
        passages, pairs = self._passages, [(p.context, p.tokens) for p in self._passages]
        results = collect_likelihoods(policy, pairs, label or self.settings.label)
        totals, token_counts = (
            [-logprob for logprob, _ in results],
            [len(p.tokens) for p in passages],
        )
        losses = [total / count for total, count in zip(totals, token_counts, strict=True)]
        groups = [passage.file for passage in passages] if self.settings.group_by else []
        texts = [self._decode_passage(passage) for passage in passages]
        for task, passage in enumerate(passages) if on_sample else ():
            assert on_sample
            sample = {"task": task, "where": passage.file, "reward": losses[task]}
            on_sample(sample | {"tokens": token_counts[task], "text": texts[task], "messages": []})
        byte_counts = [len(text.encode()) or 1 for text in texts]
        bits = [total / size / math.log(2) for total, size in zip(totals, byte_counts, strict=True)]
        metrics = {
            "loss": compute_score(losses, (), token_counts),
            "bits_per_byte": compute_score(bits, (), byte_counts),
        }
        return replace(
            compute_score(losses, groups, token_counts, is_exponential=True),
            lower_is_better=True,
            metrics={name: format_score_metric(score) for name, score in metrics.items()},
        )

    def _decode_passage(self, passage: _Passage) -> str:
        if passage.context is self._start_tokens:
            return self._tokenizer.decode(passage.tokens)
        return self._tokenizer.decode_continuation(passage.tokens)
