"""`pluton merge`: checks that models are compatible, and writes the merged model."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pluton.core.errors import UserError
from pluton.core.files import reject_existing, staging_directory
from pluton.model.handle import ModelHandle
from pluton.model.merge.settings import MergeSettings, find_config_differences


class MergeJob:
    def __init__(self, settings: MergeSettings, open_model: Callable[[str], ModelHandle]) -> None:
        self._settings = settings
        self._models = {
            name: open_model(name) for name in (*settings.models, settings.base) if name
        }
        config_model_name = settings.config_from or settings.models[0]
        self.config_model = self._models[
            config_model_name
        ]  # supplies the result's config and chat format
        for name, model in self._models.items():
            incompatibilities, positional = find_config_differences(
                self.config_model.extended_config, model.extended_config
            )
            if not incompatibilities and _get_vocabulary(self.config_model) != _get_vocabulary(
                model
            ):
                incompatibilities = ["their tokens"]
            if incompatibilities:
                raise UserError(
                    f"{config_model_name} and {name} cannot be merged: "
                    f"they differ in {', '.join(incompatibilities)}."
                )
            # Each model was trained with its own values, so there is no safe default.
            ambiguous_settings = positional + ["the chat template"] * (
                model.files.template != self.config_model.files.template
            )
            if ambiguous_settings and not settings.config_from and name in settings.models:
                raise UserError(
                    f"{config_model_name} and {name} differ in {', '.join(ambiguous_settings)}. "
                    "Set `config_from` (--config-from) to the model whose values the result uses."
                )

    def write(self, directory: Path) -> None:
        from pluton.model.merge.algorithms import merge_weights

        settings = self._settings
        reject_existing(directory)
        with staging_directory(directory, "scratch") as scratch, ExitStack() as stack:
            directories_by_name = {
                n: stack.enter_context(m.materialize_weights(scratch))
                for n, m in self._models.items()
            }
            directories = [directories_by_name[name] for name in settings.models]
            weights = merge_weights(
                directories, settings, directories_by_name.get(settings.base or "")
            )
            self.config_model.save_weights(weights, directory)


def _get_vocabulary(model: ModelHandle) -> Any:
    tokenizer = json.loads(model.files.tokenizer_json)
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    return tokenizer["model"]["vocab"], added
