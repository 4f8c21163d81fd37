"""The `sql` environment: reward 1 for a query that returns the gold query's rows, else 0."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from pluton.chat.renderer import ChatRenderer
from pluton.core.console import log_info
from pluton.core.errors import GraderFault, UserError, error_context
from pluton.core.messages import Conversation, Message
from pluton.core.settings import DirectorySetting
from pluton.data.io.discovery import find_files
from pluton.data.io.rows import Row, read_rows
from pluton.envs.base import Environment, Grade, quote_value
from pluton.envs.code.env import append_hint, grade_in_sandbox
from pluton.envs.code.tasks import get_nonempty_field
from pluton.envs.sandbox import CommandRunner, Sandbox
from pluton.envs.sandbox.settings import SandboxedSettings
from pluton.envs.sql.databases import Database, QueryRunner, resolve_database
from pluton.envs.sql.text import extract_query

_VALIDATION_BATCH_SIZE = 256
_MAX_QUERY_CHARACTERS = 1_000_000


class SqlSettings(SandboxedSettings):
    env: Literal["sql"] = "sql"
    databases: DirectorySetting | None = None
    keep_empty: bool = False

    task_keys = ("query", "database", "db_id", "sql_context", "evidence")

    def open(self) -> Environment:
        return SqlEnvironment(self)

    def iter_rows_with_databases(self) -> Iterator[tuple[Row, Database]]:
        root = Path(self.databases) if self.databases else None
        for path in find_files(self.data):
            for row in read_rows([path], self.fields):
                with error_context(row.location):
                    database = resolve_database(row.values, path.parent, root)
                yield row, database

    def files_read(self) -> list[Path]:
        databases = (database for _, database in self.iter_rows_with_databases())
        return list(dict.fromkeys(path for path in databases if isinstance(path, Path)))


def _get_gold_query(task: dict[str, Any]) -> str:
    for key in ("query", "SQL", "sql"):  # Spider's `sql` is a parse tree
        if isinstance(query := task.get(key), str) and query.strip():
            return query
    raise UserError(
        "an SQL task needs its gold `query`. If the column has another name, map it with `fields`."
    )


class SqlEnvironment(Environment):
    settings: SqlSettings

    def __init__(self, settings: SqlSettings) -> None:
        super().__init__(settings)
        self._sandbox = Sandbox(settings.timeout)
        self._schemas: dict[Database, str] = {}
        self._results: dict[tuple[Database, str], int | str] = {}  # row count, or error message

    def iter_rows(self, chat: ChatRenderer | None) -> Iterator[Row]:
        runs_episodes = chat is not None or self.settings.is_evaluated
        skips_empty = runs_episodes and not self.settings.keep_empty
        task_count, empty_locations = 0, []
        try:
            for row, database in self._iter_executed_rows():
                task_count += 1
                if self._results[database, _get_gold_query(row.values)] == 0:
                    empty_locations.append(row.location)
                    if skips_empty:
                        continue
                path_field = {"database": str(database)} if isinstance(database, Path) else {}
                yield Row(row.values | path_field, row.location)
        finally:  # `limit` may close the generator early
            if empty_locations:
                skip_notice = " They are skipped, unless `keep_empty` is set." * skips_empty
                log_info(
                    f"The gold query of {len(empty_locations)} of {task_count} tasks returns no "
                    "rows, so any empty result earns the reward. "
                    f"The first is {empty_locations[0]}.{skip_notice}"
                )
        if skips_empty and len(empty_locations) == task_count:
            raise UserError("no gold query returns any rows. Check that the databases have data.")

    def _iter_executed_rows(self) -> Iterator[tuple[Row, Database]]:
        """Runs gold queries in batches. One sandbox per query would make loading take minutes."""
        rows = self.settings.iter_rows_with_databases()
        while batch := list(islice(rows, _VALIDATION_BATCH_SIZE)):
            queries: dict[Database, dict[str, Row]] = defaultdict(dict)
            for row, database in batch:
                with error_context(row.location):
                    queries[database].setdefault(_get_gold_query(row.values), row)
            for database, first_rows in queries.items():
                with error_context(next(iter(first_rows.values())).location):
                    self._run_gold_queries(database, list(first_rows))
            yield from batch

    def _run_gold_queries(self, database: Database, queries: list[str]) -> None:
        if not (
            new_queries := [query for query in queries if (database, query) not in self._results]
        ):
            return
        runner = QueryRunner(
            database,
            self.settings.get_limits(),
            CommandRunner(self.settings.timeout * len(new_queries)),
        )
        try:
            self._schemas[database], results = runner.run_gold_queries(new_queries)
        except GraderFault as error:
            raise UserError(f"the gold query could not be run: {error}.") from None
        self._results |= {
            (database, q): result for q, result in zip(new_queries, results, strict=True)
        }

    def validate_task(self, task: dict[str, Any]) -> None:
        database, gold = resolve_database(task), _get_gold_query(task)
        self._run_gold_queries(database, [gold])
        if isinstance(error_message := self._results[database, gold], str):
            error_message = (
                "it took longer than `time_limit`"
                if error_message == "interrupted"
                else error_message
            )
            raise UserError(
                f"the gold query fails on SQLite: {error_message}. Fix or remove the task."
            )

    def build_prompt(self, task: dict[str, Any]) -> Conversation:
        database = resolve_database(task)
        self._run_gold_queries(database, [_get_gold_query(task)])
        if not any(
            get_nonempty_field(task, key)
            for key in ("responses_create_params", "prompt", "messages")
        ):
            task = task | {"prompt": get_nonempty_field(task, "sql_prompt")}
        conversation = super().build_prompt(task)
        evidence = str(
            get_nonempty_field(task, "evidence") or ""
        ).strip()  # BIRD's external knowledge
        if evidence and not any(evidence in message.content for message in conversation.messages):
            conversation = append_hint(conversation, f"Hint: {evidence}", self.settings.instruction)
        *messages, last = conversation.messages
        if any("CREATE TABLE" in message.content for message in conversation.messages):
            return conversation  # the prompt already contains the schema
        content = (
            f"A SQLite database has these tables:\n\n```sql\n{self._schemas[database]}\n```\n\n"
            f"Write one query, in a fenced block, that answers this:\n\n{last.content}"
        )
        return replace(conversation, messages=(*messages, replace(last, content=content)))

    def get_example_reply(self, task: dict[str, Any]) -> str:
        return f"```sql\n{_get_gold_query(task).strip()}\n```"

    async def grade(self, task: dict[str, Any], reply: Message) -> Grade:
        def grade_query(run: CommandRunner) -> Grade:
            if not (query := extract_query(reply.content)):
                return Grade(0.0, "the reply has no query")
            if len(query) > _MAX_QUERY_CHARACTERS:
                return Grade(0.0, f"the query has over {_MAX_QUERY_CHARACTERS:,} characters")
            queries = QueryRunner(resolve_database(task), self.settings.get_limits(), run)
            is_correct, reason = queries.compare_results(_get_gold_query(task), query)
            return Grade(float(is_correct), f"{quote_value(query)}: {reason}")

        return await grade_in_sandbox(self._sandbox, grade_query)

    def close(self) -> None:
        self._sandbox.close()
