import asyncio
import random
import sqlite3
from contextlib import closing
from itertools import permutations

import pytest

import pluton
from pluton.core.errors import UserError
from pluton.core.messages import Message
from pluton.data.io.rows import read_rows
from pluton.envs.sql.env import SqlSettings
from pluton.envs.sql.guest.sql_results import find_tied_spans, matches_spans
from pluton.envs.task_set import TaskSet
from tests.helpers.sandbox import sandbox  # noqa: F401
from tests.helpers.support import write_rows

SCRIPT = (
    "CREATE TABLE t (name TEXT, age INT);"
    "INSERT INTO t VALUES ('a', 30), ('b', 30), ('c', 20), ('d', NULL);"
)
NAMES_QUERY = "SELECT name FROM t"
INFINITE_CTE = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r) "


def write_database(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(SCRIPT)
    return path


@pytest.fixture(scope="module")
def grade(tmp_path_factory):
    database = write_database(tmp_path_factory.mktemp("sql") / "a b?.sqlite")
    before = database.read_bytes()
    environment = SqlSettings(data="unread", time_limit=0.3, memory_limit=128).open()

    def grade(gold, reply):
        task = {"database": str(database), "query": gold}
        reward = asyncio.run(environment.grade(task, Message("assistant", reply))).reward
        assert database.read_bytes() == before and list(database.parent.iterdir()) == [database]
        return reward

    return grade


@pytest.mark.parametrize(
    ("gold", "reply", "reward"),
    [
        (
            NAMES_QUERY,
            "So:\n```sql\nSELECT name AS n FROM t ORDER BY 1 DESC; -- all\n```\n```\na\n```",
            1,
        ),
        (NAMES_QUERY, "`select name from t`", 1),
        (NAMES_QUERY, """SELECT value FROM json_each('["a", "b", "c", "d"]')""", 0),
        (NAMES_QUERY, "SELECT value FROM t, json_each(json_array(name))", 1),
        (NAMES_QUERY, f"```sql\n{NAMES_QUERY}\n``` Done.", 1),
        (NAMES_QUERY, f"<answer>```sql\n{NAMES_QUERY}\n```</answer>", 1),
        (NAMES_QUERY, f"<answer>{NAMES_QUERY};</answer>", 1),
        (NAMES_QUERY, f"Here is the query:\n\n{NAMES_QUERY};\n\nIt lists them.", 1),
        (NAMES_QUERY, f"Try this:\n{NAMES_QUERY};\nOr else:\nSELECT age FROM t;", 0),
        (NAMES_QUERY, f"```sql\n{NAMES_QUERY};\n```\nBreakdown:\n```sql\nSELECT name\n```", 1),
        (
            NAMES_QUERY,
            f"```sql\n{NAMES_QUERY} WHERE age\n```\nRather:\n```sql\n{NAMES_QUERY}\n```",
            1,
        ),
        (NAMES_QUERY, f"```sql\n{NAMES_QUERY}\n```\nRather:\n```sql\nSELECT age FROM t\n```", 0),
        ("SELECT count(*) FROM t WHERE age > 99", "SELECT 0", 0),
        ("SELECT avg(age) FROM t WHERE age > 99", "SELECT NULL", 0),
        ("SELECT count(name) FROM t", "SELECT count(*) FROM T", 1),
        (NAMES_QUERY, NAMES_QUERY, 1),
        (NAMES_QUERY, f"{NAMES_QUERY} UNION ALL SELECT 'a'", 0),
        (NAMES_QUERY, "SELECT * FROM t", 0),
        ("SELECT age FROM t", "SELECT DISTINCT age FROM t", 0),
        ("SELECT age FROM t", "SELECT iif(name = 'a', 20, age) FROM t", 0),
        ("SELECT name, age FROM t", "SELECT age, name FROM t", 1),
        ("VALUES (1, 2), (2, 1)", "VALUES (1, 1), (2, 2)", 0),
        ("SELECT 0.3, 2", "SELECT 0.1 + 0.2, 2.0", 1),
        ("SELECT 1e-20", "SELECT 2e-20", 0),
        ("SELECT 1", "SELECT '1'", 0),
        (f"{NAMES_QUERY} ORDER BY name", f"{NAMES_QUERY} ORDER BY name DESC", 0),
        (f"{NAMES_QUERY} order by age -- up\n;", f"{NAMES_QUERY} ORDER BY age, name DESC", 1),
        (f"{NAMES_QUERY} ORDER BY age", f"{NAMES_QUERY} ORDER BY name DESC LIMIT 3", 0),
        (f"{NAMES_QUERY} ORDER BY age DESC LIMIT 1", f"{NAMES_QUERY} WHERE name = 'b'", 1),
        (f"{NAMES_QUERY} ORDER BY age DESC LIMIT 1", f"{NAMES_QUERY} WHERE name = 'c'", 0),
        (
            f"{NAMES_QUERY} ORDER BY age DESC LIMIT 1, 2",
            f"{NAMES_QUERY} WHERE name IN ('a', 'c')",
            1,
        ),
        (
            f"{NAMES_QUERY} ORDER BY age DESC LIMIT 2 OFFSET 1",
            f"{NAMES_QUERY} WHERE name IN ('a', 'b')",
            0,
        ),
        (
            f"SELECT * FROM ({NAMES_QUERY} ORDER BY 1) WHERE name != 'order by'",
            f"{NAMES_QUERY} ORDER BY age",
            1,
        ),
        (f"{NAMES_QUERY} WHERE 0", "-- nothing", 0),
        (f"{NAMES_QUERY} WHERE 0", "DELETE FROM t", 0),
        (NAMES_QUERY, "", 0),
        (NAMES_QUERY, "SELECT '\0\ud800'", 0),
        (NAMES_QUERY, "DELETE FROM t RETURNING name", 0),
        (NAMES_QUERY, f"{NAMES_QUERY}; DROP TABLE t", 0),
        (NAMES_QUERY, "ATTACH 'other.sqlite' AS other", 0),
        ("SELECT 0", "PRAGMA user_version", 0),
        (NAMES_QUERY, f"{INFINITE_CTE} SELECT n FROM r", 0),
        (NAMES_QUERY, f"{INFINITE_CTE} SELECT count(*) FROM r", 0),
        (NAMES_QUERY, "SELECT randomblob(200000000) FROM t", 0),
    ],
)
def test_rows_are_compared_and_database_is_unmodified(grade, gold, reply, reward):
    assert grade(gold, reply) == reward


def test_accepted_row_orders_match_all_tie_breaks():
    rng = random.Random(0)
    for _ in range(100):
        table = [(rng.randrange(3), (rng.randrange(3),)) for _ in range(4)]
        start, count = rng.randrange(2), rng.randrange(1, 4)

        def sort_rows(rows, key):
            return [row for _, row in sorted(rows, key=key)]

        valid_orders = {
            tuple(sort_rows(p, lambda r: r[0])[start:][:count]) for p in permutations(table)
        }
        ascending, descending = sort_rows(table, None), sort_rows(table, lambda r: (r[0], -r[1][0]))
        spans = find_tied_spans(ascending, descending, start, count)
        for rows in permutations(ascending, count):
            assert matches_spans(list(rows), spans) == (rows in valid_orders)


def test_databases_resolve_relative_to_data_or_databases_directory(tmp_path):
    local_database, spider = (
        write_database(tmp_path / p) for p in ("own.db", "database/pets/pets.sqlite")
    )
    task = {"question": "Who is there?", "query": NAMES_QUERY, "response": NAMES_QUERY}
    database_fields = [
        {"database": "own.db"},
        {"db_id": "pets", "database": None},
        {"sql_context": SCRIPT},
    ]
    path = write_rows(
        tmp_path / "tasks.jsonl", [task | database_field for database_field in database_fields]
    )
    assert [row["reward"] for row in pluton.score(path, "sql")] == [1, 1, 1]
    assert SqlSettings(data=path).files_read() == [local_database, spider]
    tasks = TaskSet.load(SqlSettings(data=path))
    for row in tasks.rows:
        prompt_text = tasks.environment.build_prompt(row.values).messages[-1].content
        assert "CREATE TABLE t (name TEXT, age INT);" in prompt_text and prompt_text.endswith(
            "Who is there?"
        )
        assert "INSERT" not in prompt_text and NAMES_QUERY not in prompt_text
    path = write_rows(tmp_path / "spider.jsonl", [task | {"db_id": "pets"}])
    (tmp_path / "database").rename(tmp_path / "moved")
    assert pluton.score(path, "sql", databases=tmp_path / "moved")[0]["reward"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": "SELECT x FROM t"}, "no such column: x"),
        ({"query": "DELETE FROM t"}, "not authorized"),
        ({"query": f"{INFINITE_CTE} SELECT count(*) FROM r"}, "`time_limit`"),
        ({"sql_dialect": "postgresql"}, "is postgresql.*Keep only the rows"),
        ({"query": None}, "needs its gold `query`"),
        ({"database": "gone.db"}, "there is no database"),
        ({"database": "tasks.jsonl"}, "not a database"),
        ({"database": None, "sql_context": "CREATE TABLE t (a) ENGINE=InnoDB"}, "`sql_context`"),
    ],
)
def test_invalid_task_is_rejected_at_load(tmp_path, change, message):
    write_database(tmp_path / "a.db")
    task = {"question": "Who?", "database": "a.db", "query": NAMES_QUERY}
    path = write_rows(tmp_path / "tasks.jsonl", [task, task | change])
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        TaskSet.load(SqlSettings(data=path, time_limit=0.2))


