"""The process group that this process is a rank of. Importing it does not import PyTorch."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING

from pluton.core.process import override_setting

if TYPE_CHECKING:
    from pluton.distributed.controller import RankController

_current: list[Callable[[], "RankController"]] = []  # torch has one default process group


def get_rank_controller() -> "RankController | None":
    """Returns the run's controller, or None in a single-rank run."""
    return _current[0]() if _current else None


@contextmanager
def process_group_scope(
    controller_context: AbstractContextManager["RankController"],
) -> Iterator[None]:
    """Starts the ranks lazily, on the first call of `get_rank_controller`."""
    with ExitStack() as stack:
        _current.append(cache(lambda: stack.enter_context(controller_context)))
        stack.callback(_current.clear)
        yield


def run_worker_rank(controller_context: AbstractContextManager["RankController"]) -> bool:
    """The main function of a nonzero rank. Returns whether it finished without an error."""
    with process_group_scope(controller_context):
        controller = get_rank_controller()
        assert controller
        # Signals reach every rank, and rank 0 needs the others to write its last checkpoint.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            override_setting(
                partial(signal.getsignal, signal_number),
                partial(signal.signal, signal_number),
                signal.SIG_IGN,
            )
        return controller.serve_calls()
