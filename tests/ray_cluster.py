"""A real Ray cluster on this machine that talks to nothing but loopback."""

import os
import secrets
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[1]
SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: the node's address is 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": secrets.token_hex(),  # or Ray would save one in the home folder
    "RAY_worker_niceness": "0",  # at Ray's 15, workers starve on a busy machine
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
}


@contextmanager
def local_cluster(cpus=2):
    """Start a cluster, connect this process to it and yield its address."""
    with mock.patch.dict(os.environ, SETTINGS), tempfile.TemporaryDirectory(prefix="ray") as folder:
        ray = pytest.importorskip("ray")
        with (
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # in case it was imported
            # Even with the dashboard and usage statistics off, Ray's API server asks the cloud
            # providers' metadata services where it is running. Nothing here needs that process.
            mock.patch("ray._private.node.Node.start_api_server"),
        ):
            try:
                context = ray.init(
                    "local",
                    num_cpus=cpus,
                    num_gpus=0,
                    include_dashboard=False,
                    object_store_memory=200 << 20,
                    log_to_driver=False,
                    _temp_dir=folder,
                )
                address = context.address_info["gcs_address"]
                assert address.startswith("127.0.0.1:")
                yield address
            finally:
                ray.shutdown()
