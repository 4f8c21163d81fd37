"""End-to-end multi-rank runs: launching, resuming with another layout, and failures."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file

import pluton
from pluton.core.samples import Sample
from pluton.distributed.launcher_env import LauncherEnv
from pluton.distributed.rendezvous import _create_attempt_store
from pluton.train.packing import pack_samples
from pluton.train.parallel.partitioning import compute_partitions
from tests.helpers.project import (
    PLUTON,
    read_untimed_metrics,
    start_run_process,
    wait_while_running,
)
from tests.helpers.support import make_random_tree, write_rows

FP32 = ["precision=fp32"]
SFT_OVERRIDES = [*FP32, "evals=[]", "stages.sft.keep_checkpoints=9"]
FROM_SCRATCH = """\
model: {{hidden_size: 32, layers: 2, heads: 4, kv_heads: 2, context: 32, tokenizer: {tokenizer}}}
device: cpu
precision: fp32
sources: {{text: {{data: text.jsonl, held_out: 0.1}}}}
stages:
  - {{name: first, kind: pretrain, tokens: 512, batch_size: 4, optimizer: muon}}
  - {{name: second, kind: pretrain, tokens: 256, batch_size: 4}}
  - {{name: long, kind: extend, context: 64, tokens: 256, batch_size: 2, merge: 0.5}}
  - {{name: judge, kind: reward_model, data: pairs.jsonl, steps: 2, batch_size: 3}}
