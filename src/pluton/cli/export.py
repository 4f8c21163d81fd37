"""`pluton export`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import pluton
from pluton.cli import options
from pluton.cli.context import command_context


def export(
    model: options.Model,
    format: Annotated[
        str,
        typer.Option(
            help="Output format: bf16, fp8, nvfp4, mxfp4, or gguf:TYPE as in gguf:Q4_K_M."
        ),
    ],
    out: Annotated[
        Path, typer.Option(help="Output directory or .gguf file, which must not exist.")
    ],
    data: Annotated[
        list[Path] | None,
        typer.Option(help=f"Calibration and verification data: {options.DATA_HELP}"),
    ] = None,
    fields: options.Fields = None,
    calibration_samples: Annotated[
        int, typer.Option(help="Number of calibration samples, for nvfp4 and mxfp4.")
    ] = 2000,
    max_length: Annotated[
        int, typer.Option(help="Maximum sample length in tokens. Longer samples are truncated.")
    ] = 2048,
    check_tokens: Annotated[
        int, typer.Option(help="Number of tokens on which the export is compared with the model.")
    ] = 4096,
    seed: Annotated[int, typer.Option(help="Random seed for selecting samples.")] = 0,
    as_json: options.Json = False,
    device: options.Device = "auto",
) -> None:
    """Export a model to another format, and verify the export against the original."""
    arguments = options.parse_arguments(locals())
    with command_context():
        report = pluton.export_model(**arguments)
    print(json.dumps(report.as_json() | {"path": str(report.path)}) if as_json else report)
