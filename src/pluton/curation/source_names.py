"""Names input files without absolute paths, because shards and reports get published."""

import os
from collections.abc import Iterable
from pathlib import Path

from pluton.core.data_paths import parse_hub_dataset
from pluton.data.io.discovery import find_files


def build_file_names(patterns: Iterable[Path], base_directory: Path) -> dict[Path, str]:
    """Names each file by its path from `base_directory`, or else from its pattern's parent."""
    base_directory = base_directory.absolute()
    names: dict[Path, Path] = {}
    external_roots: dict[Path, Path] = {}
    for pattern in patterns:
        files = find_files([pattern])
        if dataset := parse_hub_dataset(pattern):
            root = next(p for p in files[0].parents if p.parent.name == "snapshots")
            names |= {path: dataset.repository / path.relative_to(root) for path in files}
            continue
        root = next(p for p in (pattern, *pattern.parents) if p.exists()).absolute().parent
        for path in files:
            if path.absolute().is_relative_to(base_directory):
                names[path] = path.absolute().relative_to(base_directory)
            elif path.is_absolute():
                external_roots[path] = root
            else:
                names[path] = path
    if external_roots:
        root = Path(os.path.commonpath(list(external_roots.values())))
        if root == root.parent:  # a path from the file system's root is absolute in effect
            names |= {path: path.relative_to(parent) for path, parent in external_roots.items()}
        else:
            names |= {path: path.relative_to(root) for path in external_roots}
    owners: dict[str, Path] = {}
    unique_names = {}
    for path, relative_path in names.items():
        name = str(relative_path).encode(errors="replace").decode()
        while owners.setdefault(name, path.absolute()) != path.absolute():
            name = f"_/{name}"  # a `source` pattern still matches the file's name
        unique_names[path] = name
    return unique_names


def strip_directory(name: str) -> str:
    """Reduces an absolute path to its last component."""
    return name.rstrip("/").rpartition("/")[2] if name.startswith("/") else name