def test_tasks_with_empty_gold_result_are_logged_and_skipped(tmp_path, capsys):
    task = {"question": "Who?", "sql_context": SCRIPT}
    rows = [task | {"query": query} for query in (NAMES_QUERY, f"{NAMES_QUERY} WHERE age > 99")]
    path = write_rows(tmp_path / "tasks.jsonl", rows)
    for chat, keep_empty, expected_count in [
        (None, False, 2),
        (object(), False, 1),
        (object(), True, 2),
    ]:
        assert (
            len(list(SqlSettings(data=path, keep_empty=keep_empty).open().iter_rows(chat)))
            == expected_count
        )
        assert "1 of 2 tasks returns no rows" in capsys.readouterr().err


def test_spider_gold_queries_score_one_and_extra_row_zero(public_data, tmp_path):
    """tests/integration/test_reference_solutions.py grades every row."""
    rows = [row.values for row in read_rows([public_data / "sql/spider_dev.json.gz"])][::12]
    replies = [row | {"response": row["query"]} for row in rows]
    for row in rows[::2]:
        inner = f"SELECT * FROM ({row['query'].rstrip('; ')})"
        replies.append(row | {"response": f"{inner} UNION ALL SELECT * FROM ({inner} LIMIT 1)"})
    scored = pluton.score(
        write_rows(tmp_path / "replies.jsonl", replies),
        "sql",
        databases=public_data / "sql/database",
    )
    assert {row["reward"] for row in scored[: len(rows)]} == {1}
    for row in scored[len(rows) :]:
        with closing(sqlite3.connect(f"file:{row['database']}?immutable=1", uri=True)) as database:
            assert row["reward"] == (not database.execute(row["query"]).fetchall())


