"""Classifies grading failures, so that a reply gains nothing by causing one.

An outage leaves the reply unscored. Any other failure gives it the minimum reward.
"""

import asyncio
import socket
from collections import Counter
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass, replace
from urllib.error import HTTPError, URLError

from pluton.core import interrupt
from pluton.core.errors import CallFailedError, GraderFault, format_error
from pluton.core.policy import Rollout

_MAX_MESSAGE_CHARACTERS = 1000
_MAX_CAUSE_DEPTH = 8
# HTTP and database clients each define their own connection errors, with no common base class.
_CONNECTION_ERROR_NAMES = {
    "APIConnectionError",
    "ClientConnectionError",
    "ConnectError",
    "ConnectTimeout",
    "ConnectionError",
    "NetworkError",
    "NewConnectionError",
    "RemoteProtocolError",
}


class ReplyError(GraderFault):
    """Grading failed on this reply, and not because of an outage. The message is the cause."""


@dataclass(frozen=True)
class GradingFailure:
    cause: str
    is_outage: bool

    @staticmethod
    def from_error(error: BaseException) -> "GradingFailure":
        return GradingFailure(truncate_message(format_error(error)), is_outage(error))

    def as_error(self) -> GraderFault:
        return (GraderFault if self.is_outage else ReplyError)(self.cause)

    def apply(self, rollout: Rollout) -> Rollout:
        """The reward of 0 is provisional: `apply_min_reward` lowers it if rewards are negative."""
        if self.is_outage:
            return replace(rollout, reward=None, failure=self.cause, reason="")
        return replace(
            rollout,
            reward=min(rollout.reward or 0.0, 0.0),
            failure=self.cause,
            reason=f"grading failed on this reply: {self.cause}",
            use_min_reward=True,
        )


def is_outage(error: BaseException) -> bool:
    """Whether `error`, or one that it was raised from, reports an unavailable service."""
    for _ in range(_MAX_CAUSE_DEPTH):
        if isinstance(error, GraderFault):
            return not isinstance(error, ReplyError | CallFailedError)
        if status := _get_http_status(error):
            return status >= 500 or status == 429
        if isinstance(error, BrokenPipeError):  # usually a subprocess that ran the reply
            return False
        if isinstance(error, URLError) and _is_invalid_url(error.reason):
            return False
        class_names = {base.__name__ for base in type(error).__mro__}
        if class_names & _CONNECTION_ERROR_NAMES or isinstance(error, URLError | socket.gaierror):
            return True
        cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error.__cause__
        if cause is None:
            break
        error = cause
    return False


def _is_invalid_url(reason: object) -> bool:
    """Whether a URLError's `reason` is a malformed URL or an unreadable `file:` path."""
    is_file_error = isinstance(reason, OSError) and reason.filename is not None
    return is_file_error or str(reason).startswith(("unknown url type", "no host given", "file"))


def _get_http_status(error: BaseException) -> int | None:
    if isinstance(error, HTTPError):
        return error.code
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(holder, name, None), int) and 400 <= status < 600:
                return status
    return None


def truncate_message(text: str) -> str:
    """Returns one line of valid UTF-8. It keeps both ends, as an error's location comes last."""
    if len(text) > _MAX_MESSAGE_CHARACTERS:
        half = _MAX_MESSAGE_CHARACTERS // 2
        text = f"{text[:half]} ... {text[-half:]}"
    return " ".join(text.encode(errors="backslashreplace").decode().split())


def get_min_reward(rollouts: Iterable[Rollout], initial: float = 0.0) -> float:
    return min([initial, *(r.reward for r in rollouts if r.reward is not None)])


def apply_min_reward(rollouts: Iterable[Rollout], min_reward: float) -> list[Rollout]:
    """Lowers each rollout with `use_min_reward` to a negative `min_reward`."""
    return [
        replace(r, reward=min_reward)
        if r.use_min_reward and r.reward is not None and min_reward < 0
        else r
        for r in rollouts
    ]


def summarize_failures(failures: Iterable[tuple[float | None, str]], reply_count: int) -> list[str]:
    """Takes the (reward, cause) of each failure. Returns a line for each class of failure."""
    counts, first_causes = Counter[bool](), dict[bool, str]()
    for reward, cause in failures:
        counts[reward is None] += 1
        first_causes.setdefault(reward is None, cause)
    return [
        f"Grading failed for {counts[is_unscored]} of {reply_count} replies, which "
        f"{'are unscored' if is_unscored else 'count as wrong'}: {cause}"
        for is_unscored, cause in first_causes.items()
    ]


async def capture_failure[T](grading: Awaitable[T]) -> tuple[T | None, GradingFailure | None]:
    """Returns the result of `grading`, or its failure."""
    try:
        return await grading, None
    except interrupt.StopRequested:
        raise
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return None, GradingFailure.from_error(
            error
        )  # of something that the grader was waiting for
    except (Exception, SystemExit) as error:
        return None, GradingFailure.from_error(error)
