"""Shuffles the kept rows with an external bucket sort, and writes equal-size Parquet shards."""

import hashlib
import pickle
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from pluton.core.batching import batch_by_size
from pluton.curation.outcomes import RowOutcome

FORMAT_VERSION = 1

_SHARD_BYTES = 2**28
_MAX_BUFFERED_BYTES = 2**26  # before rows are spilled to disk
_ROW_GROUP_BYTES = 2**23
_KEY_BYTES = 8


def _build_schema(keys: set[str], json_type: pa.DataType) -> pa.Schema:
    """Omits optional columns that no row uses, because some chat templates fail on their nulls."""
    text = pa.string()
    function = pa.struct({"name": text, "arguments": json_type})
    optional = {
        "reasoning_content": text,
        "tool_calls": pa.list_(pa.struct({"id": text, "type": text, "function": function})),
        "tool_call_id": text,
        "name": text,
        "finish_reason": text,
        "weight": pa.int8(),
    }
    message = {"role": text, "content": text} | {k: t for k, t in optional.items() if k in keys}
    columns = {"tools": text, "documents": text, "score": pa.float64(), "extra": text}
    return pa.schema(
        {"messages": pa.list_(pa.struct(message)), "source": text, "row": pa.int64()}
        | {key: data_type for key, data_type in columns.items() if key in keys},
        {"pluton_format": str(FORMAT_VERSION)},
    )


class ShuffledShardWriter:
    """Orders rows by a hash of the seed and the row's digest, independently of the file order."""

    def __init__(self, temporary_directory: Path, seed: int) -> None:
        self._temporary_directory, self._salt = temporary_directory, str(seed).encode()
        self._buckets: list[list[bytes]] = [[] for _ in range(256)]
        self._keys: set[str] = set()
        self._row_count = self._byte_count = self._spilled_bytes = 0

    def add_rows(self, outcomes: list[RowOutcome]) -> None:
        for outcome in outcomes:
            key = hashlib.sha256(self._salt + outcome.digest).digest()[:_KEY_BYTES]
            self._buckets[key[0]].append(key + outcome.serialized_row)
            self._byte_count += len(outcome.serialized_row)
            self._keys.update(outcome.keys)
        self._row_count += len(outcomes)
        if self._byte_count - self._spilled_bytes > _MAX_BUFFERED_BYTES:
            self._spilled_bytes = self._byte_count
            for index, bucket in enumerate(self._buckets):
                with (self._temporary_directory / f"bucket-{index}").open("ab") as file:
                    pickle.dump(bucket, file)
                bucket.clear()

    def _iter_shuffled_rows(self) -> Iterator[bytes]:
        for index, bucket in enumerate(self._buckets):
            if self._spilled_bytes:
                path = self._temporary_directory / f"bucket-{index}"
                with path.open("rb") as file:
                    while file.peek(1):
                        bucket += pickle.load(file)
                path.unlink()
            bucket.sort()
            yield from (keyed_row[_KEY_BYTES:] for keyed_row in bucket)
            bucket.clear()

    def write(self, directory: Path, shard_count: int | None) -> int:
        """Returns the number of shards."""
        directory.mkdir()
        shard_count = min(shard_count or -(-self._byte_count // _SHARD_BYTES), self._row_count)
        rows = self._iter_shuffled_rows()
        for shard in range(shard_count):
            size = (
                shard + 1
            ) * self._row_count // shard_count - shard * self._row_count // shard_count
            path = directory / f"train-{shard:05}-of-{shard_count:05}.parquet"
            _write_shard(path, islice(rows, size), self._keys)
        return shard_count


def _write_shard(path: Path, rows: Iterator[bytes], keys: set[str]) -> None:
    schema = _build_schema(keys, pa.json_())
    parse_options = pyarrow.json.ParseOptions(explicit_schema=_build_schema(keys, pa.string()))

    def parse_row_group(group: list[bytes]) -> pa.Table:
        text = b"\n".join(group)
        read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1)
        return pyarrow.json.read_json(pa.BufferReader(text), read_options, parse_options).cast(
            schema
        )

    # Batching, parsing and writing are pipelined, with one thread each.
    with (
        pq.ParquetWriter(path, schema, use_dictionary=["source"], write_statistics=False) as writer,
        ThreadPoolExecutor(1) as parse_executor,
        ThreadPoolExecutor(1) as write_executor,
    ):
        pending: deque[Future[None]] = deque()
        for group in batch_by_size(rows, _ROW_GROUP_BYTES, len):
            table = parse_executor.submit(parse_row_group, group)
            pending.append(write_executor.submit(lambda t: writer.write_table(t.result()), table))
            if len(pending) > 2:
                pending.popleft().result()
        for future in pending:
            future.result()
