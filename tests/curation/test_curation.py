import json
import random
import shutil
import subprocess
from html.parser import HTMLParser
from itertools import pairwise

import datasets
import pyarrow.parquet as pq
import pytest
import transformers
import trl

import pluton
from pluton.core.errors import UserError
from pluton.curation import shards, workers
from pluton.data.formats.conversations import parse_chat_row
from pluton.data.io import rows as reader
from pluton.data.language import GRANITE_LANGUAGES
from pluton.model.handle import ModelHandle
from tests.helpers.project import PLUTON
from tests.helpers.support import read_rows, run_curation, write_rows


def build_chat_rows(count, start=0):
    return [{"prompt": f"Question {n}?", "response": f"Answer {n}."} for n in range(start, count)]


def build_tool_call_row(arguments, identifier="1"):
    call = {"id": identifier, "function": {"name": "f", "arguments": arguments}}
    return {"prompt": "Q", "response": {"tool_calls": [call]}}


def test_deduplication_compares_only_model_visible_content(tmp_path):
    first = [{"prompt": "ab", "response": "c", "id": 1}, build_tool_call_row({"a": 1, "b": 2})]
    second = [
        {
            "id": 2,
            "conversations": [{"value": "ab", "from": "human"}, {"value": "c\n", "from": "gpt"}],
        },
        build_tool_call_row('{"b": 2, "a": 1}', "another id"),
        {"prompt": "a", "response": "bc"},
        build_tool_call_row({"a": 1, "b": 3}),
        first[0] | {"tools": [{"name": "f"}]},
        first[0] | {"documents": ["D"]},
    ]
    files = [write_rows(tmp_path / f"{n}.jsonl", rows) for n, rows in enumerate([first, second])]
    _, audit, _ = run_curation(tmp_path, data=files)
    assert [entry["reasons"] for entry in audit] == [[], [], *[["duplicate"]] * 2, *[[]] * 4]
    assert audit[3]["details"]["duplicate"] == "it repeats row 2 of 0.jsonl"


@pytest.mark.parametrize("seed", range(3))
def test_near_duplicates_match_exact_jaccard_similarity(tmp_path, seed):
    rng, texts = random.Random(seed), []
    for _ in range(150):
        words = [f"w{rng.randrange(10**6)}" for _ in range(100)]
        if texts and rng.random() < 0.6:
            edits = rng.sample(range(100), rng.choice([1, 1, 2, 12, 30]))
            words = [words[i] if i in edits else old for i, old in enumerate(rng.choice(texts))]
        texts.append(words)
    system = "One long preamble. " * 200
    rows = [{"system": system, "prompt": " ".join(words), "response": "A"} for words in texts]
    _, audit, _ = run_curation(tmp_path, rows, near_duplicates=0.8, skip="language")
    kept = []
    for words, entry in zip(texts, audit, strict=True):
        shingles = set(zip(words, words[1:], words[2:], strict=False))
        similarity = max(
            (len(shingles & other) / len(shingles | other) for other in kept), default=0
        )
        assert similarity > 0.7 if entry["reasons"] else similarity < 0.9
        kept += [] if entry["reasons"] else [shingles]


