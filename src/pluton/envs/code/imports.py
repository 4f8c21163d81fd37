"""The names that LeetCode, LiveCodeBench and APPS let a solution use without importing them."""

import builtins
import io
import re
import zipfile
from functools import cache
from importlib import import_module
from importlib.resources import files

from pluton.envs.code.guest.code_runtime import PACKAGES_FILE

# In order of precedence, for a name that several of them export.
_MODULES = (
    *("collections", "itertools", "functools", "heapq", "bisect", "math", "typing", "string"),
    *(
        "operator",
        "copy",
        "random",
        "statistics",
        "datetime",
        "re",
        "io",
        "sys",
        "json",
        "sortedcontainers",
    ),
)
_NAME = re.compile(r"(?<![\w.])([A-Za-z]\w*+)(?:\.(\w++))?")
_STAR_IMPORT = re.compile(r"\bfrom (\w++) import \*")


@cache
def _list_exports(module_name: str) -> frozenset[str]:
    module = import_module(module_name)
    return frozenset(getattr(module, "__all__", dir(module))) - vars(builtins).keys()


@cache
def _index_exports() -> dict[str, str]:
    exports = {name: module for module in reversed(_MODULES) for name in _list_exports(module)}
    return exports | {"ListNode": "code_nodes", "TreeNode": "code_nodes"}


def find_implicit_imports(source: str) -> dict[str, tuple[str, str]]:
    """Maps each such name in `source` to its module and attribute, which is empty for a module.

    `bisect`, `copy`, `datetime` and `random` are the module if `source` uses one of its members.
    """
    imports: dict[str, tuple[str, str]] = {}
    exports = _index_exports()
    for name, attribute in set(_NAME.findall(source)):
        if name in _MODULES and (name not in exports or attribute in _list_exports(name)):
            imports[name] = name, ""
        elif name in exports:
            imports.setdefault(name, (exports[name], name))
    return imports


@cache
def _zip_package(name: str) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path in files(name).iterdir():
            if path.name.endswith(".py"):
                archive.writestr(f"{name}/{path.name}", path.read_bytes())
    return buffer.getvalue()


def build_package_files(source: str) -> dict[str, bytes]:
    """Returns LeetCode's one third-party package as a file for the sandbox, if `source` uses it."""
    is_used = re.search("sortedcontainers|Sorted[A-Z]", source)
    return {PACKAGES_FILE: _zip_package("sortedcontainers")} if is_used else {}


def remove_star_imports(source: str) -> str:
    """Removes star imports, and preserves line numbers."""
    return re.sub(r"^from \w++ import \*$", "", source, flags=re.M)


def find_star_imports(source: str) -> set[str]:
    """Returns the names that the star imports in `source` bind."""
    modules = set(_STAR_IMPORT.findall(source)) & {*_MODULES, "cmath", "decimal", "fractions"}
    return {name for module in modules for name in _list_exports(module)}
