"""Runs jobs in this process, in a process pool or on a Ray cluster, with identical results."""

import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from pluton.core.batching import batch_by_size
from pluton.core.errors import UserError
from pluton.distributed.cluster import Cluster
from pluton.distributed.process_pool import map_in_processes
from pluton.distributed.ray.data import RayDataExecutor, check_shared_path

_WORKERS_PER_READER = 8  # workers
_JOB_CHARACTERS = 2**19


class FileJobs(NamedTuple):
    path: Path
    read_jobs: Callable[[], Iterable[Any]]  # reads the file


class JobExecutor(ExitStack):
    """Yields results in job order, and raises a UserError at the position of its job.

    A worker unpickles `function` once, and may run a job twice. Exiting the block stops all jobs.
    """

    def __init__(
        self,
        cluster: Cluster | None = None,
        scratch_directory: Path = Path(),
        processes: int | None = 1,
    ) -> None:
        """All nodes must see `scratch_directory`. `processes=None` uses the local CPU count."""
        super().__init__()
        self._processes, self._ray = processes, None
        if cluster and cluster.address:
            self._ray = self.enter_context(RayDataExecutor(cluster, scratch_directory))

    def map[J, R](self, function: Callable[[J], R], jobs: Iterable[J]) -> Iterator[R]:
        errors: list[UserError] = []
        jobs = _iterate_until_error(jobs, errors)
        if self._ray:
            pickled = (pickle.dumps(job) for job in jobs)
            results = self._ray.map_jobs(partial(_run_pickled_job, function), pickled, len)
        else:
            results = map_in_processes(function, jobs, self._processes)
        yield from self._close_on_exit(results)
        if errors:
            raise errors[0]

    def map_files(
        self, function: Callable[[Any], Any] | None, files: Sequence[FileJobs]
    ) -> Iterator[Any]:
        """If `function` is None, the results are the jobs themselves."""
        if self._ray and all(file.path.is_file() for file in files):  # workers cannot read a pipe
            sizes = {file.path: file.path.stat().st_size for file in files}
            # Each file has one reader, so a few large files are split into jobs in this process.
            min_reader_count = min(self._ray.cpu_count, _WORKERS_PER_READER)
            if sum(sizes.values()) >= min_reader_count * max(sizes.values()):
                results = self._ray.map_jobs(
                    partial(_run_file_jobs, function), files, lambda f: sizes[f.path]
                )
                return self._close_on_exit(results)
        jobs = (job for file in files for job in file.read_jobs())
        return self.map(function, jobs) if function else jobs

    def _close_on_exit[R](self, results: Generator[R]) -> Iterator[R]:
        return self.enter_context(closing(results))


def map_on_all_cores[J, R](function: Callable[[J], R], items: Iterable[J]) -> Iterator[R]:
    """A parallel `map` that batches small items. A short input starts no worker process."""
    errors: list[UserError] = []
    jobs = batch_by_size(
        _iterate_until_error(items, errors), _JOB_CHARACTERS, lambda item: len(repr(item))
    )
    with closing(map_in_processes(partial(_map_batch, function), jobs, None)) as results:
        yield from chain.from_iterable(results)
    if errors:
        raise errors[0]


def _map_batch[J, R](function: Callable[[J], R], items: list[J]) -> list[R]:
    return [function(item) for item in items]


def _iterate_until_error[J](jobs: Iterable[J], errors: list[UserError]) -> Iterator[J]:
    """Defers a read error, so the prefetch depth does not decide which error is raised first."""
    try:
        yield from jobs
    except UserError as error:
        errors.append(error)


def _run_pickled_job[R](function: Callable[[Any], R], job: bytes) -> Iterable[R]:
    return [function(pickle.loads(job))]


def _run_file_jobs(function: Callable[[Any], Any] | None, file: FileJobs) -> Iterable[Any]:
    check_shared_path(file.path)
    return map(function, file.read_jobs()) if function else file.read_jobs()
