import csv
import datetime
import gzip
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pluton.core.errors import UserError
from pluton.data.io import json_files, records
from pluton.data.io.rows import parse_row_values, read_records, read_rows
from tests.helpers.support import write_rows

ROWS = [
    {"a": "2025-08-01", "b": {"x": None}},
    {"a": 1, "c": "x\u2028y\x85z", "big": 10**30},
    {"a": 2.0, "quoted": '"}],\\'},
]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


def read_row_values(path, data=None, **fields):
    if data is not None:
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return [row.values for row in read_rows([path], fields)]


def read_rows_or_errors(path, data):
    """Returns each row's line number, with its values or its error message."""
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    results = []
    for line, content in read_records(path, {}):
        try:
            results.append((line, parse_row_values(content, {})))
        except UserError as error:
            results.append((line, str(error)))
    return results


FILES = {
    "plain.jsonl": LINES,
    "windows [1].JSONL": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "commas.jsonl": LINES.replace("\n", ",\n"),
    "lines.json": LINES,
    "lines.txt": LINES,
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "flat.json": json.dumps(ROWS, indent=0),
    "comma.json": json.dumps(ROWS, indent="\t").replace("\n]", ",\n]").encode("utf-8-sig"),
    "wrapped.json": json.dumps({"data": ROWS, "version": 1}, indent=1),
    "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


@pytest.mark.parametrize("name", FILES)
def test_values_round_trip_in_every_json_layout(tmp_path, name):
    assert repr(read_row_values(tmp_path / name, FILES[name])) == repr(ROWS)


def generate_json_value(rng, depth=0):
    text = "".join(rng.choices('ab "\\\n{}[],:é🦒\u2028', k=rng.randint(0, 12)))
    leaves = [text, rng.randint(-9, 10**20), rng.random() * 1e-9, None, True]
    if depth > 3 or (depth and rng.random() < 0.5):
        return rng.choice(leaves)
    items = [generate_json_value(rng, depth + 1) for _ in range(rng.randint(0, 4))]
    return items if depth and rng.random() < 0.5 else {f"{text}{i}": v for i, v in enumerate(items)}


@pytest.mark.parametrize("seed", range(40))
def test_json_reader_matches_standard_library(tmp_path, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(json_files, "_CHUNK_CHARACTERS", rng.choice([1, 7, 100]))
    rows = [{"first": 1}, *(generate_json_value(rng) for _ in range(rng.randint(0, 20)))]
    style = {"indent": rng.choice([None, 0, 2]), "ensure_ascii": rng.random() < 0.5}
    assert read_row_values(tmp_path / "array.json", json.dumps(rows, **style)) == rows
    style["indent"] = rng.choice([None, 2])
    assert (
        read_row_values(tmp_path / "a.jsonl", "\n".join(json.dumps(r, **style) for r in rows))
        == rows
    )


@pytest.mark.parametrize("seed", range(20))
def test_csv_and_tsv_round_trip(tmp_path, seed):
    rng = random.Random(seed)
    fragments = ["007", "NA", "1,5", '"', "\n", ";", "\t", " ", "é", "null", "a" * 200_000]
    rows = [
        {
            key: "x" * (key == "b") + "".join(rng.choices(fragments, k=rng.randint(0, 3)))
            for key in "abc"
        }
        for _ in range(5)
    ]
    delimiter, text = rng.choice(",;\t"), io.StringIO()
    writer = csv.DictWriter(text, "abc", delimiter=delimiter, quoting=rng.choice([0, 1]))
    writer.writerow({"a": "A", "b": "b", "c": "C "})
    writer.writerows(rows)
    name = "table.tsv" if delimiter == "\t" else "table.csv"
    assert (
        read_row_values(tmp_path / name, text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig"])))
        == rows
    )


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\r\nq;a\r\n1,5;x\r\n",
        '\n\nq, a\n\n"1,5", x\n,\n',
        ',q,a,,\n0,"1,5",x,,\n,q,a,,\n',
        "q|a\r1,5|x",
    ],
)
def test_csv_dialects_are_detected(tmp_path, text):
    assert read_row_values(tmp_path / "table.csv", text) == [{"q": "1,5", "a": "x"}]


def test_unquoted_tsv_with_no_header_and_plain_text(tmp_path):
    [row] = read_row_values(tmp_path / "a.tsv", '"Hi" she said\t18\n', prompt="0", answer="1")
    assert (row["prompt"], row["answer"]) == ('"Hi" she said', "18")
    assert read_row_values(tmp_path / "a.txt", "\ufeff one\r\n\r\ntwo") == [
        {"text": " one"},
        {"text": "two"},
    ]


def test_quotes_in_unquoted_tsv_join_no_rows(tmp_path):
    rows = read_row_values(tmp_path / "a.tsv", 'q\ta\nquote\t"To be\nheight\t5\'10"\n')
    assert [row["a"] for row in rows] == ['"To be', "5'10\""]


def test_parquet_rows_have_json_values_without_null_padding(tmp_path):
    rows = [
        {"args": [{"city": "Oslo"}], "schema": {"default": None}, "day": datetime.date(2025, 8, 1)},
        {"args": [{"n": 2}], "schema": None, "day": None},
    ]
    table = pa.Table.from_pylist(rows)
    table = table.append_column("raw", pa.array(['{"x": null}', "2.0"], pa.json_()))
    table = table.append_column("map", pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())))
    pq.write_table(table, tmp_path / "a.parquet")
    assert read_row_values(tmp_path / "a.parquet") == [
        rows[0] | {"day": "2025-08-01", "raw": {"x": None}, "map": {"k": 1}},
        rows[1] | {"raw": 2.0, "map": {}},
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": "cut', "column"),
        (b'{"a": "\\ud800"}', "surrogate"),
        (b'{"a": "caf\xe9"}', "UTF-8"),
        (b"[1]", "array"),
        (b"1", "not an object"),
        (b'{"a": 1, "a": 2}', "`a` appears twice"),
        (b'{"a":' * 201 + b"1" + b"}" * 201, "nested more than 200"),
        (b'{"a":' + b"[" * 10**6, "nested more than 200"),
    ],
    ids=range(8),
)
def test_broken_row_reports_location_and_does_not_affect_other_rows(tmp_path, line, cause):
    results = read_rows_or_errors(tmp_path / "rows.jsonl", b"{}\n" + line + b"\n{}\n")
    assert (len(results), results[0], results[2]) == (3, (1, {}), (3, {}))
    with pytest.raises(UserError, match=f"rows.jsonl, line 2.*{cause}"):
        read_row_values(tmp_path / "rows.jsonl")


