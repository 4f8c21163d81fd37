"""Grades every row of the public data sets that tests/envs/ only samples."""

import pytest

import pluton
from tests.helpers.sandbox import sandbox  # noqa: F401

pytestmark = pytest.mark.manual


@pytest.mark.parametrize(
    ("env", "file_name", "solution_key"),
    [
        ("code", "code/humaneval.jsonl", "canonical_solution"),
        ("code", "code/mbpp_sanitized.json", "code"),
        ("sql", "sql/spider_dev.json.gz", "query"),
    ],
)
def test_every_reference_solution_scores_one(public_data, env, file_name, solution_key):
    rows = pluton.score(public_data / file_name, env, fields={"response": solution_key})
    assert {row["reward"] for row in rows} == {1}
