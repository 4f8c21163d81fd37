"""Collects and deduplicates a plan's errors and warnings, to report them together."""

from collections.abc import Iterator
from contextlib import contextmanager

from pluton.core.errors import RunError, UserError


class Diagnostics:
    def __init__(self) -> None:
        self.problems: dict[str, list[str]] = {}  # message -> locations
        self._warnings: dict[str, list[str]] = {}

    @contextmanager
    def collect_errors(self, location: str = "") -> Iterator[None]:
        try:
            yield
        except (UserError, RunError, OSError) as error:
            self.problems.setdefault(str(error).removeprefix(f"{location}: "), []).append(location)

    def warn(self, stage: str, text: str) -> None:
        self._warnings.setdefault(text, []).append(stage)

    def format_messages(self) -> tuple[list[str], list[str]]:
        """Returns the error lines and the warning lines."""
        return _format_messages(self.problems), _format_messages(self._warnings)


def _format_messages(locations_by_message: dict[str, list[str]]) -> list[str]:
    prefixes = {
        text: ", ".join(filter(None, dict.fromkeys(locations)))
        for text, locations in locations_by_message.items()
    }
    return [f"{prefix}: {text}" if prefix else text for text, prefix in prefixes.items()]
