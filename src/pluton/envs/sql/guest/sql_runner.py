"""Runs gold queries or grades a reply, inside the sandbox. It prints one line per result."""

from __future__ import annotations

import marshal
import sqlite3
import sys
import time
from collections import Counter
from itertools import islice

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pluton.envs.sql.guest.sql_results import (
        Rows,
        describe_difference,
        find_tied_spans,
        matches_spans,
        round_floats,
    )
else:
    from sql_results import describe_difference, find_tied_spans, matches_spans, round_floats

_READ_ACTIONS = (
    *(sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ),
    *(sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE),
)
_QUERY_ERRORS = (sqlite3.Error, sqlite3.Warning, MemoryError, ValueError, OverflowError)
_TABLES = "FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"


class ReadOnlyDatabase:
    def __init__(self, script: str | None, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        uri = ":memory:" if script else "file:database?mode=ro&immutable=1"
        # A cached statement would bypass `_authorize`.
        self._connection = sqlite3.connect(uri, uri=True, isolation_level=None, cached_statements=0)
        self._connection.executescript(f"{script or ''}\n;")
        self._connection.executescript("PRAGMA temp_store = MEMORY; PRAGMA query_only = ON")
        self._connection.text_factory = lambda text: text.decode(errors="surrogateescape")
        self._tables = {name.lower() for (name,) in self.run_query(f"SELECT name {_TABLES}")[1]}
        self._connection.set_authorizer(self._authorize)

    def _authorize(self, action: int, table: str | None, *_: Any) -> int:
        self.has_read_table |= action == sqlite3.SQLITE_READ and str(table).lower() in self._tables
        # SQLite requests this action when it initializes a table function such as json_each.
        is_function_setup = (action, table) == (sqlite3.SQLITE_UPDATE, "sqlite_master")
        return (
            sqlite3.SQLITE_OK
            if action in _READ_ACTIONS or is_function_setup
            else sqlite3.SQLITE_DENY
        )

    def run_query(self, query: str, max_rows: int | None = None) -> tuple[int, Rows]:
        """Returns the column count and at most `max_rows` rows."""
        self.has_read_table: bool = False
        deadline = time.process_time() + self._timeout_seconds
        self._connection.set_progress_handler(lambda: time.process_time() > deadline, 10_000)
        cursor = self._connection.execute(query)
        if not cursor.description:
            raise sqlite3.Error("it is not a SELECT")
        return len(cursor.description), list(map(round_floats, islice(cursor, max_rows)))


def _print_result(value: Any) -> None:
    print(ascii(value), flush=True)


def _run_gold_queries(database: ReadOnlyDatabase, queries: list[str]) -> None:
    _print_result([text for (text,) in database.run_query(f"SELECT sql {_TABLES}")[1]])
    for query in queries:
        try:
            _print_result(len(database.run_query(query)[1]))
        except _QUERY_ERRORS as error:
            _print_result(str(error) or "it ran out of memory")


def _grade_query(
    database: ReadOnlyDatabase, gold: str, order: tuple[str, int] | None, reply: str
) -> tuple[bool, str]:
    expected_column_count, expected = database.run_query(gold)
    requires_table = database.has_read_table
    _print_result("ready")
    try:
        column_count, rows = database.run_query(reply, len(expected) + 1)
        if column_count != expected_column_count:
            return False, f"expected {expected_column_count} column(s), got {column_count}"
        if requires_table and not database.has_read_table:
            return False, "it reads no table, but the gold query does"
        if len(rows) == len(expected) and _match_rows(database, rows, expected, order):
            return True, f"it gives the expected {len(expected)} row(s)"
        return False, describe_difference(rows, expected)
    except _QUERY_ERRORS as error:
        if str(error) == "interrupted":
            return False, "timeout: it exceeded `time_limit`"
        return False, f"SQL error: {str(error)[:200] or 'out of memory'}"


def _match_rows(
    database: ReadOnlyDatabase, rows: Rows, expected: Rows, order: tuple[str, int] | None
) -> bool:
    if not order:
        return matches_spans(rows, [(len(expected), Counter(expected))])
    if matches_spans(rows, [(1, Counter([row])) for row in expected]):
        return True
    query_without_limit, start = order
    columns = range(1, len(expected[0]) + 1)
    try:
        ascending, descending = (
            database.run_query(
                query_without_limit + "".join(f", {i} {direction}" for i in columns)
            )[1]
            for direction in ("ASC", "DESC")
        )
    except _QUERY_ERRORS:
        return False  # the gold query's ties are unknown, so only its exact order is accepted
    return matches_spans(rows, find_tied_spans(ascending, descending, start, len(expected)))


def main() -> None:
    action, script, seconds, *arguments = marshal.load(sys.stdin.buffer)
    database = ReadOnlyDatabase(script, seconds)
    if action == "try":
        _run_gold_queries(database, *arguments)
    else:
        _print_result(_grade_query(database, *arguments))


if __name__ == "__main__":
    main()
