"""One Ray cluster of two nodes for all tests, which listens on the loopback interface alone."""

import secrets
import tempfile

import pytest

CPUS_PER_NODE = 3


@pytest.fixture(scope="session")
def ray_cluster():
    """The head's address. Processes that a test starts inherit what they need to join."""
    # Not under pytest's temporary directory, where Ray's socket paths would be too long.
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as directory,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_TMPDIR", directory)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which means loopback, on Linux too
        import ray
        from ray.cluster_utils import Cluster

        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        # Even without a dashboard or usage reports, the API server queries cloud metadata.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        node = {"num_cpus": CPUS_PER_NODE, "node_ip_address": "127.0.0.1"}
        prestart_options = ("enable_worker_prestart", "prestart_worker_first_driver")
        cluster = Cluster()
        try:
            cluster.add_node(
                include_dashboard=False,
                no_monitor=True,
                _system_config=dict.fromkeys(
                    (*prestart_options, "enable_metrics_collection"), False
                ),
                **node,
            )
            cluster.add_node(**node)
            yield cluster.address
        finally:
            ray.shutdown()
            cluster.shutdown()
