"""A small pre-training recipe, and comparison of its weights."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers.support import (
    write_rows,
)

SMALL = {"hidden_size": 32, "layers": 2, "heads": 2, "context": 32}


@pytest.fixture
def project(tmp_path):
    rng = random.Random(0)
    for name, count, words in (("short", 400, 3), ("long", 5, 400)):
        texts = [" ".join(rng.choices([name, "and", "the", "so"], k=words)) for _ in range(count)]
        write_rows(tmp_path / f"{name}.jsonl", [{"text": text} for text in texts])

    def write_recipe(*stages, model=SMALL, **extra_keys):
        tokenizer_stages = [{"name": "tok", "kind": "tokenizer", "vocab_size": 300}] * (
            model == SMALL
        )
        default_stage = {
            "kind": "pretrain",
            "tokens": 512,
            "batch_size": 4,
            "mix": {"short": 1, "long": 1},
        }
        training_stages = [
            (default_stage if "models" not in s else {}) | {"name": f"s{i}"} | s
            for i, s in enumerate(stages)
        ]
        sources = {"short": "short.jsonl", "long": {"data": "long.jsonl", "held_out": 0.2}}
        recipe = {"model": model, "precision": "fp32", "device": "cpu", "sources": sources}
        (tmp_path / "r.yaml").write_text(
            json.dumps(recipe | {"stages": tokenizer_stages + training_stages} | extra_keys)
        )
        return tmp_path / "r.yaml"

    return write_recipe


def load_saved_weights(directory):
    return load_file(directory / "model.safetensors")


def assert_same_weights(first, second):
    torch.testing.assert_close(
        load_saved_weights(first), load_saved_weights(second), atol=0, rtol=0
    )
