"""Uses transformers to run the reward models that Pluton's decoder does not support."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch.nn.utils.rnn import pad_sequence

from pluton.core.errors import UserError
from pluton.core.process import override_setting
from pluton.device import Device

_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}


class HfRewardModel:
    def __init__(self, directory: Path, device: Device) -> None:
        import transformers

        logging = transformers.logging
        override_setting(
            logging.is_progress_bar_enabled,
            lambda enabled: (
                logging.enable_progress_bar() if enabled else logging.disable_progress_bar()
            ),
            False,
        )
        try:
            model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
                directory, dtype=device.dtype, trust_remote_code=False, output_loading_info=True
            )
        except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
            reason = str(error).strip().split("\n")[0]
            raise UserError(f"transformers cannot load {directory}: {reason}") from None
        if missing := sorted(
            loading_info["missing_keys"]
        ):  # transformers initializes these randomly
            raise UserError(f"{directory} lacks {missing[0]}, so its scores would be random.")
        self._model: Any = model.to(device.torch_device).eval()
        self._torch_device = device.torch_device
        self._pad_token_id: int | None = getattr(
            model.config.get_text_config(), "pad_token_id", None
        )

    @torch.inference_mode()
    def score_rows(self, rows: Sequence[dict[str, list[int]]]) -> list[float]:
        """Returns a score per row, which has `input_ids` and optionally `token_type_ids`."""
        remaining = sorted(range(len(rows)), key=lambda index: -len(rows[index]["input_ids"]))
        # Without a padding token, transformers requires a batch size of 1.
        max_tokens = 0 if self._pad_token_id is None else _BATCH_TOKENS[self._torch_device.type]
        scores: dict[int, float] = {}
        while remaining:
            size = max(1, max_tokens // len(rows[remaining[0]]["input_ids"]))
            batch, remaining = remaining[:size], remaining[size:]
            scores.update(
                zip(batch, self._score_batch([rows[index] for index in batch]), strict=True)
            )
        return [scores[index] for index in range(len(rows))]

    def _score_batch(self, rows: list[dict[str, list[int]]]) -> list[float]:
        rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
        inputs = {
            key: pad_sequence(
                [torch.tensor(row[key]) for row in rows],
                batch_first=True,
                padding_value=(self._pad_token_id or 0) if key == "input_ids" else 0,
            ).to(self._torch_device)
            for key in rows[0]
        }
        return self._model(**inputs).logits[:, 0].tolist()
