"""Per-row curation outcomes, in batches that can be spilled to disk."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from pluton.judge.verdicts import Judgment


class RowOutcome(msgspec.Struct, array_like=True, gc=False):
    row: int  # 1-based row number in the file
    line: int | None
    reasons: dict[str, str]  # drop reason -> detail; empty while the row is kept
    serialized_row: bytes  # the chat as JSON, or the start of a row that could not be read
    fixes: list[str] = []
    keys: list[str] = []  # the optional keys in `serialized_row`
    digest: bytes = b""
    signature: bytes = b""
    has_unchecked_calls: bool = False
    judgment: Judgment | None = None


class OutcomeBatch(msgspec.Struct, array_like=True):
    """Consecutive rows of one file."""

    source: int
    file: str
    outcomes: list[RowOutcome]
    unknown_format_count: int = 0

    def list_kept(self) -> list[RowOutcome]:
        return [outcome for outcome in self.outcomes if not outcome.reasons]

    def __reduce__(self) -> tuple[Any, ...]:
        """Uses msgpack, because pickling each outcome would bottleneck the parent process."""
        return deserialize_batch, (serialize_batch(self),)


serialize_batch = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(OutcomeBatch)


def deserialize_batch(packed: bytes) -> OutcomeBatch:
    return _decoder.decode(packed)


class SpillFile:
    """Buffers batches on disk, for steps that need all rows first or make two passes."""

    def __init__(self, batches: Iterable[OutcomeBatch], path: Path) -> None:
        self._path, self._sizes, self.kept_count = path, [], 0
        with path.open("wb") as file:
            for batch in batches:
                self._sizes.append(file.write(serialize_batch(batch)))
                self.kept_count += len(batch.list_kept())

    def __iter__(self) -> Iterator[OutcomeBatch]:
        with self._path.open("rb") as file:
            for size in self._sizes:
                yield deserialize_batch(file.read(size))
