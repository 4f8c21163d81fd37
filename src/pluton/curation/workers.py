"""Splits the source files into jobs for the row filter workers."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import msgspec

from pluton.curation.row_filter import RowFilterJob
from pluton.curation.settings import CurateSource
from pluton.data.io.records import Record
from pluton.data.io.rows import read_records
from pluton.distributed.job_executor import FileJobs

_JOB_ROWS, _JOB_CHARACTERS = 1000, 2**21


def build_filter_inputs(
    sources: Sequence[CurateSource], paths: Sequence[Sequence[Path]], names: Mapping[Path, str]
) -> list[FileJobs]:
    """`paths[i]` lists the files of `sources[i]`."""
    return [
        FileJobs(path, partial(_iter_filter_jobs, index, path, names[path], source.fields))
        for index, source in enumerate(sources)
        for path in paths[index]
    ]


def _iter_filter_jobs(
    source: int, path: Path, name: str, fields: Mapping[str, str]
) -> Iterator[RowFilterJob]:
    first_row, size = 1, 0
    records: list[Record] = []
    for record in read_records(path, fields):
        records.append(record)
        content = record[1]
        size += len(content if isinstance(content, str) else msgspec.json.encode(content))
        if len(records) == _JOB_ROWS or size >= _JOB_CHARACTERS:
            yield RowFilterJob(source, name, first_row, records, path)
            first_row, records, size = first_row + len(records), [], 0
    if records:
        yield RowFilterJob(source, name, first_row, records, path)
