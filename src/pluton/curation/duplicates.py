"""Drops exact and near duplicates of earlier chats, across all sources."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

from pluton.curation.minhash import CHAT_HASH_COUNT, REPLY_HASH_COUNT
from pluton.curation.outcomes import OutcomeBatch, SpillFile

_ROW_BITS = 40
_MIN_REPLY_SIMILARITY = 0.3
_MIN_RECALL = 0.95  # of pairs whose similarity equals the threshold


class _RowIdCodec:
    """Packs a file index and a row number into one integer: a third of a tuple's memory."""

    def __init__(self) -> None:
        self._files: list[str] = []

    def get_file_offset(self, batch: OutcomeBatch) -> int:
        """Returns the offset to add to a row number to get its row id."""
        if self._files[-1:] != [batch.file]:
            self._files.append(batch.file)
        return (len(self._files) - 1) << _ROW_BITS

    def format_location(self, row_id: int) -> str:
        return f"row {row_id % 2**_ROW_BITS} of {self._files[row_id >> _ROW_BITS]}"


def mark_exact_duplicates(
    batches: Iterable[OutcomeBatch], exempt_sources: Collection[int]
) -> Iterator[OutcomeBatch]:
    """Rows of `exempt_sources` are never marked."""
    codec, seen = _RowIdCodec(), dict[bytes, int]()
    for batch in batches:
        file_offset = codec.get_file_offset(batch)
        for outcome in batch.list_kept():
            if outcome.digest not in seen:
                seen[outcome.digest] = file_offset + outcome.row
            elif (
                batch.source in exempt_sources
            ):  # otherwise the shuffle would make the copies adjacent
                outcome.digest += b"%d" % (file_offset + outcome.row)
            else:
                outcome.reasons["duplicate"] = (
                    f"it repeats {codec.format_location(seen[outcome.digest])}"
                )
        yield batch


def mark_near_duplicates(
    spill_file: SpillFile,
    threshold: float,
    exempt_sources: Collection[int],
    temporary_directory: Path,
) -> Iterator[OutcomeBatch]:
    """Uses MinHash LSH: bands propose candidate pairs, and full signatures confirm them."""
    codec, row_ids = _RowIdCodec(), np.empty(spill_file.kept_count, np.int64)
    width = _choose_band_width(threshold)
    bands = np.empty((CHAT_HASH_COUNT // width, spill_file.kept_count), np.uint32)
    multipliers = np.random.default_rng(0).integers(1, 2**63, width, np.uint64) | 1
    signature_bytes, offset = (CHAT_HASH_COUNT + REPLY_HASH_COUNT) * 4, 0
    with (temporary_directory / "signatures").open("w+b") as file:
        for batch in spill_file:
            kept_outcomes, file_offset = batch.list_kept(), codec.get_file_offset(batch)
            signature_data = b"".join(outcome.signature for outcome in kept_outcomes)
            file.write(signature_data)
            parts = np.frombuffer(signature_data, np.uint32).reshape(-1, signature_bytes // 4)[
                :, : len(bands) * width
            ]
            rows = slice(offset, offset := offset + len(kept_outcomes))
            bands[:, rows] = (parts.reshape(-1, len(bands), width) @ multipliers >> 32).T
            row_ids[rows] = [file_offset + outcome.row for outcome in kept_outcomes]

        def read_signature(index: int) -> np.ndarray:
            file.seek(index * signature_bytes)
            return np.frombuffer(file.read(signature_bytes), np.uint32)

        for band in bands:  # replace each hash with the index of the first row that has it
            _, first_indices, groups = np.unique(band, return_index=True, return_inverse=True)
            band[:] = first_indices[groups]
        representatives = np.arange(spill_file.kept_count)
        # A row that is dissimilar to its bucket's first row may still match a later kept row.
        latest: dict[tuple[int, int], int] = {}
        has_candidate = (bands != representatives).any(0).tolist()
        index = -1
        for batch in spill_file:
            for outcome in batch.list_kept():
                if not has_candidate[index := index + 1]:
                    continue
                buckets = [b for b in enumerate(bands[:, index].tolist()) if b[1] != index]
                candidates = {int(representatives[first]) for _, first in buckets}
                candidates |= {latest[bucket] for bucket in buckets if bucket in latest}
                row_signature = np.frombuffer(outcome.signature, np.uint32)
                similarity, candidate = max(
                    (_estimate_similarity(row_signature, read_signature(r)), r) for r in candidates
                )
                if similarity >= threshold and batch.source not in exempt_sources:
                    representatives[index] = candidate
                    detail = (
                        f"it is {similarity:.0%} like "
                        f"{codec.format_location(int(row_ids[candidate]))}"
                    )
                    outcome.reasons["near_duplicate"] = detail
                else:
                    latest |= dict.fromkeys(buckets, index)
            yield batch


def _estimate_similarity(first: np.ndarray, second: np.ndarray) -> float:
    """Returns 0 if the replies differ, as for two questions about the same long passage."""
    matches = first == second
    has_similar_replies = (
        np.count_nonzero(matches[CHAT_HASH_COUNT:]) >= _MIN_REPLY_SIMILARITY * REPLY_HASH_COUNT
    )
    return (
        np.count_nonzero(matches[:CHAT_HASH_COUNT]) / CHAT_HASH_COUNT
        if has_similar_replies
        else 0.0
    )


def _choose_band_width(threshold: float) -> int:
    """Returns the widest band (fewest false candidates) whose recall is at least `_MIN_RECALL`."""
    return max(
        width
        for width in range(1, CHAT_HASH_COUNT // 4 + 1)
        if 1 - (1 - threshold**width) ** (CHAT_HASH_COUNT // width) >= _MIN_RECALL
    )
