"""Selects what a sandbox sees of the host: system programs and a bare Python, all read-only."""

import marshal
import sys
from functools import cache
from importlib.util import MAGIC_NUMBER
from pathlib import Path

# Not all of /usr: images keep projects in /usr/src, and users keep private files in /usr/local.
_SYSTEM_PATHS = (
    *("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/share/zoneinfo"),
    *("/bin", "/lib", "/lib64", "/etc/ld.so.cache"),
)


@cache
def _get_base_interpreter() -> Path:
    """Returns the base interpreter, from which a virtual environment was created."""
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


def python(*arguments: str) -> list[str]:
    """Returns a command line for Pluton's Python, which in a sandbox has only the stdlib."""
    return [str(_get_base_interpreter()), "-B", "-X", "utf8", *arguments]


@cache
def compile_scripts(directory: str, *names: str) -> dict[str, bytes]:
    """Compiles modules of `envs/DIRECTORY` to NAME.pyc, so that no sandbox has to compile them."""
    files = {}
    for name in names:
        source = (Path(__file__).parents[1] / directory / f"{name}.py").read_bytes()
        code = compile(source, name, "exec", dont_inherit=True)
        files[f"{name}.pyc"] = MAGIC_NUMBER + bytes(12) + marshal.dumps(code)
    return files


def build_mask_options(directory: Path | str) -> list[str]:
    return ["--tmpfs", str(directory), "--remount-ro", str(directory)]


@cache
def build_host_mount_options() -> list[str]:
    options: list[str] = []
    mounted: list[Path] = []
    prefix = Path(sys.base_prefix).resolve()
    for path in (
        *map(Path, _SYSTEM_PATHS),
        _get_base_interpreter(),
        prefix / "lib",
        prefix / sys.platlibdir,
    ):
        if not path.exists() or any(map(path.is_relative_to, mounted)):
            continue
        options += ["--dir", str(path.parent)]  # or bwrap makes it private to root
        if any(map(path.resolve().is_relative_to, mounted)):
            options += ["--symlink", str(path.resolve()), str(path)]
        else:
            options += ["--ro-bind", str(path), str(path)]
            mounted.append(path)
    # Installed packages may be the user's private code, and would make rewards differ by host.
    packages = {match.resolve() for path in mounted for match in path.glob("python*/*-packages")}
    for directory in sorted(packages):
        if any(map(directory.is_relative_to, mounted)):
            options += build_mask_options(directory)
    return options
