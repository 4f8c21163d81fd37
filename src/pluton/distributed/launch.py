"""Starts or joins a run's other ranks, and restarts them if one dies."""

from collections.abc import Callable

from pluton.core.console import log_info
from pluton.core.errors import RankLostError, UserError
from pluton.core.settings import DeviceChoice
from pluton.distributed.cluster import Cluster
from pluton.distributed.launcher_env import read_launcher_env
from pluton.distributed.process_group import (
    get_rank_controller,
    process_group_scope,
    run_worker_rank,
)
from pluton.distributed.settings import RankSettings


def run_with_ranks[T](
    ranks: RankSettings,
    cluster: Cluster | None,
    device: DeviceChoice,
    function: Callable[[], T],
    job_id: str,
) -> T:
    """Runs `function` on rank 0. Under a launcher, the other ranks serve its calls and then exit.

    `job_id` identifies the run, and must be the same on all ranks.
    """
    launcher_env = read_launcher_env()
    if ranks.count == 1:
        return function()
    from pluton.distributed import rendezvous

    if launcher_env and launcher_env.size > 1:
        if launcher_env.size != ranks.count:
            raise UserError(
                f"`parallel.ranks` is {ranks.count}, but {launcher_env.size} processes were "
                "started. Leave it out to use them all."
            )
        if launcher_env.rank:
            raise SystemExit(
                0 if run_worker_rank(rendezvous.join_launched(launcher_env, device, job_id)) else 1
            )
        with process_group_scope(rendezvous.join_launched(launcher_env, device, job_id)):
            get_rank_controller()  # join now, before the other ranks time out
            return function()

    def run_attempt() -> T:
        if cluster and cluster.address:
            from pluton.distributed.ray.ranks import start_on_ray

            with process_group_scope(start_on_ray(cluster, ranks.count, device)):
                get_rank_controller()  # start now, to fail early if the cluster lacks resources
                return function()
        rendezvous.check_gpus(ranks.count, device)
        with process_group_scope(rendezvous.start_local_ranks(ranks.count, device)):
            return function()

    for _ in range(ranks.restarts):
        try:
            return run_attempt()
        except RankLostError as error:
            log_info(f"{error} Restarting all ranks from the last checkpoint.")
    return run_attempt()