"""


def assert_runs_close(actual_directory, expected_directory, stage):
    for actual, expected in zip(
        *(read_untimed_metrics(run / stage) for run in (actual_directory, expected_directory)),
        strict=True,
    ):
        del actual["computed_tokens"], expected["computed_tokens"]  # ranks repeat a common prefix
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-5)
    actual, expected = (
        load_file(run / stage / "model/model.safetensors")
        for run in (actual_directory, expected_directory)
    )
    # Adam amplifies the rounding error of a near-zero gradient into a full-size update.
    assert all((actual[name] - expected[name]).abs().mean() < 1e-5 for name in expected)


def format_set_options(*overrides):
    return [f"--set={override}" for override in overrides]


@pytest.mark.slow
def test_two_rank_run_matches_single_rank_and_resumes_on_one_or_four(recipe, tmp_path):
    single_rank, two_ranks = tmp_path / "one", tmp_path / "two"
    pluton.run(recipe, single_rank, SFT_OVERRIDES)
    pluton.run(
        recipe, two_ranks, [*SFT_OVERRIDES, "parallel.ranks=2", "stages.rl.parallel.tensor=2"]
    )
    assert_runs_close(two_ranks, single_rank, "sft")
    assert_runs_close(two_ranks, single_rank, "rl")
    for parallel in ("{ranks: 1}", "{ranks: 4, context: 2}"):
        out = shutil.copytree(two_ranks, tmp_path / "resumed")
        for directory in (out / "sft/model", *out.glob("sft/checkpoints/step-00000[3-9]")):
            shutil.rmtree(directory)
        pluton.run(recipe, out, [*SFT_OVERRIDES, f"parallel={parallel}"], until="sft")
        assert not list(out.glob("_*/sft*")), "a layout change must not restart the stage"
        lines = [(run / "sft/metrics.jsonl").read_text().splitlines() for run in (out, two_ranks)]
        assert lines[0][:2] == lines[1][:2] and lines[0][2] != lines[1][2]
        assert_runs_close(out, single_rank, "sft")
        shutil.rmtree(out)


@pytest.mark.slow
def test_torchrun_pretrain_extend_and_reward_model_match_single_rank(tiny, tmp_path):
    rng, recipe = random.Random(0), tmp_path / "recipe.yaml"
    recipe.write_text(FROM_SCRATCH.format(tokenizer=tiny))
    texts = ["".join(rng.choices("abc d", k=rng.randint(9, 200))) for _ in range(60)]
    write_rows(tmp_path / "text.jsonl", [{"text": text} for text in texts])
    pairs = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no" * n} for n in range(1, 7)]
    write_rows(tmp_path / "pairs.jsonl", pairs)
    pluton.run(recipe, tmp_path / "one")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["-m", "pluton.cli", "run", recipe, "--out", tmp_path / "two"]
    command += format_set_options(
        "stages.second.parallel.tensor=2", "stages.long.parallel.context=2"
    )
    result = subprocess.run([*torchrun, *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("model:") == 1 and "2 ranks (context 2)" in result.stderr
    for stage in ("first", "second", "long", "judge"):
        assert_runs_close(tmp_path / "two", tmp_path / "one", stage)


def start_slurm_tasks(recipe, tmp_path, output_directories, *options):
    """Starts one task per output directory, with the environment variables that Slurm sets."""
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\n[ "$*" = "show hostnames n[1-2]" ] && echo 127.0.0.1 other\n')
    scontrol.chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    slurm_env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MASTER_PORT": str(port)}
    slurm_env |= {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "n[1-2]",
        "SLURM_LOCALID": "0",
    }
    return [
        subprocess.Popen(
            [*PLUTON, "run", recipe, "--out", out, *options],
            env=slurm_env | {"SLURM_PROCID": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, out in enumerate(output_directories)
    ]


@pytest.mark.slow
def test_slurm_tasks_with_different_runs_are_rejected(recipe, tmp_path):
    for task in start_slurm_tasks(recipe, tmp_path, [tmp_path / "first", tmp_path / "second"]):
        assert "set `parallel.ranks` to 1" in task.communicate()[1] and task.returncode == 2


@pytest.mark.slow
def test_slurm_tasks_rendezvous_and_checkpoint_on_sigterm(recipe, tmp_path):
    out = tmp_path / "out"
    long_run_options = format_set_options(
        "evals=[]", "stages.sft.epochs=9999", "stages.sft.checkpoint_every=99999"
    )
    tasks = start_slurm_tasks(recipe, tmp_path, [out, out], *long_run_options)
    metrics = out / "sft/metrics.jsonl"
    wait_while_running(tasks[0], lambda: metrics.exists() and metrics.read_text().count("\n") > 1)
    for task in reversed(tasks):
        task.send_signal(signal.SIGTERM)
    stderr = [task.communicate()[1] for task in tasks]
    assert [task.returncode for task in tasks] == [143, 0], stderr
    [checkpoint] = (out / "sft/checkpoints").iterdir()
    assert checkpoint.name == f"step-{len(read_untimed_metrics(out / 'sft')):06}"
    assert len(list(checkpoint.glob("*.distcp"))) == 2


@pytest.mark.slow
def test_run_restarts_and_resumes_after_rank_is_killed(recipe, tmp_path):
    overrides = [*SFT_OVERRIDES, "stages.sft.epochs=8", "stages.rl.steps=1"]
    with start_run_process(recipe, tmp_path / "out", *overrides, "parallel.ranks=2") as process:
        wait_while_running(process, lambda: (tmp_path / "out/sft/checkpoints/step-000002").exists())
        children = psutil.Process(process.pid).children()
        [rank] = [child for child in children if "pluton.distributed.rendezvous" in child.cmdline()]
        rank.kill()
        stderr = process.communicate()[1]
    assert process.returncode == 0, stderr
    assert "A rank has died" in stderr and "sft: resuming after step" in stderr
    pluton.run(recipe, tmp_path / "one", overrides, until="sft")
    assert_runs_close(tmp_path / "out", tmp_path / "one", "sft")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["parallel={ranks: 4, tensor: 3}"], "multiply to 3, which does not divide the 4 ranks"),
        (["stages.rl.parallel.context=2"], "`rl`.*does not divide the 1 rank"),
        (["parallel={ranks: 4, tensor: 4}"], "`tensor: 4` does not divide the model's 2 KV heads"),
        (["parallel={ranks: 3, context: 3}"], "3, which does not divide the model's 4 heads"),
        (["parallel={ranks: 2, tensor: 2}", "stages.sft.lora=true"], "Set `parallel.tensor` to 1"),
    ],
)
def test_invalid_layout_is_rejected_before_ranks_start(
    recipe, tmp_path, monkeypatch, overrides, cause
):
    monkeypatch.setattr("pluton.distributed.rendezvous.RankController", None)
    with pytest.raises(pluton.UserError, match=cause):
        pluton.run(recipe, tmp_path / "out", overrides)


def test_rank_count_must_match_launcher_world_size(recipe, tmp_path, monkeypatch):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(pluton.UserError, match="is 2, but 4 processes were started"):
        pluton.run(recipe, tmp_path / "out", ["parallel.ranks=2"])


def test_rendezvous_reuses_store_of_earlier_attempt():
    store = torch.distributed.HashStore()

    def join_rendezvous(rank):
        attempt_store = _create_attempt_store(store, LauncherEnv(rank, 3, rank))
        attempt_store.set(f"pluton/here/{rank}", "")
        return attempt_store.add("arrived", 1)

    for _ in range(2):
        with ThreadPoolExecutor(3) as threads:
            assert sorted(threads.map(join_rendezvous, range(3))) == [1, 2, 3]


def count_computed_tokens(samples, indices):
    return sum(map(len, pack_samples([samples[n] for n in indices], 10**9, "cpu")))


@pytest.mark.parametrize("seed", range(20))
def test_each_trained_sample_is_assigned_to_one_rank(seed):
    rng = random.Random(seed)
    samples, partition_count = make_random_tree(rng, rng.randint(0, 30)), rng.randint(1, 6)
    partitions = compute_partitions(samples, partition_count, 1, 1e9)
    assert len(partitions) == partition_count
    assert sorted(sum(partitions, [])) == [n for n, s in enumerate(samples) if s.trained_tokens]  # noqa: RUF017


def test_partitions_are_balanced_and_keep_shared_prefixes_together():
    rng = random.Random(0)

    def build_sample(prompt, length):
        return Sample(prompt + rng.choices(range(999), k=length), [0] * len(prompt) + [1] * length)

    documents = [build_sample([1], int(rng.lognormvariate(5, 1)) + 1) for _ in range(128)]
    loads = [
        count_computed_tokens(documents, partition)
        for partition in compute_partitions(documents, 8, 1, 1e9)
    ]
    assert max(loads) < 1.02 * min(loads)

    prompts = [rng.choices(range(999), k=700) for _ in range(8)]
    replies = [build_sample(prompt, rng.randint(20, 60)) for prompt in prompts for _ in range(16)]
    loads = [
        count_computed_tokens(replies, partition)
        for partition in compute_partitions(replies, 2, 1, 1e9)
    ]
    assert sum(loads) <= count_computed_tokens(replies, range(128)) + 700 and max(
        loads
    ) < 1.1 * min(loads)


def test_partition_cost_includes_attention():
    samples = [Sample([n] * size, [1] * size) for n, size in enumerate([4000] + [1000] * 12)]
    assert sorted(map(len, compute_partitions(samples, 2, 1, 100))) == [1, 12]
