"""The errors that users see as a message rather than a traceback."""

import difflib
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# Match a URL's credentials, whose password may have an unescaped slash, and its query string.
_URL_CREDENTIALS = re.compile(r"(?<=://)(?:[^\s/:]*:(?!\d+/)(?:(?!://)\S)*|[^\s/]*)@")
_URL_QUERY = re.compile(r"(://(?:(?!://)[^\s?])*\?)[\w=&%+./~-]+")


def redact_url_secrets(text: str) -> str:
    return _URL_QUERY.sub(r"\1***", _URL_CREDENTIALS.sub("***@", text))


class UserError(Exception):
    """Invalid user input. The message names the location and the fix."""

    def __str__(self) -> str:
        """Redacts URL secrets, since the message quotes user input and is saved in logs."""
        return redact_url_secrets(super().__str__())


class RunError(Exception):
    """A runtime failure after the input was validated."""


class GradingError(RunError):
    """No reply could be scored. It is raised before any update, so the state is consistent."""


class RankLostError(RunError):
    """A training rank died or is unreachable. The last checkpoint is complete."""


class GraderFault(Exception):
    """One reply could not be scored. The message states the cause, without a traceback."""


def format_error(error: BaseException) -> str:
    """Returns a one-line description, with the innermost frame that is not in a library."""
    if isinstance(error, GraderFault | UserError):
        return str(error)
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    frames = traceback.extract_tb(error.__traceback__)
    last_frame = (
        [frame for frame in frames if not frame.filename.startswith(libraries)] or frames
    )[-1]
    return f"{type(error).__name__}: {error} ({last_frame.filename}, line {last_frame.lineno})"


@contextmanager
def error_context(location: str) -> Iterator[None]:
    """Prefixes `location` to the message of a UserError that is raised in the block."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{location}: {error}") from None


def format_suggestion(name: str, known: Iterable[str]) -> str:
    choices = list(known)
    if close_matches := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean `{close_matches[0]}`?"
    return f"Choose from: {', '.join(choices)}."


class CallFailedError(GraderFault):
    """A call raised, crashed or timed out. A reply can cause this, so graders score it as wrong."""
