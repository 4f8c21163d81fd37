"""Builds the file system of an episode's bubblewrap sandbox, with what a shell needs."""

import os
import shlex
import subprocess
from functools import cache, partial
from pathlib import Path, PurePosixPath

from pluton.envs.sandbox.bubblewrap import (
    BASE_VARIABLES,
    NOBODY_ID,
    Bubblewrap,
    InheritedDescriptors,
    build_isolation_options,
    build_setpriv_prefix,
    can_switch_to_nobody,
)
from pluton.envs.sandbox.commands import Description
from pluton.envs.sandbox.view import compile_scripts, python

PLUTON_DIRECTORY = "/.pluton"
HOME = "/home/user"
PATH = f"{PLUTON_DIRECTORY}/bin:/usr/bin:/bin"
SHELL_VARIABLES = BASE_VARIABLES | {"PATH": PATH, "HOME": HOME, "USER": "user"}
READ_ONLY_DIRECTORIES = (
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib64",
    "/etc",
    "/proc",
    "/dev",
    "/sys",
    PLUTON_DIRECTORY,
)

# What the programs in /usr/bin need beyond their libraries.
_SUPPORT_PATHS = (
    *("/etc/alternatives", "/usr/libexec", "/usr/include", "/usr/share/git-core"),
    *("/usr/share/terminfo", "/usr/share/perl", "/usr/share/perl5", "/usr/share/misc"),
)
_GITCONFIG = b"[user]\nname = User\nemail = user@sandbox\n[init]\ndefaultBranch = main\n"


def get_writable_directories(description: Description) -> list[str]:
    """Returns the directories that each get a tmpfs. None is nested in another."""
    directories = {"/tmp", "/dev/shm", HOME, description.workdir, *description.writable}
    return sorted(
        directory
        for directory in directories
        if directories.isdisjoint(map(str, PurePosixPath(directory).parents))
    )


@cache
def _build_alias_options() -> list[str]:
    """Returns options that recreate Python's aliases, which a mounted venv may link to."""
    real, options = Path(python()[0]), []
    for alias in () if real.is_relative_to("/usr/bin") else sorted(real.parent.glob("python*")):
        if alias != real and alias.resolve() == real:
            options += ["--symlink", str(real), str(alias)]
    return options


def _build_arguments(description: Description, descriptors: InheritedDescriptors) -> list[str]:
    directories = get_writable_directories(description)
    options = (
        build_isolation_options(descriptors, directories, description.limits.disk)
        + _build_alias_options()
    )
    for path in (
        *filter(os.path.exists, _SUPPORT_PATHS),
        *map(os.path.abspath, description.mounts),
    ):
        options += ["--dir", str(Path(path).parent), "--ro-bind", path, path]
    user, group = (NOBODY_ID, NOBODY_ID) if can_switch_to_nobody() else (os.getuid(), os.getgid())
    files = {
        f"{PLUTON_DIRECTORY}/init_process.pyc": compile_scripts("sandbox", "init_process")[
            "init_process.pyc"
        ],
        "/etc/passwd": f"user:x:{user}:{group}::{HOME}:/bin/bash\n".encode(),
        "/etc/group": f"user:x:{group}:\n".encode(),
        "/etc/hosts": b"127.0.0.1 localhost sandbox\n",
        "/etc/gitconfig": _GITCONFIG,
    }
    options += ["--dir", f"{PLUTON_DIRECTORY}/bin"]
    for path, content in files.items():
        options += ["--perms", "0444", "--file", descriptors.add_memory_file(content), path]
    for name in ("python", "python3"):
        options += ["--symlink", python()[0], f"{PLUTON_DIRECTORY}/bin/{name}"]
    options += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]
    launch = [*build_setpriv_prefix(), *python("-I", "-S", f"{PLUTON_DIRECTORY}/init_process.pyc")]
    if not can_switch_to_nobody():
        return [*options, "--", *launch]
    # Git and tar require the directories to be owned by the current user.
    script = f"chown {user}:{group} {shlex.join(directories)} && exec {shlex.join(launch)}"
    return [*options, "--cap-add", "CAP_CHOWN", "--", "/bin/sh", "-c", script]


def start_bubblewrap(description: Description) -> Bubblewrap:
    return Bubblewrap(partial(_build_arguments, description), subprocess.PIPE)
