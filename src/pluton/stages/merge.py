"""`kind: merge`: merges models, each given as an earlier stage, a directory or a hub id."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pluton.model.handle import ModelHandle
from pluton.model.merge.job import MergeJob
from pluton.model.merge.settings import MergeSettings
from pluton.stages.base import ModelStage, StageInputs, StageJob

if TYPE_CHECKING:
    from pluton.device import Device


class MergeStage(ModelStage, MergeSettings):
    kind: Literal["merge"] = "merge"

    def list_merged_models(self) -> tuple[str, ...]:
        return tuple(name.removeprefix("@") for name in (*self.models, self.base) if name)

    def _build_merge(self, inputs: StageInputs) -> MergeJob:
        def open_model(name: str) -> ModelHandle:
            earlier = inputs.earlier_models.get(name.removeprefix("@"))
            return earlier or ModelHandle.open(name, recipe_directory=inputs.recipe_directory)

        return MergeJob(self, open_model)

    def describe_output_model(self, inputs: StageInputs) -> ModelHandle:
        return super().describe_output_model(
            replace(inputs, model=self._build_merge(inputs).config_model)
        )

    def prepare(self, inputs: StageInputs, seed: int) -> StageJob:
        merge = self._build_merge(inputs)

        def run_job(device: "Device", directory: Path) -> None:
            merge.write(directory / "model")

        return run_job
