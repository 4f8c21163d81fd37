"""Selects an export's calibration samples, and the held-out samples that validate it."""

import heapq
import random
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import count, islice

from pluton.chat.document_tokenizer import split_document
from pluton.chat.renderer import ChatRenderer
from pluton.chat.tokenizer import ChatTokenizer
from pluton.core.errors import UserError, error_context
from pluton.core.messages import Conversation, Message
from pluton.core.samples import Sample
from pluton.data.formats.conversations import RowReader, parse_chat_row
from pluton.data.formats.labels import AmbiguousLabelError, is_row_undesirable
from pluton.data.io.rows import Row
from pluton.data.mixture import MixedSource, compute_source_passes, read_selected_rows
from pluton.data.pretrain.documents import DocumentSource, read_documents
from pluton.model.handle import ModelHandle

_MAX_HELD_OUT = 512  # samples
_OVERSAMPLING_FACTOR = 4  # rows per sample, since some are duplicates or have no reply
_MAX_INPUT_RATIO = 4  # input tokens per checked token; bounds the cost of long prompts
# Tokenizer edge cases: accents, long numbers, emoji, repeated spaces, contractions and scripts.
TOKENIZER_TEST_TEXT = (
    "naïve 1234567 🦒  two   three\t\ttabs \n\n\n  I'LL say it's 3.14159, x=-20%;\r\n"
    "    if (a_b!=c){return;}\n日本語のテスト、안녕 مرحبا Привет नमस्ते e\u0301 ½ ²  7 \u00a0end  "
)


@dataclass(frozen=True)
class ExportSamples:
    calibration: Sequence[Sample]
    held_out: Sequence[Sample]  # only the tokens in the loss mask are compared
    held_out_name: str


def load_builtin_chats() -> list[tuple[str, str]]:
    """Returns the built-in (prompt, reply) pairs."""
    text = files(__package__).joinpath("held_out.toml").read_text(encoding="utf-8")
    return [(entry["prompt"], entry["reply"].strip()) for entry in tomllib.loads(text)["exchange"]]


