"""Locates a task's database, and runs queries on it in the sandbox."""

import ast
import marshal
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pluton.core.errors import GraderFault, UserError
from pluton.data.io.rows import format_row_keys
from pluton.envs.code.grading import format_exceeded_limit
from pluton.envs.code.tasks import get_nonempty_field
from pluton.envs.sandbox import (
    Command,
    CommandResult,
    CommandRunner,
    Limits,
    compile_scripts,
    python,
)
from pluton.envs.sql.text import parse_ordering

Database = Path | str  # a file, or the script that creates the database

_QUERIES_PER_GRADING = 4  # the gold query, the reply, and two to find ties


def resolve_database(
    task: dict[str, Any], directory: Path = Path(), root: Path | None = None
) -> Database:
    """Locates the database. `directory` holds the task's file, and `root` is `databases`."""
    if (
        not str(dialect := get_nonempty_field(task, "sql_dialect") or "sqlite")
        .lower()
        .startswith("sqlite")
    ):
        raise UserError(
            f"the task's `sql_dialect` is {dialect}, and `sql` runs only SQLite. "
            "Keep only the rows whose `sql_dialect` is sqlite."
        )
    if (name := get_nonempty_field(task, "database")) is not None:
        candidate_paths = [(root or directory) / Path(str(name)).expanduser()]
    elif script := get_nonempty_field(task, "sql_context"):
        return str(script)
    elif (name := get_nonempty_field(task, "db_id")) is not None:
        root = root or directory / "database"
        candidate_paths = [root / str(name) / f"{name}.sqlite", root / f"{name}.sqlite"]
    else:
        raise UserError(
            f"an SQL task needs a `database`, a `db_id` or an `sql_context`, and has only "
            f"{format_row_keys(task)}. If the column has another name, map it with `fields`."
        )
    try:
        path = next(filter(Path.is_file, candidate_paths)).resolve()
    except StopIteration, OSError:
        raise UserError(
            f"there is no database {str(candidate_paths[0])[:300]}. "
            "Set `databases` to its directory."
        ) from None
    if (wal_path := Path(f"{path}-wal")).exists() and wal_path.stat().st_size:
        raise UserError(
            f"{path} has changes that are only in {wal_path.name}. Close the program that "
            "writes it, or run `PRAGMA wal_checkpoint(TRUNCATE)` on it."
        )
    return path


@dataclass(frozen=True)
class QueryRunner:
    database: Database
    limits: Limits
    run: CommandRunner

    def _run_action(self, action: str, query_count: int, *arguments: Any) -> CommandResult:
        script = self.database if isinstance(self.database, str) else None
        command = Command(
            python("-S", "sql_runner.pyc"),
            compile_scripts("sql/guest", "sql_runner", "sql_results"),
            {"database": self.database} if isinstance(self.database, Path) else {},
            marshal.dumps((action, script, self.limits.seconds, *arguments)),
            # The runner times each query, but cannot interrupt one inside an SQL function.
            replace(self.limits, seconds=self.limits.seconds * query_count + 1),
        )
        return self.run(command)

    def run_gold_queries(self, queries: list[str]) -> tuple[str, list[int | str]]:
        """Returns the schema, and each query's row count or error message."""
        outcome = self._run_action("try", len(queries), queries)
        if not outcome.stdout:
            name = self.database if isinstance(self.database, Path) else "`sql_context`"
            raise UserError(f"SQLite cannot read {name}: {outcome.cause}.")
        tables, *results = map(ast.literal_eval, outcome.stdout.split("\n")[:-1])
        schema = "\n".join(f"{table};" for table in tables).encode(errors="replace").decode()
        return schema, results + [outcome.cause] * (len(queries) - len(results))

    def compare_results(self, gold: str, reply: str) -> tuple[bool, str]:
        """Returns whether the query `reply` gives the rows of `gold`, and the reason."""
        outcome = self._run_action("grade", _QUERIES_PER_GRADING, gold, parse_ordering(gold), reply)
        if not outcome.stdout:
            raise GraderFault(f"the gold query failed: {outcome.cause}")
        if len(lines := outcome.stdout.split("\n")) != 3:
            return False, format_exceeded_limit(outcome, self.limits)
        is_correct, reason = ast.literal_eval(lines[1])
        return is_correct, " ".join(reason.encode(errors="replace").decode().split())
