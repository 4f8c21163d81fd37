"""Runs a stream of jobs with Ray Data, one round of tasks at a time.

Jobs and results go through a shared directory, not Ray's object store. A result can thus have any
size, and no task holds a CPU while its output is queued, which would starve the next step.
"""

import logging
import os
import pickle
import secrets
import shutil
import socket
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, chdir, closing, redirect_stdout, suppress
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pluton.core.batching import batch_by_size
from pluton.core.errors import RunError, UserError
from pluton.core.files import add_path_to_errors
from pluton.core.process import configure_process
from pluton.distributed.cluster import Cluster
from pluton.distributed.ray.actors import extend_import_path

_TASK_BYTES = 2**22
_TASKS_PER_CORE = 4  # per round; two rounds run concurrently
_MAX_ATTEMPTS = 3  # for a task whose worker dies


class RayDataExecutor(ExitStack):
    def __init__(self, cluster: Cluster, scratch_directory: Path) -> None:
        super().__init__()
        self._ray, self._scratch = cluster.connect(), scratch_directory.absolute()
        self.cpu_count = max(int(self._ray.cluster_resources().get("CPU", 0)), 1)
        # A run's own ranks may hold every CPU while they wait for this work.
        self._cpus_per_task = int(self._ray.available_resources().get("CPU", 0) >= 1)
        import ray.data  # noqa: F401  # which sets its logger up

        logger = logging.getLogger("ray.data")
        self.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        self.enter_context(redirect_stdout(sys.stderr))  # Ray prints worker deaths to stdout

    def map_jobs[J, R](
        self, function: Callable[[J], Iterable[R]], jobs: Iterable[J], get_size: Callable[[J], int]
    ) -> Generator[R]:
        """Yields the results in job order."""
        directory = self._scratch / f".tasks-{secrets.token_hex(8)}"
        directory.mkdir(parents=True)
        try:
            (directory / "work").write_bytes(pickle.dumps(function))
            tasks = _write_tasks(batch_by_size(jobs, _TASK_BYTES, get_size), directory)
            with ExitStack() as rounds:
                previous_round: Iterable[Path] = ()
                while task_indices := list(islice(tasks, _TASKS_PER_CORE * self.cpu_count)):
                    done = rounds.enter_context(closing(self._run_round(task_indices, directory)))
                    # `next` starts this round while the previous round's results are consumed.
                    for path in chain(previous_round, [next(done)]):
                        yield from _consume_results(path)
                    previous_round = done
                for path in previous_round:
                    yield from _consume_results(path)
        finally:
            with suppress(OSError):  # so that a task that is still stopping can add no file
                directory = directory.rename(directory.with_suffix(".over"))
            shutil.rmtree(directory, ignore_errors=True)

    def _run_round(self, task_indices: list[int], directory: Path) -> Generator[Path]:
        ray = self._ray
        tasks = ray.data.from_items(task_indices, override_num_blocks=len(task_indices))
        tasks.context.execution_options.preserve_order = True
        tasks.context.enable_progress_bars = tasks.context.print_on_execution_start = False
        tasks.context.execution_no_progress_timeout_s = -1  # a task may be a very large file
        task = partial(_run_task, directory=directory, cwd=Path.cwd(), import_paths=sys.path)
        pool = ray.data.TaskPoolStrategy(min(self.cpu_count, len(task_indices)))
        done = tasks.map(task, compute=pool, num_cpus=self._cpus_per_task)
        try:
            # Prefetching would delay each task's result until the next task has finished.
            with closing(iter(done.iter_batches(batch_size=None, prefetch_batches=0))) as blocks:
                for block in blocks:
                    for path, encoded_error in zip(block["path"], block["fault"], strict=True):
                        if encoded_error:
                            raise pickle.loads(bytes.fromhex(encoded_error))
                        yield Path(path)
        except ray.exceptions.RayError as error:
            raise RunError(f"The work on the cluster failed: {error}") from None


def _write_tasks[J](tasks: Iterable[list[J]], directory: Path) -> Iterator[int]:
    for task_index, jobs in enumerate(tasks):
        with add_path_to_errors(directory), (directory / f"{task_index}.jobs").open("wb") as file:
            pickle.dump(jobs, file)
        yield task_index


def _consume_results(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        while file.peek(1):
            if isinstance(result := pickle.load(file), UserError):
                raise result
            yield result
    for suffix in (".jobs", ".tries"):
        path.with_suffix("").with_suffix(suffix).unlink()
    path.unlink()


def check_shared_path(path: Path) -> None:
    if not path.exists():
        raise UserError(
            f"`cluster`: the node {socket.gethostname()} cannot see {path}. Data, rules, the "
            "output directory and PLUTON_CACHE must be on a file system that all nodes share."
        )


def _run_task(
    row: dict[str, int], directory: Path, cwd: Path, import_paths: list[str]
) -> dict[str, str]:
    """Runs on a worker, with the driver's working directory and import path."""
    configure_process()
    extend_import_path(import_paths)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # a task is given one core
    # The name is unique, since a node that Ray considers dead may still be writing.
    path = directory / f"{row['item']}.{secrets.token_hex(4)}.results"
    try:
        check_shared_path(directory)
        _record_attempt(directory / f"{row['item']}.tries")
        jobs = pickle.loads((directory / f"{row['item']}.jobs").read_bytes())
        with (
            chdir(cwd if cwd.is_dir() else directory),
            redirect_stdout(sys.stderr),
            add_path_to_errors(path),
            path.open("wb") as file,
        ):
            try:
                for result in chain.from_iterable(map(_load_function(directory), jobs)):
                    pickle.dump(result, file)
            except UserError as error:  # raised in the driver after the preceding results
                pickle.dump(error, file)
    except (UserError, RunError, OSError) as error:
        return {"path": "", "fault": pickle.dumps(error).hex()}
    return {"path": str(path), "fault": ""}


def _record_attempt(path: Path) -> None:
    """Limits the attempts of a task, since Ray Data would retry indefinitely."""
    with path.open("ab") as file:
        if file.tell() >= _MAX_ATTEMPTS:
            raise RunError(
                "Workers on the cluster keep dying at the same rows, possibly out of memory."
            )
        file.write(b".")


@lru_cache(2)  # one step's tasks come between those of the next
def _load_function(directory: Path) -> Any:
    return pickle.loads((directory / "work").read_bytes())
