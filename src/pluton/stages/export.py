"""`kind: export`: converts the model to other formats, and verifies each against it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import model_validator

from pluton.core.console import log_info
from pluton.core.files import PARTIAL_SUFFIX, atomic_directory, remove_directory, remove_stale_files
from pluton.core.integrity import find_corruption
from pluton.core.settings import make_key_error
from pluton.data.mixture import MixedData, MixedSource
from pluton.export.formats import FORMATS
from pluton.export.job import ExportJob, ExportSettings, check_export
from pluton.stages.base import ModelStage, OutputType, ResolveContext, StageInputs, StageJob
from pluton.stages.preflight.context import PreflightContext
from pluton.stages.sft import SftStage

if TYPE_CHECKING:
    from pluton.device import Device


class ExportStage(ModelStage, ExportSettings):
    kind: Literal["export"] = "export"
    calibration: MixedData | None = None  # None: `data`, or else the ancestor SFT stages' data

    output_type: ClassVar[OutputType] = "export"
    output_name: ClassVar[str] = "exports"

    @model_validator(mode="after")
    def _check_calibration(self) -> Self:
        if self.data and self.calibration:
            raise make_key_error(
                "calibration", "give either this or `data`, which is also used to calibrate."
            )
        return self

    def resolve(self, context: ResolveContext) -> Self:
        if self.calibration or self.data or not self.needs_calibration:
            return self
        names = context.graph.list_ancestors(self.name)
        sft_stages = [
            s for s in SftStage.select_instances(context.earlier_stages.values()) if s.name in names
        ]
        sources = [source for stage in sft_stages for source in stage.list_sources()]
        return self.model_copy(update={"calibration": sources or None})

    def run_preflight(self, context: PreflightContext, inputs: StageInputs) -> None:
        has_data = bool(self.data or MixedSource.from_entries(self.calibration or [], self.fields))
        for name in self.formats:
            with context.diagnostics.collect_errors(self.location):
                check_export(name, inputs.model, has_data)
        super().run_preflight(context, inputs)

    def estimate_output_bytes(self, parameter_count: int) -> int:
        return int(parameter_count * sum(map(_estimate_bytes_per_parameter, self.formats)))

    def prepare(self, inputs: StageInputs, seed: int) -> StageJob:
        sources = MixedSource.from_entries(self.calibration or [], self.fields)
        export = ExportJob(self, inputs.model, seed, [s for s in sources if s.weight != 0])

        def run_job(device: "Device", directory: Path) -> None:
            # Completed formats stay here, so that a resumed run skips them.
            staging_directory = directory / "unfinished"
            staging_directory.mkdir(parents=True, exist_ok=True)
            remove_stale_files(staging_directory, f"*{PARTIAL_SUFFIX}")
            for path in list(staging_directory.iterdir()):
                if corruption := find_corruption(path):
                    log_info(f"{self.name}: {corruption}. Exporting that format again.")
                    remove_directory(path)
            with export.open_exporter(device, directory) as exporter:
                for format in self.formats:
                    name = format.replace(":", "-")
                    if not (staging_directory / name).exists():
                        with atomic_directory(staging_directory / name) as temporary_path:
                            path = directory / self.output_name / name
                            report = exporter.export(FORMATS[format], temporary_path, path)
                        log_info(str(report))
            staging_directory.rename(directory / self.output_name)

        return run_job


def _estimate_bytes_per_parameter(name: str) -> float:
    """Block-quantized formats add scales, and keep some tensors at higher precision."""
    match = re.search(r"\d+", name)
    bits = int(match[0]) if match else 16
    return (bits + 1.2 * (FORMATS[name].block_size > 1)) / 8
