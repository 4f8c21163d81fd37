"""Times every feature against its baseline (peer), and prints one table.

    PLUTON_DATA=DIR python -m benchmarks.cpu.suite --llama-server PATH --write docs/benchmarks.md

Each side of an item runs in a separate process. Peers use the fastest settings found on the
machine in docs/benchmarks.md. On another machine, tune them again with `--sweep`.
"""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.cpu import catalog, machine, table
from benchmarks.cpu.runner import OFFSET, BenchmarkRunner, Item, Options
from pluton.core.files import write_json


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument_group("what to run").add_argument
    add("--list", action="store_true", help="list the items and their expected seconds")
    add("--only", default="", metavar="REGEX", help="run these items, and keep the other results")
    add("--all", action="store_true", help="include the extra items, which are skipped by default")
    add("--nothing", action="store_true", help="only show the results that are stored")
    add("--only-pluton", action="store_true", help="run no peer, and store nothing")
    add = parser.add_argument_group("inputs").add_argument
    add("--offset", type=int, default=OFFSET, help="the first row to use")
    add("--steps", type=int, help="timed steps of each training run")
    add("--scale", type=float, default=1, help="multiplies the number of rows and of steps")
    add("--tiny", action="store_true", help="test the suite itself, on tiny random models")
    add("--tiny-inputs", action="store_true", help="test the suite on the real models")
    add = parser.add_argument_group("sides").add_argument
    add("--set", action="append", default=[], help="a recipe override; the stage is named `timed`")
    add(
        "--llama-server",
        type=find_program,
        default=shutil.which("llama-server"),
        metavar="PATH",
        help="built for this CPU, with llama-quantize in the same directory",
    )
    add("--sweep", action="store_true", help="try the peers' other settings too (hours)")
    add("--peer", type=json.loads, default={}, metavar="JSON", help="overrides peer settings")
    add = parser.add_argument_group("output").add_argument
    add("--out", type=Path, help="by default runs/benchmarks.json or runs/benchmarks-tiny.json")
    add("--write", type=Path, metavar="PAGE", help="put the table between the page's markers")
    add("--keep", type=Path, metavar="DIR", help="a new directory for the recipes, rows and logs")
    parser.set_defaults(skip_warm_up=False)
    return parser


def find_program(name: str) -> str:
    if not (path := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return str(Path(path).absolute())


def select_items(items: list[Item], arguments: argparse.Namespace) -> list[Item]:
    matches = [item for item in items if re.search(arguments.only, item.name)]
    default_items = [item for item in matches if not item.is_extra]
    return matches if arguments.all or not default_items else default_items


def print_item_list(items: list[Item], selected: list[Item]) -> None:
    """A run that several items share is counted for the first of them."""
    seen, total = set(), 0.0
    for item in items:
        unseen_runs = {run.name: run.expected_seconds for run in item.runs if run.name not in seen}
        if item in selected:
            seen |= unseen_runs.keys()
            total += sum(unseen_runs.values())
        suffix = "" if item in selected else " (with --all)"
        print(f"{item.name:30} {sum(unseen_runs.values()):4.0f} s  {item.title}{suffix}")
    print(f"About {total / 60:.0f} minutes on two idle cores.")


def run_items(
    items: list[Item], bench: BenchmarkRunner, results: dict[str, Any], output_path: Path | None
) -> None:
    start_time = time.monotonic()
    description = machine.describe_machine(bench.options.llama_server)
    for item in items:
        results[item.name] = bench.measure_item(item) | {"machine": description}
        if output_path:
            write_json(output_path, results)
        cells = " | ".join(table.format_cells(item, results)[3:])
        print(f"{time.monotonic() - start_time:5.0f} s  {item.name}: {cells}", file=sys.stderr)


def main() -> None:
    """Exits with 1 if an item failed."""
    arguments, items = build_parser().parse_args(), catalog.list_items()
    arguments.tiny_inputs |= arguments.tiny
    try:
        selected = [] if arguments.nothing else select_items(items, arguments)
        if arguments.write:  # fails before the run if the markers are missing
            table.replace_table(arguments.write.read_text(), "")
        if arguments.keep:
            arguments.keep.mkdir(parents=True)
    except (re.error, OSError, ValueError) as error:
        build_parser().error(str(error))
    if not selected and not arguments.nothing:
        build_parser().error(f"no item matches `{arguments.only}`; see --list")
    if arguments.list:
        return print_item_list([i for i in items if re.search(arguments.only, i.name)], selected)
    if selected and "PLUTON_DATA" not in os.environ:
        build_parser().error(
            "set PLUTON_DATA to the directory of public data; see docs/development.md"
        )
    if arguments.write and arguments.only_pluton:
        build_parser().error("--write needs the peers")

    output_path = arguments.out or Path(f"runs/benchmarks{'-tiny' * arguments.tiny_inputs}.json")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    results = (
        json.loads(output_path.read_text())
        if output_path.exists() and not arguments.only_pluton
        else {}
    )
    options = Options(**{key: getattr(arguments, key) for key in Options.__annotations__})
    os.environ.setdefault(
        "PLUTON_KERNELS", "strict"
    )  # otherwise a fallback could be timed unnoticed
    if options.llama_server:  # `pluton export` finds llama.cpp's programs on PATH
        os.environ["PATH"] = f"{Path(options.llama_server).parent}{os.pathsep}{os.environ['PATH']}"
    if selected:
        with tempfile.TemporaryDirectory() as scratch:
            bench = BenchmarkRunner(options, (arguments.keep or Path(scratch)).resolve())
            run_items(selected, bench, results, None if arguments.only_pluton else output_path)
    print(text := table.render_table(items, results))
    if arguments.write:
        arguments.write.write_text(table.replace_table(arguments.write.read_text(), text))
    sys.exit(any(table.has_failed(results[item.name]) for item in selected))


if __name__ == "__main__":
    main()
