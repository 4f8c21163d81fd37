"""Loads a model with transformers."""

from typing import Any

import torch
import transformers


def load_hf_model(model: str, dtype: str) -> Any:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
