import json
import random
import subprocess
import sys
from decimal import Decimal

import jsonschema
import openpyxl
import psutil
import pytest

import pluton
from pluton.core.errors import UserError
from pluton.core.messages import ToolCall
from pluton.curation import row_filter
from pluton.data.formats.conversations import MAX_CHAT_CHARACTERS, parse_chat_row, parse_prompt_row
from pluton.data.formats.pairs import read_pairs
from pluton.data.formats.tool_schemas import SchemaValidator, find_argument_error
from pluton.data.io import rows as row_reader
from pluton.data.io.discovery import find_files
from pluton.data.io.rows import read_rows
from tests.helpers.support import run_curation, write_rows


def read_values(path, fields=None):
    return [row.values for row in read_rows([path], fields)]


def read_answer_table(tmp_path, answers, delimiter=";"):
    path = tmp_path / "tasks.csv"
    lines = [f'Is it 1,125?{delimiter}"{answer}"' for answer in answers]
    path.write_text("\n".join([f"prompt{delimiter}ergebnis", *lines]))
    return read_values(path, {"answer": "ergebnis"})


def write_workbook(path, *sheets):
    workbook = openpyxl.Workbook()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_decimal_commas_keep_their_value_in_tasks_and_their_text_in_chats(tmp_path):
    rng = random.Random(0)
    numbers = [
        Decimal(rng.randrange(-(10**8), 10**8)).scaleb(-rng.randint(1, 6)) for _ in range(99)
    ]
    cells = [f"{n:{rng.choice(',-')}f}".translate(str.maketrans(",.", ".,")) for n in numbers]
    rows = read_answer_table(tmp_path, cells)
    assert [Decimal(row["answer"]) for row in rows] == numbers
    assert {parse_prompt_row(row).messages[0].content for row in rows} == {"Is it 1,125?"}
    assert [parse_chat_row(row).messages[1].content for row in rows] == cells


def test_only_standalone_numbers_in_semicolon_tables_are_converted(tmp_path):
    unchanged = ["The town has 1,125 residents.", "(1,2)", "1,2,3", "12"]
    rows = read_answer_table(tmp_path, ["1,125 kg", "x = 2,5", "1,5E-03", *unchanged])
    assert [row["answer"] for row in rows] == ["1.125 kg", "x = 2.5", "1.5E-03", *unchanged]
    assert all(map(parse_prompt_row, rows))
    assert read_answer_table(tmp_path, ["1,125"], "\t")[0]["answer"] == "1,125"


@pytest.mark.parametrize(
    "answers",
    [["2,5", "1.125"], ["2.5", "1,125"], ["$1,125"], ["So the result is \\boxed{1,125}."]],
)
def test_ambiguous_number_is_an_error_for_tasks_only(tmp_path, answers):
    row = read_answer_table(tmp_path, answers)[-1]
    assert parse_chat_row(row).messages[1].content == answers[-1]
    with pytest.raises(UserError, match="with a decimal point"):
        parse_prompt_row(row)


def test_workbook_cells_are_read_as_text(tmp_path):
    rows = [[], ["Prompt", "Answer"], ["a\nb", 42], ["c", 0.1 + 0.2], ["d", False], ["e", "007"]]
    path = write_workbook(tmp_path / "a.xlsx", rows)
    assert [row["answer"] for row in read_values(path)] == ["42", "0.3", "FALSE", "007"]
    first_row = next(read_rows([tmp_path]))
    assert (first_row.values["prompt"], first_row.location) == ("a\nb", f"{path}, line 3")
    with pytest.raises(UserError, match="several sheets"):
        read_values(write_workbook(path, rows, rows))
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(UserError, match=r"a\.xlsx: it cannot be read as a workbook"):
        read_values(path)


def test_workbook_error_cell_is_rejected_only_in_a_column_that_is_read(tiny, tmp_path):
    rows = [["prompt", "response", "notes"], ["a", "b", "#N/A"], ["c", "#DIV/0!", "d"]]
    path = write_workbook(tmp_path / "a.xlsx", rows)
    with pytest.raises(UserError, match=r"line 3.*`response`"):
        list(pluton.inspect(path, tiny))
    assert pluton.curate(tmp_path / "a.xlsx", tmp_path / "curated").kept == 1


def test_directory_discovery_logs_skipped_files(tmp_path, capsys):
    for name in ("a.jsonl", "b.xlsx", "c.jsonl.xz", "d.txt", "README.md", "~$b.xlsx"):
        (tmp_path / name).touch()
    assert find_files([tmp_path]) == find_files([tmp_path]) == [tmp_path / "a.jsonl"]
    output = " ".join(capsys.readouterr().err.split())
    assert output.count("skipped b.xlsx, c.jsonl.xz, d.txt.") == 1


