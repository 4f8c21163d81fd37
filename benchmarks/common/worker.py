"""Runs one function for `processes.run_in_subprocess`, and writes its result to a file."""

import json
import sys
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    call = Path(sys.argv[1])
    name, arguments = json.loads(call.read_text())
    module, function = name.split(":")
    if ".peers." not in module:
        import pluton

        if hasattr(pluton, "configure_process"):  # `compare` also runs earlier revisions
            pluton.configure_process()
    result = getattr(import_module(module), function)(**arguments)
    call.with_suffix(".result").write_text(json.dumps(result))
