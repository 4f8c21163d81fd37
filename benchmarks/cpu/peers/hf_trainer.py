"""transformers' Trainer on packed sequences.

It uses the default initialization and AdamW. Documents attend across their boundaries, which is
its fastest configuration on a CPU.
"""

import json
import time
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.common.processes import Metrics


def pretrain_model(
    config: dict[str, Any],
    rows: str,
    directory: str,
    batch_size: int,
    lr: float,
    bf16: bool,
    micro_batch: int,
    compiled: bool | str,
) -> Metrics:
    """With `compiled="blocks"`, all blocks share one compiled graph, which saves minutes."""
    packed = [torch.tensor([*chain(*texts)]) for texts in json.loads(Path(rows).read_text())]
    # transformers uses one standard deviation for all weights, for which muP's 0.1 is too large.
    config |= {"initializer_range": 0.02, "use_cache": False}
    torch.manual_seed(0)
    model = transformers.GraniteForCausalLM(transformers.GraniteConfig(**config))
    for block in model.model.layers if compiled == "blocks" else ():
        block.compile()
    timestamps, steps, micro_batch = [], len(packed) // batch_size, min(micro_batch, batch_size)

    class StepTimer(transformers.TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            timestamps.append(time.perf_counter())

        on_step_end = on_train_begin

    arguments = transformers.TrainingArguments(
        directory,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=batch_size // micro_batch,
        max_steps=steps,
        learning_rate=lr,
        warmup_steps=max(1, steps // 20),
        adam_beta2=0.95,
        weight_decay=0.1,
        optim="adamw_torch_fused",
        bf16=bf16,
        torch_compile=compiled is True,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in packed]
    transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[StepTimer()]).train()
    model.save_pretrained(directory)
    tokens = batch_size * len(packed[0])
    return {"steps": [{"seconds": b - a, "tokens": tokens} for a, b in pairwise(timestamps)]}