def test_row_at_max_nesting_is_accepted(tmp_path):
    assert read_row_values(tmp_path / "a.jsonl", '{"a":' * 200 + "1" + "}" * 200)


@pytest.mark.parametrize("first", ['{"a": "cut', '{"a": 1,', "{", "# a title"])
def test_broken_first_line_does_not_affect_other_rows(tmp_path, first):
    assert read_rows_or_errors(tmp_path / "a.jsonl", first + '\n{"a": 1}\n{}')[1:] == [
        (2, {"a": 1}),
        (3, {}),
    ]


@pytest.mark.parametrize("broken", ['{"a": "x" y"},', '{"a": 1,', '{"a":' + "[" * 9999, "{},,x"])
def test_indented_array_resynchronizes_after_broken_row(tmp_path, broken):
    text = f'[\n  {{"n": 1}},\n  {broken.removeprefix("{},,")}\n  {{"n": 3}}\n]'
    first, (line, cause), last = read_rows_or_errors(tmp_path / "a.json", text)
    assert (first, line, last) == ((2, {"n": 1}), 3, (4, {"n": 3}))
    assert "broken" in cause


def test_broken_csv_rows_are_reported_by_line(tmp_path):
    results = read_rows_or_errors(
        tmp_path / "a.csv", b'q,a\n"two\nlines",1\na,b,c\nlone\n\xe9,1\n"a"b,1\nz,2'
    )
    assert [line for line, row in results if isinstance(row, str)] == [4, 5, 6, 7]
    assert (results[0], results[-1]) == (
        (2, {"q": "two\nlines", "a": "1"}),
        (8, {"q": "z", "a": "2"}),
    )


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "txt", "parquet"])
def test_row_over_size_limit_is_rejected(tmp_path, kind):
    rows = [{"text": "a"}, {"text": "é" * (records.MAX_ROW_BYTES // 2 + 1)}, {"text": "b"}]
    path = tmp_path / f"big.{kind}"
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif kind == "json":
        path.write_text(json.dumps(rows, indent=1, ensure_ascii=False))
    else:
        lines = [json.dumps(r, ensure_ascii=False) if kind == "jsonl" else r["text"] for r in rows]
        path.write_text("text\n" * (kind == "csv") + "\n".join(lines))
    assert [row for _, row in read_rows_or_errors(path, path.read_bytes())] == [
        rows[0],
        "the row is broken: it is over 64 MB.",
        rows[2],
    ]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("empty.jsonl", b"\n", "no rows"),
        ("cut.jsonl.gz", gzip.compress(b"{}\n" * 99)[:-9], "cannot be read past"),
        ("cut.jsonl.zst", pa.compress(b"{}\n" * 99, "zstd", asbytes=True)[:-3], "cannot be read"),
        ("wide.csv", "q,a\n1,2".encode("utf-16"), "not UTF-8"),
        ("twice.csv", b"q,Q\n1,2", "line 1: two columns"),
        ("open.csv", b'q,a\n"1,2\n3,4\n', "line 2: a quote"),
        ("one-line.json", b'[{"a": 1}, {"a": ], {}]', "line 1: .*nothing shows where"),
        ("run-on.json", b'[\n {"a": x}, {"a": 2}\n]', "line 2: .*nothing shows where"),
        ("open.json", b'[{"a": 1}', "closing `]`"),
        ("splits.json", b'{"data": [{}], "test": [{}]}', "second list"),
        ("text.parquet", b"{}", "Parquet"),
    ],
    ids=range(11),
)
def test_partially_unreadable_file_is_an_error(tmp_path, name, data, cause):
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        read_row_values(tmp_path / name, data)


def test_directories_globs_and_fields_are_resolved(tmp_path):
    (tmp_path / "inner").mkdir()
    for name in ("b", "a", "inner/c", ".hidden"):
        write_rows(tmp_path / f"{name}.jsonl", [{"Meta": json.dumps({"gold": [name]})}])
    (tmp_path / "latest").symlink_to("inner")
    (tmp_path / "LICENSE.txt").write_text("MIT")
    for pattern, expected in (("*.jsonl", ["a", "b"]), ("", ["a", "b", "inner/c"])):
        assert [
            row["x"] for row in read_row_values(tmp_path / pattern, x="meta.gold.0")
        ] == expected
    with pytest.raises(UserError, match="no such file"):
        read_row_values(tmp_path / "z*")
    with pytest.raises(UserError, match=r"line 1: the row has no `meta\.silver`. Its keys: Meta"):
        read_row_values(tmp_path, x="meta.silver")
