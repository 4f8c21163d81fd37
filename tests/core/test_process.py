import csv
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import pluton
from pluton.core import process
from pluton.device import enable_cuda_determinism

VARIABLES = ("THP_MEM_ALLOC_ENABLE", "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")


@pytest.fixture
def unconfigured_process(monkeypatch):
    monkeypatch.setattr(process, "_is_configured", False)
    previous_limit = csv.field_size_limit(1000)
    yield
    csv.field_size_limit(previous_limit)


def run_python(*arguments, directory):
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    result = subprocess.run(
        [sys.executable, *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.slow
def test_imports_and_api_calls_change_no_setting(tiny, tmp_path):
    script = Path(__file__).parents[1] / "helpers/process_snapshot.py"
    changes = run_python("-P", script, tiny, directory=tmp_path)
    calls = ["import", "curate", "score", "run", "evaluate", "export_model", "Server", "chat"]
    assert changes == {name: {} for name in calls}


def test_configure_process_tunes_without_importing_torch(tmp_path):
    code = (
        "import gc, json, os, sys, pluton; pluton.configure_process(); print(json.dumps("
        "[gc.get_threshold()[2], os.environ['LRU_CACHE_CAPACITY'], 'torch' in sys.modules]))"
    )
    assert run_python("-c", code, directory=tmp_path) == [100, "48", False]


def test_override_lasts_until_the_last_thread_leaves_its_scope(unconfigured_process):
    has_entered, may_exit = threading.Event(), threading.Event()

    def hold_scope():
        with process.settings_scope():
            has_entered.set()
            may_exit.wait(30)

    thread = threading.Thread(target=hold_scope)
    with process.settings_scope():
        process.override_setting(csv.field_size_limit, csv.field_size_limit, 5000)
        thread.start()
        assert has_entered.wait(30)
    limit_while_overlapping = csv.field_size_limit()
    may_exit.set()
    thread.join()
    assert (limit_while_overlapping, csv.field_size_limit()) == (5000, 1000)


def test_cuda_determinism_is_restored_after_an_error(unconfigured_process):
    def get_state():
        return (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory,
            "TRITON_DEFAULT_FP_FUSION" in os.environ,
        )

    initial_state = get_state()
    with pytest.raises(ZeroDivisionError), process.settings_scope():
        enable_cuda_determinism()
        assert get_state() == (True, True, False, True)
        raise ZeroDivisionError
    assert get_state() == initial_state


def test_inspect_restores_the_csv_limit_between_rows(unconfigured_process, tiny, tmp_path):
    (tmp_path / "chats.csv").write_text("prompt,response\n" + f"{'a' * 2000},b\n" * 2)
    limits = [csv.field_size_limit() for _ in pluton.inspect(tmp_path / "chats.csv", tiny)]
    assert limits == [1000, 1000]
