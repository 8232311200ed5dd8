import os
import signal
import tempfile

import pytest

import uctk
from tests.support import outputs, small_phantom, write_phantoms, write_video

ray = pytest.importorskip("ray")


@pytest.fixture
def cluster(monkeypatch):
    """A real cluster on loopback, apart from the driver that joins it."""
    from ray.cluster_utils import Cluster

    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as short:  # Socket paths have a length limit.
        head = {"num_cpus": 2, "include_dashboard": False, "node_ip_address": "127.0.0.1", "temp_dir": short}
        started = Cluster(initialize_head=True, head_node_args=head)
        yield started.address
        started.shutdown()


def test_ray_gives_the_local_results_even_if_a_worker_dies(cluster, model, tmp_path):
    write_phantoms(tmp_path / "in", range(240))
    write_video(tmp_path / "in/clip.avi", [small_phantom(seed)[0] for seed in range(4)])
    (tmp_path / "in/broken.png").write_bytes(b"no")
    killed = []

    def kill_a_worker(step, done, total):
        if not killed:
            actors = ray._private.state.actors().values()
            killed.append(
                next(a["Pid"] for a in actors if "MapWorker" in a["ActorClassName"] and a["State"] == "ALIVE")
            )
            os.kill(killed[0], signal.SIGKILL)

    uctk.evaluate_folder(tmp_path / "in", tmp_path / "ray", model, ray=cluster, progress=kill_a_worker)
    uctk.evaluate_folder(tmp_path / "in", tmp_path / "local", model)
    assert killed and outputs(tmp_path / "ray") == outputs(tmp_path / "local")