def test_openai_and_ms_swift_pairs_equal_the_standard_format(tmp_path):
    prompt, tools = [{"role": "user", "content": "Q"}], [{"name": "f"}]
    better, worse = ([{"role": "assistant", "content": text}] for text in ("Good", "Bad"))
    request = {"messages": prompt, "tools": tools}
    rows = [
        request | {"chosen": better, "rejected": worse},
        {"input": request, "preferred_output": better, "non_preferred_output": worse},
        {"messages": prompt + better, "tools": tools, "rejected_response": "Bad"},
    ]
    pairs = [pair for _, pair in read_pairs([write_rows(tmp_path / "a.jsonl", rows)], {})]
    assert pairs == [pairs[0]] * 3
    assert [parse_chat_row(row) for row in rows] == [pairs[0][0]] * 3


def test_ms_swift_exchanges_and_tool_responses_are_read():
    exchanges = [{"human": "a", "assistant": "b", "loss": False}, {"human": "c", "assistant": "d"}]
    messages = parse_chat_row({"system": "s", "conversation": exchanges}).messages
    assert [(m.role[0], m.content) for m in messages] == list(zip("suaua", "sabcd", strict=True))
    assert [m.trained for m in messages[2::2]] == [False, True]
    turns = [("user", "Q"), ("tool_call", '{"name": "f"}'), ("tool_response", "1"), ("gpt", "A")]
    chat = parse_chat_row({"messages": [{"role": role, "content": text} for role, text in turns]})
    assert [m.role for m in chat.messages] == ["user", "assistant", "tool", "assistant"]


def build_doubling_schema(keyword, reference_prefix, wrap=lambda schema: schema):
    definitions = {
        f"d{index}": {
            "$anchor": f"d{index}",
            keyword: [wrap({"$ref": f"{reference_prefix}d{index + 1}"})] * 2,
        }
        for index in range(40)
    }
    definitions["d40"] = {"$anchor": "d40", "type": "string"}
    return {"type": "object", "$ref": "#/$defs/d0", "$defs": definitions}


@pytest.mark.parametrize(
    "schema",
    [
        build_doubling_schema("allOf", "#/$defs/"),
        build_doubling_schema("anyOf", "#"),
        build_doubling_schema("oneOf", "urn:tool#/$defs/") | {"$id": "urn:tool"},
        build_doubling_schema("allOf", "#/$defs/", lambda schema: {"properties": {"a": schema}}),
        {"type": "object", "allOf": [{"properties": {"a": {"$ref": "#"}}}] * 2},
        {"type": "object", "allOf": [{"$ref": "#"}] * 2},
    ],
)
def test_exponential_schema_is_rejected(schema):
    arguments = json.loads('{"a":' * 45 + "{}" + "}" * 45)
    assert find_argument_error(ToolCall("f", arguments), schema)[0] == "bad_tool_schema"


def test_recursive_schema_validation_matches_jsonschema():
    children = {"type": "array", "items": {"$ref": "#"}}
    schema = {"properties": {"id": {"type": "integer"}, "children": children}}
    rng, validator = random.Random(0), SchemaValidator(schema)

    def build_tree(depth):
        subtrees = [build_tree(depth - 1) for _ in range(2 if depth else 0)]
        return {"id": "x" if rng.random() < 0.01 else 1, "children": subtrees}

    trees = [build_tree(5) for _ in range(20)]
    expected = [jsonschema.Draft202012Validator(schema).is_valid(tree) for tree in trees]
    assert list(map(validator.is_valid, trees)) == expected
    assert set(expected) == {True, False}


def test_out_of_memory_names_the_row_and_the_limit(tmp_path, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "Q", "response": "A"}])
    monkeypatch.setattr(row_filter, "parse_row_values", raise_memory_error)
    monkeypatch.setattr(row_reader, "parse_row_values", raise_memory_error)
    for read in (lambda: read_values(path), lambda: run_curation(tmp_path, data=path)):
        with pytest.raises(UserError, match=r"a\.jsonl, line 1: out of memory.* 64 MB"):
            read()


def test_oversized_chat_is_rejected_before_tokenization():
    with pytest.raises(UserError, match="the limit is 8,000,000"):
        parse_chat_row({"prompt": "Q", "response": "a" * MAX_CHAT_CHARACTERS})


KILLED_PARENT = """
import os, signal, psutil
from pluton.distributed.process_pool import map_in_processes

def generate_jobs():
    yield from range(9)  # the ninth starts the workers
    print(*(child.pid for child in psutil.Process().children()), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

list(map_in_processes(abs, generate_jobs(), 2))
"""


def test_workers_exit_if_the_parent_is_killed_while_they_start():
    with subprocess.Popen([sys.executable, "-c", KILLED_PARENT], stdout=subprocess.PIPE) as parent:
        children = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
    assert len(children) >= 2
    survivors = children
    for _ in range(300):
        survivors = psutil.wait_procs(survivors, timeout=0.1)[1]
        survivors = [child for child in survivors if child.status() != psutil.STATUS_ZOMBIE]
    for child in survivors:
        child.kill()
    assert not survivors