class ExportData:
    def __init__(self, model: ModelHandle, max_length: int, check_tokens: int, seed: int) -> None:
        self._chat = chat = model.optional_chat
        self._tokenizer = chat.tokenizer if chat else ChatTokenizer(model.files.tokenizer_json)
        self._max_length = min(max_length, model.config.context_length)
        self._check_tokens, self._random = check_tokens, random.Random(seed)

    def select_samples(
        self, sources: Sequence[MixedSource], calibration_count: int, hold_out: bool
    ) -> ExportSamples:
        """Validates on the built-in text without `hold_out`, or if there are too few samples."""
        sampled = (
            self._sample_mixture(sources, calibration_count + _MAX_HELD_OUT * hold_out)
            if sources
            else []
        )
        max_held_out = max(len(sampled) // 5, len(sampled) - calibration_count) if hold_out else 0
        if held_out := self._take_until_token_limit(sampled[:max_held_out]):
            return ExportSamples(
                sampled[len(held_out) :][:calibration_count], held_out, "the given data"
            )
        return ExportSamples(
            sampled[:calibration_count],
            self._take_until_token_limit(self._iter_builtin_samples()),
            "Pluton's own text",
        )

    def _take_until_token_limit(self, samples: Iterable[Sample]) -> list[Sample]:
        selected: list[Sample] = []
        checked_tokens = input_tokens = 0
        for sample in samples:
            selected.append(sample)
            checked_tokens, input_tokens = (
                checked_tokens + sample.trained_tokens,
                input_tokens + len(sample.tokens),
            )
            if max(checked_tokens, input_tokens // _MAX_INPUT_RATIO) >= self._check_tokens:
                break
        return selected

    def _iter_builtin_samples(self) -> Iterator[Sample]:
        for prompt, reply in load_builtin_chats():
            if self._chat:
                messages = (Message("user", prompt), Message("assistant", reply))
                yield from map(
                    self._truncate_sample, self._chat.build_samples(Conversation(messages))
                )
            else:
                yield self._tokenize_document(f"{prompt}\n\n{reply}")

    def _sample_mixture(self, sources: Sequence[MixedSource], sample_count: int) -> list[Sample]:
        """Returns shuffled, deduplicated samples, approximately in the mixture's proportions."""
        groups, sizes = zip(
            *(self._sample_source(source, sample_count) for source in sources), strict=True
        )
        source_weights = [
            epochs * size
            for epochs, size in zip(compute_source_passes(sources, sizes), sizes, strict=True)
        ]
        ranked = [
            ((position + self._random.random()) / source_weight, sample)
            for group, source_weight in zip(groups, source_weights, strict=True)
            for position, sample in enumerate(group)
        ]
        ranked.sort(key=lambda pair: pair[0])
        return list(islice(_deduplicate_samples(sample for _, sample in ranked), sample_count))

    def _sample_source(self, source: MixedSource, sample_count: int) -> tuple[list[Sample], int]:
        """Returns samples and the source's row count. Only the sampled rows are rendered."""
        if self._chat and _has_chats(source):
            desirable_rows = (
                r for r in read_selected_rows(source) if not _is_undesirable(r, source)
            )
            rows, size = self._sample_items(desirable_rows, sample_count * _OVERSAMPLING_FACTOR)
            samples = self._render_rows(self._chat, rows, source)
        else:
            documents = DocumentSource.model_construct(data=source.data, fields=source.fields)
            chunks = (chunk for text in read_documents(documents) for chunk in split_document(text))
            texts, size = self._sample_items(chunks, sample_count * _OVERSAMPLING_FACTOR)
            samples = map(self._tokenize_document, texts)
        usable = list(
            islice(_deduplicate_samples(s for s in samples if len(s.tokens) > 1), sample_count)
        )
        if not usable:
            raise UserError(f"{source.data[0]} has no text, and no chat with a reply.")
        return usable, size

    def _render_rows(
        self, chat: ChatRenderer, rows: list[Row], source: MixedSource
    ) -> Iterator[Sample]:
        for row in rows:
            with error_context(row.location):
                samples = chat.build_samples(parse_chat_row(row.values, source.fields))
            if samples:
                yield self._truncate_sample(self._random.choice(samples))

    def _sample_items[T](self, items: Iterable[T], sample_count: int) -> tuple[list[T], int]:
        counter = count()
        sampled = heapq.nsmallest(
            sample_count, items, lambda _: (self._random.random(), next(counter))
        )
        return sampled, next(counter)

    def _tokenize_document(self, text: str) -> Sample:
        tokens = self._tokenizer.bos_tokens + next(self._tokenizer.encode_plain([(text, True)]))
        return self._truncate_sample(Sample(tokens, []))

    def _truncate_sample(self, sample: Sample) -> Sample:
        """Truncates `sample`. If no reply token remains, all tokens become targets."""
        tokens, mask = sample.tokens[: self._max_length], sample.mask[: self._max_length]
        return Sample(tokens, mask if any(mask) else [0] + [1] * (len(tokens) - 1))


def _deduplicate_samples(samples: Iterable[Sample]) -> Iterator[Sample]:
    seen = set()
    for sample in samples:
        if (key := hash(tuple(sample.tokens))) not in seen:
            seen.add(key)
            yield sample


def _is_undesirable(row: Row, source: MixedSource) -> bool:
    try:
        return is_row_undesirable(RowReader(row.values, source.fields))
    except AmbiguousLabelError:
        return False  # such rows are trained with `keep_undesirable`, so they also calibrate


def _has_chats(source: MixedSource) -> bool:
    """Returns whether `source` has chats. The document reader reports a malformed file."""
    try:
        return any(parse_chat_row(row.values, source.fields) for row in read_selected_rows(source))
    except UserError:
        return source.source is not None
