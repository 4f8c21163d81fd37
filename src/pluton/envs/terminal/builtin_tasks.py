"""Writes Pluton's built-in terminal tasks to the cache as Harbor task directories."""

import tomllib
from pathlib import Path

from pluton.core.checksums import ensure_cache_entry
from pluton.core.files import compute_fingerprint, get_cache_directory

SOURCE = Path(__file__).with_suffix(".toml")

_DOCKERFILE = """\
FROM python:3.12
WORKDIR /app
COPY setup.sh /tmp/setup.sh
RUN bash -e /tmp/setup.sh && rm /tmp/setup.sh
"""
_TEST = """\
#!/bin/bash
cd /app && bash -eo pipefail /tests/check.sh
echo $(($? == 0)) > /logs/verifier/reward.txt
"""
_HELPERS = """\
same() { [ "$1" = "$(printf "$2")" ] || { echo "wanted $2, found $1"; exit 1; }; }
holds() { [ -f "$1" ]; same "$(cat "$1")" "$2"; }
fails() { if "$@"; then echo "should have failed: $*"; exit 1; fi; }
"""


def _build_task_files() -> dict[str, dict[str, str]]:
    return {
        name: {
            "instruction.md": f"{task['instruction'].strip()}\n",
            "task.toml": 'schema_version = "1.4"\n\n[verifier]\ntimeout_sec = 20\n',
            "environment/Dockerfile": _DOCKERFILE,
            "environment/setup.sh": task["setup"],
            "solution/solve.sh": f"#!/bin/bash\nset -e\n{task['solve']}\n",
            "tests/test.sh": _TEST,
            "tests/check.sh": _HELPERS + task["check"],
        }
        for name, task in tomllib.loads(SOURCE.read_text(encoding="utf-8")).items()
    }


def ensure_task_directories() -> list[Path]:
    tasks = _build_task_files()
    root = get_cache_directory() / "terminal" / compute_fingerprint(tasks)[:16]

    def write_tasks(directory: Path) -> None:
        for name, files in tasks.items():
            for relative_path, text in files.items():
                path = directory / name / relative_path
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")

    ensure_cache_entry(root, write_tasks)
    return [root / name for name in tasks]
