"""Reads the environment variables that torchrun or Slurm sets for each process."""

import os
import subprocess
from typing import NamedTuple

from pluton.core.errors import UserError

_FIRST_PORT, _PORT_COUNT = 20_000, 10_000


class LauncherEnv(NamedTuple):
    rank: int
    size: int
    local_rank: int


def read_launcher_env() -> LauncherEnv | None:
    # A batch script has Slurm's other variables too, though it runs only once.
    for names in (
        ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ):
        if all(name in os.environ for name in names):
            return LauncherEnv(*(int(os.environ[name]) for name in names))
    return None


def get_rendezvous_address() -> str:
    """Returns HOST:PORT. Under Slurm, each job step gets its own port on its first node."""
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    try:
        if not host:
            command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
            host = subprocess.check_output(command, text=True).split()[0]
        if not port:
            step = int(os.environ["SLURM_JOB_ID"]) * 7 + int(os.environ["SLURM_STEP_ID"])
            port = str(_FIRST_PORT + step % _PORT_COUNT)
    except (KeyError, OSError, subprocess.CalledProcessError) as error:
        raise UserError(
            f"The rendezvous address is unknown ({error}). Set MASTER_ADDR and MASTER_PORT."
        ) from None
    return f"[{host}]:{port}" if ":" in host.strip("[]") else f"{host}:{port}"