def test_shards_are_equal_and_shuffled_across_files(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_MAX_BUFFERED_BYTES", 5000)
    monkeypatch.setattr(shards, "_ROW_GROUP_BYTES", 2000)
    files = [write_rows(tmp_path / f"{n}.jsonl", build_chat_rows(n + 201, n)) for n in (0, 1000)]

    def read_shard_order(**options):
        return [
            row["messages"][0]["content"] for row in run_curation(tmp_path, shards=4, **options)[2]
        ]

    shuffled = read_shard_order(data=files)
    assert sorted(shuffled) == sorted(row["prompt"] for file in files for row in read_rows(file))
    tables = [pq.read_table(path) for path in (tmp_path / "out/kept").iterdir()]
    assert sorted(map(len, tables)) == [100, 100, 101, 101]
    assert all(30 < table["source"].to_pylist().count("0.jsonl") < 70 for table in tables)
    assert read_shard_order(data=files[::-1]) == shuffled != read_shard_order(data=files, seed=1)


def test_multiprocess_output_matches_single_process(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_JOB_ROWS", 7)
    path = write_rows(
        tmp_path / "rows.jsonl", [*build_chat_rows(150), [], *build_chat_rows(99), {"prompt": ""}]
    )
    (tmp_path / "rules.py").write_text("def odd(row):\n    return '3' not in row['prompt']")
    written = []
    for count in (1, 2):
        output_path = tmp_path / str(count)
        pluton.curate(path, output_path, workers=count, rules=f"{tmp_path / 'rules.py'}:odd")
        written.append({p.name: p.read_bytes() for p in output_path.rglob("*.*") if p.is_file()})
    assert written[0] == written[1]


def test_broken_rows_are_counted_with_their_locations(tmp_path):
    good = [json.dumps(row) for row in build_chat_rows(2)]
    lines = [good[0], "", '{"prompt": "cut', '{"a":' * 300, '{"other": 1}', good[1]]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    (tmp_path / "b.traj").write_text('{\n  "history": [\n')
    process = subprocess.run(
        [*PLUTON, "curate", ".", "--out", "out", "--json"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert json.loads(process.stdout) == summary
    assert (summary["read"], summary["kept"], summary["dropped"]) == (6, 2, {"broken": 4})
    assert "a.jsonl, line 3" in process.stderr
    broken = [e for e in read_rows(tmp_path / "out/audit.jsonl") if e["reasons"]]
    assert [(e["source"], e["row"], e["line"]) for e in broken] == [
        *[("a.jsonl", row, row + 1) for row in (2, 3, 4)],
        ("b.traj", 1, 1),
    ]


def test_unknown_file_format_aborts_and_preserves_previous_output(tmp_path):
    run_curation(tmp_path, build_chat_rows(3))
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    unknown_format_path = write_rows(tmp_path / "odd.jsonl", [{"frage": "Q", "antwort": "A"}])
    with pytest.raises(UserError, match=r"odd.jsonl, line 1: .*only frage, antwort"):
        pluton.curate([tmp_path / "rows.jsonl", unknown_format_path], tmp_path / "out")
    assert before == {p: p.read_bytes() for p in (tmp_path / "out").rglob("*") if p.is_file()}
    fields = {"prompt": "frage", "response": "antwort"}
    assert len(run_curation(tmp_path, data=unknown_format_path, fields=fields)[2]) == 1


def test_output_directory_preserves_existing_files(tmp_path):
    run_curation(tmp_path, build_chat_rows(3))
    run_curation(tmp_path, build_chat_rows(3))
    assert not (tmp_path / "out/_set-aside").exists()
    run_curation(tmp_path, build_chat_rows(5))
    assert len(list(reader.read_rows([tmp_path / "out/_set-aside/results-1"]))) == 3
    with pytest.raises(UserError, match="inside the output directory"):
        pluton.curate(tmp_path / "out", tmp_path / "out")
    with pytest.raises(UserError, match="not a curation's"):
        pluton.curate(tmp_path / "rows.jsonl", tmp_path / "out/kept")


def test_report_escapes_sample_text(tmp_path):
    markup = (
        '</dd></details><script>alert(1)</script><img src=x onerror="y"> {{ 7 * 7 }} <|im_end|>'
    )
    path = tmp_path / "<b>.jsonl"
    path.write_text(json.dumps({"prompt": markup, "response": markup}) + f"\n{markup}\n")
    run_curation(tmp_path, data=path)
    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed((tmp_path / "out/report.html").read_text())
    assert not tags & {"script", "img", "b"}
    assert [text.strip() for text in texts].count(markup) == 3


def test_public_chats_round_trip_through_shards(public_data, tmp_path):
    files = [p for p in (public_data / "chat").iterdir() if "mt_bench" not in p.name]
    summary, _, _ = run_curation(tmp_path, data=files, skip="normalise")
    assert summary.kept > 0.95 * summary.read
    assert "broken" not in summary.dropped
    originals = {
        source: [
            parse_chat_row(row.values) for row in reader.read_rows([public_data / "chat" / source])
        ]
        for source in summary.sources
    }
    for row in reader.read_rows([tmp_path / "out"]):
        assert parse_chat_row(row.values) == originals[row.values["source"]][row.values["row"] - 1]


def test_datasets_and_trl_read_the_shards(granite, tiny, tmp_path):
    tools = [{"name": "f", "parameters": {"properties": {"city": {"default": None}, "n": {}}}}]
    rows = [build_tool_call_row({"city": "Zürich"}), build_tool_call_row({"n": 2})]
    run_curation(
        tmp_path, [*build_chat_rows(2), *(row | {"tools": tools} for row in rows)], shards=2
    )
    loaded = datasets.load_dataset(str(tmp_path / "out/kept"), cache_dir=tmp_path / "cache")
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(tiny),
        trl.SFTConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to=[]),
        train_dataset=loaded["train"],
        processing_class=transformers.AutoTokenizer.from_pretrained(granite),
    )
    chat = ModelHandle.open(granite).chat
    pluton_samples = [
        chat.build_samples(parse_chat_row(row.values))[0]
        for row in reader.read_rows([tmp_path / "out"])
    ]
    trl_texts = [chat.tokenizer.decode(ids).rstrip() for ids in trainer.train_dataset["input_ids"]]
    assert trl_texts == [chat.tokenizer.decode(list(sample.tokens)) for sample in pluton_samples]


RECIPE = """\
model: {model}
evals: [{{env: math, data: test.jsonl, max_new_tokens: 2}}]
stages:
  - {{name: clean, kind: curate, data: ["a.jsonl", {{data: b.jsonl, name: b}}]}}
  - {{name: sft, kind: sft, data: "@clean", batch_size: 99}}
  - {{name: more, kind: sft, data: {{data: "@clean", source: b}}}}
"""


def test_downstream_sft_reruns_only_when_curated_rows_change(tiny, tmp_path, capsys):
    write_rows(tmp_path / "a.jsonl", build_chat_rows(6))
    write_rows(tmp_path / "b.jsonl", build_chat_rows(9, 4))
    write_rows(tmp_path / "test.jsonl", [{"prompt": "Question 0?", "answer": 0}])
    (tmp_path / "recipe.yaml").write_text(RECIPE.format(model=tiny))
    output_path = tmp_path / "out"

    def run_recipe(*overrides, until=None):
        result = pluton.run(tmp_path / "recipe.yaml", output_path, overrides, until)
        return result, capsys.readouterr().err.count("already done")

    result, _ = run_recipe(until="clean")
    assert (result.model, result.curated) == (None, {"clean": output_path / "clean"})
    summary = json.loads((output_path / "clean/summary.json").read_text())
    assert summary["dropped"] == {"eval_overlap": 1, "duplicate": 2}
    assert run_recipe()[1] == 1
    kept = [
        json.loads((output_path / name / "data.json").read_text())["kept"]
        for name in ("sft", "more")
    ]
    assert kept == [8, 3]
    assert run_recipe("stages.clean.workers=1")[1] == 3
    assert run_recipe("stages.clean.max_chars=9999")[1] == 2
    assert run_recipe("stages.clean.decontaminate=[]")[1] == 0
    with pytest.raises(UserError, match="kept no row"):
        run_recipe("stages.clean.max_chars=1")
    assert (output_path / "clean/report.html").exists()
    assert (output_path / "sft/model").exists()


def test_output_has_no_absolute_path_and_names_files_uniquely(tmp_path):
    for directory in ("project/chats", "external/chats"):
        (tmp_path / directory).mkdir(parents=True)
        write_rows(tmp_path / directory / "a.jsonl", [*build_chat_rows(len(directory)), []])
    eval_path = write_rows(tmp_path / "test.jsonl", [{"prompt": "Question 0?"}])
    data = ["chats", str(tmp_path / "external/chats")]
    stage = {"name": "clean", "kind": "curate", "data": data, "decontaminate": str(eval_path)}
    (tmp_path / "project/recipe.yaml").write_text(json.dumps({"stages": [stage]}))
    pluton.run(tmp_path / "project/recipe.yaml", tmp_path / "out")
    directory = tmp_path / "out/clean"
    sources = {row.values["source"] for row in reader.read_rows([directory])}
    assert sources == {"chats/a.jsonl", "_/chats/a.jsonl"}
    for name in ("audit.jsonl", "summary.json", "report.html"):
        text = (directory / name).read_text()
        assert "eval_overlap" in text
        assert tmp_path.name not in text


def test_languages_change_reruns_stage_and_keeps_released_fingerprint(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"prompt": "Q?", "response": "A."}\n')
    output_directory = tmp_path / "out"

    def is_stage_reused(**options):
        stage = {"name": "clean", "kind": "curate", "data": "a.jsonl"} | options
        (tmp_path / "recipe.yaml").write_text(json.dumps({"stages": [stage]}))
        pluton.run(tmp_path / "recipe.yaml", output_directory)
        assert "3ef7cc6eb42ceb92" in (output_directory / "run.json").read_text()  # as in 0.6.0
        return "already done" in capsys.readouterr().err

    granite = {"languages": list(GRANITE_LANGUAGES)}
    assert [is_stage_reused(**o) for o in ({}, {}, granite, granite)] == [False, True, False, True]
    summary = json.loads((output_directory / "clean/summary.json").read_text())
    del summary["languages"]  # 0.6.0 did not record it
    (output_directory / "clean/summary.json").write_text(json.dumps(summary))
    assert is_stage_reused()
    assert is_stage_reused(**granite)
    shutil.rmtree(output_directory / "clean")
    assert not is_stage_reused()


def test_curated_reasoning_enables_thinking_by_default(tiny, tmp_path):
    write_rows(tmp_path / "a.jsonl", [row | {"reasoning": "hm"} for row in build_chat_rows(2)])
    stages = [
        {"name": "clean", "kind": "curate", "data": "a.jsonl"},
        {"name": "sft", "kind": "sft", "data": "@clean"},
    ]
    recipe = {"model": str(tiny), "chat_template": "granite", "stages": stages}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    chat = ModelHandle.open(pluton.run(tmp_path / "recipe.yaml", tmp_path / "out").model).chat
    prompt = parse_chat_row(build_chat_rows(1)[0]).get_prefix(1)
    assert chat.encode_prompt(prompt) == chat.encode_prompt(prompt, "on")


def test_different_questions_on_one_passage_are_not_near_duplicates(tmp_path):
    passage = " ".join(f"w{n}" for n in range(300))
    pairs = [("Who?", "Ada did."), ("When?", "In 1843."), ("And who?", "Ada did.")]
    rows = [{"context": passage, "question": q, "answer": a} for q, a in pairs]
    _, audit, _ = run_curation(tmp_path, rows, near_duplicates=0.8)
    assert [entry["reasons"] for entry in audit] == [[], [], ["near_duplicate"]]


def test_exempt_duplicates_are_not_adjacent_after_shuffle(tmp_path):
    _, _, kept = run_curation(tmp_path, build_chat_rows(20) * 5, skip="duplicate")
    assert sum(a["messages"] == b["messages"] for a, b in pairwise(kept)) < 15


def test_recuration_preserves_provenance(tmp_path):
    _, _, first = run_curation(tmp_path, [row | {"id": 7} for row in build_chat_rows(5)])
    (tmp_path / "again").mkdir()
    assert run_curation(tmp_path / "again", data=tmp_path / "out")[2] == first
