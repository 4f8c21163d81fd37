"""The report of an export, which is printed, stored as JSON and rendered as a model card."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml

MODEL_CARD_FILE, EXPORT_RECORD_FILE, MODELFILE = "README.md", "export.json", "Modelfile"
_RECORD_VERSION = 1


@dataclass(frozen=True)
class ExportQuality:
    tokens: int
    kl: float  # KL(source || export), in nats per token
    top1_agreement: float
    perplexity: float
    source_perplexity: float


@dataclass(frozen=True)
class Lineage:
    base: str
    hub_id: str | None = None  # only where the base is known to be on the hub
    stages: list[dict[str, str]] = field(default_factory=list)  # their names and kinds


@dataclass(frozen=True)
class ExportReport:
    format: str
    path: Path
    bytes: int  # of the weight files
    source_bytes: int
    quality: ExportQuality
    checked_on: str
    calibration_samples: int
    lineage: Lineage
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        """Omits `path`, because the record moves with the export."""
        fields = {key: value for key, value in asdict(self).items() if key != "path"}
        return {"version": _RECORD_VERSION} | fields

    def figures(self) -> dict[str, str]:
        quality = self.quality
        return {
            "size": f"{_format_size(self.bytes)} (source {_format_size(self.source_bytes)})",
            "KL": f"{quality.kl:.4f}",
            "top-1 agreement": f"{quality.top1_agreement:.1%}",
            "perplexity": f"{quality.perplexity:.2f} (source {quality.source_perplexity:.2f})",
            "checked on": f"{quality.tokens:,} tokens of {self.checked_on}",
        }

    def __str__(self) -> str:
        metric_lines = [f"  {name:<16} {value}" for name, value in self.figures().items()]
        return "\n".join(
            [f"{self.format}: {self.path}", *metric_lines, *(f"  {n}" for n in self.notes)]
        )

    def card(self, stops: list[str], usage: str) -> str:
        lineage = self.lineage
        header: dict[str, Any] = {"pipeline_tag": "text-generation", "tags": ["pluton"]}
        header |= {"base_model": lineage.hub_id} if lineage.hub_id else {}
        steps = [f"Base: {lineage.base}"]
        steps += [f"The stage `{stage['name']}` ({stage['kind']})" for stage in lineage.stages]
        calibrated = f", by GPTQ on {self.calibration_samples:,} samples"
        steps += [f"Exported as {self.format}{calibrated if self.calibration_samples else ''}"]
        rows = [f"| {name} | {value} |" for name, value in self.figures().items()]
        parts = [
            f"---\n{yaml.safe_dump(header)}---",
            f"# Exported by Pluton as {self.format}",
            "## Lineage",
            "\n".join(f"{number}. {step}" for number, step in enumerate(steps, 1)),
            "## Compared with its source",
            "\n".join(["| Measure | Value |", "|---|---|", *rows]),
            *self.notes,
            "## Use",
            usage,
            f"Stop tokens: {', '.join(f'`{stop}`' for stop in stops) or 'none'}.",
        ]
        return "\n\n".join(parts) + "\n"


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e9:.2f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"
