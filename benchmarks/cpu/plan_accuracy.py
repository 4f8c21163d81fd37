"""Compares `pluton plan` with a run. Exits with 1 if a training stage's error exceeds 30%.

python -m benchmarks.cpu.plan_accuracy RECIPE [--run DIR] [--set KEY=VALUE]...

It runs the recipe, unless `--run` names the directory of a finished run.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

PLUTON = [sys.executable, "-m", "pluton.cli"]
TOLERANCE = 0.3
# The key in the plan, the key in run.json, and the divisor for display.
COMPARED_METRICS = [("seconds", "seconds", 1), ("memory", "peak_bytes", 2**20)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--run", type=Path)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run_directory = Path(scratch, "run")
        cli_arguments = [
            arguments.recipe,
            f"--out={run_directory}",
            *(f"--set={override}" for override in arguments.set),
        ]
        plan = json.loads(subprocess.check_output([*PLUTON, "plan", *cli_arguments, "--json"]))
        if not arguments.run:
            subprocess.run([*PLUTON, "run", *cli_arguments], check=True, stdout=sys.stderr)
        measured = json.loads(((arguments.run or run_directory) / "run.json").read_text())["stages"]

    print(f"For {plan['machine']}:\n")
    print("| Stage | Planned s | Measured s | Error | Planned MiB | Measured MiB | Error |")
    print("|---" * 7 + "|")
    errors = []
    for stage in (stage for stage in plan["stages"] if stage["memory"]):
        cells = [stage["name"]]
        for key, measured_key, unit in COMPARED_METRICS:
            planned, actual = stage[key] / unit, measured[stage["name"]][measured_key] / unit
            errors.append(planned / actual - 1)
            cells += [f"{planned:,.1f}", f"{actual:,.1f}", f"{errors[-1]:+.0%}"]
        print(f"| {' | '.join(cells)} |")
    sys.exit(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    main()