def test_nemo_gym_sqlite_rows_load_unmodified(public_data, tmp_path):
    rows = [row.values for row in read_rows([public_data / "rl_tasks/nemo_gym_text_to_sql.jsonl"])]
    path = write_rows(tmp_path / "a.jsonl", [row for row in rows if row["sql_dialect"] == "sqlite"])
    assert pluton.score(path, "sql", fields={"response": "sql"})[0]["reward"] == 1
    tasks = TaskSet.load(SqlSettings(data=path))
    prompt_text = tasks.environment.build_prompt(tasks.rows[0].values).messages[-1].content
    assert prompt_text.startswith("<DIALECT>sqlite")


@pytest.mark.parametrize(
    ("gold", "reply", "reason"),
    [
        (
            NAMES_QUERY,
            f"```sql\n{NAMES_QUERY}\n```",
            f"`{NAMES_QUERY}`: it gives the expected 4 row(s)",
        ),
        (NAMES_QUERY, "", "the reply has no query"),
        (NAMES_QUERY, "SELECT x FROM t", "`SELECT x FROM t`: SQL error: no such column: x"),
        (NAMES_QUERY, "SELECT * FROM t", "expected 1 column(s), got 2"),
        (NAMES_QUERY, f"{NAMES_QUERY} WHERE age", "expected 4 row(s), got 3; missing row `('d')`"),
        (f"{NAMES_QUERY} WHERE age = 20", NAMES_QUERY, "got more; unexpected row `('a')`"),
        (
            f"{NAMES_QUERY} ORDER BY 1 DESC",
            NAMES_QUERY,
            "wrong row order: expected `('d')` as row 1",
        ),
        ("SELECT count(*) FROM t", "SELECT 4", "reads no table"),
        (NAMES_QUERY, f"{INFINITE_CTE} SELECT count(*) FROM r", "timeout"),
        (NAMES_QUERY, "SELECT CAST(x'ff0a' AS TEXT) FROM t", "unexpected row"),
        (NAMES_QUERY, f"SELECT {'(' * 5000}1{')' * 5000}", "SQL error"),
        (NAMES_QUERY, f"SELECT '{'a' * 10**6}'", "the query has over"),
    ],
    ids=lambda value: value[:30],
)
def test_reason_names_the_query_and_the_difference(gold, reply, reason):
    environment = SqlSettings(data="unread", time_limit=0.2).open()
    task = {"sql_context": SCRIPT, "query": gold}
    grade = asyncio.run(environment.grade(task, Message("assistant", reply)))
    assert reason in grade.reason and grade.reward == ("it gives" in reason)


@pytest.mark.parametrize("question", ["Who?", f"{SCRIPT} Who?", "Who? Old means age > 25"])
def test_evidence_is_in_the_prompt_once(question):
    environment = SqlSettings(data="unread", instruction="Be brief.").open()
    task = {"question": question, "sql_context": SCRIPT, "SQL": NAMES_QUERY}
    prompt = (
        environment.build_prompt(task | {"evidence": "Old means age > 25"}).messages[-1].content
    )
    assert prompt.count("Old means age > 25") == 1 and prompt.endswith("25\n\nBe brief.")
    assert "Hint" not in environment.build_prompt(task | {"evidence": ""}).messages[-1].content
